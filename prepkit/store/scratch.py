"""Throwaway caches, so that a dry run or a preview reads the real ones and writes to none."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prepkit.store.network import names_in
from prepkit.store.paths import SaveDir


def _link_entries(real: Path, scratch: Path) -> None:
    """Make the folder `scratch`, with a link to each entry of `real`."""
    scratch.mkdir()
    with suppress(PermissionError):
        for name in names_in(real):
            (scratch / name).symlink_to(real / name)


def _link_files(real: Path, scratch: Path) -> None:
    """Make the same tree of folders as `real` at `scratch`, with a link in each file's place."""

    def link(source: str, target: str) -> None:
        Path(target).symlink_to(source)

    # A download that is under way is written to in place, so it gets no link.
    unfinished = shutil.ignore_patterns("*.partial-*", ".tmp-*")
    with suppress(OSError):  # what is not linked is fetched again
        shutil.copytree(real, scratch, ignore=unfinished, copy_function=link)


@contextmanager
def scratch_caches(real: SaveDir) -> Iterator[Path]:
    """Yield a folder for `SaveDir.scratch`, with a link to each entry of the real caches."""
    with tempfile.TemporaryDirectory(prefix="prepkit-") as folder:
        scratch = SaveDir(real.root, Path(folder))
        _link_entries(real.tokenizers, scratch.tokenizers)
        _link_entries(real.models, scratch.models)
        _link_entries(real.scans, scratch.scans)
        _link_files(real.downloads, scratch.downloads)
        yield Path(folder)
