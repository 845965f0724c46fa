"""A plan's slices in bundles, so that an element reads its own share and status reads none.

The bundles lie one after another in a file of the run's folder. Once a bundle's parts are built, a
mark says so, and holds their receipts if there are several.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import ceil
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from prepkit.errors import DamagedError
from prepkit.plan.lanes import Stored
from prepkit.plan.plan import Bundle, Cutting, OutputPlan, PartPlan, Plan, SplitPlan
from prepkit.sources.records import File, Slice
from prepkit.store.commit import new_file, read_json
from prepkit.store.parts import Receipt

MAX_BUNDLES = 2048  # of one stage
# A run's folders of marks, which go once every output is sealed.
MARK_FOLDERS = BUILT_MARKS, STEP_MARKS = "built", "done"

T = TypeVar("T")


def _path(run: Path) -> Path:
    return run / "bundles"


class BundleWriter:
    def __init__(self) -> None:
        self._data = bytearray()

    def add(self, content: object) -> Stored:
        offset = len(self._data)
        self._data += zlib.compress(msgspec.json.encode(content), 1)
        return Stored(offset, len(self._data) - offset)

    def write(self, run: Path) -> None:
        with new_file(_path(run)) as path:
            path.write_bytes(self._data)


def read_bundle(run: Path, stored: Stored, kind: type[T]) -> list[T]:
    try:
        with _path(run).open("rb") as file:
            file.seek(stored.offset)
            return msgspec.json.decode(zlib.decompress(file.read(stored.size)), type=list[kind])  # type: ignore[valid-type]
    except (FileNotFoundError, zlib.error):
        raise DamagedError(
            f"{_path(run)} is lost or cut short. Run the same command again, which goes on from "
            "the finished parts."
        ) from None


def files_to_cut(slices: Iterable[Slice]) -> Iterator[tuple[File, str]]:
    for slice_ in slices:
        yield from ((piece.file, slice_.document) for piece in slice_.pieces if piece.needs_cut)


def in_bundles(plan: Plan, writer: BundleWriter, read_by_steps: dict[Slice, set[str]]) -> Plan:
    """Return the plan as a run stores it. `read_by_steps` has the outputs that wait for each."""
    size = ceil(sum(len(output.parts) for output in plan.outputs) / MAX_BUNDLES)
    readers = defaultdict[tuple[File, str], set[tuple[str, int]]](set)
    count = 0

    def bundle(output: OutputPlan, parts: list[PartPlan]) -> Bundle:
        nonlocal count
        missing = [part for part in parts if part.missing]
        for file in files_to_cut(part.slice for part in missing):
            readers[file].add((output.path, count))
        count += 1
        return Bundle(
            *(count - 1, len(parts), sum(part.weight for part in parts)),
            *(len(missing), sum(part.weight for part in missing)),
            stored=writer.add(parts) if output.reason else Stored(),
            label=f"{parts[0].name[:12]} from {parts[0].slice.describe()}"
            if len(parts) == 1
            else "",
        )

    def bundled(output: OutputPlan, split: SplitPlan) -> SplitPlan:
        if not split.parts:
            return split
        runs = (split.parts[start : start + size] for start in range(0, len(split.parts), size))
        return replace(split, parts=[], bundles=[bundle(output, parts) for parts in runs])

    outputs = [
        replace(output, splits={name: bundled(output, s) for name, s in output.splits.items()})
        for output in plan.outputs
    ]
    for slice_, waiting in read_by_steps.items():
        for file in files_to_cut([slice_]):  # they read it before any part is built, and after
            readers[file] |= {(path, number) for path in waiting for number in (-1, -2)}
    # A file that lies within one bundle of each output is cut by whoever builds that.
    cuts = [
        Cutting(*file, paths)
        for file, bundles in readers.items()
        if len(paths := sorted({path for path, _ in bundles})) < len(bundles) or size == 1
    ]
    return replace(plan, outputs=outputs, cuts=cuts)


def parts_of(run: Path, bundle: Bundle) -> list[PartPlan]:
    return read_bundle(run, bundle.stored, PartPlan)


def built_mark(run: Path, bundle: Bundle) -> Path:
    return run / BUILT_MARKS / f"{bundle.number}.json"


def receipts_of(run: Path, bundle: Bundle) -> dict[str, Receipt]:
    is_listed = bundle.parts > 1
    return (is_listed and read_json(built_mark(run, bundle), dict[str, Receipt])) or {}


def with_parts(run: Path, output: OutputPlan) -> OutputPlan:
    def whole(split: SplitPlan) -> SplitPlan:
        listed = [part for bundle in split.bundles for part in parts_of(run, bundle)]
        return replace(split, parts=listed, bundles=[])

    return replace(output, splits={name: whole(split) for name, split in output.splits.items()})
