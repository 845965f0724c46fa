"""Token classification, as in NER: a tag for each word, on the word's first token.

A long sentence goes on in further rows. Each word is labelled in just one of them, and
`word_ids` and `window` lead from a row's predictions back to its record's words.
"""

import ast
import logging
import re
from bisect import bisect_left, bisect_right
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from prepkit.errors import InputError, RecordError, suggest
from prepkit.kernels.columns import IGNORE, Array
from prepkit.recipes.base import RowRecipe
from prepkit.recipes.classify import label_ids
from prepkit.recipes.encoded import Encoded, framed_inputs
from prepkit.recipes.label_scan import classes_found, declared_classes, given_classes
from prepkit.recipes.labels import label_key, numbered_classes, numbering
from prepkit.recipes.options import LABEL_COLUMN, LABELS, POLICIES, STRIDE, TEXT_COLUMN, present
from prepkit.recipes.reader import FittedRecipe
from prepkit.sources.fields.lookup import is_null, optional_value, require_column, text_of, value_of
from prepkit.sources.fields.usage import Roles
from prepkit.sources.parts import Part, exact_part
from prepkit.sources.records import Fields
from prepkit.sources.sampling import SlicedData
from prepkit.store.manifest import NUMBER, ColumnInfo, Columns, FieldKind, FieldUsage, TokenizerInfo
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.framing import SpecialTokenTemplate
from prepkit.tokenize.staged import StagedTokenizer

log = logging.getLogger("prepkit")

OUTSIDE = "O"
_WORD_COLUMNS = ("tokens", "words", "text", "sentence")
_TAG_COLUMNS = (
    "ner_tags",
    "tags",
    "ner",
    "spans",
    "entities",
    "labels",
    "label",
    "upos",
    "pos_tags",
)
_SPAN_NAMES = ("label", "labels", "type", "entity", "entity_group", "entity_type", "tag")
# A character of a script with no spaces, a run of letters, or any other mark.
_WORD = re.compile(r"[\u3040-\u9fff]|(?:(?![\u3040-\u9fff])[\w\u0300-\u036f\u0900-\u0dff])+|\S")


class Span(NamedTuple):
    start: int
    stop: int
    name: str


class Sentence(NamedTuple):
    words: list[str]
    tags: list[int] | None  # None in a record that has none
    text: str | None = None  # that the words were found in
    stops: tuple[int, ...] = ()  # where they end there


class Tokens(NamedTuple):
    ids: Array
    words: Array  # each token's word, in rising order
    offsets: Array | None = None


def _listed(value: Any) -> Any:
    """A list, also where a table's cell holds it as JSON or with spaces."""
    if isinstance(value, dict):  # how `datasets` stores a list of objects
        return [dict(zip(value, row, strict=False)) for row in zip(*value.values(), strict=False)]
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            if value.startswith("[") and isinstance(found := ast.literal_eval(value), list):
                return found
        return value.split()
    return value


def _span(raw: Any, text: str) -> Span:
    if isinstance(raw, dict):
        name = next((raw[key] for key in _SPAN_NAMES if raw.get(key) is not None), None)
        edges = (raw.get(key, raw.get(f"{key}_offset")) for key in ("start", "end"))
        raw = [*edges, name[0] if isinstance(name, list) and len(name) == 1 else name]
    if not (isinstance(raw, list | tuple) and len(raw) == 3 and (name := label_key(raw[2]))):
        raise RecordError("a span needs a start, an end and a label")
    start, stop = raw[:2]
    if not (type(start) is type(stop) is int and 0 <= start < stop <= len(text)):
        raise RecordError(f"the span from {start} to {stop} is not in its {len(text)} characters")
    return Span(start, stop, name)


