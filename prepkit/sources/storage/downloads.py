"""The bytes of a Hub dataset's files: whole downloads, or only the blocks that are read.

Both are kept by content, so a new commit with the same files fetches nothing.
"""

import logging
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from rich.filesize import decimal

from prepkit.errors import DamagedError
from prepkit.sources.records import File
from prepkit.sources.storage.remote import RangedFile
from prepkit.store import hub
from prepkit.store.commit import discard, new_file, sync
from prepkit.store.digest import checksum, digest, has_size

log = logging.getLogger("prepkit")

T = TypeVar("T")

BLOCK_BYTES = 1 << 20
_MOST_BLOCKS = 32  # of one reader. Then the whole file takes fewer requests.
_THREADS = 8
_PROGRESS_SECONDS = 10
_LARGE_BYTES = 100e9


def in_parallel(work: Callable[[T], object], items: Iterable[T]) -> None:
    pool = ThreadPoolExecutor(_THREADS, "prepkit-download")
    try:
        list(pool.map(work, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def hub_path(repo: str, name: str) -> str:
    return f"hf://datasets/{repo}/{name}"


def _place(file: File) -> tuple[str, str, str]:
    assert file.hub
    return file.hub.repo, file.hub.commit, file.path.removeprefix(hub_path(file.hub.repo, ""))


def _target(file: File) -> Path | None:
    if not (file.hub and file.hub.downloads):
        return None
    name = digest(file.path, file.size, file.stamp)[:32]
    return Path(file.hub.downloads, name[:2], name)


def whole_copy(file: File) -> Path | None:
    return target if (target := _target(file)) and has_size(target, file.size) else None


def _download(file: File, on_bytes: Callable[[int], object] = int) -> None:
    target, (repo, commit, name) = _target(file), _place(file)
    assert target
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_suffix(f".partial-{os.getuid()}")
    hub.download(repo, "dataset", commit, name, partial, on_bytes)
    with suppress(FileNotFoundError):  # another process has finished it
        has_hash = len(file.stamp) == 64
        if partial.stat().st_size != file.size or (has_hash and checksum(partial) != file.stamp):
            partial.unlink()
            raise DamagedError(f"{file.path} arrived damaged. Run the same command again.")
        sync(partial)
        partial.replace(target)
    discard(target.with_suffix(".blocks"))


def to_download(files: Iterable[File]) -> list[File]:
    return [file for file in dict.fromkeys(files) if _target(file) and not whole_copy(file)]


def download_all(files: list[File]) -> None:
    total, done, told = sum(file.size for file in files), 0, time.monotonic()

    def on_bytes(count: int) -> None:
        nonlocal done, told
        done += count
        if time.monotonic() - told > _PROGRESS_SECONDS:
            told = time.monotonic()
            log.info("Downloaded %s of %s", decimal(done), decimal(total))

    if files:
        hint = " With --stream, the jobs read them from the Hub instead." * (total > _LARGE_BYTES)
        log.info("Downloading %s file(s), %s in all.%s", f"{len(files):,}", decimal(total), hint)
    in_parallel(lambda file: _download(file, on_bytes), files)


class HubFile(RangedFile):
    def __init__(self, file: File) -> None:
        super().__init__(file.size)
        self._file, self._fetched = file, 0

    def _block(self, target: Path, number: int) -> bytes:
        start, path = number * BLOCK_BYTES, target.with_suffix(".blocks") / str(number)
        stop = min(start + BLOCK_BYTES, self._file.size)
        with suppress(FileNotFoundError):
            if len(data := path.read_bytes()) == stop - start:
                return data
        data, self._fetched = hub.read_range(*_place(self._file), start, stop), self._fetched + 1
        with suppress(FileNotFoundError), new_file(path) as new:  # a whole download removes it
            new.write_bytes(data)
        return data

    def fetch(self, start: int, stop: int) -> bytes:
        if (target := _target(self._file)) is None:
            return hub.read_range(*_place(self._file), start, stop)
        is_cheaper_whole = self._file.size <= BLOCK_BYTES or self._fetched >= _MOST_BLOCKS
        if is_cheaper_whole and not whole_copy(self._file):
            _download(self._file)
        if whole_copy(self._file):
            with target.open("rb") as copy:
                return os.pread(copy.fileno(), stop - start, start)
        number, skipped = divmod(start, BLOCK_BYTES)
        return self._block(target, number)[skipped : skipped + stop - start]
