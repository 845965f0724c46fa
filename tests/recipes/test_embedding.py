"""embed, against each text's own encoding and a real model's embeddings."""

import pyarrow.parquet as pq
import pytest
import torch
import transformers
from support import MIRROR, ROOT, auto_tokenizer

import prepkit

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.data
def test_scored_pairs_give_a_real_models_embeddings(build, cli):
    path = next((MIRROR / "nyu-mll/glue/stsb").glob("validation*"))
    made, rows = build("embed", path, MODEL, limit=48), pq.read_table(path)[:48].to_pydict()
    model = transformers.AutoModel.from_pretrained(MODEL).eval()

    def embedded(input_ids, attention_mask, **_):
        with torch.no_grad():
            states = model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return (states * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)

    (batch,) = prepkit.loader(prepkit.load(made.path), 48, shuffle=False)
    for side, column in (("", "sentence1"), ("second_", "sentence2")):
        theirs = auto_tokenizer(MODEL)(rows[column], padding=True, return_tensors="pt")
        ours = embedded(batch[f"{side}input_ids"], batch[f"{side}attention_mask"])
        torch.testing.assert_close(ours, embedded(**theirs), rtol=0, atol=0)
    assert batch["labels"].tolist() == pytest.approx(rows["label"])
    assert "the embeddings are finite" in cli("check", made.path, "--model", MODEL).stdout


def test_triplets_and_lists(build):
    def ids(*texts):
        return auto_tokenizer("bert")(list(texts), truncation=True, max_length=8).input_ids

    records = [{"query": "fog", "pos": ["mist"], "neg": ["sun", "dry " * 20]}]
    assert build("embed", records, "bert", seq_len=8).columns == {
        "input_ids": ids("fog", "fog"),
        "positive_input_ids": ids("mist", "mist"),
        "negative_input_ids": ids("sun", "dry " * 20),
    }
    made = build.following_advice("embed", [{"title": "fog", "body": "mist"}], "bert")
    assert made.columns == {"input_ids": ids("fog"), "positive_input_ids": ids("mist")}


QUERIES = [
    {"query": "tide", "pos": ["At six."], "neg": ["Fog.", "Gulls.", "Rope."]},
    {"query": "lamp", "pos": ["Paraffin."], "neg": ["Flour."]},
]


def test_a_querys_negatives_stay_in_its_row_with_their_prefixes(build):
    prefixes = {"query": "query: ", "pos": "passage: "}
    made = build("embed", QUERIES, "bert", negatives=2, column_prefix=prefixes)
    texts = [
        ["query: tide", "passage: At six.", "passage: Fog.", "passage: Gulls."],
        ["query: lamp", "passage: Paraffin.", "passage: Flour.", "passage: Flour."],
    ]
    assert [list(row.values()) for row in made.rows] == [
        auto_tokenizer("bert")(of_row).input_ids for of_row in texts
    ]
    counts = made.manifest.splits["train"].counts
    assert (counts["unused_negatives"], counts["repeated_negatives"]) == (1, 1)
    assert "Did you mean" in build.refusal("embed", QUERIES, "bert", column_prefix="qery=q: ")
    assert "needs a column of negatives" in build.refusal(
        "embed", [{"query": "a", "pos": "b"}], "bert", negatives=2
    )


def test_sentence_transformers_gets_the_loss_that_it_gets_from_the_texts(build, tmp_path):
    import datasets
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from support.tiny import saved_model

    folder = str(saved_model(tmp_path / "model", "bert", "MaskedLM", initializer_range=1.0))
    model = library.SentenceTransformer(folder, device="cpu")
    settings = library.SentenceTransformerTrainingArguments(
        str(tmp_path), use_cpu=True, report_to="none"
    )

    def loss(table, **more):
        trainer = library.SentenceTransformerTrainer(
            model, settings, eval_dataset=table, loss=MultipleNegativesRankingLoss(model), **more
        )
        return trainer.evaluate()["eval_loss"]

    rows = prepkit.load(build("embed", QUERIES, "bert", negatives=2).path)
    texts = {"a": ["tide", "lamp"], "p": ["At six.", "Paraffin."]}
    texts |= {"n": ["Fog.", "Flour."], "m": ["Gulls.", "Flour."]}
    ours = loss(rows.to_hf(), data_collator=prepkit.SentenceCollator(rows))
    assert ours == pytest.approx(loss(datasets.Dataset.from_dict(texts)), abs=1e-5)


def test_a_column_of_flags_beside_pairs_is_their_label(build):
    path = ROOT / "tests/inputs/pairs_with_quality.tsv"
    assert build("embed", path, "bert", text_column="first,second").columns["labels"] == [1, 0, 0]
    good = build("embed", path, "bert", text_column="first,second", where="Quality = 1")
    assert (list(good.columns), len(good.rows)) == (["input_ids", "positive_input_ids"], 1)


def test_flags_under_an_unknown_name_stop_the_run_even_in_a_sorted_file(build):
    flags = ["yes"] * 120 + ["no"]
    records = [{"anchor": "Fog", "positive": "Mist", "ok": flag, "version": 1} for flag in flags]
    assert build.following_advice("embed", records, "bert").columns["labels"] == [1] * 120 + [0]
    assert "labels" not in build("embed", records, "bert", keep_columns="ok").columns


def test_a_negative_that_is_also_the_positive_is_counted(build):
    records = [{"query": "tide", "pos": ["At six."], "neg": ["Fog.", "At six."]}]
    assert build("embed", records, "bert").manifest.splits["train"].counts["false_negatives"] == 1


def test_a_spreadsheets_error_does_not_hide_the_flags(build):
    records = [{"anchor": "Fog", "positive": "Mist", "match": flag} for flag in ("#N/A", "0", "1")]
    assert "line 1: its label '#N/A'" in build.refusal("embed", records, "bert")
    assert build("embed", records, "bert", skip_bad=True).columns["labels"] == [0, 1]


def test_flags_of_records_that_give_no_row_do_not_count(build):
    records = [
        {"query": "Fog", "passage": text, "grade": n} for n, text in enumerate([None, "Mist"])
    ]
    assert list(build("embed", records, "bert").columns) == ["input_ids", "positive_input_ids"]
