"""Calls to the Hub's client that take no file lock, and what to say when they fail."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from msgspec import Struct

from prepkit.errors import UnreachableError

log = logging.getLogger("prepkit")

RepoType = Literal["dataset", "model"]
T = TypeVar("T")

PROBE_SECONDS = 10
RETRY_DELAYS = (0.5, 1, 2, 4, 8)
_OUTAGE_SECONDS = 30
_READ_SECONDS = 60
_WINDOW_SECONDS = 300  # of the Hub's rate limits
_LIMITED = (
    "the Hub's rate limit is reached (429). It allows 500 API calls and 3,000 downloads in five "
    "minutes, and more to those who set HF_TOKEN"
)


class HubFault(NamedTuple):
    reason: str
    answered: bool
    is_rate_limit: bool = False


_timeouts: list[tuple[float, HubFault]] = []


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _fault(error: Exception, repo: str) -> HubFault:
    from huggingface_hub import get_token
    from huggingface_hub.errors import HFValidationError

    if isinstance(error, HFValidationError):
        return HubFault("it is not a valid Hub name", True)
    if (status := _status(error)) == 429:
        return HubFault(_LIMITED, False, is_rate_limit=True)
    if status:
        remedy = ""
        if status == 403 and get_token():
            remedy = "; if it is gated, accept its terms on the Hub as the user of your token"
        elif status in (401, 403):
            remedy = "; if it is private or gated, set HF_TOKEN"
        return HubFault(f"the Hub answered {status} for {repo}{remedy}", status < 500)
    # Only the type: the text may hold a proxy's password.
    return HubFault(f"the Hub cannot be reached ({type(error).__name__})", False)


def _asked_wait(error: Any) -> float:
    headers = error.response.headers
    found = re.search(r"(?:^|;t=)(\d+)", headers.get("Retry-After") or headers.get("RateLimit", ""))
    return min(int(found[1]), _WINDOW_SECONDS) if found else 0


def _within_rate_limit(ask: Callable[[], T]) -> T:
    """Sit out the rate limit of an API call. The client does that only for downloads."""
    for delay in RETRY_DELAYS:
        try:
            return ask()
        except Exception as error:
            if _status(error) != 429:
                raise
            wait = _asked_wait(error) or delay
            log.warning("Waiting %g s: %s.", wait, _LIMITED)
            time.sleep(wait)
    return ask()


def hub_commit(
    repo: str, kind: RepoType, revision: str | None = None, *, waits: bool = False
) -> str | HubFault:
    """Ask once, with a time limit. The client's own calls retry for minutes with no network.

    With `waits`, a rate limit is sat out.
    """
    from huggingface_hub import HfApi

    started = time.monotonic()
    if _timeouts and started - _timeouts[-1][0] < _OUTAGE_SECONDS:
        return _timeouts[-1][1]  # behind a silent firewall, 17 tasks wait only once
    info = HfApi().dataset_info if kind == "dataset" else HfApi().model_info
    ask: Callable[[], Any] = partial(
        info, repo, revision=revision, timeout=PROBE_SECONDS, expand=["sha"]
    )
    try:
        return str((_within_rate_limit(ask) if waits else ask()).sha)
    except Exception as error:
        if time.monotonic() - started >= PROBE_SECONDS:
            _timeouts.append((time.monotonic(), _fault(error, repo)))
        return _fault(error, repo)


def hub_fault(repo: str, kind: RepoType, revision: str | None = None) -> HubFault | None:
    found = hub_commit(repo, kind, revision)
    return found if isinstance(found, HubFault) else None


def _remedy(fault: HubFault) -> str:
    others = "" if fault.is_rate_limit else ", or give a mirror with --data-root"
    return f"Run the command again later, which goes on from here{others}."


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    """Report a failed call to the Hub as an unreachable source. A full disk stays what it is."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        fault = _fault(error, repo)
        raise UnreachableError(
            f"Cannot download from {repo}: {fault.reason}. {_remedy(fault)}"
        ) from error


def dataset_commit(repo: str, revision: str | None, *, is_task: bool = False) -> str:
    found = hub_commit(repo, "dataset", revision, waits=True)
    if isinstance(found, str):
        return found
    mirror = (
        f"Give a mirror with --data-root (see `prepkit fetch`){', or use --synthetic' * is_task}."
    )
    remedy = _remedy(found) if found.is_rate_limit else mirror
    raise UnreachableError(f"Cannot get the dataset {repo}: {found.reason}. {remedy}")


class Entry(Struct, frozen=True):
    """A file of a repository."""

    path: str
    size: int
    content: str  # its SHA-256 if it is a large file, or else its hash in git


def list_dataset(repo: str, revision: str, folder: str = "") -> list[Entry]:
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    def ask() -> list[Entry]:
        tree = HfApi().list_repo_tree(
            repo, folder or None, recursive=True, revision=revision, repo_type="dataset"
        )
        return [
            Entry(file.path, file.size, file.lfs.sha256 if file.lfs else file.blob_id)
            for file in tree
            if isinstance(file, RepoFile)
        ]

    with hub_errors(repo):
        return _within_rate_limit(ask)


def read_file(
    repo: str, kind: RepoType, revision: str | None, name: str, span: tuple[int, int] | None = None
) -> bytes:
    """Return a file's bytes, or those from span[0] up to span[1].

    HfFileSystem would spend an API call in each process to find the repository, and the Hub
    allows far fewer of those than downloads. hf_hub_download would take a file lock.
    """
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        build_hf_headers,
        hf_raise_for_status,
        http_backoff,
    )

    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if span:
        headers["Range"] = f"bytes={span[0]}-{span[1] - 1}"
    url = hf_hub_url(repo, name, repo_type=kind, revision=revision)
    with hub_errors(repo):
        response = http_backoff(
            "GET", url, headers=headers, timeout=_READ_SECONDS, follow_redirects=True
        )
        hf_raise_for_status(response)
        if span is None:
            return response.content
        data = response.content if response.status_code == 206 else response.content[slice(*span)]
        if len(data) != span[1] - span[0]:
            raise EOFError
        return data


def mirrored_model(mirror: Path, repo: str) -> Path:
    return mirror / "models" / repo


def private_caches(folder: Path) -> dict[str, str]:
    """The environment that moves every Hugging Face cache. Each variable beats HF_HOME."""
    places = {
        "hub": ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"),
        "datasets": ("HF_DATASETS_CACHE",),
        "datasets/downloads": ("HF_DATASETS_DOWNLOADED_DATASETS_PATH",),
        "datasets/extracted": ("HF_DATASETS_EXTRACTED_DATASETS_PATH",),
        "modules": ("HF_MODULES_CACHE",),
        "xet": ("HF_XET_CACHE",),
        "assets": ("HF_ASSETS_CACHE", "HUGGINGFACE_ASSETS_CACHE"),
    }
    return {name: str(folder / place) for place, names in places.items() for name in names}
