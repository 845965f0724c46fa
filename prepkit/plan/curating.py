"""From a job's options to its Curation. Bad ones are refused here, before anything is queued.

A share's verdict depends only on the shares before it, and is named by them. So a shard that is
added at the end leaves every other name as it was.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from prepkit.curation.language import require_languages
from prepkit.curation.plan import Benchmark, Curation, Share, Source, kept_file
from prepkit.curation.rules import (
    DEFAULT_SIMILARITY,
    Amounts,
    Filters,
    parse_budget,
    parse_thresholds,
)
from prepkit.curation.where import Condition, compile_condition, folder_columns
from prepkit.errors import InputError, RecordError, unknown
from prepkit.job.options import Curating, Job, flag
from prepkit.job.urls import split_places
from prepkit.kernels import benchmark_index as benchmarks
from prepkit.kernels import minhash as signatures
from prepkit.kernels import quality
from prepkit.plan.benchmark_items import benchmark_items
from prepkit.plan.earlier_outputs import earlier_sources
from prepkit.plan.edits import Edits
from prepkit.plan.inputs import Input, PlanContext
from prepkit.plan.plan import OutputPlan
from prepkit.sources.fields.lookup import split_commas
from prepkit.sources.read import SliceReader
from prepkit.sources.records import Fields, Record, SizedSlice, Slice
from prepkit.sources.sampling import PEEKED_RECORDS, Selection, outcomes, skipping
from prepkit.sources.slicing import uncut
from prepkit.store.digest import digest, is_whole_array
from prepkit.store.manifest import BUILD_VERSION

_PEEKED_SLICES = 16
# Groups size the work of finding copies, and never change what is found.
_RECORDS_A_GROUP, _LEAST_GROUPS = 400_000, 8
_NEEDS = {"thresholds": ("quality",), "sample_seed": ("sample", "token_budget")}


def curation_options(options: Curating) -> dict[str, object]:
    given = {field.name: getattr(options, field.name) for field in fields(Curating)}
    return {name: value for name, value in given.items() if value is not None}


def check_curating(options: Curating) -> None:
    given = curation_options(options)
    for name, others in _NEEDS.items():
        if name in given and given.keys().isdisjoint(others):
            raise InputError(f"{flag(name)} goes with {' or '.join(map(flag, others))}.")
    for name in (name for name, value in given.items() if value in ("", [], [""])):
        raise InputError(f"{flag(name)} cannot be empty.")
    if options.similarity is not None and options.dedup != "near":
        raise InputError("--similarity goes with --dedup near.")
    if (
        options.similarity is not None
        and not signatures.LEAST_SIMILARITY <= options.similarity <= 1
    ):
        raise InputError(f"--similarity must be from 0.6 to 1, not {options.similarity}.")
    if options.sample is not None and not 0 < options.sample <= 1:
        raise InputError(f"--sample must be above 0 and at most 1, not {options.sample}.")
    if (options.min_tokens or 0) > (options.max_tokens or 2**62):
        raise InputError("--min-tokens is above --max-tokens, so no record could stay.")
    for name in split_commas(options.quality):
        if name not in quality.FAMILIES:
            raise unknown("--quality", name, quality.FAMILIES)


def _first_records(given: Input, places: PlanContext) -> Iterator[tuple[Record, Fields]]:
    """Each with all the columns that --where can see."""
    for split, weighed in given.splits.items():
        mapper = given.selections.get(split, Selection()).mapper
        firsts = [
            own for own in uncut(weighed) if not any(p.span and p.span[0] for p in own.pieces)
        ]
        for slice_ in firsts[:: -(-len(firsts) // _PEEKED_SLICES) or 1]:
            records = list(islice(SliceReader(slice_, None, places.save_dir.cuts), PEEKED_RECORDS))
            found = outcomes(records, Selection(mapper, skip_bad=True), lambda sample: sample)
            for record, outcome in zip(records, found, strict=True):
                if outcome and outcome.examples:
                    own = (outcome.fields or {}) | dict(outcome.examples[0])
                    yield record, folder_columns(record.origin.path) | own


def _condition(written: str, given: Input, places: PlanContext, skip_bad: bool) -> Condition:
    sample = list(_first_records(given, places))
    condition, rows = compile_condition(written, [fields for _, fields in sample]), []
    for record, own in sample:
        try:
            rows.append(condition.values(own))
        except RecordError as error:
            skipping(record, error, Selection(skip_bad=skip_bad))
    condition.holds(rows)
    return condition


@dataclass(frozen=True)
class Curated:
    """What curation adds to the plan of one split."""

    amounts: Amounts
    tested: tuple[str, ...]
    shares: list[int]
    names: list[object]  # for each slice: all that decides which of its records stay
    freshness: list[str]  # for each slice: what names its cached files beyond that


class Curator:
    def __init__(
        self,
        asked: list[tuple[Input, Curating]],
        job: Job,
        places: PlanContext,
        edits: Edits,
        rebuild_salts: dict[str, list[str]],
    ) -> None:
        """`rebuild_salts` are those of each dataset's outputs."""
        self._job = job
        self._places = places
        self._edits = edits
        self._rebuild_salts = rebuild_salts
        self._freshness_chain = ""
        self._sources, self._shares = list[Source](), list[Share]()
        self._benchmarks: dict[str, dict[str, Benchmark]] = {}
        self._item_files: dict[tuple[str, ...], str] = {}
        self._chain, self._records = "", list[float]()
        self.splits: dict[tuple[str, str], Curated] = {}
        asked = [(given, options) for given, options in asked if curation_options(options)]
        limits = {o.similarity or DEFAULT_SIMILARITY for _, o in asked if o.dedup == "near"}
        earlier = {tuple(split_commas(o.against)) for _, o in asked if o.dedup or o.against}
        for name, values in (("similarity", limits), ("against", earlier)):
            if len(values) > 1:
                raise InputError(
                    f"A job's datasets are compared together, so give one {flag(name)}."
                )
        self._similarity = next(iter(limits), None)
        for path in next(iter(earlier), ()):
            for source, parts in earlier_sources(path, places, is_near=bool(self._similarity)):
                self._sources.append(source)
                for slice_, weight, part in parts:
                    self._add(slice_, weight, 1000, None, str(part.root) if part else None)
        filters = {given.name: self._filters(given, options) for given, options in asked}
        for wants_held_out in (True, False):
            for given, options in asked:
                for split in given.splits:
                    if (split in given.held_out or _is_drawn(given, split)) == wants_held_out:
                        self._add_split(given, options, split, filters[given.name])

    def _items_file(self, names: tuple[str, ...]) -> str:
        if names not in self._item_files:
            items = benchmark_items(list(names), self._job, self._places)
            name = self._item_files[names] = f"{digest(benchmarks.VERSION, items)[:32]}.json"
            if not self._places.is_dry_run:
                benchmarks.write_items(kept_file(self._places.save_dir, name), items)
            short, counts = benchmarks.Index(items).too_short, Counter(i.benchmark for i in items)
            self._benchmarks[name] = {own: Benchmark(counts[own], short[own]) for own in counts}
        return self._item_files[names]

    def _filters(self, given: Input, options: Curating) -> Filters:
        families, languages = tuple(split_commas(options.quality)), split_commas(options.language)
        for name in ("quality", "language", "decontaminate"):
            if getattr(options, name) and not given.recipe.has_text:
                raise InputError(f"{flag(name)} judges text, and {given.name} holds only ids.")
        require_languages(tuple(languages))
        thresholds = parse_thresholds(split_commas(options.thresholds), families)
        names, skip_bad = split_places(options.decontaminate), getattr(options, "skip_bad", False)
        return Filters(
            _condition(options.where, given, self._places, skip_bad) if options.where else None,
            tuple(sorted(languages)),
            tuple(sorted(families)),
            tuple(sorted(thresholds.items())),
            self._items_file(tuple(names)) if names else None,
        )

    def _add(
        self, slice_: Slice, weight: int, record_bytes: float, screens: object, part: str | None
    ) -> tuple[object, str]:
        """Add a slice of the last source. Return its `names` and `freshness`, as in `Curated`."""
        source = self._sources[-1]
        recipe, mapper = source.recipe, source.selection.mapper
        text = digest(
            *(BUILD_VERSION, slice_.identity(), self._edits.salts(slice_, mapper)),
            *(mapper and mapper.identity, recipe.as_reader(), bool(source.decoder)),
        )
        # These may mean other records. A part has a receipt that tells, but a cached file has none.
        freshness = digest(
            slice_.change_times(), mapper and mapper.opened, self._rebuild_salts.get(source.name)
        )
        screening = digest(text, screens) if screens else None
        signed = copies = None
        if source.dedup or source.is_earlier or source.is_held_out:
            signed = digest(signatures.VERSION, text, bool(self._similarity))
            compared = signed, screening, source.dedup, part and Path(part).name, self._similarity
            self._chain = digest(self._chain, compared)
            self._freshness_chain = digest(self._freshness_chain, freshness)
            copies = self._chain if source.dedup else None
        files = (
            screening and cache_name(screening, freshness),
            signed and cache_name(signed, freshness),
            copies and cache_name(copies, self._freshness_chain),
        )
        self._shares.append(Share(len(self._sources) - 1, slice_, weight, *files, part))
        self._records.append(weight / record_bytes if signed else 0)
        return (screening, copies), self._freshness_chain if copies else freshness

    def _add_split(self, given: Input, options: Curating, split: str, filters: Filters) -> None:
        selection = given.selections.get(split, Selection(skip_bad=bool(self._job.skip_bad)))
        dedup = options.dedup or ("against" if options.against else None)
        source = Source(given.name, split, given.recipe.as_reader(), selection, [], filters, dedup)
        amounts = Amounts(options.min_tokens, options.max_tokens)
        if split in given.held_out:  # --where defines the data. Nothing else may change a test set
            filters = Filters(where=filters.where)
            source = replace(source, filters=filters, dedup=None, is_held_out=bool(options.dedup))
            amounts = Amounts()
        elif not _is_drawn(given, split):
            budget = parse_budget(options.token_budget) if options.token_budget else None
            seed = options.sample_seed or 0
            amounts = replace(amounts, sample=options.sample, token_budget=budget, seed=seed)
        self._sources.append(source)

        is_compared = bool(source.dedup or source.is_held_out)
        is_sampled = amounts.sample or amounts.token_budget
        checks = is_compared and selection.skip_bad
        screens = None
        if filters != Filters() or is_sampled or (is_compared and selection.holdout) or checks:
            skips = bool(filters.where and selection.skip_bad), checks
            screens = digest(quality.VERSION, filters, selection.holdout, skips)
        first = len(self._shares)
        slices = given.splits[split]
        size = _record_bytes(slices[0].slice, self._places) if is_compared and slices else 1
        added = [self._add(slice_, weight, size, screens, None) for slice_, weight in slices]
        self.splits[given.name, split] = Curated(
            amounts,
            tuple(name for name, _ in filters.where.columns) if filters.where else (),
            list(range(first, len(self._shares))),
            [names for names, _ in added],
            [freshness for _, freshness in added],
        )

    def _groups(self) -> list[int]:
        total = sum(self._records)
        size, filled, starts = min(total / _LEAST_GROUPS, _RECORDS_A_GROUP), 0.0, [0]
        for index, records in enumerate(self._records):
            if filled and filled + records > size:
                starts, filled = [*starts, index], 0
            filled += records
        return [*starts, len(self._records)]

    def curation(self, outputs: list[OutputPlan]) -> Curation | None:
        """With the files marked that the parts to be built need and that are not there."""
        wanted, users = set[str | None](), [set[str]() for _ in self._sources]
        save_dir, stale = self._places.save_dir, [output for output in outputs if output.reason]
        for output, split in ((o, split) for o in stale for split in o.splits.values()):
            is_weighed = split.cutoff and any(part.missing for part in split.parts)
            for part in (part for part in split.parts if part.share is not None):
                share = self._shares[part.share or 0]
                users[share.source].add(output.path)
                wanted |= {share.screening, share.copies} if part.missing or is_weighed else set()

        def lacks(name: str | None) -> bool:
            return bool(name) and not is_whole_array(kept_file(save_dir, str(name)))

        if not any(users):
            return None
        shares, is_compared = list[Share](), False
        for share in reversed(self._shares):
            undecided = share.copies in wanted and lacks(share.copies)
            is_compared |= undecided
            needed = [share.signatures] * is_compared
            needed += [share.screening] * (
                share.screening in wanted or (is_compared and bool(share.signatures))
            )
            missing = [*filter(lacks, needed), *[share.copies] * undecided]
            shares.append(replace(share, missing=tuple(filter(None, missing))))
        sources = [replace(s, outputs=sorted(o)) for s, o in zip(self._sources, users, strict=True)]
        return Curation(sources, shares[::-1], self._similarity, self._groups(), self._benchmarks)


def cache_name(key: str, freshness: object) -> str:
    return f"{digest(key, freshness)[:32]}.npy"


def _is_drawn(given: Input, split: str) -> bool:
    """Return whether it is the split that --validation-fraction makes."""
    holdout = given.selections.get(split, Selection()).holdout
    return holdout is not None and holdout.side == "validation"


def _record_bytes(slice_: Slice, places: PlanContext) -> float:
    (first,) = uncut([SizedSlice(slice_, 0)])
    records = list(islice(SliceReader(first, None, places.save_dir.cuts), PEEKED_RECORDS))
    return max(sum(len(str(record.payload)) for record in records) / max(len(records), 1), 1)
