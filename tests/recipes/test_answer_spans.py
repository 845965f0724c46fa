"""An answer is the same span in every form that datasets write it."""

from hypothesis import given, settings
from hypothesis import strategies as st

from prepkit.errors import RecordError
from prepkit.recipes.answer_spans import read_answers

CONTEXT = "a b ab  b"
TEXTS = st.sampled_from(["a", "b", "ab", " b", "b ", " ", "", "c", None, 1, ["a"]])
STARTS = st.sampled_from([0, 1, 2, 4, 8, 9, -1, True, 2.0, "2", None])


def outcome(answers):
    try:
        return read_answers(answers, None, CONTEXT)
    except RecordError as error:
        return str(error)


@settings(max_examples=500)
@given(st.lists(TEXTS, max_size=3) | TEXTS, st.lists(STARTS, max_size=2) | STARTS)
def test_squads_own_form_is_read_as_a_list_of_objects_is(texts, starts):
    answers = {"text": texts, "answer_start": starts}
    assert outcome(answers) == outcome([answers])


def test_an_answer_is_its_span_and_every_distinct_text():
    answers = {"text": ["b", "ab", "b"], "answer_start": [2, 4, 8]}
    assert outcome(answers) == ((2, 3, False), ["b", "ab"])
