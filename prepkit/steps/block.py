"""--block: lists of domains and URLs. They are kept as sorted hashes, of eight bytes an entry."""

import re
from array import array
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import xxhash

from prepkit.declarations import Option
from prepkit.errors import InputError, NotReadyError, counted
from prepkit.kernels.columns import Array
from prepkit.sources.fields.lookup import has_column, optional_value, split_commas
from prepkit.sources.fields.usage import Roles
from prepkit.sources.formats.lines import BARE_CR, lines_of
from prepkit.sources.records import Piece
from prepkit.sources.storage.files import pin_local
from prepkit.steps.base import Condition, Measure, MeasureBatch, Options, StepReport
from prepkit.steps.context import StepContext
from prepkit.store.column_files import Notes
from prepkit.store.digest import has_size
from prepkit.store.manifest import SplitInfo
from prepkit.store.network import refresh

BLOCKED = "blocked"
URL_COLUMNS = ("url", "metadata.url", "meta.url", "uri", "link")

_ALLOWED, _BY_DOMAIN, _BY_URL, _NO_URL = range(4)
_PLAIN_DOMAIN = re.compile(rb"[a-z0-9_-]+(?:\.[a-z0-9_-]+)*")
_URL = re.compile(
    r"(?:[a-z][a-z0-9+.-]*:)?(?://)(?:[^/?#]*@)?(\[[^\]]*\]|[^/?#:]*)[^/?#]*([^#]*)", re.I
)
# What lists put around a domain: the address of a hosts file, a wildcard, or Adblock's marks.
_DECORATION = re.compile(r"^(?:(?:0\.0\.0\.0|127\.0\.0\.1|::1?)\s+|\*?\.|\|\|)|\^$|\s+#.*")
_hash = xxhash.xxh3_64_intdigest


def host_and_path(url: str) -> tuple[str, str]:
    """Return a URL's host and path as they are compared: with no scheme, port or fragment."""
    match = _URL.match(url) or _URL.match(f"//{url}")
    assert match
    host = match[1].lower().strip(".")
    if not host.isascii():
        with suppress(UnicodeError):
            host = host.encode("idna").decode()
    return host, match[2].rstrip("/")


def _url_key(host: str, path: str) -> bytes:
    return f"{host.removeprefix('www.')}{path}".encode(errors="replace")


def _key_of(written: str) -> bytes | None:
    """Return what is hashed of an entry, or None if it is neither a domain nor a URL."""
    entry = _DECORATION.sub("", written.strip("\"'"))
    host, path = host_and_path(entry)
    is_host = _PLAIN_DOMAIN.fullmatch(host.encode(errors="replace")) or host.startswith("[")
    if not is_host or len(entry.split()) != 1:
        return None
    return _url_key(host, path) if path else host.encode()


def _hashes_in(path: str) -> Iterator[int]:
    """Yield the hash of each entry in a user's list."""
    if not Path(path).expanduser().is_file():
        raise InputError(f"--block takes files of domains or URLs, but {path} is not a file.")
    origin, lines = lines_of(Piece(pin_local(Path(path).expanduser(), "text")), by_paragraph=False)
    for number, raw_line in lines:
        line = raw_line.strip()
        if _PLAIN_DOMAIN.fullmatch(line):
            yield _hash(line)
        elif line and not line.startswith((b"#", b"!")):
            written = line.decode("utf-8-sig", "replace")
            if key := _key_of(written):
                yield _hash(key)
            elif "\r" in written:
                raise InputError(f"{origin.describe(number)}: {BARE_CR}.")
            else:
                raise InputError(
                    f"{origin.describe(number)}: {written[:80]!r} is not a domain or a URL. "
                    "--block takes one on each line, in UTF-8."
                )


@lru_cache(maxsize=1)
def _load_hashes(path: str, count: int) -> Array:
    if not (refresh(Path(path)) and has_size(Path(path), 8 * count)):
        raise NotReadyError(f"{path} is not there, or is cut short.")
    return np.fromfile(path, "<u8")


