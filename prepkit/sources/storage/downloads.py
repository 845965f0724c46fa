"""The cache of remote files: whole downloads, or only the blocks of a Hub file that are read.

Files are kept by path and content, so a new commit with the same files fetches nothing.
"""

import logging
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace
from rich.filesize import decimal

from prepkit.errors import DamagedError, counted
from prepkit.sources.records import File
from prepkit.sources.storage import remote
from prepkit.store import hub
from prepkit.store.commit import discard, new_file, sync
from prepkit.store.digest import checksum, digest, has_size
from prepkit.store.network import make_folder

log = logging.getLogger("prepkit")

T = TypeVar("T")

BLOCK_BYTES = 1 << 20
_REQUEST_BYTES = 32 << 20  # of a download, which goes on from its last whole request
_MAX_BLOCKS = 32  # of one reader. Then the whole file takes fewer requests.
_THREADS = 8
_SHA256_DIGITS = 64
_PROGRESS_SECONDS = 10
_LARGE_BYTES = 100e9


def _in_parallel(work: Callable[[T], object], items: Iterable[T]) -> None:
    pool = ThreadPoolExecutor(_THREADS, "prepkit-download")
    try:
        # The context holds the credentials.
        for download in [pool.submit(copy_context().run, work, item) for item in items]:
            download.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def hub_path(repo: str, name: str) -> str:
    return f"hf://datasets/{repo}/{name}"


def _read_from_hub(file: File, start: int, stop: int) -> bytes:
    assert file.hub
    name = file.path.removeprefix(hub_path(file.hub.repo, ""))
    span = None if (start, stop) == (0, file.size) else (start, stop)
    return hub.read_file(file.hub.repo, "dataset", file.hub.commit, name, span)


def file_cache(downloads: Path) -> Path:
    """Return the cache's folder, within a save folder's downloads."""
    return downloads.resolve() / "files"


def _path_in_cache(cache: Path, file: File) -> Path:
    name = digest(file.path, file.size, file.stamp)[:32]
    return cache / name[:2] / name


def with_copy(file: File, cache: Path) -> File:
    """Return a file and its companions, each with the place of its download if it is a URL."""
    file = replace(file, companions=tuple(with_copy(other, cache) for other in file.companions))
    is_url = file.is_remote and not file.hub
    return replace(file, copy=str(_path_in_cache(cache, file))) if is_url else file


def _target(file: File) -> Path | None:
    """Return where a file is to be downloaded to, or None if no copy is kept."""
    if file.hub:
        return _path_in_cache(Path(file.hub.downloads), file) if file.hub.downloads else None
    return Path(file.copy) if file.copy else None


def whole_copy(file: File) -> Path | None:
    """Return the path of a file's download, if that is complete."""
    target = _target(file)
    return target if target and has_size(target, file.size) else None


def _complete_from_hub(file: File, partial: Path, on_bytes: Callable[[int], object]) -> None:
    """Download the rest of a file into `partial`. Two processes would write the same bytes."""
    with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as written:
        for start in range(written.seek(0, os.SEEK_END), file.size, _REQUEST_BYTES):
            stop = min(start + _REQUEST_BYTES, file.size)
            on_bytes(written.write(_read_from_hub(file, start, stop)))


def _require_intact(file: File, path: Path) -> None:
    """Remove a download and raise DamagedError, if its size or its hash is wrong."""
    has_hash = file.hub and len(file.stamp) == _SHA256_DIGITS
    if path.stat().st_size != file.size or (has_hash and checksum(path) != file.stamp):
        path.unlink()
        raise DamagedError(f"{file.path} arrived damaged. Run the same command again.")


def _download(file: File, on_bytes: Callable[[int], object] = lambda count: None) -> None:
    target = _target(file)
    assert target
    if not file.hub:  # in one request, as some servers ignore ranges
        with new_file(target) as path:
            remote.download(file.path, path)
            _require_intact(file, path)
        on_bytes(file.size)
        return
    make_folder(target.parent)
    partial = target.with_suffix(f".partial-{os.getuid()}")
    _complete_from_hub(file, partial, on_bytes)
    with suppress(FileNotFoundError):  # another process has finished it
        _require_intact(file, partial)
        sync(partial)
        partial.replace(target)
    discard(target.with_suffix(".blocks"))


def to_download(files: Iterable[File]) -> list[File]:
    """Return the files that have a place in the cache, and are not yet there whole."""
    by_target = {_target(member): member for file in files for member in file.with_companions()}
    return [file for target, file in by_target.items() if target and not whole_copy(file)]


def download_all(files: list[File]) -> None:
    """Download files on several threads, and log the progress now and then."""
    if not files:
        return
    total_bytes = sum(file.size for file in files)
    done_bytes = 0
    last_report = time.monotonic()

    def on_bytes(count: int) -> None:
        nonlocal done_bytes, last_report
        done_bytes += count
        if time.monotonic() - last_report > _PROGRESS_SECONDS:
            last_report = time.monotonic()
            log.info("Downloaded %s of %s", decimal(done_bytes), decimal(total_bytes))

    message = f"Downloading {counted(len(files), 'file')}, {decimal(total_bytes)} in all."
    if files[0].hub and total_bytes > _LARGE_BYTES:
        message += " With --stream, the jobs read them from the Hub instead."
    log.info("%s", message)
    _in_parallel(lambda file: _download(file, on_bytes), files)


class HubReader:
    """Reads ranges of one file of the Hub, through the cache where the file has a place there."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._blocks_fetched = 0

    def _block(self, target: Path, number: int) -> bytes:
        """Return a block of the file, from the cache or else from the Hub."""
        path = target.with_suffix(".blocks") / str(number)
        start = number * BLOCK_BYTES
        stop = min(start + BLOCK_BYTES, self._file.size)
        with suppress(FileNotFoundError):
            data = path.read_bytes()
            if len(data) == stop - start:
                return data
        data = _read_from_hub(self._file, start, stop)
        self._blocks_fetched += 1
        with suppress(FileNotFoundError), new_file(path) as new:  # a whole download removes it
            new.write_bytes(data)
        return data

    def read(self, start: int, stop: int) -> bytes:
        """Return at least the first byte of the range."""
        target = _target(self._file)
        if target is None:
            return _read_from_hub(self._file, start, stop)
        is_cheaper_whole = self._file.size <= BLOCK_BYTES or self._blocks_fetched >= _MAX_BLOCKS
        if is_cheaper_whole and not whole_copy(self._file):
            _download(self._file)
        if whole_copy(self._file):
            with target.open("rb") as copy:
                return os.pread(copy.fileno(), stop - start, start)
        number, skipped = divmod(start, BLOCK_BYTES)
        return self._block(target, number)[skipped : skipped + stop - start]
