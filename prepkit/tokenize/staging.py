"""Staging: each tokenizer is resolved once for a user, on the head node.

Jobs read a copy in the save folder, as they may not see the user's home.
"""

import json
import logging
import os
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import msgspec
from msgspec import Struct

from prepkit.errors import InputError, PrepkitError
from prepkit.starting import python_running
from prepkit.store.commit import discard
from prepkit.store.digest import digest
from prepkit.store.hub import hub_commit, mirrored_model
from prepkit.store.manifest import Manifest
from prepkit.store.paths import OutputDir, SaveDir, users_cache
from prepkit.store.waiting import still_working
from prepkit.tokenize.aliases import Changes, Model, parse_model, stand_in
from prepkit.tokenize.engines import ENVIRONMENT
from prepkit.tokenize.staged import StagedTokenizer, commit_staged, read_staged

log = logging.getLogger("prepkit")

STAGING_VERSION = 5  # raise it with any change to a guard, an engine's file or StagedTokenizer
REFUSED = 2
_PACKAGES = ("transformers", "tokenizers", "fastokens", "tokie", "gigatoken")


class Request(Struct, frozen=True):
    name: str
    origin: str
    target: str
    changes: Changes


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _request(model: Model, save_dir: SaveDir, mirror: Path | None) -> Request:
    origin = model.name
    if mirror and not model.is_folder and mirrored_model(mirror, origin).is_dir():
        origin = str(mirrored_model(mirror, origin))
    files = sorted(Path(origin).iterdir()) if Path(origin).is_absolute() else []
    stats = [(file.name, file.stat()) for file in files if file.is_file()]
    stamps = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
    packages = list(map(_installed, _PACKAGES))

    key = digest(STAGING_VERSION, model.name, origin, stamps, packages, model.changes)
    return Request(model.name, origin, str(save_dir.tokenizers / key[:32]), model.changes)


def _in_users_cache(request: Request) -> Path:
    return users_cache() / "tokenizers" / Path(request.target).name


def _usable(request: Request) -> StagedTokenizer | None:
    return read_staged(Path(request.target))


def _from_users_cache(request: Request) -> StagedTokenizer | None:
    """A save folder's first use of a Hub name takes the newest commit, if the Hub answers."""
    if not (kept := read_staged(_in_users_cache(request))):
        return None
    if not Path(request.origin).is_absolute():
        newest = hub_commit(request.origin, "model")
        if isinstance(newest, str) and newest != kept.revision:
            return None
    with suppress(FileNotFoundError):  # another run is replacing it
        commit_staged(Path(kept.folder), Path(request.target))
    return _usable(request)


def _keep_for_user(request: Request) -> None:
    with suppress(OSError):  # a home that is full, read-only or absent costs only time
        discard(target := _in_users_cache(request))
        commit_staged(Path(request.target), target)


def _resolve(requests: list[Request]) -> None:
    log.info("Staging %s", ", ".join(dict.fromkeys(request.name for request in requests)))
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error"}
    with still_working("staging"):
        result = subprocess.run(
            python_running("prepkit.tokenize.resolve"),
            input=msgspec.json.encode(requests),
            stdout=subprocess.PIPE,
            env=os.environ | ENVIRONMENT | quiet,
            check=False,
        )
    if result.returncode == REFUSED:
        raise InputError(json.loads(result.stdout.splitlines()[-1]))
    if result.returncode:
        raise PrepkitError(f"Staging the tokenizers ended with status {result.returncode}.")


def stage_tokenizers(
    models: Iterable[Model], save_dir: SaveDir, mirror: Path | None
) -> dict[str, StagedTokenizer]:
    """The staged tokenizers by their models' keys. One that is there costs no network call."""
    requests = {model.key: _request(model, save_dir, mirror) for model in models}
    staged = {key: _usable(r) or _from_users_cache(r) for key, r in requests.items()}
    if missing := [key for key in staged if not staged[key]]:
        _resolve([requests[key] for key in missing])
        for key in missing:
            staged[key] = _usable(requests[key])
            if not save_dir.scratch:
                _keep_for_user(requests[key])
    if lost := [requests[key].name for key in staged if not staged[key]]:
        raise PrepkitError(f"{lost[0]} lost a file as it was staged. Run the same command again.")
    return {key: found for key, found in staged.items() if found}


def staged_for(
    output: OutputDir, manifest: Manifest, named: str | None, into: SaveDir
) -> StagedTokenizer:
    """An output's tokenizer: the one staged beside it, or else the one of that name."""
    ours = manifest.tokenizer
    made_up = stand_in(Model(manifest.model, ours.name))
    if made_up and made_up.info.digest == ours.digest:
        return made_up
    for root in output.root.parents[:2]:
        for staged in map(read_staged, SaveDir(root).tokenizers.glob("[!.]*")):
            if staged and staged.info.digest == ours.digest:
                return staged
    model = parse_model(named or (str(output.tokenizer) if manifest.tokenizer_files else ours.name))
    (found,) = stage_tokenizers([model], into, None).values()
    if found.info.digest != ours.digest and found.info.vocabulary != ours.vocabulary:
        raise InputError(
            f"{found.info.name} is not the tokenizer that made {output.root}, or has changed since."
        )
    return found
