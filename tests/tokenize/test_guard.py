"""A guard's scan of a whole batch, against looking at each character of each text."""

from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from prepkit.tokenize import guard
from prepkit.tokenize.guard import Guard, GuardMatcher

ODD = "\0\x04\x1f \x7f\xe9\u017f\u0301\u706f\U0001f30a"
TEXTS = st.lists(st.sampled_from([*ODD, "fog" * 9, "<s>"]), max_size=6).map("".join)


def all_but(characters):
    edges = [-1, *sorted(map(ord, characters)), 0x110000]
    return tuple((edges[index] + 1, edges[index + 1]) for index in range(len(edges) - 1))


@settings(max_examples=200)
@given(st.lists(TEXTS, max_size=8), st.sets(st.sampled_from(ODD)), st.sampled_from([5, 1 << 16]))
def test_a_text_is_risky_if_it_is_empty_or_holds_anything_unsafe(texts, unsafe, window):
    matcher = GuardMatcher(Guard(safe=all_but(unsafe), literals=("<s>",)))
    with patch.object(guard, "_SCAN_WINDOW", window):
        verdicts = matcher.risky(texts).tolist()
    assert verdicts == [not text or "<s>" in text or bool(unsafe & set(text)) for text in texts]
