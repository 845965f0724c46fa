"""What scoring a model needs of an output's rows, so that its source is not read again."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from prepkit.errors import InputError
from prepkit.kernels.columns import IGNORE, Array
from prepkit.loading.views import View

_BEST_PLACES = 20  # starts and ends that are tried in each window, as in transformers' script


def _cells(view: View, *names: str) -> Iterator[tuple[Any, ...]]:
    for batch in view.stored.record_batches():
        yield from zip(*(batch[name].to_pylist() for name in names), strict=True)


def _column_meaning(view: View, *meanings: str) -> str | None:
    return next((n for n, c in view.stored_columns.items() if c.meaning in meanings), None)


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
    return slice(int(trained[gaps[-1] + 1] if len(gaps) else trained[0]), int(trained[-1]) + 1)


def prompts_of(view: View) -> list[list[int]]:
    _require_stored_rows(view)
    if view.manifest.layout == "preferences":
        return [ids for (ids,) in _cells(view, "prompt_ids")]
    if view.manifest.layout == "prompts" or _column_meaning(view, "target_ids"):
        return [ids for (ids,) in _cells(view, "input_ids")]
    if not (column := _column_meaning(view, "token_labels")):
        raise _refusal(view, "prompts to generate from")
    return [ids[: _last_answer(labels).start] for ids, labels in _cells(view, "input_ids", column)]


class _Question(NamedTuple):
    id: str
    context: str
    answers: list[str]
    rows: list[int]


def _questions(view: View) -> list[_Question]:
    _require_stored_rows(view)
    if "example_id" not in view.stored_columns:
        raise _refusal(view, "answers in a passage")
    if "references" not in view.stored_columns:
        raise InputError(
            f"An earlier release made {view.output.root}, and stored no answer texts. Run the "
            "command that made it again."
        )
    questions: list[_Question] = []
    for row, (name, stored) in enumerate(_cells(view, "example_id", "references")):
        if stored:
            questions.append(_Question(id=name, rows=[], **json.loads(stored)))
        questions[-1].rows.append(row)
    return questions


def tags_of(view: View, classes: Sequence[Sequence[int]], names: Sequence[str]) -> list[list[str]]:
    _require_stored_rows(view)
    if "word_ids" not in view.stored_columns:
        raise _refusal(view, "tags")
    _require_one_a_row(view, classes)
    records: list[list[str]] = []
    for predicted, (words, window) in zip(classes, _cells(view, "word_ids", "window"), strict=True):
        if not window:
            records.append([])
        places = np.flatnonzero((np.array(words) >= 0) & (np.diff(words, prepend=-1) != 0))
        records[-1] += [names[int(predicted[place])] for place in places.tolist()]
    return records


def _require_one_a_row(view: View, predictions: Sequence[Any]) -> None:
    if len(predictions) != len(view):
        raise InputError(
            f"There are {len(predictions):,} predictions for {len(view):,} rows. Give one for "
            "each row, in order."
        )


def _tokenizer_of(view: View) -> Any:
    from transformers import AutoTokenizer

    manifest = view.manifest
    return AutoTokenizer.from_pretrained(
        view.output.tokenizer if manifest.tokenizer_files else manifest.tokenizer.name
    )


def references_of(view: View, tokenizer: Any) -> list[Any]:
    _require_stored_rows(view)
    if not view.stored.info.labelled:
        raise InputError(f"The {view.split} split of {view.output.root} has no labels.")
    if "example_id" in view.stored_columns:
        return [question.answers for question in _questions(view)]
    if column := _column_meaning(view, "token_classes"):
        labels = [of_row for (of_row,) in _cells(view, column)]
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
    firsts, lasts = (np.argsort(-s[: len(offsets)])[:_BEST_PLACES].tolist() for s in (starts, ends))
    for first in firsts:
        for last in lasts:
            opening, closing = offsets[first], offsets[last]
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
    questions = _questions(view)
    if "offset_mapping" not in view.stored_columns:
        raise InputError(f"{view.output.root} is for a model that writes its answers out.")
    _require_one_a_row(view, start_logits)
    _require_one_a_row(view, end_logits)
    windows = _cells(view, "offset_mapping")
    answers = []
    for question in questions:
        spans = []
        null_scores = []
        for row in question.rows:
            starts, ends = (np.asarray(of[row], np.float32) for of in (start_logits, end_logits))
            spans.append(_best_span(starts, ends, next(windows)[0], max_tokens))
            null_scores.append(float(starts[0] + ends[0]))
        score, start, stop = max(spans, key=lambda span: span[0])
        is_null = null_threshold is not None and min(null_scores) - score > null_threshold
        answers.append("" if is_null else question.context[start:stop])
    return answers
