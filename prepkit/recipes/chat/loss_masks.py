"""How data says what is not to be trained on: a turn's weight, a record's verdict, or segments."""

from itertools import accumulate, pairwise

from prepkit.errors import RecordError
from prepkit.recipes.chat.column_names import VERDICT_COLUMNS
from prepkit.recipes.chat.messages import Message, is_answer
from prepkit.recipes.chat.passages import Passage
from prepkit.recipes.chat.record import ChatRecord
from prepkit.recipes.chat.values import FLAG_WORDS, as_number
from prepkit.sources.fields.lookup import fold, optional_value, strings_in, text_of
from prepkit.sources.fields.usage import flag_in
from prepkit.sources.records import Fields

# How OpenAI, axolotl, ms-swift, LLaMA-Factory and torchtune say how much a turn counts.
_WEIGHT_KEYS = ("weight", "train", "training", "loss", "loss_scale", "loss_weight", "masked")
_LONGEST_FLAG_ANSWER = 8  # characters, as in " False.\n"


def _weight_by_key(message: Message, key: str) -> float | None:
    """Return the weight that one key gives a message, or None if its value is no number or flag."""
    value = as_number(message[key])
    if value is None:
        return None
    if key == "masked":
        return 0 if value else 1
    return max(value, 0)


def text_bytes_of(message: Message) -> float:
    """Return how much an answer counts: 1, unless its keys say otherwise."""
    weight = 1.0
    for key in _WEIGHT_KEYS:
        if key in message:
            factor = _weight_by_key(message, key)
            if factor is None:
                raise RecordError(
                    f"a message's {key!r} is {message[key]!r}, not true, false or a number"
                )
            weight *= factor
    return 0.0 if flag_in(message.get("label")) is False else weight


def is_obeyed(message: Message, key: str) -> bool:
    """Return whether a message's key says if it is trained, and sft does as it says."""
    if key == "label":
        return is_answer(message) and flag_in(message[key]) is not None
    if key not in _WEIGHT_KEYS:
        return False
    # Only answers are trained, so any other message is obeyed only if it asks not to be.
    untrained_value = 1 if key == "masked" else 0
    return is_answer(message) or as_number(message[key]) == untrained_value


def label_repeats_answer(fields: Fields) -> bool:
    """Return whether a record's `label` is the true or false that its answer says."""
    label = flag_in(optional_value(fields, "label"))
    if label is None:
        return False
    texts = strings_in([value for name, value in fields.items() if fold(name) != "label"])
    short_texts = (text for text in texts if len(text) <= _LONGEST_FLAG_ANSWER)
    return any(FLAG_WORDS.get(text.strip(" .\n").casefold()) == label for text in short_texts)


def is_rejected(record: ChatRecord, *, label_is_class: bool) -> bool:
    """Return whether a record's own columns say that it is not to be trained on.

    `label_is_class` says that a `label` of true or false is the answer itself, and no verdict.
    """
    rejected = False
    for column in VERDICT_COLUMNS:
        value = record.fields.get(column)
        if value is None:
            continue
        if fold(record.written_name(column)) == "label":  # and not a synonym such as kto_tag
            if flag_in(value) is None:  # a number or a name is a class
                continue
            if label_is_class:
                record.use(column, "class")
                continue
        verdict = as_number(value)
        if verdict is not None:
            record.use(column, "verdict")
            rejected = rejected or verdict <= 0
    return rejected


def read_segments(record: ChatRecord) -> Passage:
    """Return axolotl's `segments` as one text with no template, in which some are trained."""
    segments = record.fields["segments"]
    for segment in segments:
        if not isinstance(segment, dict) or as_number(segment.get("label")) not in (0, 1):
            raise RecordError(
                "each of its segments needs a text, and a label that is true or false"
            )
    # If a segment has further keys, the whole column is reported as unused.
    if all(segment.keys() == {"text", "label"} for segment in segments):
        record.use("segments", "plain text")
    texts = [text_of(segment, "text") or "" for segment in segments]
    spans = pairwise(accumulate(map(len, texts), initial=0))
    answers = [
        span for span, segment in zip(spans, segments, strict=True) if as_number(segment["label"])
    ]
    # Its special tokens are written in it on purpose, so none of it counts as typed text.
    return Passage("".join(texts), answers, from_record=[], is_plain=False)
