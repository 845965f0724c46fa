"""The staging process: the one place where AutoTokenizer meets a user's tokenizer.

It is a process of its own so that it can go without torch. It reads StagingRequests on standard
input, and commits a folder for each tokenizer.
"""

import gc
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import msgspec
from msgspec.structs import replace

from prepkit.errors import InputError, PrepkitError, explain, is_out_of_memory, suggest
from prepkit.store.digest import sizes_in
from prepkit.store.hub import HubFault, hub_commit
from prepkit.tokenize import derive
from prepkit.tokenize.aliases import ALIASES, TokenizerChanges
from prepkit.tokenize.changes import apply_changes, lacks_target_language
from prepkit.tokenize.engines import EngineError
from prepkit.tokenize.facts import ModelConfig, read_facts
from prepkit.tokenize.library import Pipeline, has_suspect_pattern, whole_pipeline
from prepkit.tokenize.references import Transformers, hide_torch, load_reference
from prepkit.tokenize.staged import (
    BACKEND_FILE,
    FACTS_FILE,
    SAVED_FOLDER,
    StagedTokenizer,
    commit_complete,
    read_staged,
)
from prepkit.tokenize.staging import StagingRequest, process_count, reporting_errors
from prepkit.tokenize.trial import TrialCases

T = TypeVar("T")

# Where mistral-common is installed, transformers would prefer a backend that has no pipeline.
_LOADING = {"trust_remote_code": False, "mistral_format": False}
_MISTRAL_MODELS = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")


def _load(name: str, origin: str, hub_options: dict[str, Any], fault: HubFault | None) -> Any:
    """Load a tokenizer through AutoTokenizer. `fault` is why the Hub gave no commit, if so."""
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(origin, **_LOADING, **hub_options)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if fault is None:
            raise InputError(f"Cannot load the tokenizer {name}: {error}") from error
        looks_like_hub_name = "/" in name or "-" in name
        if fault.answered or not looks_like_hub_name:
            raise InputError(
                f"Unknown tokenizer {name!r}: it is no alias or folder, and {fault.reason}. "
                f"{suggest(name, ALIASES)} A folder goes as --models NAME=FOLDER."
            ) from error
        raise InputError(
            f"Cannot get the tokenizer {name}: {fault.reason}. Name a folder "
            "(--models NAME=FOLDER), or a mirror from `prepkit fetch` (--data-root)."
        ) from error


def _model_config(origin: str, hub_options: dict[str, Any]) -> ModelConfig:
    """Return the config.json beside a tokenizer, or an empty dict if there is none."""
    from transformers.utils import cached_file

    try:
        path = Path(cached_file(origin, "config.json", **hub_options) or "")
        text = path.read_text(encoding="utf-8")
    except OSError:
        return {}
    config: ModelConfig = json.loads(text or "{}")
    return config


def _with_true_mistral_ids(
    tokenizer: Any, origin: str, config: ModelConfig, hub_options: dict[str, Any]
) -> Any:
    """Load a Mistral tokenizer again with the pattern that its model was trained with.

    Many were published with a wrong one, which transformers notices and only warns of. It also
    suspects other models' tokenizers, which the fix would break.
    """
    from transformers import AutoTokenizer

    if not (has_suspect_pattern(tokenizer) and config.get("model_type") in _MISTRAL_MODELS):
        return tokenizer
    return AutoTokenizer.from_pretrained(origin, fix_mistral_regex=True, **_LOADING, **hub_options)


