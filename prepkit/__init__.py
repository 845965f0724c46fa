"""Turn datasets × tokenizers into training-ready tensors. The names here are the public ones."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from prepkit.errors import InputError, PrepkitError, SyntheticDataWarning

if TYPE_CHECKING:
    from prepkit.api import prepare, source, submit
    from prepkit.compat import (
        SyntheticDataset,
        create_benchmark_dataloader,
        prepare_all_benchmarks,
        prepare_glue_dataset,
        prepare_lm_dataset,
    )
    from prepkit.loading.batches import loader
    from prepkit.loading.opening import load, mix
    from prepkit.loading.sentence_collator import SentenceCollator
    from prepkit.training import load_mix, trainer

__all__ = [
    "InputError",
    "PrepkitError",
    "SentenceCollator",
    "SyntheticDataWarning",
    "SyntheticDataset",
    "create_benchmark_dataloader",
    "load",
    "load_mix",
    "loader",
    "mix",
    "prepare",
    "prepare_all_benchmarks",
    "prepare_glue_dataset",
    "prepare_lm_dataset",
    "source",
    "submit",
    "trainer",
]

_HOMES = {"load": "loading.opening", "mix": "loading.opening", "loader": "loading.batches"}
_HOMES["SentenceCollator"] = "loading.sentence_collator"
_HOMES |= dict.fromkeys(("load_mix", "trainer"), "training")
_HOMES |= dict.fromkeys(("prepare", "source", "submit"), "api")


def __getattr__(name: str) -> Any:
    # On first use, so that importing prepkit imports no torch, transformers or datasets.
    if name not in __all__:
        raise AttributeError(f"module 'prepkit' has no attribute {name!r}")
    return getattr(import_module(f"prepkit.{_HOMES.get(name, 'compat')}"), name)


def __dir__() -> list[str]:
    return __all__
