"""Ids equal AutoTokenizer's, on every engine and whatever goes wrong with one."""

import json
import random
import shutil
import sys
import unicodedata
from collections import defaultdict
from functools import cache
from itertools import compress, product
from unittest.mock import Mock

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    EVERYTHING,
    TOKENIZERS,
    auto_tokenizer,
    gpt2_documents,
    manifest,
    plain_ids,
    prose,
    stored,
    write_jsonl,
)
from support.kinds import saved_kind

from prepkit.store.parts import PartCounts
from prepkit.store.paths import SaveDir
from prepkit.tokenize.aliases import parse_model, stand_in
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.engines import EngineError
from prepkit.tokenize.framing import TemplateFiller
from prepkit.tokenize.guard import GuardMatcher, assigned_characters
from prepkit.tokenize.staging import stage_tokenizers
from prepkit.tokenize.trial import hard_strings

ENGINES = {
    **dict.fromkeys(("bert", "bert+", "t5", "t5+", "xlmr"), "tokie"),
    **dict.fromkeys(("gpt2", "roberta", "smollm2", "modernbert", "neox"), "fastokens"),
    **dict.fromkeys(("llama3-kind", "qwen-kind+", "deepseek-kind+"), "fastokens"),
    **dict.fromkeys(("llama", "llama+", "gemma-kind+"), "gigatoken"),
    "phobert": "word-bpe",
}
FRAGMENTS = ["the", "ing", "'s", "Cat", "-------", "123", "##", "@@", "Σ", "İ", "한", "\u200b", "▁"]
FRAGMENTS += ["<mask>", "</s>", "[SEP]", "<|endoftext|>", "</w>", "\u0301", "\u00a0", "\r\n", "\t"]


def cases(*names):
    marks = dict.fromkeys(("llama", "llama+", "gemma-kind+", "phobert"), pytest.mark.data)
    marks |= dict.fromkeys(("xlmr", "neox", "llama3-kind", "t5+", "llama+"), pytest.mark.slow)
    marks["words-splits"] = pytest.mark.slow
    return [pytest.param(name, marks=marks.get(name, ())) for name in names]


@pytest.fixture(scope="module")
def encoder(new_save_dir, tmp_path_factory):
    save_dir = SaveDir(new_save_dir())

    @cache
    def load(name):
        model = parse_model(saved_kind(name, tmp_path_factory.mktemp("kind")))
        return Encoder(stage_tokenizers([model], save_dir, None)[model.name])

    return load


@cache
def random_strings():
    by_category = defaultdict(list)
    for char in [*sorted(assigned_characters()), "\u0378", "\ue000", "\U000e0001"]:
        is_old = unicodedata.ucd_3_2_0.category(char) != "Cn"
        by_category[unicodedata.category(char), is_old].append(char)
    pools = [*by_category.values(), *[FRAGMENTS] * 40, *[" "] * 20]
    draw = random.Random(0)
    return [
        "".join(draw.choice(draw.choice(pools)) for _ in range(draw.randint(1, 6)))
        for _ in range(200_000 if EVERYTHING else 4000)
    ]


def beside_added_tokens(tokenizer):
    added = sorted(tokenizer.get_added_vocab(), key=tokenizer.get_added_vocab().get)
    pools = [added[:6] + added[-30:], added[-7:], [" ", "  ", "\n", "\t", "\u00a0", "\u2000"]]
    pools += [["\u0301", "\u0338", "\u212a", "\u200d", "\u00ad"], [*"a1<>y.", "灯", "。", "'s"]]
    pools += [
        ["COVID", "co\u0301vid", "cafe", "CAF\u00c9", "\uff46og", "co", "vid", "two", "words"]
    ]
    draw = random.Random(0)
    return [
        "".join(draw.choice(draw.choice(pools)) for _ in range(draw.randint(1, 5)))
        for _ in range(200_000 if EVERYTHING else 3000)
    ]


def differing(encoder, name, texts):
    expected = plain_ids(encoder(name).staged.info.name, texts)
    pairs = zip(texts, encoder(name).encode(texts), expected, strict=True)
    return [ascii(text[:80]) for text, ours, theirs in pairs if ours.tolist() != theirs]


@pytest.mark.quick_one_in(3)
@pytest.mark.parametrize("name", cases(*ENGINES))
def test_hard_and_random_strings(encoder, name):
    staged = encoder(name).staged
    assert encoder(name).name == ENGINES[name], staged.why_engine
    longest = 2000 if name == "phobert" else None  # its reference takes minutes on a giant word
    texts = [text[:longest] for _, text in hard_strings()] + random_strings()
    texts += beside_added_tokens(auto_tokenizer(staged.info.name))
    assert differing(encoder, name, texts) == []
    assert GuardMatcher(staged.guard).risky(texts).mean() < 0.9


