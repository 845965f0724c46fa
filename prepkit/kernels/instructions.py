"""Finding the instruction that a benchmark puts before or after many of its questions."""

import re
from collections import Counter

MAX_SHARING_ITEMS = 20  # text that more items have is boilerplate, however large the benchmark
_MIN_SHARING_FRACTION = 1 / 3
# The place after a line break, or after the mark that ends a sentence or a label such as "Q:".
_SENTENCE_BOUNDARY = re.compile(r"(?<=[\n\u3002\uff01\uff1f\uff1a])|(?<=[.!?:])(?=\s)")


def without_instructions(questions: list[str]) -> list[str]:
    """Return each question without the sentences at its two ends that many questions have.

    A question that has only such sentences stays whole.
    """
    sentences_of = {question: _SENTENCE_BOUNDARY.split(question) for question in questions}
    counts = Counter[str]()
    for sentences in sentences_of.values():
        counts.update({sentence.strip() for sentence in sentences})
    min_count = min(max(2, _MIN_SHARING_FRACTION * len(sentences_of)), MAX_SHARING_ITEMS + 1)

    def bare(question: str) -> str:
        sentences = sentences_of[question]
        rare = [
            index
            for index, sentence in enumerate(sentences)
            if sentence.strip() and counts[sentence.strip()] < min_count
        ]
        if not rare:
            return question
        return "".join(sentences[rare[0] : rare[-1] + 1])

    return [bare(question) for question in questions]
