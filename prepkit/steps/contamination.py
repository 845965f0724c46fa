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
from prepkit.errors import InputError, NotReadyError, counted
from prepkit.kernels.benchmark_index import BenchmarkIndex, BenchmarkItem
from prepkit.kernels.columns import Array
from prepkit.kernels.instructions import without_instructions
from prepkit.sources.storage.files import split_paths_and_names
from prepkit.steps.base import Condition, Measure, MeasureBatch, Options, Resources, StepReport
from prepkit.steps.benchmark_items import read_items
from prepkit.steps.context import StepContext
from prepkit.store.column_files import Notes
from prepkit.store.commit import read_json
from prepkit.store.digest import digest
from prepkit.store.manifest import BenchmarkInfo, SplitInfo

CONTAMINATED = "contaminated"
MAX_CHARACTERS = 50_000_000
_INDEX_BYTES_PER_CHARACTER = 40
_SHOWN_CHARACTERS = 120


@lru_cache(maxsize=1)
def _load_items(path: str) -> list[BenchmarkItem]:
    if (items := read_json(Path(path), list[BenchmarkItem])) is None:
        raise NotReadyError(f"{path} is not there, or is cut short.")
    return items


@lru_cache(maxsize=1)
def _load_index(path: str) -> BenchmarkIndex:
    return BenchmarkIndex(_load_items(path))


def _with_bare_questions(items: list[BenchmarkItem]) -> list[BenchmarkItem]:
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
    """Drops the training documents that hold a test item of one of the user's benchmarks."""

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
    characters: int  # in all the items, which sizes the index

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        if "decontaminate" not in options:
            return None
        context.require_text("decontaminate")
        names = tuple(split_paths_and_names(options["decontaminate"]))
        if (cls, names) not in context.job_cache:
            context.job_cache[cls, names] = cls._pinned(names, context)
        step: Self = context.job_cache[cls, names]
        return step

    @classmethod
    def _pinned(cls, names: tuple[str, ...], context: StepContext) -> Self:
        """Read the benchmarks, and return a step that refers to one pinned file of their items."""
        items = list[BenchmarkItem]()
        characters = 0
        for name in names:
            first_index = len(items)
            for item in read_items(name, context.find_benchmark(name), context.data.save_dir.cuts):
                items.append(item)
                characters += sum(map(len, (item.question, *item.answers, *item.others)))
                if characters > MAX_CHARACTERS:
                    raise InputError(
                        f"--decontaminate {name}: the benchmarks hold over {MAX_CHARACTERS:,} "
                        "characters. To leave out what a corpus holds, prepare it, and use "
                        "--against."
                    )
            if not any(item.question for item in items[first_index:]):
                raise InputError(f"--decontaminate {name}: it has no held-out item with any text.")
            items[first_index:] = _with_bare_questions(items[first_index:])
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
        index_bytes = self.characters * _INDEX_BYTES_PER_CHARACTER
        return Resources(megabytes=1024 + index_bytes // 2**20)

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([("first_item", "<i4")])

    def measure(self, batch: MeasureBatch) -> Array:
        index = _load_index(self.items_path)
        texts = [
            "\n\n".join([part.text for part in parts if part.kind in ("prose", "quoted")])
            for parts in batch.parts
        ]
        first_items = np.full(len(batch), -1, np.int32)
        batch.notes["too_short"] = index.too_short
        # Only the first item is the reason, but the report counts them all.
        held = batch.notes.setdefault("held", [])
        for document, item_index in reversed(index.find(texts)):
            first_items[document] = item_index
            item = index.items[item_index]
            held.append((int(batch.documents.rows[document]), item.benchmark, item.number))
        return first_items.view(self.columns)

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        def because(rows: Array) -> list[str]:
            all_items = _load_items(self.items_path)
            items = [all_items[index] for index in columns["first_item"][rows].tolist()]
            return [
                f"{item.benchmark}, {item.origin}: {item.question[:_SHOWN_CHARACTERS]}"
                for item in items
            ]

        yield Condition(CONTAMINATED, columns["first_item"] >= 0, because)

    def findings(self, columns: Array, notes: Notes, reached: Array) -> dict[str, Any]:
        held = {(name, number) for row, name, number in notes.get("held", ()) if reached[row]}
        return {"held": sorted(held), "too_short": notes.get("too_short", {})}

    def report(self, findings: list[dict[str, Any]], splits: dict[str, SplitInfo]) -> StepReport:
        if not findings:
            warning = "--decontaminate leaves held-out splits whole, and there is no other split"
            return StepReport(warnings=(warning,))
        held = {(name, number) for finding in findings for name, number in finding["held"]}
        counts = Counter(name for name, _ in held)
        too_short = max((finding["too_short"] for finding in findings), key=len)
        benchmarks = {
            name: BenchmarkInfo(items, too_short.get(name, 0), counts[name])
            for name, items in self.item_counts.items()
        }
        notices = []
        for name, info in benchmarks.items():
            found_count = f"{info.found:,}" if info.found else "none"
            notices.append(
                f"{name}: {found_count} of its {counted(info.items, 'item')} found; "
                f"{info.too_short:,} too short to look for"
            )
        return StepReport(notices=tuple(notices), benchmarks=tuple(benchmarks.items()))
