"""A collator that gives an embed output's rows the names that sentence-transformers looks for."""

from collections.abc import Mapping, Sequence
from typing import Any

from prepkit.errors import InputError
from prepkit.loading.dataset import IndexedDataset, Tensors

# The trainer would also count negative_2_input_ids among the columns of negative_.
_NEW_PREFIXES = {"": "anchor_", "negative_": "negative_1_"}


class SentenceCollator:
    """The `data_collator` of a SentenceTransformerTrainer that trains on `rows.to_hf()`.

    That trainer takes each column that ends in `_input_ids` for a text, in order. It would pass
    over the anchor's, which is plain `input_ids`.
    """

    def __init__(self, rows: IndexedDataset) -> None:
        view = rows.sampler.views[0]
        if view.manifest.recipe["name"] != "embed":
            raise InputError(
                f"SentenceCollator takes the rows of --recipe embed, and {view.output.root} was "
                f"made by {view.manifest.recipe['name']}."
            )
        self._rows = rows
        self._columns = view.batch_columns
        self.valid_label_columns = ["labels"]  # which the trainer's batch samplers ask for

    def __call__(self, features: Sequence[Mapping[str, Any]]) -> Tensors:
        batch = self._rows.collate(
            [{name: row[name] for name in self._columns} for row in features]
        )
        texts = {}
        for column in self._columns:
            if column.endswith("input_ids"):
                prefix = column.removesuffix("input_ids")
                new_prefix = _NEW_PREFIXES.get(prefix, prefix)
                texts[f"{new_prefix}input_ids"] = batch[column]
                texts[f"{new_prefix}attention_mask"] = batch[f"{prefix}attention_mask"]
        if "labels" in batch:
            texts["label"] = batch["labels"]
        return texts
