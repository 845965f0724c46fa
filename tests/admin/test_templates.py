"""The site profile, and the scripts for plain sbatch."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import READY, ROOT, manifest
from support.marks import slow
from support.mirrors import write_glue

from prepkit.admin.templates import templates
from prepkit.job import job_file
from prepkit.job.options import Job, Slurm

SITE = """
data_root = "mirror"
[slurm]
partition = "cpu"
check_partition = "gpu"
account = "lab's #1"
gres = "gpu:a100:2,lscratch:10"
throttle = 3
setup = ["module load python"]
"""


def test_the_ready_scripts_have_not_drifted(cli):
    ready = templates()
    printed = {f"{name}.sbatch": cli("sbatch", "--template", name).stdout for name in ready}
    assert {path.name: path.read_text() for path in READY.iterdir()} == printed, "make templates"


@pytest.mark.tools
def test_shell_scripts_pass_shellcheck():
    subprocess.run(["shellcheck", *READY.iterdir(), ROOT / ".ci/run"], check=True)


def test_flags_beat_the_environment_then_the_user_then_the_system(tmp_path, monkeypatch):
    (tmp_path / "system.toml").write_text(SITE)
    (tmp_path / "prepkit").mkdir()
    (tmp_path / "prepkit/site.toml").write_text('partition = "mine"\nqos = "low"\nmem = "9G"')
    monkeypatch.delenv("PREPKIT_PROFILE")
    monkeypatch.setattr(job_file, "SYSTEM_PROFILE", tmp_path / "system.toml")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("SBATCH_QOS", "high")
    job, slurm = job_file.with_profile(Job(), Slurm(mem="1G", gpus=1))
    assert job.data_root == str(tmp_path / "mirror")
    assert (slurm.partition, slurm.check_partition, slurm.qos) == ("mine", "gpu", "high")
    assert (slurm.mem, slurm.gres) == ("1G", "lscratch:10")


def test_a_script_is_filled_from_the_profile(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PREPKIT_PROFILE", str(tmp_path / "site.toml"))
    assert "Cannot read the site profile" in cli("sbatch").stderr
    (tmp_path / "site.toml").write_text(SITE)
    script = cli("sbatch", "--cpus", 2).stdout
    for line in (
        "--partition=cpu",
        "--array=0-7%3",
        "--cpus-per-task=2",
        """'lab'"'"'s #1'""",
        "\nmodule load python\n",
    ):
        assert line in script
    assert "--partition=gpu" in cli("sbatch", "--template", "gpu-check").stdout
    (tmp_path / "site.toml").write_text('partiton = "cpu"')
    assert "Did you mean 'partition'?" in cli("sbatch").stderr


@pytest.mark.slurm
def test_a_script_for_one_run_needs_nothing_more(cli, gated, sbatch, tmp_path):
    (tmp_path / "job.sh").write_text(
        cli("sbatch", *gated.flags, "--max-jobs", 3, "--cpus", 1).stdout
    )
    assert gated.status()["state"] == "pending"
    subprocess.run(["sbatch", "job.sh"], cwd=tmp_path, check=True)
    gated.wait_held()
    assert [(job["step"], job["elements"]) for job in gated.status()["jobs"]] == [("tokenize", 3)]
    assert gated.status()["state"] == "running"
    gated.do("open")
    assert gated.ended()["state"] == "done"
    assert not list(gated.save_dir.rglob("*.pkl"))
    gated.assert_clean_bytes()


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("name", "partition"), [("cpu-array", "cpu"), slow("gpu-array", "gpuonly")]
)
def test_array_seal_and_check(cli, save_dir, sbatch, name, partition):
    folder = cli("plan", "--synthetic", "--format", "arrow", "--save-dir", save_dir).stdout.strip()
    assert sbatch(READY / "seal.sbatch", folder) == 1
    assert "3 of 3 parts are missing" in cli("status", "--save-dir", save_dir).stdout
    assert sbatch("-p", partition, "--array=1-2", READY / f"{name}.sbatch", folder) == 0
    assert sbatch(READY / "seal.sbatch", folder) == 0
    assert sbatch("-p", "gpu", READY / "gpu-check.sbatch", folder) == 0
    status = json.loads(cli("status", folder, "--json").stdout)
    assert [output["state"] for output in status["outputs"]] == ["done"] * 3
    assert status["check"].startswith("The loader check passed")


@pytest.mark.slurm
def test_single_node(cli, save_dir, sbatch, tmp_path):
    flags = ("--tasks", "sst2", "--data-root", write_glue(tmp_path), "--save-dir", save_dir)
    cli("run", *flags, "--dry-run")  # stages: the nodes have no network
    assert sbatch(READY / "single-node.sbatch", *flags) == 0
    assert manifest(save_dir / "bert/glue_sst2")["splits"]["train"]["rows"] == 20


@pytest.mark.slurm
def test_fetch_on_a_node(sbatch, tmp_path):
    """The cluster has a network of its own, so the stand-in Hub is started inside it."""
    code = """
import pathlib, sys
from support import servers
with servers.serve(servers.Hub, root=pathlib.Path(sys.argv[1])) as hub:
    print(hub.url, flush=True)
    input()
"""
    net = Path(os.environ["TESTCLUSTER_DIR"], "pid/net").read_text().split()[0]
    inside = [
        "nsenter",
        f"--net=/proc/{net}/ns/net",
        sys.executable,
        "-c",
        code,
        write_glue(tmp_path / "hub"),
    ]
    with subprocess.Popen(
        inside, cwd=ROOT / "tests", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as hub:
        flags = ("--tasks", "sst2", "--tokenizer", tmp_path, "--data-root", tmp_path / "mirror")
        status = sbatch(READY / "fetch.sbatch", *flags, HF_ENDPOINT=hub.stdout.readline().strip())
        hub.communicate("\n")
    assert (status, len(list((tmp_path / "mirror").rglob("*.parquet")))) == (0, 3)


@pytest.mark.slurm
def test_modules(cli, save_dir, sbatch, tmp_path):
    init = Path("/usr/share/modules/init/bash")  # Debian's environment-modules
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules/python").write_text("#%Module\nsetenv LOADED_BY_MODULE 1\n")
    folder = cli("plan", "--synthetic", "--format", "arrow", "--save-dir", save_dir).stdout.strip()
    env = {
        "BASH_ENV": str(init),
        "MODULEPATH": str(tmp_path / "modules"),
        "PREPKIT_VENV": sys.prefix,
    }
    assert (
        sbatch("--array=0", READY / "modules.sbatch", folder, PATH=os.environ["PATH"], **env) == 0
    )
    assert "done, 3 of 3" in cli("status", folder).stdout


@pytest.mark.slurm
@pytest.mark.conda
def test_conda(cli, save_dir, sbatch, tmp_path):
    for made in ("conda-meta", "bin"):  # an environment that holds only this prepkit
        (tmp_path / "env" / made).mkdir(parents=True)
    (tmp_path / "env/conda-meta/history").touch()
    (tmp_path / "env/bin/prepkit").symlink_to(Path(sys.executable).with_name("prepkit"))
    folder = cli("plan", "--synthetic", "--format", "arrow", "--save-dir", save_dir).stdout.strip()
    env = {"PREPKIT_CONDA_ENV": str(tmp_path / "env"), "PATH": os.environ["PATH"]}
    assert sbatch("--array=0", READY / "conda.sbatch", folder, **env) == 0
    assert "done, 3 of 3" in cli("status", folder).stdout