def _sorted_hashes(paths: tuple[str, ...]) -> bytes:
    """Return the hashes of all the lists' entries, as workers will load them."""
    hashes = array("Q")
    for path in paths:
        count_before = len(hashes)
        hashes.extend(_hashes_in(path))
        if len(hashes) == count_before:
            raise InputError(f"--block {path}: it lists no domain or URL.")
    return np.sort(hashes).astype("<u8").tobytes()


def _url_column(context: StepContext) -> str:
    """Return the first of URL_COLUMNS that a record has, before or after it is rewritten."""
    sample = context.data.sample_of(context.data.first_slices())
    records = []
    for index, content in enumerate(sample.contents):
        if isinstance(content, dict):
            records += [content, sample.original(index)]
    if not records:
        return URL_COLUMNS[0]
    for name in URL_COLUMNS:
        if any(has_column(fields, name) for fields in records):
            return name
    raise InputError(
        f"--block needs each record's URL, and {context.dataset} has none of the columns "
        f"{', '.join(URL_COLUMNS)}. Give it one with --map."
    )


class Block(Measure, frozen=True, kw_only=True, tag="block"):
    """Drops the documents whose domain or URL is on one of the user's lists."""

    options: ClassVar = (
        Option(
            "block",
            list[str],
            "Files of domains or URLs, one a line, whose pages are dropped. A domain blocks its "
            "subdomains.",
            is_path=True,
            takes_many=True,
        ),
    )
    rules: ClassVar = {BLOCKED: BLOCKED}
    not_in_key: ClassVar = ("hashes_path",)
    reads_parts: ClassVar = False
    megabytes_per_second: ClassVar = 100

    column: str
    hashes_digest: str
    hashes_path: str
    count: int

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        if "block" not in options:
            return None
        column = _url_column(context)
        paths = tuple(split_commas(options["block"]))
        if (cls, paths) not in context.job_cache:
            context.job_cache[cls, paths] = _sorted_hashes(paths)
        content = context.job_cache[cls, paths]
        name = xxhash.xxh3_128_hexdigest(content)
        pinned = context.data.save_dir.pinned / f"{name}.hashes"
        context.pinned_files[pinned] = content
        return cls(
            column=column, hashes_digest=name, hashes_path=str(pinned), count=len(content) // 8
        )

    @property
    def fields_used(self) -> Roles:
        return ((self.column, "URL"),)

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([("block_result", "u1")])

    def measure(self, batch: MeasureBatch) -> Array:
        results = np.full(len(batch), _ALLOWED, np.uint8)
        lookups: list[tuple[int, int, int]] = []  # a hash, its document, and the result of a hit
        for index in range(len(batch)):
            url = optional_value(batch.documents.holder_of(index, self.column), self.column)
            host, path = host_and_path(url.strip()) if isinstance(url, str) else ("", "")
            if not host:
                results[index] = _NO_URL
                continue
            if path:
                lookups.append((_hash(_url_key(host, path)), index, _BY_URL))
            domain = host[-255:].encode(errors="replace")
            while domain:  # the host, and then each domain above it
                lookups.append((_hash(domain), index, _BY_DOMAIN))
                domain = domain.partition(b".")[2]
        listed = _load_hashes(self.hashes_path, self.count)
        hashes, indices, results_of_hits = np.array(lookups, np.uint64).reshape(-1, 3).T
        is_listed = listed.take(listed.searchsorted(hashes), mode="clip") == hashes
        results[indices[is_listed]] = results_of_hits[is_listed]
        return results.view(self.columns)

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        for result, what in ((_BY_DOMAIN, "domain"), (_BY_URL, "URL")):
            because = f"its {what} is on a list of --block"
            yield Condition(BLOCKED, columns["block_result"] == result, because, is_quoted=False)

    def findings(self, columns: Array, notes: Notes, reached: Array) -> int:
        return int(np.count_nonzero((columns["block_result"] == _NO_URL) & reached))

    def report(self, findings: list[int], splits: dict[str, SplitInfo]) -> StepReport:
        if not sum(findings):
            return StepReport()
        records = counted(sum(findings), "record has", "records have")
        return StepReport(warnings=(f"{records} no URL, which --block cannot check",))
