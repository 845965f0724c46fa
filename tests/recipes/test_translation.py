"""seq2seq, against `text_target=` on real sentences, with tokenizers that are trained here."""

import json
from functools import cache
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers
from support import DATA, auto_tokenizer

from prepkit.recipes.seq2seq import _language_column

pytestmark = pytest.mark.data

TALKS = DATA / "original/vietnamese"
CODES = {
    "mbart": ("en_XX", "vi_VN"),
    "nllb": ("eng_Latn", "vie_Latn"),
    "m2m": ("en", "vi"),
    "marian": ("en", "vi"),
}


@pytest.fixture(scope="module")
def pairs():
    sides = ((TALKS / f"tst2012.{code}").read_text().splitlines()[:60] for code in ("en", "vi"))
    return list(zip(*sides, strict=True))


def trained_model(folder, name, *codes):
    files = [str(TALKS / f"tst2012.{code}") for code in codes]
    sentencepiece.SentencePieceTrainer.train(
        input=files, model_prefix=folder / name, vocab_size=600, minloglevel=2, num_threads=1
    )
    model = sentencepiece.SentencePieceProcessor(str(folder / f"{name}.model"))
    return str(folder / f"{name}.model"), list(map(model.id_to_piece, range(len(model))))


def vocabulary(folder, *pieces):
    names = dict.fromkeys(["<s>", "<pad>", "</s>", "<unk>", *(p for some in pieces for p in some)])
    (folder / "vocab.json").write_text(json.dumps({name: n for n, name in enumerate(names)}))
    return str(folder / "vocab.json")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        if kind == "marian":
            (source, first), (target, second) = (trained_model(folder, c, c) for c in ("en", "vi"))
            tokenizer = transformers.MarianTokenizer(
                source, target, vocabulary(folder, first, second)
            )
        elif kind == "m2m":
            model, pieces = trained_model(folder, "both", "en", "vi")
            tokenizer = transformers.M2M100Tokenizer(vocabulary(folder, pieces), model)
        else:
            model = Path(trained_model(folder, "both", "en", "vi")[0])
            model.rename(folder / "sentencepiece.bpe.model")
            of = transformers.MBart50Tokenizer if kind == "mbart" else transformers.NllbTokenizer
            tokenizer = of.from_pretrained(folder, extra_special_tokens=list(CODES[kind]))
        tokenizer.save_pretrained(folder / "saved")
        return folder / "saved"

    return cache(make)


@pytest.mark.parametrize("languages", [{}, {"source_lang": "en_XX"}])
def test_a_tokenizer_that_tags_languages_needs_both(build, saved, languages):
    records = [{"source": "Fog", "target": "Sương mù"}]
    assert "--target-lang" in build.refusal("seq2seq", records, saved("mbart"), **languages)


@pytest.mark.quick_one_in(2)
@pytest.mark.parametrize("kind", CODES)
def test_targets_are_tokenized_as_targets(build, saved, pairs, kind):
    source, target = CODES[kind]
    records = [{"translation": {"en": en, "vi": vi}} for en, vi in pairs]
    made = build(
        "seq2seq",
        records,
        saved(kind),
        source_lang=source,
        target_lang=target,
        seq_len=24,
        target_len=32,
        format="pt",
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        saved(kind), src_lang=source, tgt_lang=target
    )
    sources, targets = map(list, zip(*pairs, strict=True))
    assert made.columns["input_ids"] == tokenizer(sources, truncation=True, max_length=24).input_ids
    expected = tokenizer(text_target=targets, truncation=True, max_length=32).input_ids
    assert (
        made.columns["labels"]
        == expected
        != tokenizer(targets, truncation=True, max_length=32).input_ids
    )
    assert torch.load(made.path / "train.pt")["labels"].shape == (60, 32)
    if kind != "marian":
        again = transformers.AutoTokenizer.from_pretrained(made.path / "tokenizer")
        assert (
            again(text_target=targets[0]).input_ids == tokenizer(text_target=targets[0]).input_ids
        )


def test_the_languages_that_a_tokenizer_was_saved_with(build, saved, pairs, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        saved("mbart"), src_lang="en_XX", tgt_lang="fr_XX"
    )
    tokenizer.save_pretrained(tmp_path)
    records = [{"source": en, "target": vi} for en, vi in pairs[:5]]
    made = build("seq2seq", records, tmp_path)
    assert made.columns["labels"] == [tokenizer(en, text_target=vi).labels for en, vi in pairs[:5]]
    assert "has no language 'fr_FR'" in build.refusal(
        "seq2seq", records, tmp_path, target_lang="fr_FR"
    )


def test_a_prefix(build, pairs):
    records = [{"source": en, "target": vi} for en, vi in pairs]
    made = build("seq2seq", records, "t5", prefix="translate: ")
    assert (
        made.columns["input_ids"]
        == auto_tokenizer("t5")([f"translate: {en}" for en, _ in pairs]).input_ids
    )
    long = [{"source": "fog " * 50 + "ends", "target": "a b c d e f"}]
    (row,) = build("seq2seq", long, "gpt2", prefix="Say: ", seq_len=9, target_len=4).rows
    assert auto_tokenizer("gpt2").decode(row["input_ids"]) == "Say: fog fog ends a b c d"


@pytest.mark.parametrize(
    ("code", "column"), [("est_Latn", "et"), ("spa_Latn", "es"), ("eng_Latn", "en"), ("fry", "")]
)
def test_a_three_letter_code_finds_its_own_languages_column(code, column):
    assert _language_column(code, [{"es": "Niebla", "et": "Udu", "en": "Fog", "fr": ""}]) == column
