"""A user's own dataset as an Input."""

import logging
import re
from collections import Counter
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from prepkit.errors import InputError
from prepkit.plan.catalogue import DEFAULT_SEQ_LEN
from prepkit.plan.inputs import Input, Places, in_usual_order
from prepkit.plan.job import Data, split_commas
from prepkit.plan.job_file import split_and_path
from prepkit.plan.label_scan import with_labels
from prepkit.recipes import AnyRecipe, Classify, LanguageModel
from prepkit.sources import remote
from prepkit.sources.examples import Holdout, Selection, outcomes
from prepkit.sources.files import COMPRESSIONS, find_files, normalise, pin_local, saved_dataset
from prepkit.sources.hub_datasets import hub_dataset
from prepkit.sources.mapping import find_mapper
from prepkit.sources.read import SliceReader
from prepkit.sources.records import File, Piece, Slice
from prepkit.store.digest import digest
from prepkit.store.manifest import SourceInfo
from prepkit.store.paths import folder_name

log = logging.getLogger("prepkit")

_PEEKED_FILES = 16
_PEEKED_RECORDS = 100


def output_name(data: Data) -> str:
    """`--name`, else the name of the first file, folder or dataset."""
    if data.name is not None:
        return folder_name("--name", data.name)
    first = data.dataset or normalise(split_and_path((data.data or [""])[0])[1])
    path = Path(re.split(r"/[^/]*[*?\[]", first)[0] if not Path(first).exists() else first)
    path = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return folder_name("--name", path.name if data.dataset or path.is_dir() else path.stem)


def _listed_files(data: Data) -> tuple[dict[str, list[File]], SourceInfo]:
    files: dict[str, list[File]] = {}
    patterns = []
    for split, written in map(split_and_path, data.data or []):
        pattern = normalise(written)
        patterns.append(pattern)
        saved = None if "://" in pattern else saved_dataset(Path(pattern))
        if saved is None:
            found = {split or "train": find_files(pattern, data.input_format)}
        elif split and "" not in saved:
            raise InputError(f"{pattern} holds several splits. Name one: {split}={pattern}/{split}")
        else:
            found = {name or split or "train": list(map(pin_local, saved[name])) for name in saved}
        for name, more in found.items():
            files.setdefault(name, []).extend(more)
    for split, pinned in files.items():
        path, times = Counter(file.path for file in pinned).most_common(1)[0]
        if times > 1:
            raise InputError(f"{path} is named {times} times for the {split} split. Name it once.")
    return files, SourceInfo(name="files", paths=patterns)


def _downloaded(file: File, places: Places) -> File:
    if not file.is_remote:
        return file
    target = places.save_dir.downloads / "urls" / digest(file)[:32]
    if not target.is_file():
        log.info("Downloading %s", file.path)
        remote.download(file.path, file.size, target)
    return replace(file, copy=str(target))


def own_files(
    data: Data, places: Places, *, download: bool = False
) -> tuple[dict[str, list[File]], SourceInfo]:
    if data.dataset:
        paths, commit = hub_dataset(
            data.dataset, data.config, data.revision, places.save_dir.downloads, places.mirror
        )
        files = {split: [pin_local(p, data.input_format) for p in paths[split]] for split in paths}
        name = "/".join(filter(None, (data.dataset, data.config)))
        source = SourceInfo(name=name, revision=commit)
    else:
        files, source = _listed_files(data)
    if download:
        files = {split: [_downloaded(file, places) for file in files[split]] for split in files}
    ordered = {folder_name("split", split): files[split] for split in in_usual_order(list(files))}
    return ordered, replace(source, limit=data.limit)


def own_recipe(data: Data) -> AnyRecipe:
    """The recipe that the options describe, or InputError if they do not fit together."""
    columns = tuple(split_commas([data.text_column or "text"]))
    if data.data and data.dataset:
        raise InputError("Give --data or --dataset, not both.")
    if data.recipe is None:
        raise InputError("Say what to make of your data: --recipe lm or --recipe classify.")
    if data.recipe == "lm":
        if data.labels or data.label_column:
            raise InputError("--labels and --label-column go with --recipe classify, not lm.")
        return LanguageModel(text_column=data.text_column or "text")
    if len(columns) not in (1, 2):
        raise InputError(f"--text-column takes one column or two, not {len(columns)}.")
    return Classify(text_columns=columns, label_column=data.label_column or "label")


def _peek(
    files: list[File], data: Data, recipe: AnyRecipe, selection: Selection, places: Places
) -> None:
    """Read the first records of the first files, so that a wrong column queues nothing."""
    for file in files[:_PEEKED_FILES]:
        head = Slice((Piece(file),), document=data.document or "line")
        reader = SliceReader(head, selection.columns(recipe.fields), places.save_dir.cuts)
        records = islice(reader, min(data.limit or _PEEKED_RECORDS, _PEEKED_RECORDS))
        seen = list(outcomes(records, selection, recipe.text_fields, recipe.read))
        problems = [outcome.skipped for outcome in seen if outcome and outcome.skipped]
        if len(problems) == _PEEKED_RECORDS:
            raise InputError(f"The first {len(problems)} records are all bad. {problems[0]}")
        if data.limit:
            return


def own_input(data: Data, places: Places, *, download: bool) -> Input:
    recipe = own_recipe(data)
    files, source = own_files(data, places, download=download)
    selection = Selection(find_mapper(data.map) if data.map else None, skip_bad=bool(data.skip_bad))
    document = data.document or "line"
    splits = {split: places.slice(files[split], data.limit, document) for split in files}
    if isinstance(recipe, Classify):
        recipe = with_labels(recipe, split_commas(data.labels), splits, selection, places.save_dir)
    for split_files in files.values():
        _peek(split_files, data, recipe, selection, places)
    selections = dict.fromkeys(splits, selection)
    if fraction := data.validation_fraction:
        if "validation" in splits or "train" not in splits:
            raise InputError("--validation-fraction needs a train split and no validation split.")
        splits["validation"] = splits["train"]
        selections["train"] = replace(selection, holdout=Holdout(fraction, "train"))
        selections["validation"] = replace(selection, holdout=Holdout(fraction, "validation"))
    splits = {split: splits[split] for split in in_usual_order(list(splits))}
    seq_len = data.seq_len or DEFAULT_SEQ_LEN
    name = output_name(data)
    return Input(name, source, recipe, seq_len, splits, selections, document, is_task=False)
