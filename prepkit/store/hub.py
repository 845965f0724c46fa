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
_OUTAGE_SECONDS = 30  # after a time-out, the Hub is not asked again for this long
_READ_SECONDS = 60
_WINDOW_SECONDS = 300  # of the Hub's rate limits
_RATE_LIMIT_REASON = (
    "the Hub's rate limit is reached (429). It allows 500 API calls and 3,000 downloads in five "
    "minutes, and more to those who set HF_TOKEN"
)


class HubFault(NamedTuple):
    """Why a call to the Hub failed."""

    reason: str
    answered: bool  # whether the refusal is final, as against an outage or a rate limit
    is_rate_limit: bool = False


_timeouts: list[tuple[float, HubFault]] = []  # each with the time at which it happened


def _http_status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _fault(error: Exception, repo: str) -> HubFault:
    """Put an error of the Hub's client into words for the user."""
    from huggingface_hub import get_token
    from huggingface_hub.errors import HFValidationError

    if isinstance(error, HFValidationError):
        return HubFault("it is not a valid Hub name", answered=True)
    status = _http_status(error)
    if status == 429:
        return HubFault(_RATE_LIMIT_REASON, answered=False, is_rate_limit=True)
    if status:
        remedy = ""
        if status == 403 and get_token():
            remedy = "; if it is gated, accept its terms on the Hub as the user of your token"
        elif status in (401, 403):
            remedy = "; if it is private or gated, set HF_TOKEN"
        return HubFault(f"the Hub answered {status} for {repo}{remedy}", answered=status < 500)
    # Give only the error's type, as its text may hold a proxy's password.
    return HubFault(f"the Hub cannot be reached ({type(error).__name__})", answered=False)


def _requested_wait(error: Any) -> float:
    """Return the seconds that a 429 response tells its client to wait, or 0 if it does not say."""
    headers = error.response.headers
    header = headers.get("Retry-After") or headers.get("RateLimit", "")
    match = re.search(r"(?:^|;t=)(\d+)", header)
    return min(int(match[1]), _WINDOW_SECONDS) if match else 0


def _within_rate_limit(call: Callable[[], T]) -> T:
    """Make an API call, and wait out a rate limit. The client does that only for downloads."""
    for delay in RETRY_DELAYS:
        try:
            return call()
        except Exception as error:
            if _http_status(error) != 429:
                raise
            wait = _requested_wait(error) or delay
            log.warning("Waiting %g s: %s.", wait, _RATE_LIMIT_REASON)
            time.sleep(wait)
    return call()


def hub_commit(
    repo: str, kind: RepoType, revision: str | None = None, *, waits: bool = False
) -> str | HubFault:
    """Return the commit that a repository's revision stands for, or why the Hub did not say.

    It asks once, with a time limit, as the client's own calls retry for minutes with no network.
    With `waits`, it waits out a rate limit.
    """
    from huggingface_hub import HfApi

    started = time.monotonic()
    if _timeouts and started - _timeouts[-1][0] < _OUTAGE_SECONDS:
        return _timeouts[-1][1]  # so that behind a silent firewall, only the first task waits
    repo_info = HfApi().dataset_info if kind == "dataset" else HfApi().model_info
    get_info: Callable[[], Any] = partial(
        repo_info, repo, revision=revision, timeout=PROBE_SECONDS, expand=["sha"]
    )
    try:
        info = _within_rate_limit(get_info) if waits else get_info()
        return str(info.sha)
    except Exception as error:
        if time.monotonic() - started >= PROBE_SECONDS:
            _timeouts.append((time.monotonic(), _fault(error, repo)))
        return _fault(error, repo)


def hub_fault(repo: str, kind: RepoType, revision: str | None = None) -> HubFault | None:
    """Return why a repository cannot be reached, or None if it can."""
    answer = hub_commit(repo, kind, revision)
    return answer if isinstance(answer, HubFault) else None


def _remedy(fault: HubFault) -> str:
    alternative = "" if fault.is_rate_limit else ", or give a mirror with --data-root"
    return f"Run the command again later, which goes on from here{alternative}."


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
    """Return the commit that a dataset's revision stands for, or raise UnreachableError."""
    answer = hub_commit(repo, "dataset", revision, waits=True)
    if isinstance(answer, str):
        return answer
    if answer.is_rate_limit:
        remedy = _remedy(answer)
    elif is_task:
        remedy = "Give a mirror with --data-root (see `prepkit fetch`), or use --synthetic."
    else:
        remedy = "Give a mirror with --data-root (see `prepkit fetch`)."
    raise UnreachableError(f"Cannot get the dataset {repo}: {answer.reason}. {remedy}")


class RepoEntry(Struct, frozen=True):
    """A file of a repository."""

    path: str
    size: int
    content: str  # its SHA-256 if it is a large file, or else its hash in git


def list_dataset(repo: str, revision: str, folder: str = "") -> list[RepoEntry]:
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    def list_files() -> list[RepoEntry]:
        tree = HfApi().list_repo_tree(
            repo, folder or None, recursive=True, revision=revision, repo_type="dataset"
        )
        return [
            RepoEntry(file.path, file.size, file.lfs.sha256 if file.lfs else file.blob_id)
            for file in tree
            if isinstance(file, RepoFile)
        ]

    with hub_errors(repo):
        return _within_rate_limit(list_files)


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
        start, stop = span
        data = response.content
        if response.status_code != 206:  # the server ignored the range, and sent the whole file
            data = data[start:stop]
        if len(data) != stop - start:
            raise EOFError
        return data


def mirrored_model(mirror: Path, repo: str) -> Path:
    return mirror / "models" / repo


def private_caches(folder: Path) -> dict[str, str]:
    """Return the variables that move every Hugging Face cache to `folder`. Each beats HF_HOME."""
    variables_by_subfolder = {
        "hub": ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"),
        "datasets": ("HF_DATASETS_CACHE",),
        "datasets/downloads": ("HF_DATASETS_DOWNLOADED_DATASETS_PATH",),
        "datasets/extracted": ("HF_DATASETS_EXTRACTED_DATASETS_PATH",),
        "modules": ("HF_MODULES_CACHE",),
        "xet": ("HF_XET_CACHE",),
        "assets": ("HF_ASSETS_CACHE", "HUGGINGFACE_ASSETS_CACHE"),
    }
    return {
        variable: str(folder / subfolder)
        for subfolder, variables in variables_by_subfolder.items()
        for variable in variables
    }
