"""--validation-fraction and --fold: a split that shares no prompt or passage with the other.

A document's side follows from a hash of its content, so it holds in any file, order or form.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import xxhash
from msgspec import field
from msgspec.structs import replace

from prepkit.declarations import Option
from prepkit.errors import InputError, RecordError
from prepkit.kernels.columns import Array
from prepkit.sources.documents import MALFORMED, Documents
from prepkit.sources.fields.lookup import is_null, optional_value, require_column
from prepkit.sources.fields.usage import Roles
from prepkit.sources.parts import Part
from prepkit.sources.records import Slice
from prepkit.sources.sampling import SAMPLED_RECORDS
from prepkit.steps.base import OTHER_SPLIT, Batch, Condition, Measure, Options, Role, StepContext
from prepkit.store.column_files import ColumnFile, Notes, new_column_file
from prepkit.store.digest import digest
from prepkit.store.keys import key_of
from prepkit.store.manifest import BUILD_VERSION, Description
from prepkit.store.waiting import still_working

FRACTION = "validation_fraction"
FOLD = "fold"
MAX_FOLDS = 1000
MAX_SCANNED_BYTES = 2 << 30
_SAMPLED_FOR_TEMPLATES = 2000
_MIN_RECORDS_TO_JUDGE = 100
_MIN_PASSAGE_CHARACTERS = 100
# A paragraph or a first turn that more of a sample's prompts have is a template, and no passage.
_MIN_COMMON_COUNT = 50
_MIN_COMMON_FRACTION = 0.05
_LINK = np.dtype([("first", "<u8"), ("other", "<u8")])  # a record's first key, and each of its own


class Shared(NamedTuple):
    """What a document may have in common with others that must then be on its side."""

    texts: list[str]  # passages, documents or queries, each compared whole
    turns: list[str]  # those of a prompt, in which a passage may lie

    @classmethod
    def of(cls, parts: list[Part]) -> "Shared":
        passages = [folded(part.text) for part in parts if part.ties == "passage"]
        return cls(passages, [part.text for part in parts if part.ties == "prompt"])


@lru_cache(maxsize=4)
def _keys_in(packed: bytes) -> frozenset[int]:
    return frozenset(np.frombuffer(packed, "<u8").tolist())


def _hash(text: str) -> int:
    # With a seed, so that it has nothing to do with the draw of --sample.
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"), seed=1)


def folded(text: str) -> str:
    """Return a text without its case and spacing, in which forms of one record differ."""
    return " ".join(text.casefold().split())


def _candidates(turns: list[str]) -> Iterator[int]:
    """Yield the keys that a prompt may go by, best first: a passage in a turn, then that turn."""
    for turn in turns:
        paragraphs = map(folded, turn.replace("\r\n", "\n").split("\n\n"))
        for paragraph in sorted(paragraphs, key=len, reverse=True):
            if len(paragraph) >= _MIN_PASSAGE_CHARACTERS:
                yield _hash(paragraph)
        yield _hash(folded(turn))


def _whole_prompt(turns: list[str]) -> int:
    return _hash(folded(" ".join(turns)))


def keys_of(shared: Shared, common: Collection[int]) -> list[int]:
    """Return a record's keys. The first decides its side, and the others link it to others."""
    keys = list(map(_hash, shared.texts))
    if shared.turns:
        telling = (key for key in _candidates(shared.turns) if key not in common)
        keys.append(next(telling, None) or _whole_prompt(shared.turns))
    return list(dict.fromkeys(keys))


def common_keys(sample: list[Shared]) -> tuple[int, ...]:
    """Find the instructions that many prompts repeat. Going by one would make one group of all."""
    prompts = {_whole_prompt(shared.turns): shared.turns for shared in sample if shared.turns}
    counts = Counter(key for turns in prompts.values() for key in set(_candidates(turns)))
    in_many = max(_MIN_COMMON_COUNT, _MIN_COMMON_FRACTION * len(prompts))
    in_most = max(len(prompts) / 2, 2)
    return tuple(sorted(key for key, count in counts.items() if count > min(in_many, in_most)))


def _first_of_each_group(edges: Array, nodes: int) -> Array:
    """Return, for each node, the lowest node that a chain of edges joins it to."""
    groups = np.arange(nodes)
    while True:
        ends = groups[edges]
        if (ends[:, 0] == ends[:, 1]).all():
            return groups
        np.minimum.at(groups, ends.max(axis=1), ends.min(axis=1))
        while not np.array_equal(groups[groups], groups):
            groups = groups[groups]


