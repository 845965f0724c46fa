"""The earlier outputs that --against names, as lanes for a Compare.

Their documents are read from their own source, or as they were stored. Where those have gone, the
texts are decoded from the ids.
"""

import logging
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from prepkit.errors import InputError
from prepkit.plan.lanes import Lane
from prepkit.plan.step_planner import EarlierSplit
from prepkit.recipes import AnyRecipe
from prepkit.recipes.lm import LanguageModel
from prepkit.sources.documents import ReadOptions
from prepkit.sources.kept_documents import KeptDocuments
from prepkit.sources.records import Piece, SizedSlice, Slice
from prepkit.sources.storage.files import pin_local
from prepkit.store import older
from prepkit.store.keys import key_of
from prepkit.store.manifest import DOCUMENT_LAYOUTS, Manifest, read_manifest
from prepkit.store.paths import OutputDir, SaveDir
from prepkit.tokenize.references import load_reference
from prepkit.tokenize.staged import StagedTokenizer
from prepkit.tokenize.staging import staged_for

log = logging.getLogger("prepkit")

_PROBE = "Two  Spaces,\nand a line."
_TEXT_BYTES_PER_STORED_BYTE = 2  # an id of two bytes stands for about four bytes of text


def _decoder(
    output: OutputDir, manifest: Manifest, cause: str, save_dir: SaveDir, is_lenient: bool
) -> StagedTokenizer:
    """Return the tokenizer that gives an output's texts back from its ids, or raise InputError.

    `cause` says why its source cannot be read. With `is_lenient`, case and spacing may be lost.
    """
    if manifest.layout not in DOCUMENT_LAYOUTS:
        raise InputError(
            f"Cannot compare with {output.root}: {cause}, and its recipe's texts cannot be "
            "recovered from its ids. Name its data as a dataset of this job instead, before the "
            "others."
        )
    staged = staged_for(output, manifest, None, save_dir)
    reference = load_reference(staged)
    if not is_lenient and reference.decode(reference.encode([_PROBE])[0].tolist()) != _PROBE:
        raise InputError(
            f"Cannot compare with {output.root}: {cause}, and {staged.info.name} changes case or "
            "spacing, so exact copies cannot be found from its ids. Add --dedup near."
        )
    return staged


def earlier_splits(path: str, save_dir: SaveDir, *, is_lenient: bool) -> Iterator[EarlierSplit]:
    """Yield each split of the output at `path`, with a slice for each of its parts."""
    output = OutputDir(Path(path).expanduser().resolve())
    manifest = read_manifest(output)
    reader = msgspec.convert(manifest.recipe, AnyRecipe).as_reader()
    is_rewritten = older.is_rewritten(manifest)
    for split, info in manifest.splits.items():
        parts = [output.part(split, part.name) for part in info.parts]
        lane = Lane(
            dataset=str(output.root),
            split=split,
            role="earlier",
            reader=reader,
            options=ReadOptions(skip_bad=True),
            steps=[],
        )
        originals = []  # of each part: the documents that gave its rows
        if manifest.layout != "text":  # a text output holds its documents itself
            try:
                originals = [KeptDocuments(part, is_rewritten=is_rewritten) for part in parts]
            except InputError as error:
                decoder = _decoder(output, manifest, str(error), save_dir, is_lenient)
                log.info("%s: %s, so its %s texts are decoded.", path, error, split)
                lane = replace(lane, decoder=decoder.folder)

        has_originals = bool(originals)
        if has_originals:
            lane = replace(lane, is_rewritten=is_rewritten)
            slices = [documents.slice for documents in originals]
        else:  # the parts themselves are read, as files of plain documents
            lane = replace(lane, reader=LanguageModel())
            slices = [Slice((Piece(pin_local(part.data)),)) for part in parts]
        yield EarlierSplit(
            lane,
            slices=[
                SizedSlice(slice_, _TEXT_BYTES_PER_STORED_BYTE * part.size)
                for slice_, part in zip(slices, info.parts, strict=True)
            ],
            parts=[str(part.root) for part in parts] if has_originals else [],
            keys=[
                key_of("earlier part", part.name, part.sha256, has_originals) for part in info.parts
            ],
        )
