"""Buckets and web servers, through fsspec. Credentials live in memory and the environment only."""

import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from prepkit.errors import InputError, PrepkitError, UnreachableError
from prepkit.store.digest import digest

T = TypeVar("T")

SECRETS_VARIABLE = "PREPKIT_SECRETS"
BLOCK_BYTES = 8 << 20
RETRY_DELAYS = (0.5, 1, 2, 4, 8)
_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}
_ACCESS = "Check the credentials and --storage-options."
_GOOGLE_ACCESS = (
    "Log in with `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS, "
    """as someone who may read it. For a public bucket: --storage-options '{"token": "anon"}'."""
)
# Query parameters that sign a request: S3's, Google's, and Azure's short names.
_SIGNING = re.compile(
    r"(?i)sig|token|key|secret|credential|expires|policy|auth|^x-|^s(v|t|e|p|r|s|pr|rt|ip|k.+)$"
)


@dataclass
class Secrets:
    """Storage options, and the full URL behind each public one."""

    options: dict[str, Any] = field(default_factory=dict, repr=False)
    urls: dict[str, str] = field(default_factory=dict, repr=False)

    def environment(self) -> dict[str, str]:
        return {SECRETS_VARIABLE: json.dumps(asdict(self))} if self.options or self.urls else {}


_secrets: ContextVar[Secrets] = ContextVar("secrets")


@contextmanager
def using(secrets: Secrets) -> Iterator[None]:
    token = _secrets.set(secrets)
    try:
        yield
    finally:
        _secrets.reset(token)


def _current() -> Secrets:
    return _secrets.get(None) or Secrets(**json.loads(os.environ.get(SECRETS_VARIABLE, "{}")))


def public_url(url: str) -> str:
    """The URL with no password or query. A query that picks a file is kept as a digest."""
    if not url.startswith("http"):  # in a bucket, ? is a wildcard and # a letter
        if re.match(r"\w+://[^/]*[:@]", url):
            raise InputError("A bucket's URL cannot hold credentials. Use --storage-options.")
        return url
    if url in _current().urls:  # it has been through here
        return url
    parts = urlsplit(url)
    if re.fullmatch(r"[^@\[]*:\d*[^\d:@][^:@]*", parts.netloc):  # what follows : is no port
        raise InputError("A URL's password holds /, ? or #. Write those as %2F, %3F and %23.")
    public = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    picks = [
        pair for pair in parts.query.split("&") if pair and not _SIGNING.search(pair.split("=")[0])
    ]
    public += f"#{digest(picks)[:8]}" if picks else ""
    if parts.fragment and not parts.query:  # a public URL from a run's record, as `retry` has it
        raise InputError(f"A run does not keep the query of {public}. Run the first command again.")
    if public != url and _current().urls.setdefault(public, url) != url:
        raise InputError(
            f"Two URLs for {public} differ only in what looks like a credential. "
            "Download them, and name the copies."
        )
    return public


def _filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    secrets, scheme = _current(), urlsplit(url).scheme
    if scheme not in _EXTRAS:
        raise InputError(f"Cannot read {url}: prepkit reads s3://, gs://, https:// and http://.")
    options = dict(secrets.options)
    if scheme.startswith("http"):  # aiohttp obeys https_proxy only if it is told to
        options["client_kwargs"] = {"trust_env": True} | options.get("client_kwargs", {})
        # Sizes and ranges must count the file's own bytes, not those of a compressed answer.
        options["headers"] = {"Accept-Encoding": "identity"} | options.get("headers", {})
    try:
        found: tuple[Any, str] = fsspec.url_to_fs(secrets.urls.get(url, url), **options)
    except ImportError as error:
        raise InputError(
            f"Reading {scheme}:// needs an extra. In prepkit's folder: "
            f"pip install '.[{_EXTRAS[scheme]}]'"
        ) from error
    return found


def _status(error: BaseException) -> int | None:
    """gcsfs has `code` where aiohttp has `status`, and reports a 403 by its text alone."""
    if type(error) is OSError and str(error).startswith("Forbidden"):
        return 403
    found = getattr(error, "status", None) or getattr(error, "code", None)
    return found if isinstance(found, int) else None


