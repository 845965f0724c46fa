"""What an output, a run and a report tell of how the data was made; and freeing its disk."""

import json
import shlex

from support import manifest, output_bytes, prose, write_jsonl
from support.browser import Page
from support.crawls import train_fasttext

import prepkit
from prepkit.job.job_file import from_mapping
from prepkit.job.options import Job
from prepkit.launch.command_line import command_of


def test_an_output_tells_its_versions_and_its_command_makes_it_again(
    lm, cli, corpus_output, save_dir, tmp_path
):
    data = write_jsonl(tmp_path / "a b.jsonl", prose(9) * 2)
    lm(data, "--format", "pt,parquet")
    first = manifest(corpus_output)["fingerprint"][:16]
    lm(data, "--format", "pt,parquet", "--dedup", "exact", "--where", "text != '<b>'")
    made = manifest(corpus_output)
    shown = cli("inspect", corpus_output).stdout
    assert made["fingerprint"][:16] in shown and "--dedup exact" in shown
    history = cli("inspect", corpus_output, "--versions").stdout
    assert history.index(first) < history.index(made["fingerprint"][:16])
    assert "dedup: none -> exact" in history and "train rows: 18 -> 9" in history
    command = json.loads(cli("inspect", corpus_output, "--json").stdout)["command"]
    assert command in history and command in cli("runs", "--save-dir", save_dir).stdout
    readme = (corpus_output / "README.md").read_text()
    assert made["fingerprint"][:16] in readme and "duplicate" in readme and "<b>" not in readme

    before = output_bytes(corpus_output)
    listed = cli("clean", "--save-dir", save_dir).stdout
    assert (
        f"{(corpus_output / 'train.pt').stat().st_size:,}" in listed and "clean --exports" in listed
    )
    cli("clean", "--save-dir", save_dir, "--exports", "--dry-run")
    assert output_bytes(corpus_output) == before
    assert cli("clean", "--save-dir", save_dir, "--exports").returncode == 0
    assert not list(corpus_output.glob("train.*"))
    assert cli("inspect", corpus_output).returncode == 0 and len(prepkit.load(corpus_output))

    (corpus_output / "README.md").write_text("Mine.")
    assert cli(*shlex.split(command)[1:], "--save-dir", save_dir).returncode == 0
    assert output_bytes(corpus_output) == before
    assert (corpus_output / "README.md").read_text() == "Mine."


def test_a_command_names_its_job_file_and_no_secret(tmp_path):
    (path := tmp_path / "job.toml").write_text('recipe = "lm"\nseq_len = 8')
    given = {"recipe": "lm", "seq_len": 9, "storage_options": {"secret": "s3cret"}}
    job = from_mapping(Job, given, "")
    assert command_of("submit", job, path) == f"prepkit submit {path} --seq-len 9"
    job = from_mapping(Job, given | {"datasets": [{"data": "a"}]}, "")
    assert command_of("run", job, None).startswith("prepkit.prepare(")
    assert "s3cret" not in command_of("run", job, None)


def test_the_report_says_what_is_trained_copied_found_and_scored(build, cli, tmp_path):
    texts = prose(60)
    model = train_fasttext(tmp_path, {"hq": texts[:30] * 9, "cc": ["spam eggs"] * 99})
    write_jsonl(tmp_path / "first/train.jsonl", texts[:40])
    write_jsonl(tmp_path / "first/test.jsonl", prose(30, 500))
    exam = write_jsonl(tmp_path / "exam.jsonl", [{"question": texts[39]}])
    second = write_jsonl(tmp_path / "second.jsonl", [*texts[:7], *texts[40:], "spam eggs"])
    datasets = [
        {"data": tmp_path / "first", "decontaminate": exam},
        {"data": second, "score": f"edu={model}:hq", "where": "edu >= 0.5"},
    ]
    given = {"datasets": datasets, "recipe": "lm", "models": "gpt2", "dedup": "exact"}
    plan = build.job(from_mapping(Job, given | {"save_dir": build.save_dir}, ""))
    outputs = [plan.output_dir(output).root for output in plan.outputs]
    assert cli("report", *outputs, "--to", tmp_path / "r.html").returncode == 0
    page = Page((tmp_path / "r.html").read_text())
    plots = {name: " ".join(text.split()) for name, text in page.plot_texts.items()}
    assert (
        f"first {manifest(outputs[0])['splits']['train']['tokens']:,}" in plots["tokens by dataset"]
    )
    assert "gpt2/second first, train 7" in plots["copies"]
    assert "exam.jsonl 1 1" in plots["benchmarks"]
    assert "edu >= 0.5" in plots["score"]
    assert sum(manifest(outputs[1])["scores"]["edu"].values()) == 21
    assert "side by side" not in page.text
