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
_BUCKET_CREDENTIALS = re.compile(r"\w+://[^/]*[:@]")
# A password with /, ? or # ends the host early, and leaves after the colon what is no port.
_CUT_PASSWORD = re.compile(r"[^@\[]*:\d*[^\d:@][^:@]*")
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
        """Return the variable by which workers get the secrets, if there are any."""
        return {SECRETS_VARIABLE: json.dumps(asdict(self))} if self.options or self.urls else {}


_secrets: ContextVar[Secrets] = ContextVar("secrets")


@contextmanager
def using(secrets: Secrets) -> Iterator[None]:
    """Make requests within this block with these secrets."""
    token = _secrets.set(secrets)
    try:
        yield
    finally:
        _secrets.reset(token)


def _current() -> Secrets:
    return _secrets.get(None) or Secrets(**json.loads(os.environ.get(SECRETS_VARIABLE, "{}")))


def public_url(url: str) -> str:
    """Return a URL with no password or query, and keep the whole one among the secrets.

    A query that picks a file is replaced by its digest, so that two such URLs stay apart.
    """
    if not url.startswith("http"):  # in a bucket, ? is a wildcard and # a letter
        if _BUCKET_CREDENTIALS.match(url):
            raise InputError("A bucket's URL cannot hold credentials. Use --storage-options.")
        return url
    if url in _current().urls:  # it has been through here
        return url
    parts = urlsplit(url)
    if _CUT_PASSWORD.fullmatch(parts.netloc):
        raise InputError("A URL's password holds /, ? or #. Write those as %2F, %3F and %23.")
    public = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    selectors = [
        pair for pair in parts.query.split("&") if pair and not _SIGNING.search(pair.split("=")[0])
    ]
    if selectors:
        public += f"#{digest(selectors)[:8]}"
    if parts.fragment and not parts.query:  # a public URL from a run's record, as `retry` has it
        raise InputError(f"A run does not keep the query of {public}. Run the first command again.")
    if public != url and _current().urls.setdefault(public, url) != url:
        raise InputError(
            f"Two URLs for {public} differ only in what looks like a credential. "
            "Download them, and name the copies."
        )
    return public


def _filesystem(url: str) -> tuple[Any, str]:
    """Return fsspec's file system for a public URL, and the path within it."""
    import fsspec

    secrets = _current()
    scheme = urlsplit(url).scheme
    if scheme not in _EXTRAS:
        raise InputError(f"Cannot read {url}: prepkit reads s3://, gs://, https:// and http://.")
    options = dict(secrets.options)
    if scheme.startswith("http"):  # aiohttp obeys https_proxy only if it is told to
        options["client_kwargs"] = {"trust_env": True} | options.get("client_kwargs", {})
        # Sizes and ranges must count the file's own bytes, not those of a compressed answer.
        options["headers"] = {"Accept-Encoding": "identity"} | options.get("headers", {})
    try:
        filesystem, path = fsspec.url_to_fs(secrets.urls.get(url, url), **options)
    except ImportError as error:
        raise InputError(
            f"Reading {scheme}:// needs an extra. In prepkit's folder: "
            f"pip install '.[{_EXTRAS[scheme]}]'"
        ) from error
    return filesystem, path


def _http_status(error: BaseException) -> int | None:
    """Return the HTTP status behind an error, if it has one."""
    # gcsfs has `code` where aiohttp has `status`, and reports a 403 by its text alone.
    if type(error) is OSError and str(error).startswith("Forbidden"):
        return 403
    status = getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else None


