"""The datasets as subclasses of torch's, apart so that numpy users never import it."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import Dataset, IterableDataset, get_worker_info

from prepkit.loading.dataset import SplitDataset, Tensors
from prepkit.loading.iterable_mixture import IterableMixture
from prepkit.loading.mixture import Mixture


class TorchRows(SplitDataset, Dataset[Tensors]):
    """The rows of one split, as a torch dataset."""


class TorchMixture(Mixture, Dataset[Tensors]):
    """A mixture of prepared sources, as a torch dataset."""


class TorchIterableMixture(IterableMixture, IterableDataset[Any]):
    """A mixture of plain iterables, as a torch dataset."""

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        # Some iterables share themselves among workers and some do not, so either would be wrong.
        if worker and worker.num_workers > 1:
            raise self.refusal("be shared among DataLoader workers")
        return super().__iter__()
