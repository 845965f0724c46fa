"""Edits that a file's size and time do not show, and commands that must change nothing."""

import os
import shutil

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import auto_tokenizer, gpt2_documents, part_stamps, prose, stored, write_jsonl
from support.corpora import document
from support.records import RECORDS, numbered_records

from prepkit.plan import edits

OPT_OUT = """
from pathlib import Path

{top}

def keep(record):
    return None if record["user"] in {users} else record
"""
READ = '(Path(__file__).parent / "opted_out.txt").read_text().split()'


def edit_in_place(path, old, new):
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size


@pytest.mark.parametrize(
    "source",
    [OPT_OUT.format(top=f"USERS = {READ}", users="USERS"), OPT_OUT.format(top="", users=READ)],
    ids=["as it is imported", "as it is called"],
)
def test_a_list_that_a_map_function_reads_is_checked(lm, corpus_output, tmp_path, source):
    records = [{"user": f"user{n}", "text": text} for n, text in enumerate(prose(4))]
    (tmp_path / "opt_out.py").write_text(source)
    arguments = (write_jsonl(tmp_path / "a.jsonl", records), "--map", f"{tmp_path}/opt_out.py:keep")
    for count in (1, 2):
        (tmp_path / "opted_out.txt").write_text(" ".join(f"user{n}" for n in range(count)))
        lm(*arguments)
        assert stored(corpus_output)["input_ids"] == gpt2_documents(prose(4)[count:])
    stamps = part_stamps(corpus_output)
    lm(*arguments)
    assert part_stamps(corpus_output) == stamps


@pytest.mark.parametrize("is_large", [False, True])
def test_an_edit_that_keeps_size_and_time_is_seen(build, tmp_path, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(edits, "MAX_HASHED_HERE", 0)
    path = write_jsonl(tmp_path / "notes.jsonl", prose(60))
    options = {"name": f"edited-{is_large}", "slice_mb": 0.002}
    output = build("lm", path, "gpt2", **options).path
    files = {part.stat().st_ino for part in part_stamps(output)}
    edit_in_place(path, b"Entry 59", b"Entry 95")
    made = build("lm", path, "gpt2", **options)
    texts = [text.replace("Entry 59", "Entry 95") for text in prose(60)]
    assert made.columns["input_ids"] == gpt2_documents(texts)
    assert len({part.stat().st_ino for part in part_stamps(output)} - files) == 1 < len(files)
    assert build("lm", path, "gpt2", **options).built == 0


def test_a_change_of_mode_builds_nothing(build, tmp_path):
    path = write_jsonl(tmp_path / "notes.jsonl", prose(5))
    build("lm", path, "gpt2", name="chmod")
    path.chmod(0o600)
    assert build("lm", path, "gpt2", name="chmod").built == 0


def test_an_edit_to_a_curated_file_is_seen(build, tmp_path):
    path = write_jsonl(tmp_path / "notes.jsonl", ["fog one", "fog two"])
    build("lm", path, "gpt2", name="edited-curated", dedup="exact")
    edit_in_place(path, b"two", b"one")
    assert len(build("lm", path, "gpt2", name="edited-curated", dedup="exact").rows) == 1


def snapshot(*folders):
    paths = (path for folder in folders for path in folder.rglob("*"))
    return {
        path: (path.stat().st_mtime_ns, path.stat().st_size) if path.is_file() else None
        for path in paths
    }


@pytest.fixture(scope="module")
def quiet_save_dir(tmp_path_factory, new_save_dir, build):
    """With a cache of tokenizers that no other test writes to."""
    for model, _ in RECORDS.values():
        build("lm", ["fog"], model or "gpt2")
    root = tmp_path_factory.mktemp("quiet")
    unfinished = shutil.ignore_patterns(".*")
    staged = new_save_dir() / ".prepkit/tokenizers"
    shutil.copytree(staged, root / ".prepkit/tokenizers", ignore=unfinished)
    return root


@pytest.mark.quick_one_in(9)
@pytest.mark.parametrize("recipe", RECORDS)
def test_looking_changes_no_output_and_no_cache(
    build, cli, quiet_save_dir, tmp_path, monkeypatch, recipe
):
    monkeypatch.setenv("PREPKIT_CACHE", str(tmp_path / "cache"))
    model = RECORDS[recipe][0]
    records = numbered_records(recipe, [(document(n, 20), "x" * (n + 1)) for n in range(6)])
    path = write_jsonl(tmp_path / "data.jsonl", records)
    build(recipe, path, model, name=recipe, dedup="exact", save_dir=quiet_save_dir)
    edit_in_place(path, b'"n": 1', b'"n": 7')
    job = ("--data", path, "--recipe", recipe, "--name", recipe, "--save-dir", quiet_save_dir)
    job += ("--tokenizer", auto_tokenizer(model).name_or_path) if model else ()
    before = snapshot(quiet_save_dir, tmp_path)
    flags = ["--rebuild", "--verify-inputs", "--dedup=exact", "--dedup=near", "--sample=0.9"]
    flags += ["--validation-fraction=0.3"]

    @settings(max_examples=3, phases=[Phase.generate])
    @given(st.lists(st.sampled_from(flags), min_size=2, unique_by=lambda flag: flag[:7]))
    def look(chosen):
        results = [
            cli("run", *job, *chosen, "--dry-run", "--overwrite"),
            cli("preview", *job),
            cli("status", "--save-dir", quiet_save_dir),
        ]
        assert [result.returncode for result in results[:2]] == [0, 0], results
        assert snapshot(quiet_save_dir, tmp_path) == before

    look()
