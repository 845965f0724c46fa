"""--map, --validation-fraction and job files."""

import json
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from support import ROOT, command, gpt2_documents, manifest, prose, stored, write_jsonl

import prepkit
from prepkit.job import choices
from prepkit.job.job_file import combine, read_job_file
from prepkit.job.options import Job, Slurm
from prepkit.steps.map_function import find_mapper

SPLITTER = """
from helper import SEPARATOR

def pieces(record):
    if record["text"] != "drop":
        yield from ({"text": piece} for piece in record["text"].split(SEPARATOR))
"""


def test_map_gives_none_one_or_many_and_its_source_is_its_identity(
    save_dir, corpus_output, tmp_path
):
    write_jsonl(tmp_path / "corpus.jsonl", ["a", "drop", "b;c;;d"])
    (tmp_path / "mine.py").write_text(SPLITTER)
    (tmp_path / "helper.py").write_text("SEPARATOR = ';'")

    def run():
        flags = (
            "--recipe",
            "lm",
            "--models",
            "gpt2",
            "--map",
            "mine:pieces",
            "--save-dir",
            save_dir,
        )
        return command("run", "--data", "corpus.jsonl", *flags, cwd=tmp_path).stdout

    assert "dropped 1 of 6 records: filtered" in run()
    assert stored(corpus_output)["input_ids"] == gpt2_documents("abcd")
    info = manifest(corpus_output)["splits"]["train"]
    assert (info["records"], info["kept"], info["dropped"]) == (6, 4, {"filtered": 1, "empty": 1})
    assert np.load(next(corpus_output.glob("train/*/origins.npy"))).tolist() == [0, 2, 2, 2]
    (tmp_path / "mine.py").touch()
    assert "1 cached" in run()
    (tmp_path / "helper.py").write_text("SEPARATOR = 'c'")
    assert "changed: map" in run()
    assert stored(corpus_output)["input_ids"] == gpt2_documents(["a", "b;", ";;d"])


def test_a_map_that_raises_names_the_record_and_its_own_line(lm, tmp_path):
    (tmp_path / "broken.py").write_text("def f(record):\n    return {'text': record['body']}\n")
    data = write_jsonl(tmp_path / "d.jsonl", [{"body": "a"}] * 150 + [{}])
    message = lm(data, "--map", f"{tmp_path}/broken.py:f", expect=2).stderr
    assert "d.jsonl, line 151: the --map function raised KeyError: 'body'" in message
    assert "broken.py, line 2" in message
    assert "Did you mean 'f'?" in lm(data, "--map", f"{tmp_path}/broken.py:ff", expect=2).stderr
    with pytest.raises(prepkit.InputError, match="top level of a"):
        prepkit.prepare(data=data, recipe="lm", map=lambda record: record)


@pytest.mark.parametrize("guard", ["__name__ == '__main__'", "True"])
def test_a_function_from_the_running_script(save_dir, corpus_output, tmp_path, guard):
    data = write_jsonl(tmp_path / "corpus.jsonl", ["a"])
    (tmp_path / "script.py").write_text(
        "import prepkit\ndef shout(record): return {'text': record['text'].upper()}\n"
        f"if {guard}: prepkit.prepare(data={str(data)!r}, recipe='lm', models='gpt2', map=shout, "
        f"save_dir={str(save_dir)!r})"
    )
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True
    )
    if guard == "True":
        assert "Put that under `if __name__" in result.stderr
    else:
        assert stored(corpus_output)["input_ids"] == gpt2_documents("A")


def test_the_held_out_split_is_stable_as_the_corpus_grows(lm, corpus_output, tmp_path):
    def splits():
        return [
            list(map(tuple, stored(corpus_output, s)["input_ids"])) for s in ("train", "validation")
        ]

    write_jsonl(tmp_path / "c/b.jsonl", prose(1000))
    lm(tmp_path / "c", "--validation-fraction", 0.2)
    train, validation = splits()
    assert sorted(train + validation) == sorted(map(tuple, gpt2_documents(prose(1000))))
    assert 160 < len(validation) < 240
    (tmp_path / "c/a.txt").write_text("\n".join(prose(1200)))
    lm(tmp_path / "c", "--validation-fraction", 0.2, "--slice-mb", 0.03)
    more_train, more_validation = splits()
    assert set(validation) < set(more_validation)
    assert not set(more_train) & set(more_validation)


def test_one_reviews_samples_stay_on_one_side(save_dir, tmp_path):
    rows = [{"text": f"First {n}. Second {n}.", "label": f"review {n}"} for n in range(60)]
    (output,) = prepkit.prepare(
        data=write_jsonl(tmp_path / "d.jsonl", rows),
        recipe="classify",
        map=f"{ROOT}/jobs/cleaning.py:sentences",
        validation_fraction=0.3,
        save_dir=save_dir,
    ).values()
    train, validation = (stored(output, split)["labels"] for split in ("train", "validation"))
    assert len(train) + len(validation) == 120
    assert validation
    assert not set(train) & set(validation)


def test_the_demo_job(run, save_dir):
    result = run(ROOT / "jobs/demo.toml", "--test", "--seq-len", 32)
    assert "done, 4 of 4 outputs done" in result.stdout
    assert "input_ids int64[16, 32]" in result.stdout
    assert manifest(save_dir / "gpt2/reviews")["label_names"] == ["negative", "positive"]


@pytest.mark.parametrize("path", sorted((ROOT / "jobs").glob("*.toml")), ids=lambda path: path.name)
def test_the_ready_job_files_are_valid(path):
    job, _ = read_job_file(path)
    datasets = choices.user_datasets(job)
    table = tomllib.loads(path.read_text())
    assert len(datasets) == len(table.get("datasets", [table] if "data" in table else []))
    assert choices.chosen_tasks(job, datasets) or datasets
    assert choices.chosen_models(job)
    assert all(find_mapper(data.map) for data in datasets if data.map)


