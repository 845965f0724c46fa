"""--against: an earlier output as sources to compare with.

Its records are read from its own source. Where that has gone, documents come from their ids.
"""

import logging
from collections.abc import Iterator
from pathlib import Path

import msgspec

from prepkit.curation.plan import Source
from prepkit.errors import InputError
from prepkit.plan.inputs import PlanContext
from prepkit.recipes import AnyRecipe
from prepkit.sources.pieces import require_unchanged
from prepkit.sources.records import Piece, Slice
from prepkit.sources.sampling import Selection
from prepkit.sources.storage.files import pin_local
from prepkit.store.manifest import DOCUMENT_LAYOUTS, read_manifest
from prepkit.store.parts import read_receipt
from prepkit.store.paths import OutputDir, PartDir
from prepkit.tokenize.references import load_reference
from prepkit.tokenize.staged import Staged
from prepkit.tokenize.staging import staged_for

log = logging.getLogger("prepkit")

_PROBE = "Two  Spaces,\nand a line."
EarlierPart = tuple[Slice, int, PartDir | None]  # with its weight


def _source_slices(parts: list[PartDir]) -> list[Slice]:
    """Raises InputError unless the files are still as they were."""
    receipts = [read_receipt(part) for part in parts]
    slices = [msgspec.convert(receipt.slice, Slice) for receipt in receipts if receipt]
    if len(slices) < len(parts):
        raise InputError("a part has lost its receipt")
    for file in {piece.file for slice_ in slices for piece in slice_.pieces}:
        try:
            require_unchanged(file)
        except InputError:
            raise InputError(f"its source {file.path} has changed or gone") from None
    return slices


def _keeps_text(staged: Staged) -> bool:
    reference = load_reference(staged)
    return reference.decode(reference.encode([_PROBE])[0].tolist()) == _PROBE


def earlier_sources(
    path: str, places: PlanContext, *, is_near: bool
) -> Iterator[tuple[Source, list[EarlierPart]]]:
    output = OutputDir(Path(path).expanduser().resolve())
    manifest = read_manifest(output)
    recipe = msgspec.convert(manifest.recipe, AnyRecipe)
    for split, info in manifest.splits.items():
        parts = [output.part(split, part.name) for part in info.parts]
        weights = [2 * part.size for part in info.parts]
        source = Source(str(output.root), split, recipe, Selection(skip_bad=True), is_earlier=True)
        try:
            if "map" in manifest.options:
                raise InputError("its records went through --map")
            yield source, list(zip(_source_slices(parts), weights, parts, strict=True))
        except InputError as error:
            if manifest.layout not in DOCUMENT_LAYOUTS:
                raise InputError(
                    f"--against {path}: {error}, and the texts of its recipe cannot be had from "
                    "its ids. Name its data as a dataset of this job instead, before the others."
                ) from None
            staged = staged_for(output, manifest, None, places.save_dir)
            if not (is_near or _keeps_text(staged)):
                raise InputError(
                    f"--against {path}: {error}, and {staged.info.name} changes case or spacing, "
                    "so exact copies cannot be told from its ids. Add --dedup near."
                ) from None
            log.info("--against %s: %s, so its %s texts are decoded.", path, error, split)
            slices = [Slice((Piece(pin_local(part.data)),)) for part in parts]
            decoding = msgspec.structs.replace(source, decoder=staged.folder)
            yield decoding, [(s, weight, None) for s, weight in zip(slices, weights, strict=True)]
