"""A worker's tokenizer, and doing work again on the reference if its engine fails."""

import gc
import multiprocessing
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from prepkit.plan.plan import Plan
from prepkit.recipes.base import Recipe
from prepkit.store.manifest import NO_TOKENIZER
from prepkit.store.parts import PartCounts
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.engines import EngineError
from prepkit.tokenize.references import hide_torch

T = TypeVar("T")

MAX_LOADED = 1  # a large vocabulary takes hundreds of megabytes
# For less text than this, the reference is done before the engine would have loaded.
MIN_ENGINE_BYTES = 1 << 15
_LARGE_VOCABULARY = 1 << 16
_LARGE_VOCABULARY_FACTOR = 32  # its engine takes so many times as long to load
_GARBAGE_THRESHOLD = 100_000  # or Python would visit a batch's objects many times
MAX_THREADS = 4  # for the reference, in a job that is too small for engines

_loaded: dict[str, Encoder] = {}


class _NoEncoder:
    """Stands in for an encoder where a recipe needs no tokenizer. It only holds the counts."""

    name = "none"
    tally = PartCounts()

    class staged:
        info = NO_TOKENIZER

    def start_part(self, tally: PartCounts, **_: Any) -> None:
        self.tally = tally


def _encoder(plan: Plan, tokenizer: str) -> Encoder:
    """Return this process's encoder for one of a plan's tokenizers, and load it if need be."""
    staged = plan.tokenizers[tokenizer]
    if multiprocessing.parent_process():  # only a worker can do without torch for good
        hide_torch()
    key = f"{staged.folder} {staged.engine_folder} {tokenizer}"
    if key not in _loaded:
        if len(_loaded) >= MAX_LOADED:
            _loaded.clear()
        staged.require_whole()
        _loaded[key] = Encoder(staged)
    return _loaded[key]


def is_worth_an_engine(plan: Plan, tokenizer: str) -> bool:
    """Return whether a plan has enough text for a tokenizer to repay loading its engine.

    Finished parts count too, so that a resumed run chooses as the first one did.
    """
    # A text output names no tokenizer, but one of its steps may count tokens.
    outputs = [output for output in plan.outputs if output.tokenizer in (tokenizer, "")]
    min_bytes = MIN_ENGINE_BYTES
    if plan.tokenizers[tokenizer].info.vocab_size > _LARGE_VOCABULARY:
        min_bytes *= _LARGE_VOCABULARY_FACTOR
    return sum(output.weight for output in outputs) >= min_bytes


def is_too_small_for_engines(plan: Plan) -> bool:
    """Return whether a plan has tokenizers, and too little text for any of their engines."""
    if not plan.tokenizers:
        return False
    return not any(is_worth_an_engine(plan, tokenizer) for tokenizer in plan.tokenizers)


def with_encoder(
    work: Callable[[Encoder, list[str]], T], plan: Plan, tokenizer: str, recipe: Recipe, seed: str
) -> T:
    """Call `work` with an encoder and a list of warnings, and return its result.

    If the engine fails, `work` is called again on the reference, with a warning that says so.

    Args:
        tokenizer: A key of the plan's tokenizers, or "" for a recipe that needs none.
        seed: It chooses the texts on which the engine is checked against the reference.
    """
    encoder: Any = _encoder(plan, tokenizer) if tokenizer else _NoEncoder()
    start = partial(
        encoder.start_part,
        seed=seed,
        as_text=recipe.splits_special_tokens,
        live_tokens=recipe.live_tokens or (),
    )
    usual_thresholds = gc.get_threshold()
    gc.set_threshold(_GARBAGE_THRESHOLD)
    try:
        start(PartCounts(), use_engine=bool(tokenizer) and is_worth_an_engine(plan, tokenizer))
        return work(encoder, [])
    except EngineError as error:
        why = f"A part was rebuilt on the reference, because {encoder.name} failed: {error}."
        start(PartCounts(), use_engine=False)
        return work(encoder, [why])
    finally:
        gc.set_threshold(*usual_thresholds)