@pytest.mark.quick_one_in(2)
@pytest.mark.parametrize(
    "name", cases("bert", "gpt2", "t5", "llama", "qwen-kind+", "deepseek-kind+")
)
def test_every_character_that_a_guard_passes(encoder, name):
    characters = sorted(assigned_characters())[:: 1 if EVERYTHING else 3]
    samples = [f"a{c}b {c}'s 1{c}\u0301" for c in characters]
    safe = list(compress(samples, ~GuardMatcher(encoder(name).staged.guard).risky(samples)))
    assert len(safe) > len(samples) / 4
    joined = [" ".join(safe[i : i + 20]) for i in range(0, len(safe), 20)]
    assert differing(encoder, name, joined) == []


@pytest.mark.quick_one_in(2)
@pytest.mark.parametrize("name", cases("llama3-splits", "deepseek-splits", "words-splits"))
def test_words_are_split_where_the_reference_splits_them(encoder, name):
    assert encoder(name).name == "fastokens", encoder(name).staged.why_engine
    disputed = "\u180e\u017f\u212a\u00b3\u0488\u093e\u24b6"  # as white space, as s or k, or as \w
    contexts = product(("  ", " \xa0", "a", "'", "\n"), disputed, ("", " ", "\n", *"aZ1!灯"))
    assert differing(encoder, name, [*map("".join, contexts), *random_strings()]) == []


@pytest.mark.parametrize(
    "name", cases("bert", "roberta", "t5", "llama", "phobert", "deepseek-kind+")
)
def test_long_documents_are_cut_without_a_trace(encoder, name):
    text = " ".join(prose(800))
    assert encoder(name).staged.cuts
    assert differing(encoder, name, [text, f"{text} </s> [SEP] \u0378 {text}"]) == []


@pytest.mark.quick_one_in(5)
@pytest.mark.parametrize(
    "name", cases("bert", "gpt2", "modernbert", "qwen-kind+", "deepseek-kind+")
)
def test_one_odd_character_sends_little_of_a_chinese_text_to_the_reference(encoder, name):
    text = "灯塔看守人睡着了\uff0c船在雾里等着天亮。" * 5000
    fresh = Encoder(encoder(name).staged)
    fresh._reference = Mock(wraps=fresh._reference)
    for odd in ("\u200d", "\u0378"):
        (ids,) = fresh.encode([text + odd + text])
        assert [ids.tolist()] == plain_ids(fresh.staged.info.name, [text + odd + text])
    sizes = [
        len(piece) for call in fresh._reference.encode.call_args_list for piece in call.args[0]
    ]
    assert sum(sizes) < len(text) / 10


@pytest.mark.parametrize(
    "name", cases("bert", "roberta", "gpt2", "modernbert", "llama", "qwen-kind+")
)
def test_offsets_are_the_tokenizers_own_and_mostly_come_without_it(encoder, name):
    texts = [*prose(300), *random_strings()[:1500], " a", "a  b \n", "Æsop's ÉTÉ 한글 x\u0301"]
    fresh = Encoder(encoder(name).staged)
    fresh._reference = Mock(wraps=fresh._reference)
    fresh.locate([f"The keeper's {n} lamps, at Møre  and\nWick." for n in range(300)])
    assert fresh._reference.locate.call_count <= 1
    options = {"add_special_tokens": False, "return_offsets_mapping": True}
    expected = auto_tokenizer(fresh.staged.info.name)(texts, **options)
    ids, offsets = (found.rows() for found in fresh.locate(texts))
    assert [row.tolist() for row in ids] == expected.input_ids
    assert [list(map(tuple, row.tolist())) for row in offsets] == expected.offset_mapping


@pytest.mark.parametrize("name", cases("bert", "roberta", "gpt2", "llama", "phobert"))
@given(first=st.integers(0, 24), second=st.integers(0, 24), seq_len=st.integers(8, 30))
def test_pairs_are_truncated_and_typed_as_the_tokenizer_does(encoder, name, first, second, seq_len):
    texts = [" ".join(f"w{n}" for n in range(count)) for count in (first, second)]
    staged = encoder(name).staged
    framer = TemplateFiller(staged.pair)
    ids = tuple(encoder(name).encode(texts))
    row = framer.fill(*staged.truncation.fit(ids, seq_len - framer.overhead))
    expected = auto_tokenizer(name)(texts[:1], texts[1:], truncation=True, max_length=seq_len)
    assert [np.concatenate(row).tolist()] == expected.input_ids
    assert staged.info.token_types == ("token_type_ids" in expected)
    if staged.info.token_types:
        assert [framer.types(row)[0].tolist()] == expected.token_type_ids


