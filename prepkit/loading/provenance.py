"""prepkit.json, by which a checkpoint names the data that it was trained on."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from prepkit.loading.sampler import RowSampler
from prepkit.loading.views import View
from prepkit.store.commit import write_json
from prepkit.store.index import stored_command

FILE_NAME = "prepkit.json"


def _describe_view(view: View) -> dict[str, Any]:
    manifest = view.manifest
    return {
        "output": str(view.output.root),
        "fingerprint": manifest.fingerprint,
        "split": view.split,
        "rows": len(view),
        "tokens": view.stored.info.tokens,
        "synthetic": manifest.synthetic,
        "source": manifest.source,
        "tokenizer": manifest.tokenizer,
        "recipe": manifest.recipe,
        "options": manifest.options,
        "command": stored_command(view.output, manifest.fingerprint),
        "load": view.options.as_saved(),
    }


def _describe_sources(sampler: RowSampler) -> dict[str, Any]:
    named = zip(sampler.names, sampler.views, strict=True)
    sources = {name or view.manifest.task: _describe_view(view) for name, view in named}
    return {"fingerprint": sampler.fingerprint, "sources": sources, "mix": sampler.mix_arguments()}


def write_provenance(folder: Path, trained: RowSampler, evaluated: RowSampler | None) -> Path:
    """Write the file into a checkpoint's folder, and return its path."""
    record = {
        "prepkit_version": version("prepkit"),
        "train": _describe_sources(trained),
        "eval": None if evaluated is None else _describe_sources(evaluated),
    }
    write_json(folder / FILE_NAME, record)
    return folder / FILE_NAME
