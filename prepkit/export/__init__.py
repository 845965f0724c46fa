"""Other file formats, made from the Arrow parts: in an output, or outside it by `export`."""

from importlib import import_module
from pathlib import Path

from prepkit.export.token_files import WRITERS, TokenShard, shards_of
from prepkit.loading.views import View
from prepkit.store.paths import EXPORT_SUFFIXES

# The suffixes of the files that each format of ids has for a shard.
SUFFIXES = EXPORT_SUFFIXES | {
    "nanotron": ("ds", "ds.index", "ds.metadata"),
    "olmo": ("npy", "csv.gz"),
}


def write_shard(shard: TokenShard, format_: str, paths: list[Path]) -> None:
    """Write a shard's ids to `paths`, which has one for each of the format's suffixes."""
    if format_ in WRITERS:
        WRITERS[format_](shard, *paths)
    else:  # a module here, imported late because .pt needs torch
        import_module(f"{__name__}.{format_}").write(shard.view, *paths)


def write_split(view: View, format_: str, paths: list[Path]) -> None:
    """Write a whole split as one shard."""
    (shard,) = shards_of(view, shard_tokens=None)
    write_shard(shard, format_, paths)
