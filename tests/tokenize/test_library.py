"""The module that holds every use of `tokenizers`."""

import json
import re
from pathlib import Path

import pytest

from prepkit.tokenize import derive, library
from prepkit.tokenize.engines import EngineError
from prepkit.tokenize.library import Pipeline

RULES = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
WORDS = {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "<": 2, "s": 3, ">": 4}, "unk_token": "?"}


def pipeline(model=WORDS, pre_tokenizer="Whitespace"):
    added = [{"id": len(model["vocab"]), "content": "<s>", "special": True} | RULES]
    steps = {"normalizer": {"type": "Lowercase"}, "pre_tokenizer": {"type": pre_tokenizer}}
    rest = dict.fromkeys(("truncation", "padding", "post_processor", "decoder"))
    return json.dumps({"version": "1.0", "added_tokens": added, "model": model} | steps | rest)


def ids(encoder, *texts):
    return [row.tolist() for row in encoder.encode(list(texts))]


def test_ids_with_special_tokens_and_with_them_as_text():
    encoder = Pipeline(pipeline().encode())
    assert ids(encoder, "A <s> b", "") == [[1, 5, 0], []]
    with encoder.splitting():
        assert ids(encoder, "<s>") == [[2, 3, 4]]
    assert encoder.encode_flat(["<s>", "a a"]).offsets.tolist() == [0, 1, 3]
    assert encoder.decode([1, 5]) == "a <s>"


def test_a_unigrams_scores_decide_and_its_added_tokens_keep_their_ids():
    pieces = [["?", 0.0], ["a", -1.0], ["b", -1.0], ["ab", -2.5], ["ba", -1.5]]
    model = {"type": "Unigram", "unk_id": 0, "vocab": pieces, "byte_fallback": False}
    assert ids(Pipeline(pipeline(model, "WhitespaceSplit").encode()), "ab ba<s>") == [[1, 2, 4, 5]]


def test_a_pipelines_steps_run_alone():
    spec = json.loads(pipeline())
    assert library.normalizer(spec)("A") == "a"
    assert library.word_starts(spec)("a, a") == [0, 1, 3]
    assert Pipeline(pipeline().encode()).locate(" a")[1].tolist() == [[1, 2]]


def test_a_pipeline_that_no_engine_takes_is_named():
    with pytest.raises(EngineError, match="Lowercase, Whitespace, WordLevel"):
        derive.split_points_of(json.loads(pipeline()))


def test_no_other_module_uses_it():
    package, use = (
        Path(library.__file__).parents[1],
        re.compile(r"(import|from) tokenizers\b|backend_tokenizer"),
    )
    assert {p.name for p in package.rglob("*.py") if use.search(p.read_text())} == {"library.py"}
