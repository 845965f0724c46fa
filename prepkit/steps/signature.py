"""Each document's signature, by which its copies are found. It holds no threshold."""

from typing import Any, ClassVar, Self

import numpy as np
import xxhash

from prepkit.kernels.columns import Array
from prepkit.kernels.minhash import sign, signature_type, utf8
from prepkit.kernels.words import mixed
from prepkit.sources.documents import Documents
from prepkit.steps.base import Batch, Measure, Options, Role, StepContext
from prepkit.steps.duplicate_search import RECORD_HASH, RECORD_POSITION, SIGNATURE
from prepkit.steps.duplicates import copy_mode


def _record_hashes(documents: Documents) -> Array:
    of_origin: dict[int, int] = {}
    for record in documents.records:
        if id(origin := record.origin) not in of_origin:
            place = utf8(f"{origin.path}\0{origin.unit}\0{origin.start}")
            of_origin[id(origin)] = xxhash.xxh3_64_intdigest(place)
    origins = np.array([of_origin[id(record.origin)] for record in documents.records], np.uint64)
    numbers = np.array([record.number for record in documents.records], np.uint64)
    return mixed(mixed(origins + numbers) + documents.pieces.astype(np.uint64))


class Signature(Measure, frozen=True, kw_only=True, tag="signature"):
    megabytes_per_second: ClassVar = 15

    has_minhash: bool

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self:
        """It is always there, for any step that reads its columns."""
        return cls(has_minhash="near" in map(copy_mode, context.job_options))

    def for_split(self, split: str, role: Role) -> None:
        return None

    @property
    def columns(self) -> np.dtype[Any]:
        width = signature_type(self.has_minhash).itemsize
        return np.dtype([(SIGNATURE, f"V{width}"), (RECORD_HASH, "<u8"), (RECORD_POSITION, "<u4")])

    def measure(self, batch: Batch) -> Array:
        compared = [
            [
                (part.role, part.text, part.kind == "prose")
                for part in parts
                if part.kind in ("prose", "exact")
            ]
            for parts in batch.parts
        ]
        columns = np.empty(len(batch), self.columns)
        columns[SIGNATURE] = sign(compared, self.has_minhash).view(self.columns[SIGNATURE])
        columns[RECORD_HASH] = _record_hashes(batch.documents)
        columns[RECORD_POSITION] = batch.documents.positions
        return columns
