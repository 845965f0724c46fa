"""Whether the tools gave the same ids, document by document, without their special tokens."""

import json
from collections import Counter

import numpy as np
import peers


def _keys(documents):
    return [hash(np.asarray(ids, np.int32).tobytes()) for ids in documents]


def _frame(tokenizer):
    """How many special tokens stand before and after a text."""
    plain, framed = tokenizer("a", add_special_tokens=False).input_ids, tokenizer("a").input_ids
    before = framed.index(plain[0])
    return before, len(framed) - before - len(plain)


def _column(dataset):
    for chunk in dataset.data["input_ids"].chunks:
        yield from (row.values.to_numpy() for row in chunk)


def of_prepkit(output, tokenizer):
    from datasets import load_from_disk

    before, after = _frame(tokenizer)
    start = 0 if after else before  # only a causal tokenizer's BOS is kept
    return _keys(row[start:-1] for row in _column(load_from_disk(output)["train"]))


def of_datasets(corpus, tokenizer, work, workers):
    before, after = _frame(tokenizer)
    rows = _column(peers.tokenized(corpus, tokenizer.name_or_path, work, workers))
    return _keys(row[before : len(row) - after] for row in rows)


def of_datatrove(work, tokenizer):
    documents = []
    for path in sorted((work / "out").glob("*.ds")):
        ids = np.fromfile(path, np.uint16 if len(tokenizer) <= 2**16 else np.uint32)
        ends = np.fromfile(f"{path}.index", np.uint64).astype(np.int64)
        documents += [row[:-1] for row in np.split(ids, ends[:-1])]
    return _keys(documents)


def ours_are_right(ours, theirs, corpus, tokenizer):
    """Where datasets disagrees, ask the tokenizer itself: pickling T5's for a worker changes it."""
    lines = (line for path in sorted(corpus.glob("*.jsonl")) for line in path.open("rb"))
    disputed = [(a, line) for a, b, line in zip(ours, theirs, lines, strict=True) if a != b]
    texts = (json.loads(line)["text"] for _, line in disputed)
    judged = _keys(tokenizer(text, add_special_tokens=False).input_ids for text in texts)
    return judged == [key for key, _ in disputed]


def share_equal(ours, theirs):
    return (Counter(ours) & Counter(theirs)).total() / max(len(ours), len(theirs))
