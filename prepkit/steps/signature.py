"""Each document's signature, by which its copies are found. It holds no threshold."""

from typing import Any, ClassVar, Self

import numpy as np
import xxhash

from prepkit.kernels.columns import Array
from prepkit.kernels.minhash import signature_type, signatures_of, utf8
from prepkit.kernels.words import mix_bits
from prepkit.sources.documents import Documents
from prepkit.steps.base import Measure, MeasureBatch, Options, Role
from prepkit.steps.context import StepContext
from prepkit.steps.duplicate_search import RECORD_HASH, RECORD_POSITION, SIGNATURE
from prepkit.steps.duplicates import copy_mode


def _record_hashes(documents: Documents) -> Array:
    """Return a hash of where each document is in its file, which is the same in any dataset."""
    origin_hashes: dict[int, int] = {}  # by the origin's id, as many records share one
    for record in documents.records:
        origin = record.origin
        if id(origin) not in origin_hashes:
            location = utf8(f"{origin.path}\0{origin.unit}\0{origin.start}")
            origin_hashes[id(origin)] = xxhash.xxh3_64_intdigest(location)
    origins = np.array(
        [origin_hashes[id(record.origin)] for record in documents.records], np.uint64
    )
    numbers = np.array([record.number for record in documents.records], np.uint64)
    return mix_bits(mix_bits(origins + numbers) + documents.pieces.astype(np.uint64))


class Signature(Measure, frozen=True, kw_only=True, tag="signature"):
    """Hashes each document's parts for the search for duplicates. It drops nothing."""

    megabytes_per_second: ClassVar = 15

    has_minhash: bool

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self:
        """Return the step for every dataset. It runs only if another step reads its columns."""
        return cls(has_minhash="near" in map(copy_mode, context.job_options))

    def for_split(self, split: str, role: Role) -> None:
        return None

    @property
    def columns(self) -> np.dtype[Any]:
        width = signature_type(self.has_minhash).itemsize
        return np.dtype([(SIGNATURE, f"V{width}"), (RECORD_HASH, "<u8"), (RECORD_POSITION, "<u4")])

    def measure(self, batch: MeasureBatch) -> Array:
        compared = [
            [
                (part.role, part.text, part.kind == "prose")
                for part in parts
                if part.kind in ("prose", "exact")
            ]
            for parts in batch.parts
        ]
        columns = np.empty(len(batch), self.columns)
        columns[SIGNATURE] = signatures_of(compared, self.has_minhash).view(self.columns[SIGNATURE])
        columns[RECORD_HASH] = _record_hashes(batch.documents)
        columns[RECORD_POSITION] = batch.documents.positions
        return columns
