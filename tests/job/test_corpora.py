"""The job files of the published corpora, on real pages, with a stand-in for their classifier."""

import json
import signal

import pytest
from support import ROOT, command, manifest, output_bytes
from support.crawls import WEB, train_fasttext
from support.faults import killed_in
from support.marks import slow

from prepkit.launch.run import Run
from prepkit.store.paths import SaveDir

pytestmark = [pytest.mark.data, pytest.mark.slurm]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    examples = {"hq": ["because research shows how"] * 50, "cc": ["click buy new best"] * 50}
    return train_fasttext(tmp_path_factory.mktemp("classifier"), examples)


def job(name, classifier, tmp_path):
    (tmp_path / "domains").write_text("wsj.com\n")
    flags = [ROOT / f"jobs/{name}.toml", "--data", f"{WEB}/*.warc*.gz", "--models", "gpt2"]
    flags += ["--block", tmp_path / "domains", "--slice-mb", 3]
    if name in ("dclm", "dolma3"):
        flags += ["--score", f"quality={classifier}:hq"]
    return flags


@pytest.mark.slow
@pytest.mark.parametrize("name", [slow("fineweb"), slow("fineweb2"), slow("dclm"), "dolma3"])
def test_a_corpus_is_made_on_the_cluster(
    name, classifier, cli, run, save_dir, new_shared_save_dir, tmp_path
):
    flags, shared = job(name, classifier, tmp_path), new_shared_save_dir()
    run(*flags)
    train = manifest(save_dir / "gpt2" / name)["splits"]["train"]
    assert train["records"] == 220 and 10 < train["kept"] < 180 and train["dropped"]["blocked"] == 2
    result = cli("submit", *flags, "--max-jobs", 1, "--cpus", 1, "--wait", "--save-dir", shared)
    assert result.returncode == 0, result
    assert output_bytes(shared / "gpt2" / name) == output_bytes(save_dir / "gpt2" / name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fineweb", "fineweb2", "dclm", "dolma3"])
def test_a_corpus_is_killed_in_each_stage(
    name, classifier, cli, run, save_dir, new_save_dir, tmp_path
):
    flags, killed = job(name, classifier, tmp_path), new_save_dir()
    run(*flags)
    stages = [stage.name for stage in Run.all(SaveDir(save_dir))[-1].stages if stage.items]
    for stage in stages[: stages.index("seal") + 1]:
        # A new run numbers only the measuring stages that are left.
        env = killed_in("measure" if stage.startswith("measure") else stage, 1, tmp_path)
        result = command("run", *flags, "--workers", 1, "--save-dir", killed, env=env)
        assert result.returncode == -signal.SIGKILL, (stage, result)
        assert json.loads(cli("status", "--json", "--save-dir", killed).stdout)["state"] == "failed"
    assert cli("submit", *flags, "--max-jobs", 2, "--wait", "--save-dir", killed).returncode == 0
    assert output_bytes(killed / "gpt2" / name) == output_bytes(save_dir / "gpt2" / name)
