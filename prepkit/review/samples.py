"""Training rows as text, with their file and line, and with what the loss sees marked."""

import tempfile
from collections.abc import Callable
from itertools import groupby, zip_longest
from operator import itemgetter
from pathlib import Path

import numpy as np

from prepkit.errors import InputError, counted
from prepkit.kernels.columns import IGNORE, Array
from prepkit.loading.order import Shuffle
from prepkit.loading.origins import RecordOrigin, origins_of
from prepkit.loading.padding import Batch
from prepkit.loading.sampler import RowSampler
from prepkit.loading.stored import StoredSplit
from prepkit.loading.views import View
from prepkit.review.facts import DecodedRow, MarkedText
from prepkit.sources.origins import origins_in
from prepkit.store.column_info import Meaning
from prepkit.store.manifest import Manifest
from prepkit.store.paths import OutputDir, SaveDir
from prepkit.tokenize.references import Reference, load_reference
from prepkit.tokenize.staging import staged_for

Decode = Callable[[list[int]], str]


def find_tokenizer(
    output: OutputDir, manifest: Manifest, named: str | None
) -> tuple[Reference, list[int]]:
    """Return an output's tokenizer and its special ids. The user may have `named` where it is."""
    with tempfile.TemporaryDirectory(prefix="prepkit-") as folder:
        try:
            staged = staged_for(output, manifest, named, SaveDir(Path(folder)))
            return load_reference(staged), staged.control_ids
        except InputError as error:
            raise InputError(
                f"{error} To decode rows, name it with `prepkit inspect --tokenizer`."
            ) from None


def _decode_marked(name: str, ids: Array, trained: Array | bool, decode: Decode) -> MarkedText:
    """Decode ids into runs of text, each of which is either trained or not."""
    tokens = ids.tolist()
    text = decode(tokens)
    runs = []
    tokens_so_far = 0
    start = 0
    for is_trained, flags in groupby(np.broadcast_to(trained, ids.shape).tolist()):
        tokens_so_far += len(list(flags))
        # Each run is cut from the whole text: decoded alone, it could lose its first space.
        stop = max(start, len(decode(tokens[:tokens_so_far])))
        runs.append((text[start:stop], is_trained))
        start = stop
    return MarkedText(name, runs)


def _all_trained(name: str, text: str) -> MarkedText:
    return MarkedText(name, [(text, True)])


def _with_token_labels(name: str, ids: Array, labels: Array, decode: Decode) -> list[MarkedText]:
    """Show ids with their trained tokens marked, and also the labels if those are other ids."""
    trained = labels != IGNORE
    texts = [_decode_marked(name, ids, trained, decode)]
    if (ids != labels)[trained].any():
        words = " ".join(decode([label]).strip() for label in labels[trained].tolist())
        texts.append(_all_trained("target", words))
    return texts


def _with_tags(ids: Array, labels: Array, classes: list[str], decode: Decode) -> list[MarkedText]:
    """Show ids, and each token that has a class as TOKEN/CLASS."""
    is_tagged = labels != IGNORE
    tags = [
        f"{decode([ids[position]]).strip()}/{classes[labels[position]]}"
        for position in np.flatnonzero(is_tagged).tolist()
    ]
    return [_decode_marked("input", ids, is_tagged, decode), _all_trained("tags", " ".join(tags))]


def _row_labels(row: Batch, view: View) -> list[MarkedText]:
    """Show the labels that belong to a whole row, such as its class or its score."""
    classes = view.manifest.label_names
    texts = []
    for name in view.padding.named("class", "score", "verdict", "margin", "class_flags"):
        if name not in row:
            continue
        value = row[name]
        meaning = view.padding.columns[name].meaning
        if meaning == "class_flags":
            label = ", ".join(classes[index] for index in np.flatnonzero(value > 0)) or "(none)"
        elif meaning == "verdict":
            label = "good" if value else "bad"
        elif value == IGNORE:
            continue
        elif classes:
            label = classes[int(value)]
        else:
            label = f"{value:g}"
        texts.append(_all_trained("margin" if meaning == "margin" else "label", label))
    return texts


def _values_with_meaning(row: Batch, view: View, meaning: Meaning) -> list[Array]:
    return [row[name] for name in view.padding.named(meaning)]


