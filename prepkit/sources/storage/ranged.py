"""A remote file that can be read at any place. Only a reader of one imports this, and fsspec."""

from collections.abc import Callable

from fsspec.spec import AbstractBufferedFile


class RangedFile(AbstractBufferedFile):  # type: ignore[misc]
    """A file whose every read is one call of `fetch(start, stop)`, unless it was expected."""

    def __init__(self, path: str, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._fetch = fetch
        self._expected: dict[tuple[int, int], bytes | None] = {}
        super().__init__(None, path, size=size, cache_type="none")

    def expect(self, spans: list[tuple[int, int]]) -> None:
        """Have each of these spans fetched whole, when the first of it is read."""
        self._expected = dict.fromkeys(spans)

    def _fetch_range(self, start: int, end: int) -> bytes:
        for (first, last), data in self._expected.items():
            if first <= start < last:
                if not data:
                    data = self._fetch(first, last)
                    self._expected[first, last] = data
                return data[start - first : end - first]
        return self._fetch(start, min(end, self.size))
