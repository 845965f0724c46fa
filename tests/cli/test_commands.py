import json
import re
import subprocess
import sys
import tomllib

import pytest
from support import ROOT, command, gpt2_documents, prose, stored, write_jsonl

from prepkit.cli import command_functions
from prepkit.recipes import OFFERED

HEAVY = {"torch", "transformers", "datasets"}


def imported(*arguments):
    traced = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True
    )
    return set(re.findall(r"\| +(\w+)", traced.stderr))


def test_help_status_and_import_need_no_heavy_library(run, save_dir):
    run("--synthetic", "--format", "arrow")
    for arguments in (
        ["--help"],
        ["submit", "--help"],
        ["list"],
        ["status", "--save-dir", save_dir],
    ):
        modules = imported("-m", "prepkit", *arguments)
        assert "prepkit" in modules
        assert not modules & HEAVY
    assert not imported("-c", "import prepkit") & {*HEAVY, "pyarrow"}


def test_a_small_run_imports_its_modules_once_and_no_other_commands(save_dir, tmp_path):
    data = write_jsonl(tmp_path / "corpus.jsonl", prose(5))
    flags = ("--data", data, "--recipe", "lm", "--models", "gpt2", "--save-dir", save_dir)
    result = command("run", *flags, "--workers", 2, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert stored(save_dir / "gpt2/corpus")["input_ids"] == gpt2_documents(prose(5))
    assert "prepkit.launch.worker" in result.stderr
    assert "prepkit.admin" not in result.stderr
    (log,) = save_dir.glob(".prepkit/runs/run-1/logs/*")
    assert "Built gpt2/corpus" in log.read_text()
    assert "prepkit.launch.worker" not in log.read_text()


def test_the_help_gives_every_commands_summary():
    shown = " ".join(command("--help", env={"COLUMNS": "200"}).stdout.split())
    for function in command_functions():
        assert function.__doc__.splitlines()[0] in shown


def test_list(cli):
    names = [line.split()[0] for line in cli("list").stdout.splitlines() if line]
    assert len(names) == 17 + 6 + len(OFFERED) + 3
    assert {"squad_v2", "wikitext103", "llama"} < set(names)


@pytest.mark.parametrize("name", [command.__name__.rstrip("_") for command in command_functions()])
def test_each_command_shows_an_example(cli, name):
    assert f"Example: prepkit {name}" in cli(name, "--help").stdout


def test_submit_without_slurm_runs_here_and_says_so(cli, tmp_path):
    flags = ("--tasks", "wnli", "--synthetic", "--partition", "gpu", "--save-dir", tmp_path)
    result = command("submit", *flags, env={"PATH": str(tmp_path)})
    assert "runs on this machine" in result.stderr
    assert "The loader check passed" in result.stdout
    status = json.loads(cli("status", "--save-dir", tmp_path, "--json").stdout)
    assert status["state"] == "done"
    assert [(o["path"], o["state"]) for o in status["outputs"]] == [
        (f"{tmp_path}/bert/glue_wnli", "done")
    ]


def test_a_dry_run_builds_nothing(run, save_dir):
    run("--tasks", "rte", "--synthetic", "--format", "arrow")
    shown = run("--tasks", "rte,cola", "--synthetic", "--format", "arrow", "--dry-run").stdout
    assert re.search(r"bert/glue_rte +cached +0 of 3\nbert/glue_cola +new +3 of 3", shown)
    assert not (save_dir / "bert/glue_cola").exists()


def test_a_run_counts_its_nouns_and_shows_each_splits_rows(run, tmp_path):
    train = write_jsonl(tmp_path / "train.jsonl", prose(2))
    test = write_jsonl(tmp_path / "test.jsonl", prose(1, 50))
    shown = run("--data", train, "--recipe", "text", "--name", "one").stdout
    assert "1 output to build (1 part), 0 cached" in shown
    assert "done, 1 of 1 output done" in shown
    shown = run("--data", train, test, "--recipe", "text", "--name", "two").stdout
    assert "Ready: 3 rows (train 2, test 1), " in shown


def test_a_preview_of_documents_does_not_call_them_too_long(cli, save_dir, tmp_path):
    data = write_jsonl(tmp_path / "corpus.jsonl", prose(3))
    flags = ("--recipe", "lm", "--models", "gpt2", "--seq-len", 8, "--save-dir", save_dir)
    assert "train, 3 records: 0.00% unknown tokens" in cli("preview", "--data", data, *flags).stdout


def test_submit_says_when_slurm_has_no_configuration(cli, save_dir, tmp_path, monkeypatch):
    """With scripts that stand in for Slurm's commands."""
    for tool in ("sbatch", "srun", "sinfo", "scontrol"):
        script = tmp_path / tool
        script.write_text(f"#!/bin/sh\necho '{tool}: error: fetch_config: failed' >&2\nexit 1\n")
        script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    result = cli("submit", "--tasks", "wnli", "--synthetic", "--save-dir", save_dir)
    assert result.returncode == 2
    assert "cannot find the cluster's configuration" in result.stderr


def test_status_with_no_run(cli, tmp_path):
    result = cli("status", "--save-dir", tmp_path)
    assert (result.returncode, "There is no run" in result.stderr) == (2, True)


def test_version(cli):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert cli("--version").stdout.strip() == project["version"]


def test_bash_completes_commands_and_flags(cli):
    def offered(*words):
        script = cli("completion", "bash").stdout
        function = re.search(r"complete -F (\S+)", script)[1]
        script += f"\nCOMP_WORDS=(prepkit {' '.join(words)}); COMP_CWORD={len(words)}; {function}"
        return subprocess.check_output(
            ["bash", "-c", script + '; echo "${COMPREPLY[@]}"'], text=True
        )

    assert offered("ins").split() == ["inspect"]
    assert offered("submit", "--part").split() == ["--partition"]
