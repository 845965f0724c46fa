"""--dedup prompt: of the chats that ask the same, the first stays, whatever their answers are."""

from typing import Any, ClassVar, Self

import numpy as np

from prepkit.errors import InputError, RecordError
from prepkit.kernels.columns import Array
from prepkit.kernels.minhash import SignedPart, signature_type, signatures_of
from prepkit.sources.parts import DocumentPart
from prepkit.sources.records import Fields
from prepkit.steps.base import Measure, MeasureBatch, Options, Role
from prepkit.steps.context import StepContext
from prepkit.steps.duplicate_search import RESULT
from prepkit.steps.duplicates import PROMPT, CopySearch, dedup_modes, key_columns
from prepkit.steps.holdout_keys import folded

SAME_PROMPT = "same_prompt"
PROMPT_SIGNATURE = "prompt_signature"


def _prompt_of(parts: list[DocumentPart]) -> list[SignedPart]:
    """Return what a model is told: the system message, the tools and every turn of the user."""
    settings = dict.fromkeys(
        folded(part.text)
        for part in parts
        if part.role.endswith((" system", " developer"))
        or (part.role == "tools" and part.kind == "exact")
    )
    turns = [folded(part.text) for part in parts if part.kind == "link" and part.ties == "prompt"]
    return [
        *(("setting", text, False) for text in settings if text),
        *(("turn", text, False) for text in turns),
    ]


def _lacks_prompt(fields: Fields, context: StepContext) -> bool:
    """Return whether a record is sound, and yet has no prompt."""
    try:
        parts = context.parts_of(fields)
    except RecordError:  # it is reported when it is read
        return False
    return bool(parts) and not _prompt_of(parts)


class PromptSignature(Measure, frozen=True, kw_only=True, tag=PROMPT_SIGNATURE):
    """Hashes each chat's prompt, without its case and spacing. It drops nothing."""

    megabytes_per_second: ClassVar = 15

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        if PROMPT not in dedup_modes(options):
            return None
        if any(_lacks_prompt(fields, context) for fields in context.sample):
            raise InputError(
                "--dedup prompt goes with the recipes sft, dpo, kto, reward and grpo, and "
                f"{context.dataset} uses another recipe. Give it --dedup exact or near."
            )
        return cls()

    def for_split(self, split: str, role: Role) -> None:
        return None

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([(PROMPT_SIGNATURE, f"V{signature_type(has_minhash=False).itemsize}")])

    def measure(self, batch: MeasureBatch) -> Array:
        return signatures_of(list(map(_prompt_of, batch.parts)), has_minhash=False).view(
            self.columns
        )


class SamePrompts(CopySearch, frozen=True, kw_only=True, tag="same_prompts"):
    """Drops the chats whose prompt an earlier chat has."""

    rules: ClassVar = {SAME_PROMPT: SAME_PROMPT}
    signature_column: ClassVar = PROMPT_SIGNATURE

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        compared = [other for other in context.job_options if PROMPT in dedup_modes(other)]
        if options not in compared:
            return None
        is_ordered = any("prefer" in other for other in compared)
        return cls(mode="exact", similarity=None, is_ordered=is_ordered, keys=key_columns(options))

    def for_split(self, split: str, role: Role) -> Self | None:
        return None if role == "earlier" else super().for_split(split, role)

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([(f"prompt_{name}", kind) for name, kind in RESULT.descr])  # type: ignore[misc]
