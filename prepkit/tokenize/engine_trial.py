"""The process that tries engines for a staged tokenizer, and keeps the first that passes.

It is a process of its own, as an engine may crash. `python -m` on this module reads the tokenizer
on standard input, and commits the result in the folder that its argument names.
"""

import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from prepkit.kernels.ragged import Ragged
from prepkit.store.digest import sizes_in
from prepkit.tokenize import derive
from prepkit.tokenize.derive import EngineCandidate
from prepkit.tokenize.engines import ENGINES, EngineError, engine_faults
from prepkit.tokenize.guard import GuardMatcher
from prepkit.tokenize.library import Spec
from prepkit.tokenize.references import Transformers, hide_torch, load_reference
from prepkit.tokenize.spelling import OffsetCalculator, OffsetRules, spelling_of
from prepkit.tokenize.staged import (
    BACKEND_FILE,
    ENGINE_FILE,
    SPELLING_FILE,
    TRIAL_FILE,
    StagedTokenizer,
    TrialResult,
    commit_complete,
    read_trial,
)
from prepkit.tokenize.staging import reporting_errors
from prepkit.tokenize.trial import TrialCases


def _require_pass(candidate: EngineCandidate, cases: TrialCases, folder: Path) -> None:
    """Write a candidate's file and load it. Raise EngineError unless it gets every case right."""
    path = folder / ENGINE_FILE
    path.write_bytes(msgspec.json.encode(candidate.spec))
    with engine_faults():
        engine = ENGINES[candidate.engine](path)
        wrong_case = cases.first_difference(
            lambda texts: engine(texts).rows(), GuardMatcher(candidate.guard)
        )
    if wrong_case:
        raise EngineError(f"{candidate.engine} differs on the hard string {wrong_case}")


def _first_to_pass(
    candidates: Iterable[EngineCandidate], cases: TrialCases, folder: Path
) -> EngineCandidate:
    """Return the first candidate that passes. If none does, raise the first one's error."""
    cases.add_boundary_cases()
    errors = []
    for candidate in candidates:
        try:
            _require_pass(candidate, cases, folder)
            return candidate
        except EngineError as error:
            errors.append(error)
    raise errors[0]


def _offset_rules(backend: Spec, cases: TrialCases, folder: Path) -> OffsetRules | None:
    """Write the table from which offsets are calculated, and say whether they come out exact."""
    spelling = spelling_of(backend)
    if spelling is None:
        return None
    rules, table = spelling
    np.save(folder / SPELLING_FILE, table)
    offsets, is_calculated = OffsetCalculator(rules, table).locate(
        cases.texts, Ragged.of(cases.expected_ids), exactly=True
    )
    is_exact = all(
        np.array_equal(offsets.row(index), cases.reference.locate(cases.texts[index])[1])
        for index in np.flatnonzero(is_calculated).tolist()
    )
    return replace(rules, is_exact=is_exact)


def _try_engines(staged: StagedTokenizer, folder: Path) -> TrialResult:
    reference = load_reference(staged)
    if isinstance(reference, Transformers):
        cases = TrialCases(reference, reference.tokenizer.get_added_vocab())
        passed = _first_to_pass([derive.from_python(reference.tokenizer)], cases, folder)
        pipeline = "word-level BPE"
        offset_rules = None
    else:
        backend = msgspec.json.decode(staged.file(BACKEND_FILE).read_bytes())
        cases = TrialCases(reference, [token["content"] for token in backend["added_tokens"]])
        passed = _first_to_pass(derive.from_backend(backend), cases, folder)
        pipeline = derive.describe(backend)
        offset_rules = _offset_rules(backend, cases, folder)
    return TrialResult(
        why=f"it takes {pipeline}, and passed the trial",
        engine=passed.engine,
        guard=passed.guard,
        offset_rules=offset_rules,
        sizes=sizes_in(folder),
    )


def _main(target: str) -> None:
    hide_torch()
    staged = msgspec.json.decode(sys.stdin.buffer.read(), type=StagedTokenizer)
    with reporting_errors(), tempfile.TemporaryDirectory(prefix="prepkit-") as scratch:
        folder = Path(scratch)
        staged.require_whole()
        try:
            result = _try_engines(staged, folder)
        except (OSError, MemoryError):  # these say nothing of the engine
            raise
        except Exception as error:
            (folder / ENGINE_FILE).unlink(missing_ok=True)
            result = TrialResult(why=str(error) if isinstance(error, EngineError) else repr(error))
        (folder / TRIAL_FILE).write_bytes(msgspec.json.encode(result))
        commit_complete(folder, Path(target), read_trial)
    os._exit(0)  # freeing the vocabularies would take half a second


if __name__ == "__main__":
    _main(*sys.argv[1:])
