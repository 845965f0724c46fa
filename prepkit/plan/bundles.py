"""Storing a plan's slices in bundles, so that an element reads only its own, and status none.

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
from prepkit.plan.lanes import BundleLocation
from prepkit.plan.plan import Bundle, FileToCut, OutputPlan, PartPlan, Plan
from prepkit.sources.records import File, Slice
from prepkit.store.commit import new_file, read_json
from prepkit.store.parts import Receipt

MAX_BUNDLES = 2048  # of one stage
# A run's folders of marks, which go once every output is sealed.
BUILT_MARKS = "built"
STEP_MARKS = "done"
MARK_FOLDERS = (BUILT_MARKS, STEP_MARKS)

T = TypeVar("T")


def _bundles_path(run: Path) -> Path:
    return run / "bundles"


class BundleWriter:
    """Gathers compressed bundles in memory, until the run has a folder to write them to."""

    def __init__(self) -> None:
        self._data = bytearray()

    def add(self, content: object) -> BundleLocation:
        offset = len(self._data)
        self._data += zlib.compress(msgspec.json.encode(content), level=1)
        return BundleLocation(offset, size=len(self._data) - offset)

    def write(self, run: Path) -> None:
        with new_file(_bundles_path(run)) as path:
            path.write_bytes(self._data)


def read_bundle(run: Path, location: BundleLocation, kind: type[T]) -> list[T]:
    """Read one bundle of the run in the folder `run`, as a list of `kind`."""
    try:
        with _bundles_path(run).open("rb") as file:
            file.seek(location.offset)
            content = zlib.decompress(file.read(location.size))
    except (FileNotFoundError, zlib.error):
        raise DamagedError(
            f"{_bundles_path(run)} is lost or cut short. Run the same command again, which goes on "
            "from the finished parts."
        ) from None
    return msgspec.json.decode(content, type=list[kind])  # type: ignore[valid-type]


def files_to_cut(slices: Iterable[Slice]) -> Iterator[tuple[File, str]]:
    """Yield each file that must be cut before it is read, with its setting of --document."""
    for slice_ in slices:
        for piece in slice_.pieces:
            if piece.needs_cut:
                yield piece.file, slice_.document


def _bundle(number: int, parts: list[PartPlan], location: BundleLocation) -> Bundle:
    missing = [part for part in parts if part.missing]
    label = ""
    if len(parts) == 1:
        label = f"{parts[0].name[:12]} from {parts[0].slice.describe()}"
    return Bundle(
        number=number,
        parts=len(parts),
        weight=sum(part.weight for part in parts),
        missing=len(missing),
        missing_weight=sum(part.weight for part in missing),
        location=location,
        label=label,
    )


def in_bundles(plan: Plan, writer: BundleWriter, read_by_steps: dict[Slice, set[str]]) -> Plan:
    """Return the plan as a run stores it: with bundles in place of parts, and the files to cut.

    `read_by_steps` has each slice that the steps will read, with the outputs that wait for it.
    """
    bundle_size = ceil(sum(len(output.parts) for output in plan.outputs) / MAX_BUNDLES)
    # For each file that needs cutting, the outputs and the numbers of the bundles that read it.
    readers = defaultdict[tuple[File, str], set[tuple[str, int]]](set)
    number = 0
    outputs = []
    for output in plan.outputs:
        splits = dict(output.splits)
        for name, split in output.splits.items():
            if not split.parts:
                continue
            bundles = []
            for start in range(0, len(split.parts), bundle_size):
                parts = split.parts[start : start + bundle_size]
                for file in files_to_cut(part.slice for part in parts if part.missing):
                    readers[file].add((output.path, number))
                # The parts of a cached output are never read back.
                location = writer.add(parts) if output.reason else BundleLocation()
                bundles.append(_bundle(number, parts, location))
                number += 1
            splits[name] = replace(split, parts=[], bundles=bundles)
        outputs.append(replace(output, splits=splits))

    read_by_a_step = set[tuple[File, str]]()
    for slice_, waiting_outputs in read_by_steps.items():
        for file in files_to_cut([slice_]):
            readers[file] |= {(path, -1) for path in waiting_outputs}  # no bundle has that number
            if waiting_outputs:
                read_by_a_step.add(file)

    cuts = []
    for file, file_readers in readers.items():
        paths = sorted({path for path, _ in file_readers})
        is_read_again = file in read_by_a_step or len(file_readers) > len(paths)
        # In a large run, a file that lies within one bundle of each output is cut by its builder.
        if is_read_again or bundle_size == 1:
            cuts.append(FileToCut(*file, outputs=paths))
    return replace(plan, outputs=outputs, cuts=cuts)


def parts_of(run: Path, bundle: Bundle) -> list[PartPlan]:
    return read_bundle(run, bundle.location, PartPlan)


def built_mark(run: Path, bundle: Bundle) -> Path:
    """Return the path of the mark that says that all of a bundle's parts are built."""
    return run / BUILT_MARKS / f"{bundle.number}.json"


def receipts_of(run: Path, bundle: Bundle) -> dict[str, Receipt]:
    """Return the receipts in a bundle's mark, by part. A bundle of one part has none there."""
    if bundle.parts <= 1:
        return {}
    return read_json(built_mark(run, bundle), dict[str, Receipt]) or {}


def with_parts(run: Path, output: OutputPlan) -> OutputPlan:
    """Return an output's plan with its bundles read back, so that it lists every part."""
    splits = {}
    for name, split in output.splits.items():
        parts = [part for bundle in split.bundles for part in parts_of(run, bundle)]
        splits[name] = replace(split, parts=parts, bundles=[])
    return replace(output, splits=splits)