def _parse_fold(written: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", written, re.ASCII)
    if not (match and 1 <= int(match[1]) <= int(match[2]) and 2 <= int(match[2]) <= MAX_FOLDS):
        raise InputError(
            f"--fold takes K/N, such as 2/5, with K from 1 to N and N from 2 to {MAX_FOLDS:,}; "
            f"not {written!r}."
        )
    return int(match[1]), int(match[2])


def _moved_keys(links: Array, is_in_range: Callable[[int], bool], flag: str) -> bytes:
    """Return the keys that are drawn otherwise than their group.

    A group goes by its earliest record, so a file that is added at the end moves no other.
    """
    keys, first_seen, key_of_end = np.unique(links.ravel(), return_index=True, return_inverse=True)
    order = np.argsort(first_seen)
    keys = keys[order]
    edges = np.argsort(order)[key_of_end].reshape(-1, 2)
    groups = _first_of_each_group(edges, len(keys))
    records = edges[edges[:, 0] == edges[:, 1], 0]
    largest = np.bincount(groups[records]).max(initial=0)
    if len(records) >= _MIN_RECORDS_TO_JUDGE and 2 * largest > len(records):
        raise InputError(
            f"{flag}: shared queries and passages link {largest:,} of the "
            f"{len(records):,} records, so no fair split keeps them all apart. Name the one column "
            "to keep apart with --split-key."
        )
    is_drawn = np.array(list(map(is_in_range, keys.tolist())), bool)
    deciding = np.unique(records)
    moved = deciding[is_drawn[deciding] != is_drawn[groups[deciding]]]
    return bytes(np.sort(keys[moved]).astype("<u8").tobytes())


def _firsts(documents: Documents, context: StepContext) -> Iterator[tuple[int, Shared]]:
    """Yield the first good document of each record, which decides for all of them."""
    last_position = -1
    for index, fields in enumerate(documents.contents):
        if isinstance(fields, dict) and documents.positions[index] != last_position:
            with suppress(RecordError):  # it is reported when it is read
                if parts := context.parts_of(fields):
                    last_position = documents.positions[index]
                    yield index, Shared.of(parts)


def _links(slice_: Slice, common: tuple[int, ...], context: StepContext) -> Array:
    data = context.data
    name = key_of(
        "links",
        *(BUILD_VERSION, slice_.identity(), slice_.change_times(), common),
        *(context.recipe_key, data.rewrites and data.rewrites.key),
    )
    path = data.save_dir.scans / f"{name[:32]}.columns"
    if data.options.get("rebuild") or ColumnFile.if_complete(path) is None:
        with new_column_file(path, _LINK) as writer:
            for documents in data.scan(slice_, context.recipe_fields):
                all_keys = [keys_of(shared, common) for _, shared in _firsts(documents, context)]
                writer.write(np.array([(keys[0], key) for keys in all_keys for key in keys], _LINK))
    return ColumnFile(path).read().view(np.uint64).reshape(-1, 2)


def _has_moved(was: str, now: str) -> bool:
    """A draw is its key's first digits, then t or v. A smaller fraction may turn a v into a t."""
    return was[:-1] != now[:-1] or (was[-1], now[-1]) == ("t", "v")


class Holdout(Measure, frozen=True, kw_only=True, tag="holdout"):
    options: ClassVar = (
        Option(
            FRACTION,
            float,
            "Draw this share of train as a validation split, with no prompt or passage on both "
            "sides.",
        ),
        Option(
            FOLD,
            str,
            "K/N: for cross-validation, divide train into N folds in that way, and take the Kth "
            "as the validation split.",
        ),
        Option(
            "split_key",
            str,
            "The column that --validation-fraction or --fold goes by: records that share its "
            "value stay together.",
        ),
    )
    is_curation: ClassVar = False
    thresholds: ClassVar = ("is_validation",)
    not_in_key: ClassVar = ("first_draws",)

    fraction: float
    column: str | None  # it decides, in place of the content
    fold: tuple[int, int] | None = None  # which one of how many, from 1
    common: tuple[int, ...] = ()  # the keys of the data's templates
    moved: bytes = b""  # the keys, eight bytes each, that follow others which they are linked to
    is_validation: bool = False
    first_draws: dict[str, str] = field(default_factory=dict)  # to notice another draw

    @classmethod
    def check(cls, options: Options) -> None:
        if "split_key" in options and options.keys().isdisjoint((FRACTION, FOLD)):
            raise InputError("--split-key goes with --validation-fraction or --fold.")
        if FOLD in options:
            _parse_fold(options[FOLD])
            if FRACTION in options:
                raise InputError("Give --fold or --validation-fraction, and not both.")
        if not 0 < options.get(FRACTION, 0.5) < 1:
            raise InputError(
                f"--validation-fraction must be between 0 and 1, not {options[FRACTION]}."
            )

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        if options.keys().isdisjoint((FRACTION, FOLD)):
            return None
        data = context.data
        fold = _parse_fold(options[FOLD]) if FOLD in options else None
        fraction = 1 / fold[1] if fold else options[FRACTION]
        step = cls(fraction=fraction, column=options.get("split_key"), fold=fold)
        if "validation" in data.splits or "train" not in data.splits:
            raise InputError(
                f"{step._flag} needs a train split and no validation split, and the data "
                f"has {', '.join(data.splits)}. Leave it out, or choose among them with --splits."
            )
        files = data.files["train"]
        most = SAMPLED_RECORDS if step.column else _SAMPLED_FOR_TEMPLATES // len(files)
        sample = data.sample(files, max(most, SAMPLED_RECORDS))
        firsts = list(_firsts(sample, context))
        if step.column:
            holders = [sample.holder_of(index, step.column) for index, _ in firsts]
            require_column("--split-key", step.column, holders)
        else:
            step = step._by_content([shared for _, shared in firsts], context)
        draws = {}
        for index, shared in firsts[:SAMPLED_RECORDS]:
            if (key := step._key(sample, index, shared)) is not None:
                side = "v" if step._is_drawn(key) else "t"
                draws[digest(ascii(sample.original(index)))[:8]] = f"{key >> 48:04x}{side}"
        return replace(step, first_draws=draws)

    def _by_content(self, sample: list[Shared], context: StepContext) -> Self:
        step = replace(self, common=common_keys(sample))
        if all(len(keys_of(shared, step.common)) < 2 for shared in sample):
            return step
        if sum(weight for _, weight in context.data.splits["train"]) > MAX_SCANNED_BYTES:
            if any(len(shared.texts) > 1 for shared in sample):
                raise InputError(
                    f"{self._flag}: the data is over {MAX_SCANNED_BYTES >> 30} GB, too "
                    "much to read here for the queries and passages that its records share. Name "
                    "the one column to keep apart with --split-key."
                )
            return step  # a prompt that holds its passage goes where the passage goes
        with still_working("reading what the records share"):
            slices = context.data.scanned_slices("train")
            links = [_links(slice_, step.common, context) for slice_ in slices]
        moved = _moved_keys(np.concatenate(links), self._is_in_range, self._flag)
        return replace(step, moved=moved)

    @property
    def _flag(self) -> str:
        return "--fold" if self.fold else "--validation-fraction"

    def for_split(self, split: str, role: Role) -> Self | None:
        if role == "earlier" or split not in ("train", "validation"):
            return None
        return replace(self, is_validation=split == "validation")

    @property
    def new_splits(self) -> dict[str, str]:
        return {"validation": "train"}

    @property
    def fields_used(self) -> Roles:
        return ((self.column, "split key"),) if self.column else ()

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([("is_drawn", "?"), ("has_key", "?")])

    def _key(self, documents: Documents, index: int, shared: Shared) -> int | None:
        if not self.column:
            return next(iter(keys_of(shared, self.common)), None)
        for fields in (documents.original(index), documents.holder_of(index, self.column)):
            value = optional_value(fields, self.column)
            if not is_null(value) and value != "":
                is_whole = isinstance(value, float) and value.is_integer()
                return _hash(str(int(value) if is_whole else value))  # 7, 7.0 and "7" are one
        return None

    def _is_in_range(self, key: int) -> bool:
        if self.fold:
            number, folds = self.fold
            return key * folds >> 64 == number - 1
        return key < self.fraction * 2**64

    def _is_drawn(self, key: int) -> bool:
        return self._is_in_range(key) != (key in _keys_in(self.moved))

    def measure(self, batch: Batch) -> Array:
        keys: dict[int, int | None] = {}  # by record: its documents stay with its first
        rows = []
        for index, position in enumerate(batch.documents.positions.tolist()):
            if position not in keys:
                shared = Shared([], []) if self.column else Shared.of(batch.parts[index])
                keys[position] = self._key(batch.documents, index, shared)
            key = keys[position]
            if key is None and self.column:
                batch.refuse(index, RecordError(self._lacks_key))
            rows.append((key is not None and self._is_drawn(key), key is not None))
        return np.array(rows, self.columns)

    @property
    def _lacks_key(self) -> str:
        return f"it has no value in {self.column!r}, which --split-key names"

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        # A document that has no side is counted once, in train.
        is_other = columns["is_drawn"] != self.is_validation
        yield Condition(OTHER_SPLIT, is_other, applies_to_all=True)
        if self.column:
            yield Condition(MALFORMED, ~columns["has_key"], self._lacks_key, is_quoted=False)

    def describe(self, description: Description) -> Description:
        return replace(description, draws=self.first_draws)

    @classmethod
    def loss(cls, old: Description, new: Description) -> str | None:
        was = old.options
        now = new.options
        if any(options.keys().isdisjoint((FRACTION, FOLD)) for options in (was, now)):
            return None
        if was.get(FOLD) != now.get(FOLD):
            return "one fold by another. Each fold is an output of its own"
        records = old.draws.keys() & new.draws.keys()
        if (
            (old.build_version != new.build_version and not old.draws)
            or now.get(FRACTION, 0) > was.get(FRACTION, 0)
            or now.get("split_key") != was.get("split_key")
            or any(_has_moved(old.draws[record], new.draws[record]) for record in records)
        ):
            return (
                "a validation split by one that is drawn anew. Its rows may be among those that "
                "models were trained on, which would flatter their scores"
            )
        return None
