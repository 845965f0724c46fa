"""--score and its ranks, against the models themselves and DuckDB."""

import json
import re
import shutil

import duckdb
import fasttext
import pyarrow as pa
import pytest
import torch
from support import output_bytes, write_jsonl
from support.cluster import job_ids, slurm
from support.corpora import document, numbered, stored_results
from support.crawls import train_fasttext
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification, pipeline

from prepkit.steps import classifiers

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = [document(n, 5 + n % 20) + " fog lamp" * (n % 4) + "\nspam" * (n % 3) for n in range(90)]
TEXTS += TEXTS[:5]  # so that some scores are equal


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    examples = {"hq": [f"fog lamp {document(n, 4)}" for n in range(99)], "cc": ["spam"] * 99}
    return train_fasttext(tmp_path_factory.mktemp("fasttext"), examples)


@pytest.fixture(scope="module")
def regressor(tmp_path_factory):
    """A model with one output, as FineWeb-Edu's is."""
    folder = tmp_path_factory.mktemp("regressor")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = BertConfig(num_labels=1, max_position_embeddings=32, initializer_range=1.0, **sizes)
    BertForSequenceClassification(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained("google-bert/bert-base-uncased").save_pretrained(folder)
    return folder


def percent_ranks(scores):
    table = pa.table({"n": range(len(scores)), "score": scores})  # noqa: F841
    ranks = duckdb.sql('SELECT percent_rank() OVER (ORDER BY score) FROM "table" ORDER BY n')
    return [rank for (rank,) in ranks.fetchall()]


@pytest.mark.parametrize("slice_mb", [32, 0.001])
def test_scores_are_the_models_and_ranks_are_among_all_that_reach_them(
    build, model, regressor, slice_mb
):
    scores = [f"hq={model}:hq", f"edu={regressor}"]
    made = build("text", numbered(TEXTS), None, score=scores, where="n % 7 > 0", slice_mb=slice_mb)
    texts = [text for n, text in enumerate(TEXTS) if n % 7]
    assert made.columns["text"] == texts
    predict = fasttext.load_model(str(model)).predict
    expected = [dict(zip(*predict(text.replace("\n", " "), -1), strict=True)) for text in texts]
    assert made.columns["hq"] == pytest.approx([own["__label__hq"] for own in expected], abs=1e-4)
    scoring = pipeline("text-classification", str(regressor), function_to_apply="none")
    expected = scoring(texts, truncation=True, max_length=32)
    assert made.columns["edu"] == pytest.approx([own["score"] for own in expected], abs=1e-4)
    assert min(made.columns["edu"]) < 0 < max(made.columns["edu"])
    for name in ("hq", "edu"):
        assert made.columns[f"{name}_rank"] == pytest.approx(percent_ranks(made.columns[name]))
    assert re.search(
        r"edu: scored 81 records on \w+, \d+ of them by the first 32 tokens",
        str(made.manifest.notices),
    )


def test_a_hub_model_is_staged_and_gives_its_own_scores(build):
    texts = ["A warm, funny and wise film.", "Dull.", "It goes on and on. " * 30]
    made = build("lm", texts, "gpt2", score=f"nice={SST2}:positive", keep_columns="nice,nice_rank")
    (staged,) = build.save_dir.glob(".prepkit/models/distilbert-*")
    found = pipeline("text-classification", str(staged), top_k=None)(texts)
    expected = [next(own["score"] for own in row if own["label"] == "POSITIVE") for row in found]
    assert made.columns["nice"] == pytest.approx(expected, abs=1e-4)
    assert (made.columns["nice"][0] > 0.99, made.columns["nice_rank"][0]) == (True, 1)


def test_a_new_threshold_scores_nothing_and_a_looser_filter_only_the_rest(
    build, model, monkeypatch
):
    scored = []
    probabilities = classifiers.FastText.probabilities
    monkeypatch.setattr(
        classifiers.FastText,
        "probabilities",
        lambda self, texts, label: (scored.extend(texts), probabilities(self, texts, label))[1],
    )
    data = write_jsonl(build.save_dir.parent / "thresholds.jsonl", TEXTS[:90])

    def kept(**options):
        scored.clear()
        return build("lm", data, "gpt2", score=f"q={model}:hq", name="t", overwrite=True, **options)

    assert (len(kept(where="q_rank >= 0.5", max_tokens=30).rows) * 2 - len(scored)) in (0, 1)
    first, before = len(scored), stored_results(build.save_dir, "score")
    assert kept(where="q_rank >= 0.8", max_tokens=30, repeat="case when q > 0.5 then 2 else 1 end")
    assert (scored, stored_results(build.save_dir, "score")) == ([], before)
    kept(where="q > 0.1")
    assert len(scored) == 90 - first > 0


def test_a_text_that_has_lost_other_lines_is_scored_again(build, model):
    line = "fog lamp fog lamp fog lamp fog lamp"
    records = numbered([line, f"{line}\nspam spam"])
    data = write_jsonl(build.save_dir.parent / "lines.jsonl", records)
    options = {"score": f"q={model}:hq", "dedup": "lines", "name": "lines", "overwrite": True}
    assert build("text", data, None, **options).columns["q"][1] < 0.1
    assert build("text", data, None, where="n = 1", **options).columns["q"][0] > 0.5


def test_a_missing_model_label_or_column_is_refused(build, model, regressor, tmp_path):
    def refusal(score, **options):
        return build.refusal("lm", numbered(TEXTS[:3]), "gpt2", score=score, **options)

    (tmp_path / "junk.bin").write_bytes(b"junk" * 99)
    headless = shutil.copytree(regressor, tmp_path / "headless")
    config = json.loads((headless / "config.json").read_text()) | {"architectures": ["BertModel"]}
    (headless / "config.json").write_text(json.dumps(config))
    assert "NAME=MODEL" in refusal(str(model))
    assert "not a file, a folder or a name" in refusal(f"q={tmp_path}/gone.bin:hq")
    assert "not a fastText classifier" in refusal(f"q={tmp_path}/junk.bin:hq")
    assert "not a sequence classifier" in refusal(f"q={headless}")
    assert f"as --score q={model}:" in refusal(f"q={model}")
    assert "Did you mean 'hq'?" in refusal(f"q={model}:hqq")
    assert "has a column 'n'" in refusal(f"n={model}:hq")
    assert "Two steps" in refusal(f"token_count={model}:hq")
    assert "Did you mean 'q_rank'?" in refusal(f"q={model}:hq", where="q_rang > 0.5")
    assert "Did you mean 'q_rank'?" in refusal(f"q={model}:hq", keep_columns="q_rang")


@pytest.mark.slow
@pytest.mark.slurm
def test_only_the_scoring_job_holds_gpus_and_it_has_a_worker_for_each(
    cli, run, regressor, new_shared_save_dir, save_dir, tmp_path
):
    data = write_jsonl(tmp_path / "d.jsonl", TEXTS)
    job = ("--data", data, "--recipe", "text", "--score", f"edu={regressor}", "--slice-mb", 0.005)
    job += ("--where", "edu_rank >= 0.5")
    shared = new_shared_save_dir()
    refused = cli("submit", *job, "--save-dir", shared)
    assert (refused.returncode, "--gpus 0" in refused.stderr, job_ids(refused)) == (2, True, {})
    assert "gpu:" not in cli("submit", *job, "--gpus", 0, "--dry-run", "--save-dir", shared).stdout
    where = ("--check-partition", "gpu", "--gpus", 2, "--max-jobs", 1, "--save-dir", shared)
    result = cli("submit", *job, *where, "--wait")
    assert result.returncode == 0, result
    jobs = {step: slurm("scontrol", "show", "job", job) for step, job in job_ids(result).items()}
    assert [step for step, shown in jobs.items() if re.search(r"gres.gpu:2", shown)] == ["curate"]
    logs = "".join(path.read_text() for path in shared.glob(".prepkit/runs/*/logs/*.out"))
    assert "2 workers, with the GPUs 0 and 1" in logs
    run(*job)
    assert output_bytes(shared / "text/d") == output_bytes(save_dir / "text/d")


@pytest.mark.cuda
def test_half_precision_on_a_gpu_gives_nearly_the_same_scores(build):
    made = build("text", TEXTS, None, score=f"nice={SST2}:POSITIVE")
    assert " on cuda" in str(made.manifest.notices)
    found = pipeline("text-classification", SST2, top_k=None, device="cpu")(TEXTS)
    expected = [next(own["score"] for own in row if own["label"] == "POSITIVE") for row in found]
    assert made.columns["nice"] == pytest.approx(expected, abs=0.02)
