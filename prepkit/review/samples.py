"""Training rows as text, with their file and line, and with what the loss sees marked."""

import tempfile
from collections.abc import Callable
from itertools import accumulate, groupby, pairwise, zip_longest
from operator import itemgetter
from pathlib import Path

import numpy as np

from prepkit.errors import InputError
from prepkit.kernels.columns import IGNORE, Array
from prepkit.loading.feed import RowSampler
from prepkit.loading.order import Shuffle
from prepkit.loading.origins import Origin, origins_of
from prepkit.loading.padding import Batch
from prepkit.loading.stored import StoredSplit
from prepkit.loading.views import View
from prepkit.review.facts import Sample, Text
from prepkit.sources.origins import origins_in
from prepkit.store.manifest import Manifest, Meaning
from prepkit.store.paths import OutputDir, SaveDir
from prepkit.tokenize.references import Reference, load_reference
from prepkit.tokenize.staging import staged_for

Decode = Callable[[list[int]], str]


def find_tokenizer(
    output: OutputDir, manifest: Manifest, named: str | None
) -> tuple[Reference, list[int]]:
    """An output's tokenizer, and its special ids."""
    with tempfile.TemporaryDirectory(prefix="prepkit-") as folder:
        try:
            staged = staged_for(output, manifest, named, SaveDir(Path(folder)))
            return load_reference(staged), staged.control_ids
        except InputError as error:
            raise InputError(
                f"{error} To decode rows, name it with `prepkit inspect --tokenizer`."
            ) from None


def _marked(name: str, ids: Array, trained: Array | bool, decode: Decode) -> Text:
    """Each run is cut from the whole text: decoded alone, it could lose its first space."""
    tokens, flags = ids.tolist(), np.broadcast_to(trained, ids.shape).tolist()
    runs = [(flag, len(list(run))) for flag, run in groupby(flags)]
    stops = accumulate(length for _, length in runs)
    text = decode(tokens)
    edges = accumulate((len(decode(tokens[:n])) for n in stops), max, initial=0)
    pieces = (text[start:stop] for start, stop in pairwise(edges))
    return Text(name, [(piece, flag) for piece, (flag, _) in zip(pieces, runs, strict=True)])


def _with_token_labels(name: str, ids: Array, labels: Array, decode: Decode) -> list[Text]:
    trained = labels != IGNORE
    texts = [_marked(name, ids, trained, decode)]
    if (ids != labels)[trained].any():
        words = " ".join(decode([label]).strip() for label in labels[trained].tolist())
        texts.append(Text("target", [(words, True)]))
    return texts


def _tagged(ids: Array, labels: Array, classes: list[str], decode: Decode) -> list[Text]:
    firsts = np.flatnonzero(labels != IGNORE).tolist()
    tags = (f"{decode([ids[at]]).strip()}/{classes[labels[at]]}" for at in firsts)
    return [_marked("input", ids, labels != IGNORE, decode), Text("tags", [(" ".join(tags), True)])]


def _judgements(row: Batch, view: View) -> list[Text]:
    """What is said of a whole row."""
    classes, texts = view.manifest.label_names, []
    for name in filter(
        row.__contains__, view.padding.named("class", "score", "verdict", "margin", "class_flags")
    ):
        value, meaning = row[name], view.padding.columns[name].meaning
        if meaning == "class_flags":
            shown = ", ".join(classes[at] for at in np.flatnonzero(value > 0)) or "(none)"
        elif meaning == "verdict":
            shown = "good" if value else "bad"
        elif value == IGNORE:
            continue
        else:
            shown = classes[int(value)] if classes else f"{value:g}"
        texts.append(Text("margin" if meaning == "margin" else "label", [(shown, True)]))
    return texts


def _texts(row: Batch, view: View, decode: Decode) -> list[Text]:
    def values(*meanings: Meaning) -> list[Array]:
        return [row[name] for name in view.padding.named(*meanings)]

    classes, ids, real = view.manifest.label_names, row["input_ids"], row["attention_mask"]
    label = next((value for value in values("class") if value != IGNORE), None)
    if ids.ndim == 2:
        choices = enumerate(zip(classes, ids, real, strict=True))
        return [_marked(name, v[mask], at == label, decode) for at, (name, v, mask) in choices]
    if span := values("position"):
        places = np.arange(real.sum())
        return [_marked("input", ids[real], (span[0] <= places) & (places <= span[-1]), decode)]
    if tags := values("token_classes"):
        return _tagged(ids[real], tags[0][real], classes, decode)
    columns, texts = view.padding.named("ids"), list[Text]()
    names = [name.removesuffix("_ids").removesuffix("_input") for name in columns]
    names[0] = "chosen" if "rejected" in names else "input"
    for name, column, labels in zip_longest(names, columns, values("token_labels")):
        mask = row[str(view.padding.columns[column].mask)]
        if labels is None:
            texts.append(_marked(name, row[column][mask], False, decode))
        else:
            texts += _with_token_labels(name, row[column][mask], labels[mask], decode)
    targets = (target[target != IGNORE] for target in values("target_ids"))
    texts += [_marked("target", target, True, decode) for target in targets if len(target)]
    if view.manifest.layout == "sentence_pairs":
        return [*texts, Text("is next", [("no" if label else "yes", True)])]
    return texts + _judgements(row, view)


def texts_of(view: View, index: int, decode: Decode) -> list[Text]:
    return _texts({name: values[0] for name, values in view.rows([index]).items()}, view, decode)


def _places(records: list[Origin]) -> str:
    places = []
    for file, of_file in groupby(records, lambda record: record["file"] or record["origin"]):
        first, *others = of_file
        lines = (str(record["line"]) for record in others if record["file"] == file)
        places.append(", ".join([first["origin"], *lines]))
    return "; ".join(places)


def text_samples(output: OutputDir, manifest: Manifest, split: str, rows: range) -> list[Sample]:
    """Return some documents of a text output."""
    info = manifest.splits[split]
    if rows.start and rows.start >= info.rows:
        raise InputError(f"--start {rows.start} is past the {info.rows:,} rows of {split}.")
    stored = StoredSplit(output, split, info, manifest.fingerprint)
    samples = []
    for row in range(info.rows)[rows.start : rows.stop]:
        part, place = stored.place_in_file(row)
        (found,) = origins_in(stored.part(part), [place])
        texts = [Text("text", [(stored.values(row, ["text"])["text"], False)])]
        samples.append(Sample(split, row, found.origin, texts, [found.origin], found.origin))
    return samples


def samples_of(view: View, split: str, rows: range, decode: Decode) -> list[Sample]:
    indices = range(len(view))[rows.start : rows.stop]
    if rows.start and not indices:
        raise InputError(f"--start {rows.start} is past the {len(view):,} rows of {split}.")
    feed, samples = RowSampler([view], "", flatten=False), []
    found = origins_of(feed, feed.picks(indices.start, indices.stop, 0, Shuffle()))
    for index, own in groupby(found, itemgetter("row")):
        records = list(own)
        origins = [record["origin"] for record in records]
        texts = texts_of(view, index, decode)
        samples.append(Sample(split, index, origins[0], texts, origins, _places(records)))
    return samples