@pytest.mark.parametrize("name", cases("bert", "distilbert", "roberta", "t5", "gpt2", "llama"))
def test_the_facts_kept_for_an_alias_are_the_real_ones(encoder, name):
    real, kept = encoder(name).staged, stand_in(parse_model(name))
    for fact in ("family", "vocab_size", "pad_id", "end_id", "token_types"):
        assert getattr(kept.info, fact) == getattr(real.info, fact)
    assert (kept.single, kept.pair) == (real.single, real.pair)
    assert not any(1000 <= token < real.info.vocab_size - 1000 for token in real.control_ids)


@pytest.mark.parametrize("fault", ["wrong ids", "unreadable"])
def test_a_faulty_engine_costs_time_and_no_ids(cli, tmp_path, encoder, fault):
    staged = encoder("gpt2").staged.file("engine.json").parent
    copy = shutil.copytree(staged, tmp_path / "save/.prepkit/tokenizers" / staged.name)
    spec = json.loads((copy / "engine.json").read_bytes())
    spec["model"]["merges"] = spec["model"]["merges"][:100] if fault == "wrong ids" else 7
    size = (copy / "engine.json").stat().st_size  # at another, it would be staged again
    (copy / "engine.json").write_bytes(msgspec.json.encode(spec).ljust(size))
    data = write_jsonl(tmp_path / "corpus.jsonl", prose(500))

    result = cli(
        "run", "--data", data, "--recipe", "lm", "--models", "gpt2", "--save-dir", tmp_path / "save"
    )

    assert "rebuilt on the reference, because fastokens failed" in result.stdout
    output = tmp_path / "save/gpt2/corpus"
    assert manifest(output)["engines"] == ["tokenizers"]
    assert stored(output)["input_ids"] == gpt2_documents(prose(500))


@pytest.mark.parametrize(("records", "engine"), [(5, "tokenizers"), (500, "fastokens")])
def test_an_engine_is_loaded_only_where_it_pays(lm, tmp_path, save_dir, records, engine):
    lm(write_jsonl(tmp_path / "corpus.jsonl", prose(records)))
    assert manifest(save_dir / "gpt2/corpus")["engines"] == [engine]
    assert stored(save_dir / "gpt2/corpus")["input_ids"] == gpt2_documents(prose(records))


def test_a_missing_engine_means_the_reference(encoder, monkeypatch):
    fresh = Encoder(encoder("gpt2").staged)
    monkeypatch.setitem(sys.modules, "fastokens", None)
    with pytest.raises(EngineError, match="ModuleNotFoundError"):
        fresh.encode(["a boat"])
    fresh.start_part(PartCounts(), seed="", use_engine=False)
    assert [fresh.encode(["a boat"])[0].tolist()] == plain_ids("gpt2", ["a boat"])


def test_tokenizers_with_no_engine_and_odd_settings(run, save_dir, tmp_path):
    from transformers import AutoTokenizer, ByT5Tokenizer

    odd = AutoTokenizer.from_pretrained(TOKENIZERS["bert"], truncation_side="left")
    odd.add_tokens(["harbour lamp"])
    odd.save_pretrained(tmp_path / "odd")
    ByT5Tokenizer().save_pretrained(tmp_path / "bytes")
    texts = [*prose(20), "The HARBOUR LAMP"]
    data = write_jsonl(
        tmp_path / "d.jsonl", [{"text": t, "label": i % 2} for i, t in enumerate(texts)]
    )
    models = f"{tmp_path}/odd,{tmp_path}/bytes"

    run("--data", data, "--recipe", "classify", "--seq-len", 16, "--models", models)

    for name, prefix in (("odd", ""), ("bytes", "text: ")):
        tokenizer = auto_tokenizer(str(tmp_path / name))
        expected = tokenizer([prefix + text for text in texts], truncation=True, max_length=16)
        assert stored(save_dir / name / "d")["input_ids"] == expected.input_ids
    assert manifest(save_dir / "bytes/d")["engines"] == ["transformers"]


def test_a_folder_with_only_a_config_is_refused(run, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text('{"model_type": "bert"}')
    result = run("--synthetic", "--tokenizer", tmp_path / "model", expect=2)
    assert "has no vocabulary" in result.stderr


def test_unknown_and_control_tokens_are_counted(run, save_dir, tmp_path):
    data = write_jsonl(tmp_path / "dna.jsonl", ["ACGT" * 90] * 5 + ["a [SEP] b"])
    result = run("--data", data, "--recipe", "lm", "--models", "bert")
    counts = manifest(save_dir / "bert/dna")["splits"]["train"]["counts"]
    assert (counts["unknown_tokens"], counts["control_tokens_as_text"]) == (5, 1)
    assert "may not suit this text" in result.stdout
    assert "1 special token written" in result.stdout
