"""--decontaminate: the items of tasks' held-out splits and of a user's own files."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from prepkit.errors import InputError, RecordError, UnreachableError, suggest
from prepkit.job.choices import catalogue, find_task
from prepkit.job.options import Data, Job
from prepkit.kernels.benchmark_index import Item
from prepkit.plan.inputs import PlanContext
from prepkit.plan.task_inputs import task_input
from prepkit.plan.user_files import user_files, with_reading
from prepkit.sources.fields.lookup import fold, optional_value, strings_in
from prepkit.sources.fields.parsing import fields_of
from prepkit.sources.fields.usage import holds_prose
from prepkit.sources.read import SliceReader
from prepkit.sources.records import Fields, Slice
from prepkit.sources.slicing import uncut
from prepkit.sources.split_names import held_out_splits

_MOST_CHARACTERS = 50_000_000
_QUESTIONS = ("question", "problem", "prompt", "instruction", "query", "input", "text", "sentence")
_ANSWERS = ("answer", "answers", "solution", "canonical_solution", "output", "response", "target")
_CHOICES = ("choices", "options", "endings", "a", "b", "c", "d", "e")


def _texts(value: Any) -> list[str]:
    value = value.get("text", value.get("content", value)) if isinstance(value, dict) else value
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    found = [str(value)] if type(value) in (int, float) else strings_in(value)
    return [text.encode(errors="replace").decode() for text in found if text.strip()]


def _parts(fields: Fields, columns: list[str]) -> tuple[str, list[str], list[str]]:
    """The question, the right answers and the other choices. A task names its `columns`."""
    by_name = {fold(name): value for name, value in fields.items()}
    asked = [text for name in columns for text in _texts(optional_value(fields, name))]
    asked = asked or next(filter(None, map(_texts, map(by_name.get, _QUESTIONS))), [])
    if not asked:  # columns that have other names, or a chat
        said = [t for v in fields.values() for t in _texts(v) if holds_prose(t)]
        asked = sorted(said, key=len, reverse=True)[:1] if "messages" not in by_name else said[-2:]
    choices = [text for name in _CHOICES for text in _texts(by_name.get(name))]
    answers = list(dict.fromkeys(text for name in _ANSWERS for text in _texts(by_name.get(name))))
    marks = {mark: text for n, text in enumerate(choices[:26]) for mark in (str(n), chr(65 + n))}
    answers = [answer if answer in choices else marks.get(answer, answer) for answer in answers]
    question, *more = asked or [""]
    # A pair's second text stands for the answer; a context is left out, as it is public prose.
    is_passage = "context" in columns
    others = [choice for choice in choices if choice not in answers]
    return question, answers or ([] if is_passage else more), others


def _slices(name: str, job: Job, places: PlanContext) -> tuple[list[Slice], list[str]]:
    names = {known for key, task in catalogue().items() for known in (key, task.output)}
    if name.lower() not in names:
        if not (Path(name).expanduser().exists() or set(name) & set("/*?.")):
            raise InputError(
                f"--decontaminate {name}: that is no task and no file. {suggest(name, catalogue())}"
            )
        data = Data(data=[name])
        files = with_reading(user_files(data, places).files, data)
        held = [split for split in files if split in held_out_splits(files)] or list(files)
        return uncut([own for s in held for own in places.slice(files[s], None, "line")]), []
    try:
        found = task_input(find_task(name), replace(Job(), data_root=job.data_root), places)
    except UnreachableError as error:
        cause = str(error).replace(", or use --synthetic", "").replace(" or use --synthetic", "")
        raise InputError(f"--decontaminate {name}: {cause}") from None
    held_out = [sized for s in found.splits if s in found.held_out for sized in found.splits[s]]
    return uncut(held_out), found.recipe.text_fields


def _items(name: str, job: Job, places: PlanContext) -> Iterator[Item]:
    slices, columns = _slices(name, job, places)
    for slice_ in slices:
        for record in SliceReader(slice_, None, places.save_dir.cuts):
            origin = record.origin.describe(record.number)
            try:
                yield Item(name, origin.rpartition("/")[2], *_parts(fields_of(record), columns))
            except RecordError as error:
                raise InputError(f"--decontaminate: {origin}: {error}.") from None


def benchmark_items(names: list[str], job: Job, places: PlanContext) -> list[Item]:
    items, size = list[Item](), 0
    for name in names:
        before = len(items)
        for item in _items(name, job, places):
            items.append(item)
            if (size := size + sum(map(len, (item.question, *item.answers)))) > _MOST_CHARACTERS:
                raise InputError(
                    f"--decontaminate {name}: the benchmarks hold over {_MOST_CHARACTERS:,} "
                    "characters. To leave out what a corpus holds, prepare it, and use --against."
                )
        if not any(item.question for item in items[before:]):
            raise InputError(f"--decontaminate {name}: it has no held-out item with any text.")
    return items
