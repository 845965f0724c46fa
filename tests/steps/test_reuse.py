"""What steps store, and that nothing is worked out twice."""

import os
import re
import time
from collections import Counter

import pytest
from support import write_jsonl
from support.corpora import document, drops, edited, stored_results

from prepkit.steps import STEPS
from prepkit.steps.base import Measure

COUNTS_CALLS = """
import os
import re

def tidy(record):
    descriptor = os.open({calls!r}, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, b"%d\\n" % record["n"])
    os.close(descriptor)
    return record | {{"text": record["text"].strip()}}
"""


@pytest.fixture
def crawl(tmp_path):
    texts = [edited(document(n % 500, 60 + n % 500 // 5), n // 500, n) for n in range(600)]
    records = [{"n": n, "text": f" {text} "} for n, text in enumerate(texts)]
    return write_jsonl(tmp_path / "crawl.jsonl", records)


@pytest.fixture
def curated(lm, crawl, tmp_path):
    exam = write_jsonl(tmp_path / "exam.jsonl", [{"question": document(3, 40)}])
    flags = ["--quality", "gopher", "--dedup", "near", "--decontaminate", exam]
    return lambda *more: lm(crawl, *flags, "--token-budget", "50k", *more)


def test_a_map_is_called_once_for_each_record(curated, tmp_path):
    calls = tmp_path / "calls"
    (tmp_path / "tidy.py").write_text(COUNTS_CALLS.format(calls=str(calls)))
    flags = ["--map", f"{tmp_path}/tidy.py:tidy", "--validation-fraction", 0.1, "--split-key", "n"]

    def beyond_the_samples(*more):
        calls.write_text("")
        curated(*flags, *more)
        return sorted(n for n in map(int, calls.read_text().split()) if n >= 200)

    assert beyond_the_samples() == list(range(200, 600))
    assert beyond_the_samples("--thresholds", "min_words=70", "--where", "n > 4") == []


@pytest.fixture
def measured(monkeypatch):
    """How many documents each step is given."""
    counts = Counter()

    def counting(measure):
        return lambda step, batch: counts.update({step.tag(): len(batch)}) or measure(step, batch)

    for kind in STEPS:
        if issubclass(kind, Measure):
            monkeypatch.setattr(kind, "measure", counting(kind.measure))
    return counts


def test_a_new_threshold_or_condition_measures_nothing(build, crawl, measured, tmp_path):
    exam = write_jsonl(tmp_path / "exam.jsonl", [{"question": document(3, 40)}])
    flags = {"quality": "gopher", "dedup": "near", "decontaminate": exam, "name": "thresholds"}
    first = build("lm", crawl, "gpt2", token_budget="50k", **flags)
    assert measured.keys() == {"quality", "contamination", "token_count", "signature", "sample"}
    measured.clear()
    flags |= {"thresholds": "min_words=90", "similarity": 0.9, "token_budget": "20k"}
    assert build("lm", crawl, "gpt2", overwrite=True, **flags).columns != first.columns
    assert not measured
    build("lm", crawl, "gpt2", where="n % 2 = 0", overwrite=True, **flags)
    assert measured.keys() == {"where"}


@pytest.mark.slow
def test_a_job_that_only_drops_copies_no_text(curated, save_dir):
    curated()
    cached = [path for path in save_dir.glob(".prepkit/curation/*/*/*") if path.is_file()]
    assert {path.suffix for path in cached} == {".columns"}
    assert not any(document(7, 5).encode() in path.read_bytes() for path in cached)


def test_a_looser_filter_measures_only_what_it_lets_in(build, crawl, measured):
    for limit in (200, 500):
        made = build("text", crawl, None, quality="gopher", where=f"n < {limit}", name="looser")
        assert measured["quality"] == limit
    assert sum(record.reason == "where" for record in drops(made)) == 100


def test_clean_keeps_what_a_current_output_rests_on(curated, lm, crawl, cli, save_dir):
    curated()
    in_use = stored_results(save_dir, "signature")
    long_ago = time.time() - 30 * 86400
    for path in (save_dir / ".prepkit/curation").rglob("*"):
        os.utime(path, (long_ago, long_ago))
    clean = ("clean", "--older-than", 0, "--save-dir", save_dir)
    assert cli(*clean).returncode == 0
    assert stored_results(save_dir, "signature").keys() == in_use.keys()

    lm(crawl, "--overwrite")
    assert cli(*clean).returncode == cli(*clean).returncode == 0
    assert not stored_results(save_dir, "signature")


@pytest.mark.slow
def test_a_dry_run_foretells_the_files_of_a_curated_run(curated, save_dir):
    flags = ("--slice-mb", 0.025, "--format", "arrow")
    foretold = int(re.search(r"in (\d+) inodes", curated(*flags, "--dry-run").stdout)[1])
    curated(*flags)
    made = sum(len(folders) + len(files) for _, folders, files in os.walk(save_dir))
    assert 0.8 * made <= foretold <= 1.3 * made
