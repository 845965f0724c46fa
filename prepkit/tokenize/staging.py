"""Staging: each tokenizer is resolved once for a user, on the head node.

Its engine is tried in a second step, which waits until some job has enough text to use one. Jobs
read copies in the save folder, as they may not see the user's home.
"""

import logging
import os
import signal
import subprocess
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import msgspec
from msgspec import Struct

from prepkit.errors import InputError, PrepkitError, explain, is_out_of_memory
from prepkit.starting import OUT_OF_MEMORY_STATUS, python_running
from prepkit.store.commit import discard
from prepkit.store.digest import digest
from prepkit.store.hub import hub_commit, mirrored_model
from prepkit.store.manifest import Manifest
from prepkit.store.paths import OutputDir, SaveDir, users_cache
from prepkit.store.waiting import still_working
from prepkit.tokenize.aliases import TokenizerChanges, TokenizerChoice, parse_model, stand_in
from prepkit.tokenize.engines import ENVIRONMENT
from prepkit.tokenize.staged import (
    StagedTokenizer,
    TrialResult,
    commit_complete,
    read_staged,
    read_trial,
)

log = logging.getLogger("prepkit")

STAGING_VERSION = 6  # raise it with any change to a guard, an engine's file or StagedTokenizer
_MAX_PROCESSES = 4  # this is a head node, and each may take a gigabyte
_PACKAGES = ("transformers", "tokenizers", "fastokens", "tokie", "gigatoken")


class StagingRequest(Struct, frozen=True):
    """A tokenizer for the staging process to load from `origin`, and to commit in `target`."""

    name: str
    origin: str
    target: str
    changes: TokenizerChanges


def process_count(tokenizers: int) -> int:
    """Return how many tokenizers may be staged or tried at once."""
    return max(min(tokenizers, len(os.sched_getaffinity(0)), _MAX_PROCESSES), 1)


