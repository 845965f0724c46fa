"""Functions for --map. Each takes a record, and returns no record, one or several."""

import re


def keep_prose(record):
    """Drop menus and link lists: keep the lines that end as a sentence does."""
    lines = [line for line in record["text"].split("\n") if line.rstrip().endswith((".", "?", "!"))]
    return {"text": "\n".join(lines)} if lines else None


def sentences(record):
    """Split a review into one record for each sentence, each with the review's label."""
    for sentence in re.split(r"(?<=[.?!])\s+", record["text"]):
        yield record | {"text": sentence}