def _tagged_words(text: str, spans: list[Span]) -> tuple[list[Span], list[str]]:
    """The text's words, which end wherever a span does, and their tags in the IOB2 scheme."""
    words, tags, at = list[Span](), list[str](), 0
    for span in [*sorted(set(spans)), Span(len(text), len(text), "")]:
        if span.start < at:
            raise RecordError(
                f"two spans overlap at character {span.start}, and a word has one tag"
            )
        before = [Span(*m.span(), m[0]) for m in _WORD.finditer(text, at, span.start)]
        inside = [Span(*m.span(), m[0]) for m in _WORD.finditer(text, span.start, span.stop)]
        words += before + inside
        tags += [OUTSIDE] * len(before) + [f"{'BI'[n > 0]}-{span.name}" for n in range(len(inside))]
        at = span.stop
    return words, tags


def _tag_order(tag: str) -> tuple[bool, str, str]:
    return tag != OUTSIDE, tag.partition("-")[2], tag


def _lead(encoder: Encoder) -> str:
    """The space that a byte-level tokenizer needs before a word, as with `add_prefix_space`."""
    both, first, second = (ids.tolist() for ids in encoder.encode(["a b", "a", "b"], count=False))
    return "" if both == first + second else " "


class Tagging(RowRecipe, frozen=True, kw_only=True, tag="ner"):
    summary: ClassVar = "A tag for each word, such as its named entity"
    options: ClassVar = (TEXT_COLUMN, LABEL_COLUMN, LABELS, STRIDE, *POLICIES)
    default_seq_len: ClassVar = 512
    takes_conll: ClassVar = True
    points_into_text: ClassVar = True
    counted: ClassVar = {
        "further_windows": (False, "row(s) go on with a sentence that is longer than a row"),
        "words_without_token": (True, "word(s) start no token of their own, and so have no label"),
    }

    text_column: str = ""
    label_column: str = ""
    labels: tuple[str, ...] = ()
    numbered: tuple[str, ...] = ()  # what the data's numbers stand for
    has_spans: bool = False
    stride: int = 0

    @classmethod
    def from_options(cls, given: dict[str, Any]) -> Self:
        return cls(**{name: value for name, value in given.items() if name != "labels"})

    def _with_columns(self, sample: list[Fields]) -> Self:
        def first(named: str, usual: tuple[str, ...], flag: str) -> str:
            column = named or next(iter(present(sample, usual)), usual[0])
            require_column(flag, column, sample)
            return column

        tags = first(self.label_column, _TAG_COLUMNS, "--label-column")
        lists = [_listed(optional_value(fields, tags)) for fields in sample]
        items = [item for found in lists if isinstance(found, list) for item in found]
        has_spans = any(isinstance(item, dict | list | tuple) for item in items)
        has_spans |= not items and tags in ("spans", "entities")
        usual = _WORD_COLUMNS[2:] if has_spans else _WORD_COLUMNS
        words = first(self.text_column, usual, "--text-column")
        return replace(self, text_column=words, label_column=tags, has_spans=has_spans)

    def learn(self, data: SlicedData) -> FittedRecipe:
        recipe = self._with_columns(data.first_records(everywhere=True))
        for files in data.files.values():
            data.peek(files, recipe._parse)
        labels = given_classes(data)
        declared = () if recipe.has_spans else declared_classes(data, recipe.label_column)
        if not (labels or declared):
            found = classes_found(
                data, recipe.fields, lambda fields: recipe._parse(fields)[1] or []
            )
            found = [tag for tag in found if tag not in ("-1", str(IGNORE))]
            labels = numbered_classes(found) or tuple(sorted(found, key=_tag_order))
        if recipe.has_spans:
            names = dict.fromkeys(re.sub("^[BI]-", "", tag) for tag in labels if tag != OUTSIDE)
            whole = (OUTSIDE, *(f"{mark}-{name}" for name in names for mark in "BI"))
            labels = labels if set(labels) == set(whole) else whole
        labels = labels or declared
        log.info("Labels: %s", ", ".join(f"{i} = {name}" for i, name in enumerate(labels[:20])))
        return FittedRecipe(replace(recipe, labels=labels, numbered=numbering(labels, declared)))

    @property
    def roles(self) -> Roles:
        roles = ("text", "spans") if self.has_spans else ("words", "tags")
        return tuple(zip((self.text_column, self.label_column), roles, strict=True))

    @property
    def class_columns(self) -> list[str]:
        return [self.label_column] if self.label_column else list(_TAG_COLUMNS)

    @property
    def label_names(self) -> list[str]:
        return list(self.labels)

    def parts(self, fields: Fields) -> list[Part]:
        if (sentence := self.read(fields)) is None:
            return []
        text = sentence.text or " ".join(sentence.words)
        tags = [self.labels[tag] if tag >= 0 else None for tag in sentence.tags or ()]
        spaces = [word.count(" ") for word in sentence.words]  # so that the words are the same
        return [
            Part("words", text, ties="passage"),
            exact_part("tags", [tags, spaces, sentence.stops]),
        ]

    def echoes(self, fields: Fields) -> bool:
        sentence, tags = self._parse(fields)
        return sentence.words == tags

    def advice(self, name: str, kind: FieldKind, reading: FieldUsage) -> str | None:
        is_annotation = name in _WORD_COLUMNS or name.endswith("_tags")
        return None if is_annotation else super().advice(name, kind, reading)

    def frame(self, staged: StagedTokenizer) -> SpecialTokenTemplate | None:
        return staged.single

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        if self.has_spans and not staged.has_offsets:
            raise InputError(
                f"Spans need character offsets, which {staged.info.name} does not give. Choose a "
                "tokenizer that has a fast version, or give words and tags."
            )
        if self.stride > (most := (seq_len - staged.single.overhead) // 2):
            raise InputError(
                f"--stride {self.stride} is too large for --seq-len {seq_len}: at most {most}."
            )
        return super().for_tokenizer(seq_len, staged)

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        own = {"labels": ColumnInfo("token_classes"), "word_ids": ColumnInfo("word_ids", False)}
        offsets = (
            {"offset_mapping": ColumnInfo("offsets", in_batch=False)} if self.has_spans else {}
        )
        return framed_inputs(tokenizer) | own | offsets | {"window": NUMBER}

    def _parse(self, fields: Fields) -> tuple[Sentence, list[str] | None]:
        """A record's words, and the names of their tags."""
        given = _listed(optional_value(fields, self.label_column))
        if not (is_null(given) or isinstance(given, list)):
            raise RecordError(f"its {self.label_column!r} is not a list")
        if self.has_spans:
            text = text_of(fields, self.text_column) or ""
            spans = [] if is_null(given) else [_span(raw, text) for raw in given]
            found, tags = _tagged_words(text, spans)
            sentence = Sentence([w.name for w in found], None, text, tuple(w.stop for w in found))
            return sentence, None if is_null(given) else tags
        words = _listed(value_of(fields, self.text_column))
        words = [] if is_null(words) else words
        if not (isinstance(words, list) and all(isinstance(word, str) for word in words)):
            raise RecordError(f"its {self.text_column!r} is not a list of words")
        text_of({"a word": "".join(words)}, "a word")  # which refuses half a surrogate pair
        if is_null(given) or (not given and words):
            return Sentence(words, None), None
        if len(given) != len(words):
            raise RecordError(f"it has {len(given)} tags for {len(words)} words")
        return Sentence(words, None), [label_key(tag) or "-1" for tag in given]

    def read(self, fields: Fields) -> Sentence | None:
        sentence, names = self._parse(fields)
        ids = label_ids(self.labels, self.numbered)
        tags = [ids.get(name) for name in names or []]
        for name in (n for n in names or [] if n not in ids and n != str(IGNORE)):
            raise RecordError(f"its tag {name!r} is unknown. {suggest(name, self.labels)}")
        if any(tag is not None for tag in tags):
            sentence = sentence._replace(tags=[IGNORE if tag is None else tag for tag in tags])
        return sentence if sentence.words else None

    def _tokens(self, sentences: list[Sentence], encoder: Encoder) -> list[Tokens]:
        found = []
        if self.has_spans:
            located = encoder.locate([sentence.text or "" for sentence in sentences])
            for sentence, ids, offsets in zip(sentences, *(r.rows() for r in located), strict=True):
                # A token goes with the first word that it touches; a lone space, with the next.
                words = np.searchsorted(sentence.stops, offsets[:, 0], "right")
                words = np.maximum.accumulate(np.minimum(words, len(sentence.words) - 1))
                found.append(Tokens(ids, words, offsets))
            return found
        lead = _lead(encoder)
        pieces = iter(encoder.encode([lead * bool(w) + w for s in sentences for w in s.words]))
        for sentence in sentences:
            own = [next(pieces) for _ in sentence.words]
            found.append(
                Tokens(np.concatenate(own), np.arange(len(own)).repeat(list(map(len, own))))
            )
        return found

    def _windows(
        self, firsts: list[int], breaks: list[int], total: int, room: int
    ) -> list[tuple[int, int, int]]:
        """Where each row starts, where its own words start, and where it ends, in tokens."""
        windows, own, ends = list[tuple[int, int, int]](), 0, [*firsts, total]
        while own < total:
            start = firsts[bisect_left(firsts, own - self.stride)] if own else 0
            stop = after = total
            if total - start > room:
                # Between entities if it can, else between words. A word longer than a row is cut.
                fitting = (
                    places[bisect_right(places, start + room) - 1] for places in (breaks, firsts)
                )
                stop = next((place for place in fitting if place > own), 0)
                if not stop:
                    start, stop = own, min(ends[bisect_right(ends, own)], own + room)
                after = ends[bisect_left(ends, stop)]
            windows.append((start, own, stop))
            own = after
        return windows

    def encode(self, examples: list[Sentence], encoder: Encoder) -> Encoded:
        framer, tally = self.framer(encoder.staged), encoder.tally
        result, room = Encoded(framer), self.seq_len - framer.overhead
        before = len(encoder.staged.single.prefix)
        goes_on = [name[:2] in ("I-", "E-", "L-") for name in self.labels]

        def framed(values: Array, fill: int) -> Array:
            edges = [(before, framer.overhead - before), (0, 0)][: values.ndim]
            return np.pad(values.astype(np.int32), edges, constant_values=fill)

        for index, (sentence, tokens) in enumerate(
            zip(examples, self._tokens(examples, encoder), strict=True)
        ):
            if not len(tokens.ids):
                result.dropped[index] = "empty"
                continue
            firsts = np.flatnonzero(np.diff(tokens.words, prepend=-1))
            labels = np.full(len(tokens.ids), IGNORE)
            if sentence.tags:
                labels[firsts] = np.array(sentence.tags)[tokens.words[firsts]]
            breaks = [
                at for at in firsts.tolist() if not (at and labels[at] >= 0 and goes_on[labels[at]])
            ]
            windows = self._windows(firsts.tolist(), breaks, len(labels), room)
            lost = len(labels) - sum(stop - own for _, own, stop in windows)
            if not self.keeps(result, index, lost, encoder):
                continue
            tally.counts["further_windows"] += len(windows) - 1
            tally.counts["words_without_token"] += len(sentence.words) - len(firsts)
            tally.counts["unlabelled_rows"] += len(windows) * (sentence.tags is None)
            tally.labels.update(self.labels[tag] for tag in labels[labels >= 0].tolist())
            for number, (start, own, stop) in enumerate(windows):
                is_own = np.arange(start, stop) >= own
                cells: dict[str, Any] = {
                    "labels": [framed(np.where(is_own, labels[start:stop], IGNORE), IGNORE)],
                    "word_ids": [framed(np.where(is_own, tokens.words[start:stop], -1), -1)],
                }
                if tokens.offsets is not None:
                    cells["offset_mapping"] = framed(tokens.offsets[start:stop], -1)
                result.add(index, framer.fill(tokens.ids[start:stop]), **cells, window=number)
        return result
