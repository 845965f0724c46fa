"""The screen stage: for each record of a slice, the first filter that it fails, and its draw."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import xxhash

from prepkit.curation.language import known_languages, language_of
from prepkit.curation.plan import Share, Source
from prepkit.curation.rules import CONTAMINATED, LANGUAGE, REASONS, WHERE, Filters
from prepkit.curation.where import Condition, folder_columns
from prepkit.errors import RecordError
from prepkit.kernels import quality
from prepkit.kernels.benchmark_index import Index
from prepkit.kernels.columns import Array
from prepkit.kernels.minhash import utf8
from prepkit.sources.records import Fields, Record
from prepkit.sources.sampling import Outcome, skipping
from prepkit.stages.base import Item, NotReadyError
from prepkit.stages.curate.shares import CuratingStage, read_share
from prepkit.store.arrays import write_array

# `reason` is a position in REASONS, or one of the states below. A record that holds several
# benchmark items has an entry for each, all but the first of them FURTHER ones.
SCREENING = np.dtype([("reason", "i1"), ("is_foreign", "?"), ("value", "<f8"), ("draw", "<u8")])
PASSED, UNJUDGED, UNTESTABLE, FURTHER = -1, -2, -3, -4


@lru_cache(maxsize=1)
def index_at(path: Path) -> Index:
    if (index := Index.read(path)) is None:
        raise NotReadyError(f"{path} is not there, or is cut short.")
    return index


def by_record(screening: Array) -> Array:
    return screening.compress(screening["reason"] != FURTHER)


def _fail(found: Array, places: Array, reasons: str | Array, values: Array | float) -> None:
    found["reason"][places] = REASONS.index(reasons) if isinstance(reasons, str) else reasons
    found["value"][places] = values


def _passing(found: Array, texts: list[str]) -> tuple[Array, list[str]]:
    places = np.flatnonzero(found["reason"] == PASSED)
    return places, [texts[at] for at in places.tolist()]


def _test(
    where: Condition, source: Source, found: Array, batch: list[tuple[Record, Outcome | None]]
) -> None:
    places, rows = [], []
    for at in np.flatnonzero(found["reason"] == PASSED).tolist():
        record, outcome = batch[at]
        assert outcome
        own = folder_columns(record.origin.path) | (outcome.fields or {})
        try:
            rows.append(where.values(own | dict(outcome.examples[0][1])))
            places.append(at)
        except RecordError as error:
            skipping(record, error, source.selection)
            found["reason"][at] = UNTESTABLE
    holds = where.holds(rows)
    _fail(found, np.array(places, np.int64)[holds < 1], WHERE, holds[holds < 1])


class Screen(CuratingStage):
    name, verb = "screen", "Screened"

    def list_items(self) -> list[Item]:
        def speed(filters: Filters) -> float:
            return 1 if filters.languages else 3 if filters.quality else 15

        return [
            self.share_item(share, name, speed(self.curation.sources[share.source].filters))
            for share in self.curation.shares
            if (name := share.screening) and name in share.missing
        ]

    def _with_items(self, found: Array, texts: list[str], items_file: str) -> Array:
        places, passing = _passing(found, texts)
        held, items = np.array(index_at(self.path(items_file)).find(passing), int).reshape(-1, 2).T
        is_first = np.diff(held, prepend=-1) > 0
        _fail(found, places[held[is_first]], CONTAMINATED, items[is_first])
        further = np.zeros(np.count_nonzero(~is_first), SCREENING)
        further["reason"], further["value"] = FURTHER, items[~is_first]
        return np.insert(found, places[held[~is_first]] + 1, further)

    def _screened(self, share: Share) -> Iterator[Array]:
        source = self.curation.sources[share.source]
        filters, recipe = source.filters, source.recipe
        is_compared = source.dedup or source.is_held_out
        checks = is_compared and source.selection.skip_bad  # a bad record is nobody's original

        def read(fields: Fields) -> tuple[str, Fields]:
            return recipe.text(fields) if not checks or recipe.read(fields) else "", fields

        tested = [name for name, _ in filters.where.columns] if filters.where else []
        for records, outcomes in read_share(self.plan, share, source, read, tested):
            texts = ["\n\n".join([t for t, _ in o.examples if t]) if o else "" for o in outcomes]
            found = np.zeros(len(texts), SCREENING)
            found["reason"] = [PASSED if text else UNJUDGED for text in texts]
            found["draw"] = [xxhash.xxh3_64_intdigest(utf8(text)) for text in texts]
            if filters.where:
                _test(filters.where, source, found, list(zip(records, outcomes, strict=True)))
            if filters.languages:
                places, passing = _passing(found, texts)
                spoken = list(map(language_of, passing))
                is_other = np.array([code not in filters.languages for code in spoken], bool)
                numbers = np.searchsorted(known_languages(), spoken) if spoken else np.empty(0)
                _fail(found, places[is_other], LANGUAGE, numbers[is_other])
            places, passing = _passing(found, texts)
            if filters.quality and passing:
                rules, values, is_foreign = quality.judge(
                    passing, filters.quality, dict(filters.thresholds)
                )
                found["is_foreign"][places], first = (
                    is_foreign,
                    REASONS.index(quality.RULES[0].reason),
                )
                _fail(found, places[rules >= 0], rules[rules >= 0] + first, values[rules >= 0])
            yield (
                self._with_items(found, texts, filters.benchmarks) if filters.benchmarks else found
            )

    def run(self, item: Item) -> None:
        write_array(self.path(item.name), SCREENING, self._screened(item.work))