def _raise_unless_retried(url: str, error: BaseException, *, is_last_try: bool) -> None:
    """Raise the user's error for a failed request, unless another try is due.

    A message gives only the error's type, as its text may hold a secret.
    """
    # fsspec reports any failed HTTP look-up as a missing file, with the truth as its cause.
    if url.startswith("http") and isinstance(error, FileNotFoundError):
        error = error.__cause__ or error
    status = _http_status(error)
    kind = f"{type(error).__name__} {status}" if status else type(error).__name__
    if isinstance(error, FileNotFoundError) or status == 404:
        raise InputError(f"{url} does not exist.") from None
    is_refused = isinstance(error, PermissionError | TypeError) or status in (401, 403)
    if is_refused or "Credentials" in kind:
        remedy = _GOOGLE_ACCESS if url.startswith("g") else _ACCESS
        raise InputError(f"Cannot open {url} ({kind}): no access. {remedy}") from None
    if is_last_try:
        raise UnreachableError(
            f"Cannot read {url} after {len(RETRY_DELAYS) + 1} tries ({kind}). "
            "Where compute nodes have no network, add --download."
        ) from None


def _with_retries(url: str, request: Callable[[Any, str], T]) -> T:
    """Call `request` with a URL's file system and path, and try again after a passing fault."""
    delays = list(RETRY_DELAYS)
    while True:
        try:
            return request(*_filesystem(url))
        except PrepkitError:
            raise
        except Exception as error:
            _raise_unless_retried(url, error, is_last_try=not delays)
        time.sleep(delays.pop(0))


def _version(url: str, info: dict[str, Any]) -> tuple[int, str]:
    """Return a file's size, and a stamp that changes with it, from fsspec's description."""
    keys = ("ETag", "etag", "generation", "Last-Modified", "LastModified")
    stamp = next((str(info[key]) for key in keys if info.get(key)), None)
    if info.get("size") is None or stamp is None:
        raise InputError(
            f"The server gives no size, ETag or date for {url}, so prepkit could not tell when it "
            "changes. Download it, and name the copy."
        )
    return int(info["size"]), stamp


def stat(url: str) -> tuple[int, str]:
    """Return the size and the stamp that a remote file has now."""

    def request(filesystem: Any, path: str) -> tuple[int, str]:
        filesystem.invalidate_cache()
        return _version(url, filesystem.info(path))

    return _with_retries(url, request)


def find(url: str) -> dict[str, tuple[int, str]]:
    """Return the size and stamp of each file that a URL, a bucket's prefix or a glob names."""
    if url.startswith("http"):
        return {url: stat(url)}

    def request(filesystem: Any, path: str) -> dict[str, dict[str, Any]]:
        filesystem.invalidate_cache()
        files = filesystem.find(path, detail=True) if filesystem.exists(path) else {}
        return dict(files or filesystem.glob(path, detail=True))

    scheme = urlsplit(url).scheme
    return {
        f"{scheme}://{name}": _version(url, info)
        for name, info in _with_retries(url, request).items()
        if info["type"] == "file" and not name.endswith("/")
    }


def download(url: str, target: Path) -> None:
    _with_retries(url, lambda filesystem, path: filesystem.get_file(path, str(target)))


def exists(url: str) -> bool:
    return bool(_with_retries(url, lambda filesystem, path: filesystem.exists(path)))


def names_in(url: str) -> list[str]:
    """Return the names directly under a bucket's prefix."""

    def request(filesystem: Any, path: str) -> list[str]:
        filesystem.invalidate_cache()
        return list(filesystem.ls(path, detail=False)) if filesystem.exists(path) else []

    return [name.rstrip("/").rpartition("/")[2] for name in _with_retries(url, request)]


def remove(url: str) -> None:
    _with_retries(url, lambda filesystem, path: filesystem.rm_file(path))


def upload(source: Path, url: str) -> None:
    _with_retries(url, lambda filesystem, path: filesystem.put_file(str(source), path))


def read_range(url: str, start: int, stop: int) -> bytes:
    def request(filesystem: Any, path: str) -> bytes:
        data: bytes = filesystem.cat_file(path, start=start, end=stop)
        if len(data) > stop - start:
            raise InputError(f"The server of {url} ignores ranges. Add --download.")
        if len(data) < stop - start:
            raise EOFError
        return data

    return _with_retries(url, request)