def _sequences(row: Batch, view: View, decode: Decode) -> list[MarkedText]:
    """Show each of a row's sequences of ids: its input, or its two sides, and any target."""
    columns = view.padding.named("ids")
    names = [column.removesuffix("_ids").removesuffix("_input") for column in columns]
    names[0] = "chosen" if "rejected" in names else "input"
    token_labels = _values_with_meaning(row, view, "token_labels")
    texts = []
    for name, column, labels in zip_longest(names, columns, token_labels):
        is_real = row[str(view.padding.columns[column].mask)]
        ids = row[column][is_real]
        if labels is None:
            texts.append(_decode_marked(name, ids, trained=False, decode=decode))
        else:
            texts += _with_token_labels(name, ids, labels[is_real], decode)
    for padded_target in _values_with_meaning(row, view, "target_ids"):
        target = padded_target[padded_target != IGNORE]
        if len(target):
            texts.append(_decode_marked("target", target, trained=True, decode=decode))
    return texts


def texts_of(view: View, index: int, decode: Decode) -> list[MarkedText]:
    """Return one training row as texts, in the way that suits its kind of labels."""
    row = {name: values[0] for name, values in view.rows([index]).items()}
    classes = view.manifest.label_names
    ids = row["input_ids"]
    is_real = row["attention_mask"]
    labels = _values_with_meaning(row, view, "class")
    label = next((value for value in labels if value != IGNORE), None)

    if ids.ndim == 2:  # multiple choice: the right choice is marked
        return [
            _decode_marked(name, choice_ids[mask], number == label, decode)
            for number, (name, choice_ids, mask) in enumerate(
                zip(classes, ids, is_real, strict=True)
            )
        ]
    if span := _values_with_meaning(row, view, "position"):  # the answer in a passage is marked
        positions = np.arange(is_real.sum())
        is_in_span = (span[0] <= positions) & (positions <= span[-1])
        return [_decode_marked("input", ids[is_real], is_in_span, decode)]
    if tags := _values_with_meaning(row, view, "token_classes"):
        return _with_tags(ids[is_real], tags[0][is_real], classes, decode)
    texts = _sequences(row, view, decode)
    if view.manifest.layout == "sentence_pairs":  # as in BERT, the label 0 means that it is next
        return [*texts, _all_trained("is next", "no" if label else "yes")]
    return texts + _row_labels(row, view)


def _origins_in_brief(records: list[RecordOrigin]) -> str:
    """Return where records come from, with each file named once: "a.jsonl, line 1, 2, 3"."""
    phrases = []
    for file, of_file in groupby(records, lambda record: record["file"] or record["origin"]):
        first, *others = of_file
        lines = (str(record["line"]) for record in others if record["file"] == file)
        phrases.append(", ".join([first["origin"], *lines]))
    return "; ".join(phrases)


def _existing_rows(rows: range, row_count: int, split: str) -> range:
    """Cut a range of rows off at the end of a split. Raise InputError if it starts past that."""
    if rows.start and rows.start >= row_count:
        raise InputError(
            f"--start {rows.start} is past the {counted(row_count, 'row')} of {split}."
        )
    return range(row_count)[rows.start : rows.stop]


def text_samples(
    output: OutputDir, manifest: Manifest, split: str, rows: range
) -> list[DecodedRow]:
    """Return some documents of a text output."""
    info = manifest.splits[split]
    rows = _existing_rows(rows, info.rows, split)
    stored = StoredSplit(output, split, info, manifest.fingerprint)
    samples = []
    for row in rows:
        part, row_in_part = stored.place_in_file(row)
        (record,) = origins_in(stored.part(part), [row_in_part])
        origin = record.origin
        text = MarkedText("text", [(stored.values(row, ["text"])["text"], False)])
        samples.append(DecodedRow(split, row, origin, [text], origins=[origin], places=origin))
    return samples


def samples_of(view: View, split: str, rows: range, decode: Decode) -> list[DecodedRow]:
    """Return some training rows, each with the records that it was made from."""
    rows = _existing_rows(rows, len(view), split)
    sampler = RowSampler([view], "", flatten=False)
    in_order = sampler.indices_between(rows.start, rows.stop, epoch=0, shuffle=Shuffle())
    samples = []
    for row, of_row in groupby(origins_of(sampler, in_order), itemgetter("row")):
        records = list(of_row)
        origins = [record["origin"] for record in records]
        texts = texts_of(view, row, decode)
        samples.append(
            DecodedRow(split, row, origins[0], texts, origins, _origins_in_brief(records))
        )
    return samples
