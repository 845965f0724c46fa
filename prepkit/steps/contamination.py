"""--decontaminate: dropping the documents that hold a benchmark's test item, in any part."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Self

import msgspec
import numpy as np
from msgspec.structs import replace

from prepkit.declarations import Option
from prepkit.errors import InputError, NotReadyError
from prepkit.kernels.benchmark_index import Index, Item
from prepkit.kernels.columns import Array
from prepkit.kernels.instructions import without_instructions
from prepkit.sources.storage.files import split_places
from prepkit.steps.base import (
    Batch,
    Condition,
    Measure,
    Options,
    Report,
    Resources,
    StepContext,
)
from prepkit.steps.benchmark_items import read_items
from prepkit.store.column_files import Notes
from prepkit.store.commit import read_json
from prepkit.store.digest import digest
from prepkit.store.manifest import BenchmarkInfo, SplitInfo

CONTAMINATED = "contaminated"
MAX_CHARACTERS = 50_000_000
_INDEX_BYTES_PER_CHARACTER = 40
_SHOWN_CHARACTERS = 120


@lru_cache(maxsize=1)
def _items_at(path: str) -> list[Item]:
    if (items := read_json(Path(path), list[Item])) is None:
        raise NotReadyError(f"{path} is not there, or is cut short.")
    return items


@lru_cache(maxsize=1)
def _index_at(path: str) -> Index:
    return Index(_items_at(path))


def _with_bare_questions(items: list[Item]) -> list[Item]:
    """Return one benchmark's items, with any instruction taken off their questions."""
    bare_items = []
    questions = without_instructions([item.question for item in items])
    for item, question in zip(items, questions, strict=True):
        if question.strip() == item.question.strip():
            bare_items.append(item)
        else:
            bare_items.append(
                replace(item, question=question.strip(), with_instruction=item.question)
            )
    return bare_items


class Contamination(Measure, frozen=True, kw_only=True, tag="contamination"):
    options: ClassVar = (
        Option(
            "decontaminate",
            list[str],
            "Tasks, files, or Hub datasets as ORG/NAME[:CONFIG]. A training record that holds "
            "one of their test items is dropped.",
            takes_many=True,
        ),
    )
    rules: ClassVar = {CONTAMINATED: CONTAMINATED}
    not_in_key: ClassVar = ("items_path",)
    megabytes_per_second: ClassVar = 15

    items_digest: str
    items_path: str
    item_counts: dict[str, int]  # by benchmark
    characters: int

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        if "decontaminate" not in options:
            return None
        context.require_text("decontaminate")
        names = tuple(split_places(options["decontaminate"]))
        if (cls, names) not in context.job_cache:
            context.job_cache[cls, names] = cls._pinned(names, context)
        step: Self = context.job_cache[cls, names]
        return step

    @classmethod
    def _pinned(cls, names: tuple[str, ...], context: StepContext) -> Self:
        items = list[Item]()
        characters = 0
        for name in names:
            before = len(items)
            for item in read_items(name, context.find_benchmark(name), context.data.save_dir.cuts):
                items.append(item)
                characters += sum(map(len, (item.question, *item.answers, *item.others)))
                if characters > MAX_CHARACTERS:
                    raise InputError(
                        f"--decontaminate {name}: the benchmarks hold over {MAX_CHARACTERS:,} "
                        "characters. To leave out what a corpus holds, prepare it, and use "
                        "--against."
                    )
            if not any(item.question for item in items[before:]):
                raise InputError(f"--decontaminate {name}: it has no held-out item with any text.")
            items[before:] = _with_bare_questions(items[before:])
        items_digest = digest(items)
        path = context.data.save_dir.pinned / f"{items_digest[:32]}.json"
        context.pinned_files[path] = msgspec.json.encode(items)
        return cls(
            items_digest=items_digest,
            items_path=str(path),
            item_counts={item.benchmark: item.number + 1 for item in items},
            characters=characters,
        )

    @property
    def resources(self) -> Resources:
        return Resources(megabytes=1024 + (self.characters * _INDEX_BYTES_PER_CHARACTER >> 20))

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([("first_item", "<i4")])

    def measure(self, batch: Batch) -> Array:
        index = _index_at(self.items_path)
        texts = [
            "\n\n".join([part.text for part in parts if part.kind in ("prose", "quoted")])
            for parts in batch.parts
        ]
        firsts = np.full(len(batch), -1, np.int32)
        batch.notes["too_short"] = index.too_short
        # Only the first item is the reason, but the report counts them all.
        held = batch.notes.setdefault("held", [])
        for place, number in reversed(index.find(texts)):
            firsts[place] = number
            item = index.items[number]
            held.append((int(batch.documents.rows[place]), item.benchmark, item.number))
        return firsts.view(self.columns)

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        def because(rows: Array) -> list[str]:
            items = map(
                _items_at(self.items_path).__getitem__, columns["first_item"][rows].tolist()
            )
            return [f"{i.benchmark}, {i.origin}: {i.question[:_SHOWN_CHARACTERS]}" for i in items]

        yield Condition(CONTAMINATED, columns["first_item"] >= 0, because)

    def findings(self, columns: Array, notes: Notes, reached: Array) -> dict[str, Any]:
        held = {(name, number) for row, name, number in notes.get("held", ()) if reached[row]}
        return {"held": sorted(held), "too_short": notes.get("too_short", {})}

    def report(self, findings: list[dict[str, Any]], splits: dict[str, SplitInfo]) -> Report:
        if not findings:
            return Report(("--decontaminate leaves held-out splits whole, and there is no other",))
        held = {(name, number) for of_part in findings for name, number in of_part["held"]}
        counts = Counter(name for name, _ in held)
        too_short = max((of_part["too_short"] for of_part in findings), key=len)
        benchmarks = {
            name: BenchmarkInfo(items, too_short.get(name, 0), counts[name])
            for name, items in self.item_counts.items()
        }
        notices = [
            f"{name}: {f'{info.found:,}' if info.found else 'none'} of its {info.items:,} items "
            f"found; {info.too_short:,} too short to look for"
            for name, info in benchmarks.items()
        ]
        return Report(notices=tuple(notices), benchmarks=tuple(benchmarks.items()))
