"""Where the quality rules take a word to end."""

import pytest

from prepkit.kernels.quality import measure_quality


@pytest.mark.parametrize(
    ("text", "joins_hyphens", "letter_words"),
    [
        ("a well-known fact", False, 4 / 5),
        ("eine Ziel-Unit", True, 1),
        ("so -- so", True, 2 / 3),
        ("give --help or -h in /etc", False, 1),
        ("see ls(1) (twice)", False, 3 / 6),
    ],
)
def test_words_are_split_as_spacy_splits_them(text, joins_hyphens, letter_words):
    (row,) = measure_quality([text], [], with_ngrams=False, joins_hyphens=joins_hyphens)
    assert row["letter_words"] == pytest.approx(letter_words)
