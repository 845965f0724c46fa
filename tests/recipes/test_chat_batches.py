"""A batch of chats is read as its records are, one by one."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chats import assistant, chat, trained, user

from prepkit.errors import RecordError
from prepkit.recipes import OFFERED
from prepkit.recipes.chat.record import ChatRecord
from prepkit.sources.fields.usage import FieldTracker

QUESTIONS = [user("Fog?"), {"content": " Any fog today?\n", "role": "human"}]
ANSWERS = [assistant("No."), assistant("Yes<|im_end|>"), {"from": "gpt", "value": "Some."}]
ODD_MESSAGES = [assistant(" "), assistant("No.", weight=0), assistant(4), {"role": "cook"}]
ANSWER = st.sampled_from(ANSWERS * 3 + ODD_MESSAGES + QUESTIONS[:1])
MESSAGES = st.lists(st.sampled_from(QUESTIONS * 2 + ANSWERS), min_size=1, max_size=3)
OTHER_COLUMNS = st.sampled_from(
    [{}] * 4
    + [{"id": 7}, {"note": "Any fog today?"}, {"note": "It says much more"}, {"prompt": "Fog?"}]
    + [{"System": "Be brief"}, {"kto_tag": False}, {"output": "More"}]
)


def records_of(**columns):
    record = st.builds(lambda a, b: b | a, st.fixed_dictionaries(columns), OTHER_COLUMNS)
    return st.lists(record, min_size=1, max_size=3)


def assert_read_alike(recipe, records):
    readable = []
    for record in records:
        with suppress(RecordError):
            recipe.read(record)
            readable.append(record)
    if len(readable) < len(records):
        with pytest.raises(RecordError):
            recipe.read_all(records, None)
    together = FieldTracker()
    apart = FieldTracker()
    assert recipe.read_all(readable, together) == list(map(recipe.accounted(apart), readable))
    assert together.reading() == apart.reading()


@settings(max_examples=150)
@given(
    records=records_of(messages=st.builds(lambda a, b: [*a, b], MESSAGES, ANSWER)),
    train_on=st.sampled_from(["all", "last"]),
)
def test_chats(encoders, records, train_on):
    recipe = OFFERED["sft"].of({"train_on": train_on})
    assert_read_alike(recipe.for_tokenizer(128, encoders["smollm2"].staged), records)


SIDE = st.lists(ANSWER, min_size=1, max_size=2)


@settings(max_examples=150)
@given(records=records_of(prompt=MESSAGES, chosen=SIDE, rejected=SIDE))
def test_pairs(encoders, records):
    assert_read_alike(OFFERED["dpo"]().for_tokenizer(128, encoders["smollm2"].staged), records)


@pytest.mark.parametrize(
    ("recipe", "record"),
    [
        ("sft", {"messages": chat("Fog?", "No."), "id": 1}),
        ("dpo", {"prompt": chat("Fog?"), "chosen": ANSWERS[:1], "rejected": ANSWERS[2:]}),
    ],
)
def test_simple_records_are_not_examined_one_by_one(encoders, monkeypatch, recipe, record):
    fitted = OFFERED[recipe]().for_tokenizer(128, encoders["smollm2"].staged)
    expected = [fitted.read(record)]
    monkeypatch.delattr(ChatRecord, "use_turns")
    assert fitted.read_all([record], FieldTracker()) == expected


def test_rows_that_are_cut_or_dropped_leave_their_neighbours_right(make):
    chats = [
        chat("Fog?", "No."),
        chat("fog " * 99, "No."),
        [user("Fog?"), assistant("No.", weight=0)],
        chat("Fog?", "No " * 99),
        chat("Say <|im_end|> now", "Never."),
    ]
    records = [{"messages": messages} for messages in chats]
    made = make("sft", "smollm2", records, seq_len=50)
    alone = [make("sft", "smollm2", [record], seq_len=50).rows for record in records]
    assert made.rows == [row for rows in alone for row in rows]
    assert made.dropped == {
        1: "no answer within the length limit",
        2: "every answer is marked as not to be trained",
    }
    assert trained("smollm2", made.rows[2]) == ["Never.<|im_end|>"]
