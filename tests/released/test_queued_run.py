"""`queued/` is a run that the first release queued and never finished. Never write it again."""

import json
import shutil

import pytest
from support import ROOT, command, recording

from prepkit.store.manifest import BUILD_VERSION, read_manifest
from prepkit.store.paths import OutputDir

RUN = ".prepkit/runs/run-1"


@pytest.fixture
def queued(save_dir):
    recording.write_inputs()
    folder = shutil.copytree(ROOT / "tests/released/queued" / RUN, save_dir / RUN)
    for path in folder.iterdir():
        path.write_text(path.read_text().replace("/tmp/prepkit-released-run", str(save_dir)))
    return json.loads((folder / "plan.json").read_bytes())


@pytest.mark.slurm
def test_it_can_be_watched_and_retried(queued, cli, save_dir):
    watched = cli("status", "43530109_1", "--watch", "--json", "--save-dir", save_dir)
    status = json.loads(watched.stdout)
    assert (status["state"], status["outputs"][0]["parts_done"]) == ("failed", 0)
    assert [job["step"] for job in status["jobs"]] == ["cut", "tokenize", "seal", "check"]
    retried = cli("retry", "--sbatch", "begin=now", "--wait", "--save-dir", save_dir)
    assert retried.returncode == 0, retried
    (planned,) = queued["outputs"]
    sealed = read_manifest(OutputDir(save_dir / planned["path"]))
    assert (sealed.task, sealed.build_version) == (planned["description"]["task"], BUILD_VERSION)


def test_its_jobs_stop_and_say_to_submit_it_again(queued, save_dir):
    result = command("work", save_dir / RUN, "tokenize", env={"SLURM_JOB_ID": "43530109"})
    assert result.returncode and "Submit it again: prepkit retry" in result.stdout + result.stderr
