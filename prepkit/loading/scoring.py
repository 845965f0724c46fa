"""What scoring a model needs of an output's rows, so that its source is not read again."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from prepkit.errors import InputError, counted
from prepkit.kernels.columns import IGNORE, Array
from prepkit.loading.views import View
from prepkit.store.column_info import Meaning

_CANDIDATES = 20  # starts and ends that are tried in each window, as in transformers' script


def _cells(view: View, *names: str) -> Iterator[tuple[Any, ...]]:
    """Yield each stored row's values in these columns, as Python objects."""
    for batch in view.stored.record_batches():
        yield from zip(*(batch[name].to_pylist() for name in names), strict=True)


def _column_meaning(view: View, *meanings: Meaning) -> str | None:
    """Return the name of the first stored column that has one of these meanings."""
    return next(iter(view.stored_columns_meaning(*meanings)), None)


def _refusal(view: View, what: str) -> InputError:
    recipe = view.manifest.recipe["name"]
    return InputError(f"{view.output.root} has no {what}: the recipe {recipe} made it.")


def _require_stored_rows(view: View) -> None:
    if view.joins_rows:
        raise InputError("Blocks and packed rows have no answers of their own. Score their loss.")


def _last_answer(labels: list[int]) -> slice:
    """Return the last run of trained tokens, or an empty one at the row's end."""
    trained = np.flatnonzero(np.array(labels) != IGNORE)
    if not len(trained):
        return slice(len(labels), len(labels))
    gaps = np.flatnonzero(np.diff(trained) > 1)
    start = trained[gaps[-1] + 1] if len(gaps) else trained[0]
    return slice(int(start), int(trained[-1]) + 1)


def prompts_of(view: View) -> list[list[int]]:
    """Return each row's ids before its last answer."""
    _require_stored_rows(view)
    if view.manifest.layout == "preferences":
        return [ids for (ids,) in _cells(view, "prompt_ids")]
    if view.manifest.layout == "prompts" or _column_meaning(view, "target_ids"):
        return [ids for (ids,) in _cells(view, "input_ids")]
    column = _column_meaning(view, "token_labels")
    if column is None:
        raise _refusal(view, "prompts to generate from")
    return [ids[: _last_answer(labels).start] for ids, labels in _cells(view, "input_ids", column)]


class _QaRecord(NamedTuple):
    """A question of a qa output, with the rows that hold the windows of its passage."""

    id: str
    context: str
    answers: list[str]
    rows: list[int]


def _questions(view: View) -> list[_QaRecord]:
    _require_stored_rows(view)
    if "example_id" not in view.stored_columns:
        raise _refusal(view, "answers in a passage")
    if "references" not in view.stored_columns:
        raise InputError(
            f"An earlier release made {view.output.root}, and stored no answer texts. Run the "
            "command that made it again."
        )
    questions: list[_QaRecord] = []
    for row, (example_id, references) in enumerate(_cells(view, "example_id", "references")):
        if references:  # only a record's first row has them
            questions.append(_QaRecord(id=example_id, rows=[], **json.loads(references)))
        questions[-1].rows.append(row)
    return questions


def tags_of(view: View, classes: Sequence[Sequence[int]], names: Sequence[str]) -> list[list[str]]:
    """Return each record's tag for each word: the name of the class of the word's first token."""
    _require_stored_rows(view)
    if "word_ids" not in view.stored_columns:
        raise _refusal(view, "tags")
    _require_one_per_row(view, classes)
    records: list[list[str]] = []
    for predicted, (words, window) in zip(classes, _cells(view, "word_ids", "window"), strict=True):
        if not window:
            records.append([])
        word_starts = np.flatnonzero((np.array(words) >= 0) & (np.diff(words, prepend=-1) != 0))
        records[-1] += [names[int(predicted[start])] for start in word_starts.tolist()]
    return records


def _require_one_per_row(view: View, predictions: Sequence[Any]) -> None:
    if len(predictions) != len(view):
        raise InputError(
            f"Got {counted(len(predictions), 'prediction')} for {counted(len(view), 'row')}. "
            "Give one for each row, in order."
        )


def _tokenizer_of(view: View) -> Any:
    from transformers import AutoTokenizer

    manifest = view.manifest
    return AutoTokenizer.from_pretrained(
        view.output.tokenizer if manifest.tokenizer_files else manifest.tokenizer.name
    )


def references_of(view: View, tokenizer: Any) -> list[Any]:
    """Return what is right: a class, a score or a text for each row; tags or answers a record."""
    _require_stored_rows(view)
    if not view.stored.info.labelled:
        raise InputError(f"The {view.split} split of {view.output.root} has no labels.")
    if "example_id" in view.stored_columns:
        return [question.answers for question in _questions(view)]
    if column := _column_meaning(view, "token_classes"):
        labels = [classes for (classes,) in _cells(view, column)]
        return tags_of(view, labels, view.manifest.label_names)
    if column := _column_meaning(view, "class", "score", "class_flags"):
        return [value for (value,) in _cells(view, column)]
    if column := _column_meaning(view, "target_ids"):
        answers = [ids for (ids,) in _cells(view, column)]
    elif column := _column_meaning(view, "token_labels"):
        answers = [labels[_last_answer(labels)] for (labels,) in _cells(view, column)]
    else:
        raise _refusal(view, "answers beside the columns of to_hf()")
    decode = (tokenizer or _tokenizer_of(view)).decode
    settings = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    return [decode(ids, **settings).strip() for ids in answers]


def _best_span(
    starts: Array, ends: Array, offsets: list[list[int] | None], max_tokens: int
) -> tuple[float, int, int]:
    """Return a window's best score, and that span's first and last character."""
    best = (-np.inf, 0, 0)
    firsts = np.argsort(-starts[: len(offsets)])[:_CANDIDATES].tolist()
    lasts = np.argsort(-ends[: len(offsets)])[:_CANDIDATES].tolist()
    for first in firsts:
        for last in lasts:
            opening = offsets[first]  # None for a token that is not of the passage
            closing = offsets[last]
            score = float(starts[first] + ends[last])
            if opening and closing and 0 <= last - first < max_tokens and score > best[0]:
                best = (score, opening[0], closing[1])
    return best


def answers_of(
    view: View,
    start_logits: Sequence[Any],
    end_logits: Sequence[Any],
    max_tokens: int,
    null_threshold: float | None,
) -> list[str]:
    """Return each qa record's best answer over its windows, or "" where no answer scores better."""
    questions = _questions(view)
    if "offset_mapping" not in view.stored_columns:
        raise InputError(f"{view.output.root} is for a model that writes its answers out.")
    _require_one_per_row(view, start_logits)
    _require_one_per_row(view, end_logits)
    windows = _cells(view, "offset_mapping")
    answers = []
    for question in questions:
        spans = []
        null_scores = []
        for row in question.rows:
            starts = np.asarray(start_logits[row], np.float32)
            ends = np.asarray(end_logits[row], np.float32)
            (offsets,) = next(windows)
            spans.append(_best_span(starts, ends, offsets, max_tokens))
            null_scores.append(float(starts[0] + ends[0]))
        score, start, stop = max(spans, key=lambda span: span[0])
        is_null = null_threshold is not None and min(null_scores) - score > null_threshold
        answers.append("" if is_null else question.context[start:stop])
    return answers
