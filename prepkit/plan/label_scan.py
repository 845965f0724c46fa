"""One label mapping for all of a dataset's parts and splits, fixed before any part is built."""

import logging

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from prepkit.errors import InputError, suggest
from prepkit.recipes import Classify
from prepkit.recipes.labels import as_number, label_key
from prepkit.sources.examples import Selection, outcomes
from prepkit.sources.read import SliceReader
from prepkit.sources.records import Fields, Piece, Slice
from prepkit.sources.slicing import Sized
from prepkit.sources.tables import class_names
from prepkit.store.commit import write_json
from prepkit.store.digest import digest
from prepkit.store.paths import SaveDir

log = logging.getLogger("prepkit")

MAX_CLASSES = 10_000
MAX_SCANNED_BYTES = 2 << 30
REGRESSION = ["regression"]


class Scan(Struct):
    """A slice's distinct labels (a sample, past the limit) and the columns that it has."""

    keys: set[str] = set()
    columns: set[str] = set()
    all_numbers: bool = True


def _scan(slice_: Slice, recipe: Classify, selection: Selection, save_dir: SaveDir) -> Scan:
    mapper = selection.mapper and selection.mapper.identity
    name = digest(slice_.identity(), recipe.fields, mapper, selection.skip_bad)
    cached = save_dir.scans / f"{name[:32]}.json"
    if cached.is_file():
        return msgspec.json.decode(cached.read_bytes(), type=Scan)
    scan = Scan()

    def note(fields: Fields) -> None:
        key = label_key(fields.get(recipe.label_column))
        if recipe.read({**fields, recipe.label_column: None}) is None:
            return
        if recipe.label_column in fields or len(scan.columns) < 100:
            scan.columns.update(map(str, fields))
        if key is not None and key not in scan.keys:
            scan.all_numbers &= as_number(key) is not None
            if len(scan.keys) <= MAX_CLASSES:
                scan.keys.add(key)

    reader = SliceReader(slice_, selection.columns(recipe.fields), save_dir.cuts)
    for _ in outcomes(reader, selection, recipe.text_fields, note):
        pass
    write_json(cached, scan)
    return scan


def _uncut(sized: list[Sized]) -> list[Slice]:
    """The slices, with each file that a job would cut read whole, once."""

    def whole(slice_: Slice) -> Slice:
        pieces = (Piece(piece.file) if piece.needs_cut else piece for piece in slice_.pieces)
        return replace(slice_, pieces=tuple(pieces))

    return list(dict.fromkeys(whole(slice_) for slice_, _ in sized))


def _from_scans(recipe: Classify, scans: dict[str, list[Scan]]) -> Classify:
    everything = [scan for split in scans.values() for scan in split]
    columns = sorted({column for scan in everything for column in scan.columns})
    if columns and recipe.label_column not in columns:
        raise InputError(
            f"The data has no column {recipe.label_column!r}. "
            f"{suggest(recipe.label_column, columns)} Name yours with --label-column."
        )
    by_split = [set().union(*(scan.keys for scan in split)) for split in scans.values()]
    # A split with nothing but -1 is unlabelled, as GLUE's test splits are.
    keys: set[str] = set().union(*(found for found in by_split if found != {"-1"}))
    if not keys:
        raise InputError(
            f"No record has a label in {recipe.label_column!r}. Give them with --labels."
        )
    numeric = all(scan.all_numbers for scan in everything)
    if numeric and not all(key.lstrip("-").isdigit() for key in keys):
        log.info("The labels in %r are taken as regression targets.", recipe.label_column)
        is_marker = {"-1"} in by_split and "-1" not in keys
        return replace(recipe, unlabelled_score=-1.0 if is_marker else None)
    if len(keys) > MAX_CLASSES:
        raise InputError(
            f"{recipe.label_column!r} has more than {MAX_CLASSES:,} different values. Check "
            "--label-column, or give --labels regression."
        )
    names = sorted(keys, key=lambda key: (as_number(key) or 0, key) if numeric else (0, key))
    if "-1" in keys:
        others = ",".join(name for name in names[:20] if name != "-1")
        raise InputError(
            f"In {recipe.label_column!r}, -1 may be a class or mean no label. Say which: "
            f"--labels=-1,{others} or --labels {others}"
        )
    log.info("Labels: %s", ", ".join(f"{i} = {name}" for i, name in enumerate(names[:20])))
    return replace(recipe, labels=tuple(names))


def with_labels(
    recipe: Classify,
    given: list[str],
    splits: dict[str, list[Sized]],
    selection: Selection,
    save_dir: SaveDir,
) -> Classify:
    """The recipe with its classes: from the files' schema, from --labels, or by reading."""
    if given == REGRESSION:
        return recipe
    firsts = [sized[0].slice.pieces[0].file for sized in splits.values() if sized]
    declared = [] if selection.mapper else [class_names(f, recipe.label_column) for f in firsts]
    if names := next(filter(None, declared), None):
        if any(other and other != names for other in [*declared, given]):
            raise InputError(
                f"The files declare the classes {', '.join(names)} in that order, and --labels or "
                "another split says otherwise."
            )
        return replace(recipe, labels=tuple(names), by_index=True)
    if given:
        return replace(recipe, labels=tuple(dict.fromkeys(label_key(n) or n for n in given)))
    if sum(weight for sized in splits.values() for _, weight in sized) > MAX_SCANNED_BYTES:
        raise InputError(
            f"The data is over {MAX_SCANNED_BYTES >> 30} GB, too much to read here for its labels. "
            "Give them: --labels A,B,C or --labels regression."
        )
    scans = {
        split: [_scan(slice_, recipe, selection, save_dir) for slice_ in _uncut(sized)]
        for split, sized in splits.items()
    }
    return _from_scans(recipe, scans)
