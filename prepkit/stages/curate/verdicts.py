"""What curation has decided about one part's records."""

from collections import Counter, defaultdict
from itertools import islice

import msgspec
import numpy as np

from prepkit.curation.language import known_languages
from prepkit.curation.plan import Curation, kept_file
from prepkit.curation.rules import (
    CONTAMINATED,
    DUPLICATE,
    LANGUAGE,
    NEAR_DUPLICATE,
    REASONS,
    SAMPLE,
    TOKEN_BUDGET,
    WHERE,
    Filters,
)
from prepkit.kernels import quality
from prepkit.kernels.benchmark_index import Item
from prepkit.kernels.columns import Array
from prepkit.kernels.words import mixed
from prepkit.plan.plan import PartTask, Plan
from prepkit.sources.sampling import SKIPPED
from prepkit.stages.base import NotReadyError
from prepkit.stages.curate.copies import POSITION_BITS
from prepkit.stages.curate.screen import FURTHER, PASSED, UNTESTABLE, by_record
from prepkit.stages.curate.shares import read_array
from prepkit.store.commit import read_json
from prepkit.store.drops import Cause, Drops

DRAWS = 1 << 62  # a record's draw is a number below this
_SHOWN = 120


class Verdicts:
    """With `with_budget` off, nothing is dropped for a token budget yet."""

    def __init__(self, plan: Plan, unit: PartTask, *, with_budget: bool = True) -> None:
        self.drops, self.counts = Drops(), Counter[str]()
        self._for_their_text = np.empty(0, np.int64)
        self.found_items: dict[str, list[int]] = defaultdict(list)
        self.draws, self._gone, self._plan = np.empty(0, np.int64), np.empty(0, np.int64), plan
        if plan.curation is None or unit.part.share is None:
            return
        share, split = plan.curation.shares[unit.part.share], unit.output.splits[unit.split]
        if share.screening:
            screening = self._read(share.screening)
            self._filtered(screening, plan.curation.sources[share.source].filters)
        if share.copies:
            self._copied(self._read(share.copies), plan.curation)
        if share.screening:
            records, amounts = by_record(screening), split.amounts
            seed = mixed(np.array([amounts.seed], np.uint64))
            self.draws = (mixed(records["draw"] ^ seed) >> np.uint64(2)).view(np.int64)
            limits = [(SAMPLE, int(DRAWS * amounts.sample), "--sample")] if amounts.sample else []
            if split.cutoff and with_budget:
                limits.append((TOKEN_BUDGET, int(self._read(split.cutoff)[0]), "--token-budget"))
            for reason, limit, option in limits:
                is_out = (records["reason"] == PASSED) & (self.draws >= limit)
                left = np.setdiff1d(np.flatnonzero(is_out), self._gone, assume_unique=True)
                self._drop(left, reason, f"it was not drawn for {option}")

    def _read(self, name: str) -> Array:
        return read_array(kept_file(self._plan.save_dir, name))

    def _drop(self, positions: Array, reason: str, because: str | list[str], *more: Array) -> None:
        self.drops.add(positions, reason, because, *more)
        self._gone = np.sort(np.append(self._gone, positions))
        if reason not in (WHERE, SAMPLE, TOKEN_BUDGET, SKIPPED):
            self._for_their_text = np.sort(np.append(self._for_their_text, positions))

    def _items(self, screening: Array, name: str) -> list[Item]:
        path = kept_file(self._plan.save_dir, name)
        if (items := read_json(path, list[Item])) is None:
            raise NotReadyError(f"{path} is not there, or is cut short.")
        is_item = np.isin(screening["reason"], (FURTHER, REASONS.index(CONTAMINATED)))
        for number in np.unique(screening["value"][is_item]).astype(int).tolist():
            self.found_items[items[number].benchmark].append(number)
        return items

    def _filtered(self, screening: Array, filters: Filters) -> None:
        records, rules = by_record(screening), {rule.reason: rule for rule in quality.RULES}
        self.counts["foreign_records"] = int(records["is_foreign"].sum())
        written = filters.where.written if filters.where else ""
        untestable = np.flatnonzero(records["reason"] == UNTESTABLE)
        self._drop(untestable, SKIPPED, "a column of --where holds a value of another type")
        for code in np.unique(records["reason"][records["reason"] >= 0]).tolist():
            reason, positions = REASONS[code], np.flatnonzero(records["reason"] == code)
            values = records["value"][positions]
            numbers = values.astype(int).tolist()
            if reason == WHERE:
                self.counts["null_conditions"] = numbers.count(-1)
                told = [f"{written} is {'null' if number else 'false'}" for number in numbers]
                self._drop(positions, reason, told)
            elif reason == LANGUAGE:
                codes = known_languages()
                self._drop(positions, reason, [f"its language is {codes[n]}" for n in numbers])
            elif reason == CONTAMINATED:
                held = map(self._items(screening, str(filters.benchmarks)).__getitem__, numbers)
                told = [f"{i.benchmark}, {i.origin}: {i.question[:_SHOWN]}" for i in held]
                self._drop(positions, reason, told)
            else:
                rule = rules[reason]
                limit = dict(filters.thresholds).get(rule.name, rule.limit)
                self._drop(
                    positions, reason, f"{rule.measures}, and {rule.name} is {limit:g}", values
                )

    def _copied(self, copies: Array, curation: Curation) -> None:
        ranks = (copies["other"] >> POSITION_BITS).tolist()
        wanted, causes = set(ranks), {}
        compared = (share for share in curation.shares if share.signatures)
        for rank, share in enumerate(islice(compared, max(ranks, default=-1) + 1)):
            if rank in wanted:
                source, slice_ = curation.sources[share.source], share.slice.identity()
                is_as_in_file = not (source.selection.mapper or source.decoder)
                recipe = msgspec.to_builtins(source.recipe) if is_as_in_file else None
                cause = Cause(source.name, source.split, msgspec.to_builtins(slice_), recipe)
                causes[rank] = msgspec.json.encode(cause).decode()
        for reason, is_exact in ((DUPLICATE, True), (NEAR_DUPLICATE, False)):
            own = copies[(copies["likeness"] == 1) == is_exact]
            told = [causes[rank] for rank in (own["other"] >> POSITION_BITS).tolist()]
            self._drop(own["record"], reason, told, own["likeness"], own["other"] & 0xFFFFFFFF)

    def dropped_for_their_text(self, start: int, count: int) -> Array:
        """Return the positions of a batch's records that an excerpt helps to understand."""
        first, last = self._for_their_text.searchsorted([start, start + count])
        return self._for_their_text[first:last]

    def staying(self, start: int, count: int) -> Array:
        """The positions of a batch's records that are not dropped."""
        gone = self._gone[slice(*self._gone.searchsorted([start, start + count]))]
        return np.delete(np.arange(start, start + count), gone - start)
