"""The staging process: the one place where AutoTokenizer meets a user's tokenizer.

It is a process of its own so that it can go without torch. It reads Requests on standard input
and commits a folder for each tokenizer.
"""

import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from prepkit.errors import InputError, PrepkitError, explain, suggest
from prepkit.store.digest import sizes_in
from prepkit.store.hub import HubFault, hub_commit
from prepkit.tokenize.aliases import ALIASES, Changes
from prepkit.tokenize.changes import apply_changes, languages_of
from prepkit.tokenize.facts import read_facts
from prepkit.tokenize.library import has_suspect_pattern, whole_pipeline
from prepkit.tokenize.references import Transformers, hide_torch
from prepkit.tokenize.staged import (
    FACTS_FILE,
    SAVED_FOLDER,
    StagedTokenizer,
    commit_staged,
)
from prepkit.tokenize.staging import REFUSED, Request
from prepkit.tokenize.trial import EngineTest, Facts

_MAX_BATCH_SIZE = 4  # this is a head node, and each may take a gigabyte
# Where mistral-common is installed, transformers would prefer a backend that has no pipeline.
_LOADING = {"trust_remote_code": False, "mistral_format": False}
_MISTRAL_MODELS = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")


def _load(name: str, origin: str, scratch: Path, fault: HubFault | None) -> tuple[Any, Facts]:
    """The tokenizer, and the options that find its other files."""
    from transformers import AutoTokenizer

    # The Hub's client locks its cache with flock, which can hang on a home folder. So downloads
    # go to local disk, and the user's cache is only read, when the Hub is out of reach.
    options: dict[str, Any] = {"local_files_only": True} if fault else {"cache_dir": scratch}
    try:
        return AutoTokenizer.from_pretrained(origin, **_LOADING, **options), options
    except Exception as error:
        if fault is None:
            raise InputError(f"Cannot load the tokenizer {name}: {error}") from error
        if fault.answered or ("/" not in name and "-" not in name):
            raise InputError(
                f"Unknown tokenizer {name!r}: it is no alias or folder, and {fault.reason}. "
                f"{suggest(name, ALIASES)} A folder goes as --models NAME=FOLDER."
            ) from error
        raise InputError(
            f"Cannot get the tokenizer {name}: {fault.reason}. Name a folder "
            "(--models NAME=FOLDER), or a mirror from `prepkit fetch` (--data-root)."
        ) from error


def _companion(origin: str, file: str, options: dict[str, Any]) -> str | None:
    from transformers.utils import cached_file

    try:
        return Path(cached_file(origin, file, **options) or "").read_text(encoding="utf-8")
    except OSError:
        return None


def _with_true_mistral_ids(tokenizer: Any, origin: str, config: Facts, options: Facts) -> Any:
    """Load a Mistral tokenizer again with the pattern that its model was trained with.

    Many were published with a wrong one, which transformers notices and only warns of. It also
    suspects other models' tokenizers, which the fix would break.
    """
    from transformers import AutoTokenizer

    if not (has_suspect_pattern(tokenizer) and config.get("model_type") in _MISTRAL_MODELS):
        return tokenizer
    return AutoTokenizer.from_pretrained(origin, fix_mistral_regex=True, **_LOADING, **options)


@contextmanager
def _in_subprocess(work: Callable[[], Facts]) -> Iterator[Callable[[], Facts]]:
    """Do some work in a forked process. It yields the call that waits for the result."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(work()))
    child.start()
    theirs.close()

    def result() -> Facts:
        try:
            return dict(ours.recv())
        except EOFError:
            return {"why_engine": "its engine crashed in the trial"}

    try:
        yield result
    finally:
        child.kill()
        child.join()


def resolve(
    name: str, origin: str, folder: Path, scratch: Path, changes: Changes
) -> StagedTokenizer:
    commit = None if Path(origin).is_absolute() else hub_commit(origin, "model")
    fault, revision = (commit, None) if isinstance(commit, HubFault) else (None, commit)
    tokenizer, options = _load(name, origin, scratch, fault)
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise InputError(
            f"The tokenizer {name} has no vocabulary: {origin} lacks its tokenizer.json, vocab "
            "or tokenizer.model file. Save it there with save_pretrained."
        )
    config = json.loads(_companion(origin, "config.json", options) or "{}")
    tokenizer = _with_true_mistral_ids(tokenizer, origin, config, options)
    saved_languages = languages_of(tokenizer)
    apply_changes(tokenizer, name, changes)
    backend = whole_pipeline(tokenizer) if tokenizer.is_fast else None
    trial = EngineTest(Transformers(tokenizer), tokenizer.get_added_vocab())
    # Loading an engine takes as long as all the rest.
    with _in_subprocess(lambda: trial.choose_engine(folder, backend, tokenizer)) as chosen:
        tokenizer.save_pretrained(folder / SAVED_FOLDER)
        staged = read_facts(name, tokenizer, backend, trial, config, folder)

        staged, engine = trial.choose_reference(staged, tokenizer, backend), chosen()
    if backend and staged.reference != "tokenizers":
        engine = {"why_engine": f"{type(tokenizer).__name__} changes text in Python"}
    named = filter(None, (*changes.add_tokens, changes.eos_token, changes.pad_token))
    added_ids = sorted(set(tokenizer.convert_tokens_to_ids(list(named))))
    staged = replace(staged, info=replace(staged.info, added_ids=added_ids))
    # One that was saved with no target language has the library's default as its source's.
    is_default = bool(saved_languages and not saved_languages[1] and not changes.source_lang)
    return replace(staged, revision=revision, has_default_source_language=is_default, **engine)


def _stage(request: Request) -> str | None:
    """What went wrong, if anything."""
    try:
        with tempfile.TemporaryDirectory(prefix="prepkit-") as scratch:
            folder, hub = Path(scratch, "staged"), Path(scratch, "hub")
            folder.mkdir()
            staged = resolve(request.name, request.origin, folder, hub, request.changes)
            staged = replace(staged, folder="", sizes=sizes_in(folder))
            (folder / FACTS_FILE).write_bytes(msgspec.json.encode(staged))
            commit_staged(folder, Path(request.target))
    except Exception as error:
        context = "" if isinstance(error, PrepkitError) else f"Cannot stage {request.name}: "
        return context + explain(error)
    return None


def main() -> None:
    hide_torch()
    requests = msgspec.json.decode(sys.stdin.buffer.read(), type=list[Request])
    if len(requests) == 1:
        faults = [_stage(requests[0])]
    else:
        from transformers import AutoTokenizer  # noqa: F401  once, for all the workers

        workers = min(len(requests), len(os.sched_getaffinity(0)), _MAX_BATCH_SIZE)
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
            faults = list(pool.map(_stage, requests))
    for fault in filter(None, faults):
        print(json.dumps(fault), flush=True)
        break
    os._exit(REFUSED if any(faults) else 0)  # freeing the vocabularies would take half a second


if __name__ == "__main__":
    main()