@pytest.mark.parametrize("name", ["run", "submit", "preview", "plan", "sbatch"])
@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ('data = "d.jsonl"\nrecipe = "lmm"', "line 2: Unknown recipe 'lmm'"),
        ('tasks = "sst3"', "line 1: Unknown task 'sst3'"),
        ("# Less\n\nsample = 2.0", "line 3: --sample must be above 0"),
    ],
)
def test_a_bad_value_is_named_with_its_job_file(cli, save_dir, tmp_path, name, line, fault):
    (path := tmp_path / "job.toml").write_text(line)
    result = cli(name, path, "--save-dir", save_dir)
    assert result.returncode == 2
    assert f"With {path}, {fault}" in result.stderr


def test_data_at_the_top_of_a_job_file_is_every_datasets_default(run, save_dir, tmp_path):
    write_jsonl(tmp_path / "d.jsonl", [{"text": text, "n": n} for n, text in enumerate("abc")])
    tiers = (f'[[datasets]]\nname = "from{n}"\nwhere = "n >= {n}"\n' for n in (1, 2))
    (tmp_path / "job.toml").write_text('data = "d.jsonl"\nrecipe = "text"\n' + "".join(tiers))
    run(tmp_path / "job.toml")
    assert [stored(save_dir / f"text/from{n}")["text"] for n in (1, 2)] == [["b", "c"], ["c"]]


def test_flags_beat_the_job_file(tmp_path):
    path = tmp_path / "job.toml"
    path.write_text(
        'tasks = "sst2"\nseq-len = 64\nlimit = 3\n[slurm]\npartition = "a"\ntime = 30', "utf-8-sig"
    )
    job, slurm = combine(path, Job(all=True, seq_len=32), Slurm(partition="b"))
    assert (job, slurm) == (Job(all=True, seq_len=32, limit=3), Slurm(partition="b", time="30"))


@pytest.mark.parametrize(
    "source", ["import sys\ndef f(record):\n    sys.exit(0)", "import sys\nsys.exit(0)"]
)
def test_a_map_that_exits_is_an_error(lm, tmp_path, source):
    (tmp_path / "quits.py").write_text(source)
    data = write_jsonl(tmp_path / "d.jsonl", prose(3))
    printed = lm(data, "--map", tmp_path / "quits.py:f", "--skip-bad", expect=2).stderr
    assert f"SystemExit: 0 ({tmp_path}/quits.py, line" in printed


def test_a_maps_prints_stay_out_of_what_scripts_read_and_it_is_announced(save_dir, tmp_path):
    (tmp_path / "loud.py").write_text(
        "import os\nprint('a')\ndef f(record):\n    print('b'); os.system('echo c'); return record"
    )
    flags = ("--data", write_jsonl(tmp_path / "d.jsonl", ["x"]), "--recipe", "lm")
    result = command("plan", *flags, "--map", "loud:f", "--save-dir", save_dir, cwd=tmp_path)
    assert result.stdout == f"{save_dir}/.prepkit/runs/run-1\n"
    assert result.stderr.startswith("Trying --map loud:f\na\nb\nc\n")


def test_a_file_that_the_map_reads_is_declared_or_forces_a_rebuild(build, tmp_path):
    (tmp_path / "blocker.py").write_text(
        "import json, pathlib\nBLOCKED = json.loads(pathlib.Path(__file__).with_name('block.json')"
        ".read_text())\ndef f(record):\n    return None if record['text'] in BLOCKED else record"
    )
    data, block = write_jsonl(tmp_path / "d.jsonl", ["a", "b", "c"]), tmp_path / "block.json"

    def made(blocked, **options):
        block.write_text(json.dumps(blocked))
        return build("lm", data, "gpt2", name="d", map=f"{tmp_path}/blocker.py:f", **options)

    assert made(["a"]).columns["input_ids"] == gpt2_documents("bc")
    assert made(["b"], rebuild=True).columns["input_ids"] == gpt2_documents("ac")
    assert made(["c"], map_file=block).columns["input_ids"] == gpt2_documents("ab")
    assert made(["a"], map_file=block).columns["input_ids"] == gpt2_documents("bc")


def test_an_edited_helper_of_the_map_gives_its_new_classes(build, tmp_path):
    (tmp_path / "relabel.py").write_text(
        "import moods\ndef f(record):\n    return record | {'label': moods.NAMES[record['label']]}"
    )
    data = write_jsonl(tmp_path / "d.jsonl", [{"text": "x", "label": n} for n in range(2)])
    for names in (["bad", "good"], ["dull", "sunny"]):
        (tmp_path / "moods.py").write_text(f"NAMES = {names}")
        made = build("classify", data, "bert", name="d", map=f"{tmp_path}/relabel.py:f")
        assert made.manifest.label_names == names


def test_source_obeys_or_refuses_each_argument(tmp_path):
    (tmp_path / "loudly.py").write_text("def f(r):\n    return {'text': r['text'].upper()}")
    files = [write_jsonl(tmp_path / f"{n}.jsonl", ["a", "b"]) for n in range(2)]
    records = prepkit.source(files, limit=3, map=f"{tmp_path}/loudly.py:f")
    assert [record["text"] for record in records] == ["A", "B", "A"]
    for name, value in {"validation_fraction": 0.5, "text_column": "a", "partition": "b"}.items():
        with pytest.raises(prepkit.InputError, match=f"takes no {name}="):
            prepkit.source(files, **{name: value})