def _retried(url: str, action: Callable[[Any, str], T]) -> T:
    """Run a request, with back-off. Messages give an error's type: its text may hold a secret."""
    for delay in (*RETRY_DELAYS, None):
        try:
            return action(*_filesystem(url))
        except PrepkitError:
            raise
        except Exception as raised:
            # fsspec reports any failed HTTP look-up as a missing file, with the truth as its cause.
            is_http = url.startswith("http") and isinstance(raised, FileNotFoundError)
            error = (raised.__cause__ or raised) if is_http else raised
            status = _status(error)
            kind = type(error).__name__ + (f" {status}" if status else "")
            if isinstance(error, FileNotFoundError) or status == 404:
                raise InputError(f"{url} does not exist.") from None
            refused = isinstance(error, PermissionError | TypeError) or status in (401, 403)
            if refused or "Credentials" in kind:
                access = _GOOGLE_ACCESS if url.startswith("g") else _ACCESS
                raise InputError(f"Cannot open {url} ({kind}): no access. {access}") from None
            if delay is None:
                raise UnreachableError(
                    f"Cannot read {url} after {len(RETRY_DELAYS) + 1} tries ({kind}). "
                    "Where compute nodes have no network, add --download."
                ) from None
            time.sleep(delay)
    raise AssertionError


def _version(url: str, info: dict[str, Any]) -> tuple[int, str]:
    keys = ("ETag", "etag", "generation", "Last-Modified", "LastModified")
    stamp = next((str(info[key]) for key in keys if info.get(key)), None)
    if info.get("size") is None or stamp is None:
        raise InputError(
            f"The server gives no size, ETag or date for {url}, so prepkit could not tell when it "
            "changes. Download it, and name the copy."
        )
    return int(info["size"]), stamp


def stat(url: str) -> tuple[int, str]:
    def ask(filesystem: Any, path: str) -> tuple[int, str]:
        filesystem.invalidate_cache()
        return _version(url, filesystem.info(path))

    return _retried(url, ask)


def find(url: str) -> dict[str, tuple[int, str]]:
    """The size and stamp of each file that a URL, a bucket's prefix or a glob names."""
    if url.startswith("http"):
        return {url: stat(url)}

    def ask(filesystem: Any, path: str) -> dict[str, dict[str, Any]]:
        filesystem.invalidate_cache()
        found = filesystem.find(path, detail=True) if filesystem.exists(path) else {}
        return dict(found or filesystem.glob(path, detail=True))

    scheme = urlsplit(url).scheme
    return {
        f"{scheme}://{name}": _version(url, info)
        for name, info in _retried(url, ask).items()
        if info["type"] == "file" and not name.endswith("/")
    }


def download(url: str, target: Path) -> None:
    _retried(url, lambda filesystem, path: filesystem.get_file(path, str(target)))


def exists(url: str) -> bool:
    return bool(_retried(url, lambda filesystem, path: filesystem.exists(path)))


def names_in(url: str) -> list[str]:
    """Return the names directly under a bucket's prefix."""

    def ask(filesystem: Any, path: str) -> list[str]:
        filesystem.invalidate_cache()
        return list(filesystem.ls(path, detail=False)) if filesystem.exists(path) else []

    return [name.rstrip("/").rpartition("/")[2] for name in _retried(url, ask)]


def remove(url: str) -> None:
    _retried(url, lambda filesystem, path: filesystem.rm_file(path))


def upload(source: Path, url: str) -> None:
    _retried(url, lambda filesystem, path: filesystem.put_file(str(source), path))


def read_range(url: str, start: int, stop: int) -> bytes:
    def ask(filesystem: Any, path: str) -> bytes:
        data: bytes = filesystem.cat_file(path, start=start, end=stop)
        if len(data) > stop - start:
            raise InputError(f"The server of {url} ignores ranges. Add --download.")
        if len(data) < stop - start:
            raise EOFError
        return data

    return _retried(url, ask)
