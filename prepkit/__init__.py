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

_MODULE_OF_NAME = {
    "SentenceCollator": "prepkit.loading.sentence_collator",
    "SyntheticDataset": "prepkit.compat",
    "create_benchmark_dataloader": "prepkit.compat",
    "load": "prepkit.loading.opening",
    "load_mix": "prepkit.training",
    "loader": "prepkit.loading.batches",
    "mix": "prepkit.loading.opening",
    "prepare": "prepkit.api",
    "prepare_all_benchmarks": "prepkit.compat",
    "prepare_glue_dataset": "prepkit.compat",
    "prepare_lm_dataset": "prepkit.compat",
    "source": "prepkit.api",
    "submit": "prepkit.api",
    "trainer": "prepkit.training",
}


def __getattr__(name: str) -> Any:
    """Import a name on first use, so that `import prepkit` needs no large library."""
    if name not in _MODULE_OF_NAME:
        raise AttributeError(f"module 'prepkit' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF_NAME[name]), name)


def __dir__() -> list[str]:
    return __all__