@contextmanager
def _in_subprocess(work: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Start some work in a forked process, and yield the call that waits for its result."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def send_result() -> None:
        with suppress(Exception):
            sender.send(work())

    child = multiprocessing.get_context("fork").Process(target=send_result)
    child.start()
    sender.close()

    def result() -> T:
        try:
            return cast(T, receiver.recv())
        except EOFError:  # it failed, so do the work here, where its error can be raised
            return work()

    try:
        yield result
    finally:
        child.kill()
        child.join()


class _Shortcuts(NamedTuple):
    """What a job may do in place of calling AutoTokenizer on whole texts."""

    pipeline_is_exact: bool  # the Rust pipeline gives the same ids without transformers
    split_points: list[str]
    why_no_engine: str = ""  # empty if an engine is worth a trial


def _try_shortcuts(tokenizer: Any, backend: str | None, cases: TrialCases) -> _Shortcuts:
    """Try a tokenizer's pipeline and split points. `backend` is the pipeline's JSON, if any."""
    if backend and cases.first_difference(Pipeline(backend.encode()).encode):
        return _Shortcuts(False, [], f"{type(tokenizer).__name__} changes text in Python")
    pipeline_is_exact = backend is not None
    try:
        if backend:
            spec = msgspec.json.decode(backend)
            untried = derive.split_points_of(spec)
            space_taking = [token["content"] for token in spec["added_tokens"] if token["rstrip"]]
        else:
            untried = derive.split_points_of_python(tokenizer)
            space_taking = list(tokenizer.get_added_vocab())
    except EngineError as error:
        return _Shortcuts(pipeline_is_exact, [], str(error))
    cases.add_boundary_cases()
    split_points = [point for point in untried if cases.allows_split(point, space_taking)]
    return _Shortcuts(pipeline_is_exact, split_points)


def _save_as_reference(staged: StagedTokenizer, tokenizer: Any, cases: TrialCases) -> None:
    """Save a tokenizer for jobs to load through transformers, and check that they can."""
    tokenizer.save_pretrained(staged.folder)
    wrong_case = cases.first_difference(load_reference(staged).encode)
    if wrong_case:
        raise InputError(
            f"The tokenizer {staged.info.name} gives other ids after save_pretrained (on the "
            f"hard string {wrong_case}), so a job could not reproduce it."
        )


def _added_ids(tokenizer: Any, changes: TokenizerChanges) -> list[int]:
    """Return the ids of the tokens that flags name."""
    tokens = filter(None, (*changes.add_tokens, changes.eos_token, changes.pad_token))
    return sorted(set(tokenizer.convert_tokens_to_ids(list(tokens))))


def _resolve(request: StagingRequest, folder: Path, downloads: Path) -> StagedTokenizer:
    """Load a tokenizer, write what jobs need of it into `folder`, and return its facts."""
    name = request.name
    origin = request.origin
    commit = None if Path(origin).is_absolute() else hub_commit(origin, "model")
    fault = commit if isinstance(commit, HubFault) else None
    # The Hub's client locks its cache with flock, which can hang on a home folder. So downloads
    # go to local disk, and the user's cache is only read, when the Hub is out of reach.
    hub_options: dict[str, Any] = {"local_files_only": True} if fault else {"cache_dir": downloads}
    tokenizer = _load(name, origin, hub_options, fault)
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise InputError(
            f"The tokenizer {name} has no vocabulary: {origin} lacks its tokenizer.json, vocab "
            "or tokenizer.model file. Save it there with save_pretrained."
        )
    config = _model_config(origin, hub_options)
    tokenizer = _with_true_mistral_ids(tokenizer, origin, config, hub_options)
    # One that was saved with no target language has the library's default as its source's.
    has_default_source_language = (
        lacks_target_language(tokenizer) and not request.changes.source_lang
    )
    apply_changes(tokenizer, name, request.changes)

    backend = whole_pipeline(tokenizer) if tokenizer.is_fast else None
    cases = TrialCases(Transformers(tokenizer), tokenizer.get_added_vocab())
    # Both halves take about a second for a large vocabulary, so they run side by side.
    with _in_subprocess(lambda: _try_shortcuts(tokenizer, backend, cases)) as tried_shortcuts:
        tokenizer.save_pretrained(folder / SAVED_FOLDER)
        staged = read_facts(name, tokenizer, backend, cases, config, folder)
        shortcuts = tried_shortcuts()
    if backend and shortcuts.pipeline_is_exact:
        staged.file(BACKEND_FILE).write_text(backend, encoding="utf-8")
        staged = replace(staged, reference="tokenizers")
    else:
        _save_as_reference(staged, tokenizer, cases)
    return replace(
        staged,
        info=replace(staged.info, added_ids=_added_ids(tokenizer, request.changes)),
        cuts=shortcuts.split_points,
        why_engine=shortcuts.why_no_engine,
        revision=commit if isinstance(commit, str) else None,
        has_default_source_language=has_default_source_language,
    )


def _stage(request: StagingRequest) -> None:
    try:
        with tempfile.TemporaryDirectory(prefix="prepkit-") as scratch:
            folder = Path(scratch, "staged")
            folder.mkdir()
            staged = _resolve(request, folder, downloads=Path(scratch, "hub"))
            staged = replace(staged, folder="", sizes=sizes_in(folder))
            (folder / FACTS_FILE).write_bytes(msgspec.json.encode(staged))
            commit_complete(folder, Path(request.target), read_staged)
    except Exception as error:
        if isinstance(error, PrepkitError) or is_out_of_memory(error):
            raise
        raise InputError(f"Cannot stage {request.name}: {explain(error)}") from None


def _stage_in_parallel(requests: list[StagingRequest]) -> None:
    """Stage every tokenizer that can be staged, and then raise the first error."""
    from transformers import AutoTokenizer  # noqa: F401  once, for all the workers

    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(process_count(len(requests)), fork) as pool:
        futures = [pool.submit(_stage, request) for request in requests]
    try:
        for future in futures:
            future.result()
    except BrokenProcessPool:  # a worker was killed, so go on with the memory of one
        for request in requests:
            if read_staged(Path(request.target)) is None:
                _stage(request)


def main() -> None:
    gc.disable()  # this process is brief, and a vocabulary is a million objects to look through
    hide_torch()
    requests = msgspec.json.decode(sys.stdin.buffer.read(), type=list[StagingRequest])
    with reporting_errors():
        if len(requests) == 1:
            _stage(requests[0])
        else:
            _stage_in_parallel(requests)
    os._exit(0)  # freeing the vocabularies would take half a second


if __name__ == "__main__":
    main()
