"""A remote file that can be read at any place. Only a reader of one imports this, and fsspec."""

from collections.abc import Callable

from fsspec.spec import AbstractBufferedFile


class RangedFile(AbstractBufferedFile):  # type: ignore[misc]
    """Each read is one call of `fetch`, with the start and the stop."""

    def __init__(self, path: str, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._fetch = fetch
        super().__init__(None, path, size=size, cache_type="none")

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._fetch(start, min(end, self.size))
