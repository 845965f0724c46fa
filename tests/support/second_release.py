"""Makes `released/0.2/`, with public names only. Release 0.2.0 ran it. Never run it there again.

The folder holds a curated output and its earlier version, the recipes that 0.1.0 lacked, a stored
packing, the run records, the job file, and the state of a loader whose run had changed.
"""

import json
import shutil
from itertools import islice
from pathlib import Path

import prepkit
from prepkit.loading import packed_rows
from support import ROOT, write_jsonl

PLACE = Path("/tmp/prepkit-released-0.2")  # receipts hold their sources' paths

JOB = """\
save_dir = "outputs"
models = ["gpt2"]
seq_len = 96

[[datasets]]
name = "curated"
data = "sample/crawl"
recipe = "lm"
where = "score >= 2"
quality = ["gopher"]
dedup = "near"
decontaminate = ["sample/exam.jsonl"]
token_budget = "{budget}"
keep_columns = ["topic"]

[[datasets]]
name = "logbook"
data = "logbook"
recipe = "lm"

[[datasets]]
name = "drawn"
data = "sample/logbook.jsonl"
recipe = "lm"
validation_fraction = 0.3

[[datasets]]
name = "ner"
data = "sample/sightings.conll"
recipe = "ner"

[[datasets]]
name = "embed"
data = "sample/alike.jsonl"
recipe = "embed"

[[datasets]]
name = "topics"
data = "sample/topics.csv"
recipe = "classify"
multi_label = true

[[datasets]]
name = "kto"
data = "pairs.jsonl"
recipe = "kto"

[[datasets]]
name = "reward"
data = "pairs.jsonl"
recipe = "reward"
"""


def mixture(outputs, weights):
    sources = {
        "curated": prepkit.load(outputs / "gpt2/curated", seq_len=16, numpy=True),
        "logbook": prepkit.load(outputs / "gpt2/logbook", seq_len=16, numpy=True),
    }
    return prepkit.loader(prepkit.mix(sources, weights), 3, seed=5, indices=True)


def as_lists(batches):
    return [{name: values.tolist() for name, values in batch.items()} for batch in batches]


def all_rows(output, split="train", **options):
    rows = prepkit.load(output, split, numpy=True, **options)
    return [
        {name: values.tolist() for name, values in rows[index].items() if name != "use_cache"}
        for index in range(len(rows))
    ]


def prepare(budget):
    (PLACE / "job.toml").write_text(JOB.format(budget=budget))
    return prepkit.prepare(PLACE / "job.toml")


def main():
    shutil.copytree(ROOT / "jobs/sample", PLACE / "sample")
    lines = (PLACE / "sample/logbook.jsonl").read_text().splitlines(keepends=True)
    pairs = [
        {"prompt": f"Tide {n} is", "chosen": " high.", "rejected": " a boat."} for n in range(4)
    ]
    write_jsonl(PLACE / "pairs.jsonl", pairs)
    outputs = PLACE / "outputs"
    (PLACE / "logbook").mkdir()
    (PLACE / "logbook/1.jsonl").write_text("".join(lines[:7]))
    earlier = prepare(400)["gpt2/curated"]
    record = {
        "earlier_version": json.loads((earlier / "manifest.json").read_bytes())["fingerprint"],
        "earlier_rows": all_rows(earlier),
    }
    prepare(700)

    batches = mixture(outputs, {"curated": 1, "logbook": 1})
    list(islice(batches, 3))
    record["state"] = batches.state_dict()
    (PLACE / "logbook/2.jsonl").write_text("".join(lines[7:]))
    made = prepare(700)
    changed = mixture(outputs, {"curated": 1, "logbook": 2})
    changed.load_state_dict(record["state"], allow_changes=True)
    rest = iter(changed)
    list(islice(rest, 2))
    record["changed_state"] = changed.state_dict()
    record["changed_batches"] = as_lists(islice(rest, 12))

    record["rows"] = {name: all_rows(output) for name, output in made.items()}
    packed_rows.STORED_FROM = 0
    record["packed_rows"] = all_rows(made["gpt2/curated"], seq_len=256, pack="best_fit")
    (PLACE / "record.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
