"""--sample: a fraction of the documents, drawn by a hash of each one's text."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
import xxhash

from prepkit.declarations import Option
from prepkit.errors import InputError
from prepkit.kernels.columns import Array
from prepkit.kernels.minhash import utf8
from prepkit.kernels.words import mix_bits
from prepkit.steps.base import Condition, Measure, MeasureBatch, Options, Role
from prepkit.steps.context import StepContext
from prepkit.store.column_files import Notes

SAMPLE = "sample"
SAMPLE_HASH = "sample_hash"
_DRAWING_OPTIONS = (SAMPLE, "sample_records", "token_budget")
SAMPLE_KEY_LIMIT = 1 << 62  # a document's sample key is a number below this


def sample_keys(hashes: Array, seed: int) -> Array:
    """Return the random number by which each document is sampled, from the hash of its text."""
    salt = mix_bits(np.array([seed], np.uint64))
    return (mix_bits(hashes ^ salt) >> np.uint64(2)).view(np.int64)


class FractionSample(Measure, frozen=True, kw_only=True, tag="sample"):
    """Hashes each document's text for all the steps that sample, and applies --sample."""

    options: ClassVar = (
        Option(
            SAMPLE, float, "Keep this share of the training records that are left, drawn at random."
        ),
        Option(
            "sample_seed",
            int,
            "For another draw of --sample, --sample-records and --token-budget. Default: 0.",
            least=0,
        ),
    )
    rules: ClassVar = {SAMPLE: SAMPLE}
    thresholds: ClassVar = ("fraction", "seed")
    is_sample: ClassVar = True
    megabytes_per_second: ClassVar = 60

    fraction: float | None
    seed: int

    @classmethod
    def check(cls, options: Options) -> None:
        if "sample_seed" in options and options.keys().isdisjoint(_DRAWING_OPTIONS):
            raise InputError(
                "--sample-seed goes with --sample, --sample-records or --token-budget."
            )
        if not 0 < options.get(SAMPLE, 1) <= 1:
            raise InputError(f"--sample must be above 0 and at most 1, not {options[SAMPLE]}.")

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self:
        """Return the step for every dataset, as other steps may read its column."""
        return cls(fraction=options.get(SAMPLE), seed=options.get("sample_seed", 0))

    def for_split(self, split: str, role: Role) -> Self | None:
        return self if self.fraction and role == "train" else None

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([(SAMPLE_HASH, "<u8")])

    def measure(self, batch: MeasureBatch) -> Array:
        texts = (
            text or " ".join(part.text for part in parts)  # a document of ids has no prose
            for text, parts in zip(batch.texts, batch.parts, strict=True)
        )
        return np.array([(xxhash.xxh3_64_intdigest(utf8(text)),) for text in texts], self.columns)

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        first_key_left_out = int(SAMPLE_KEY_LIMIT * (self.fraction or 1))
        is_out = sample_keys(columns[SAMPLE_HASH], self.seed) >= first_key_left_out
        yield Condition(SAMPLE, is_out, "it was not drawn for --sample", is_quoted=False)