@contextmanager
def reporting_errors() -> Iterator[None]:
    """End a staging or trial process on an error, in the way that `_raise_reported` reads."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            os._exit(OUT_OF_MEMORY_STATUS)
        print(msgspec.json.encode(explain(error)).decode(), flush=True)
        os._exit(InputError.exit_status)


def _raise_reported(process: subprocess.CompletedProcess[bytes]) -> None:
    """Raise the error with which a staging or trial process ended, if it is a known one."""
    if process.returncode == InputError.exit_status:
        raise InputError(msgspec.json.decode(process.stdout.splitlines()[-1]))
    if process.returncode in (OUT_OF_MEMORY_STATUS, -signal.SIGKILL):
        raise MemoryError("while it was loading a tokenizer")


def _run_module(module: str, *arguments: str, stdin: object) -> subprocess.CompletedProcess[bytes]:
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error"}
    return subprocess.run(
        [*python_running(module), *arguments],
        input=msgspec.json.encode(stdin),
        stdout=subprocess.PIPE,
        env=os.environ | ENVIRONMENT | quiet,
        check=False,
    )


def _package_versions() -> list[str | None]:
    def installed(package: str) -> str | None:
        try:
            return version(package)
        except PackageNotFoundError:
            return None

    return list(map(installed, _PACKAGES))


def _request(model: TokenizerChoice, save_dir: SaveDir, mirror: Path | None) -> StagingRequest:
    origin = model.name
    if mirror and not model.is_folder and mirrored_model(mirror, origin).is_dir():
        origin = str(mirrored_model(mirror, origin))
    files = sorted(Path(origin).iterdir()) if Path(origin).is_absolute() else []
    stats = [(file.name, file.stat()) for file in files if file.is_file()]
    stamps = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]

    key = digest(STAGING_VERSION, model.name, origin, stamps, _package_versions(), model.changes)
    return StagingRequest(model.name, origin, str(save_dir.tokenizers / key[:32]), model.changes)


def _in_users_cache(folder: Path) -> Path:
    return users_cache() / "tokenizers" / folder.name


def _copy_from_users_cache(target: Path, read: Callable[[Path], object]) -> None:
    with suppress(FileNotFoundError):  # another run is replacing it
        commit_complete(_in_users_cache(target), target, read)


def _copy_to_users_cache(folder: Path, read: Callable[[Path], object]) -> None:
    with suppress(OSError):  # a home that is full, read-only or absent costs only time
        discard(_in_users_cache(folder))
        commit_complete(folder, _in_users_cache(folder), read)


def _already_staged(request: StagingRequest) -> StagedTokenizer | None:
    """Return the tokenizer from the save folder, or else copy it there from the user's cache.

    A save folder's first use of a Hub name takes the newest commit, if the Hub answers.
    """
    target = Path(request.target)
    if staged := read_staged(target):
        return staged
    cached = read_staged(_in_users_cache(target))
    if cached is None:
        return None
    if not Path(request.origin).is_absolute():
        newest = hub_commit(request.origin, "model")
        if isinstance(newest, str) and newest != cached.revision:
            return None
    _copy_from_users_cache(target, read_staged)
    return read_staged(target)


def _resolve(requests: list[StagingRequest]) -> None:
    log.info("Staging %s", ", ".join(dict.fromkeys(request.name for request in requests)))
    with still_working("staging"):
        process = _run_module("prepkit.tokenize.resolve", stdin=requests)
    _raise_reported(process)
    if process.returncode == -signal.SIGABRT:  # as Rust does when it cannot allocate
        raise MemoryError("or so it seems, as loading a tokenizer was aborted")
    if process.returncode:
        raise PrepkitError(f"Staging the tokenizers ended with status {process.returncode}.")


def stage_tokenizers(
    models: Iterable[TokenizerChoice],
    save_dir: SaveDir,
    mirror: Path | None,
    *,
    tries_engines: bool = True,
) -> dict[str, StagedTokenizer]:
    """Return the staged tokenizers by their models' keys. One that is there costs no network call.

    Without `tries_engines` they have no engine, until they go through `with_engines`.
    """
    requests = {model.key: _request(model, save_dir, mirror) for model in models}
    existing = {key: _already_staged(request) for key, request in requests.items()}
    missing = [request for key, request in requests.items() if existing[key] is None]
    if missing:
        _resolve(missing)

    tokenizers = {}
    for key, request in requests.items():
        staged = existing[key] or read_staged(Path(request.target))
        if staged is None:
            raise PrepkitError(
                f"{request.name} lost a file as it was staged. Run the same command again."
            )
        if request in missing and not save_dir.scratch:
            _copy_to_users_cache(Path(request.target), read_staged)
        tokenizers[key] = staged
    return with_engines(tokenizers, save_dir) if tries_engines else tokenizers


def _with_engine(staged: StagedTokenizer, save_dir: SaveDir) -> StagedTokenizer:
    """Return a tokenizer with the result of its trial, which is held now unless one is stored."""
    key = digest(STAGING_VERSION, staged.info.digest, _package_versions())
    folder = save_dir.tokenizers / f"engine-{key[:32]}"
    if read_trial(folder) is None and read_trial(_in_users_cache(folder)):
        _copy_from_users_cache(folder, read_trial)
    if read_trial(folder) is None:
        log.info("Trying a fast engine for %s", staged.info.name)
        _raise_reported(_run_module("prepkit.tokenize.engine_trial", str(folder), stdin=staged))
        if read_trial(folder) and not save_dir.scratch:
            _copy_to_users_cache(folder, read_trial)
    result = read_trial(folder)
    if result is None:  # this is not stored, as the cause may be a passing lack of memory
        log.warning("The fast engine for %s crashed, so this run is slower.", staged.info.name)
        result = TrialResult(why="its engine crashed in the trial")
    return staged.after_trial(result, folder)


def with_engines(
    tokenizers: dict[str, StagedTokenizer], save_dir: SaveDir
) -> dict[str, StagedTokenizer]:
    """Return the same tokenizers, each with the engine that has passed its trial, if one has."""
    untried = {key: staged for key, staged in tokenizers.items() if staged.awaits_trial}
    if not untried:
        return tokenizers
    with still_working("trying engines"), ThreadPoolExecutor(process_count(len(untried))) as pool:
        tried = list(pool.map(lambda staged: _with_engine(staged, save_dir), untried.values()))
    return tokenizers | dict(zip(untried, tried, strict=True))


def staged_for(
    output: OutputDir, manifest: Manifest, name: str | None, save_dir: SaveDir
) -> StagedTokenizer:
    """Return the tokenizer that made an output, for decoding its ids.

    If none is staged beside the output, this stages one in `save_dir`: the one that `name` gives,
    or else the one that the output holds or names.
    """
    recorded = manifest.tokenizer
    made_up = stand_in(TokenizerChoice(manifest.model, recorded.name))
    if made_up and made_up.info.digest == recorded.digest:
        return made_up
    for root in output.root.parents[:2]:
        for staged in map(read_staged, SaveDir(root).tokenizers.glob("[!.]*")):
            if staged and staged.info.digest == recorded.digest:
                return staged
    default_name = str(output.tokenizer) if manifest.tokenizer_files else recorded.name
    model = parse_model(name or default_name)
    (staged,) = stage_tokenizers([model], save_dir, None, tries_engines=False).values()
    if staged.info.digest != recorded.digest and staged.info.vocabulary != recorded.vocabulary:
        raise InputError(
            f"{staged.info.name} is not the tokenizer that made {output.root}, or has changed "
            "since."
        )
    return staged
