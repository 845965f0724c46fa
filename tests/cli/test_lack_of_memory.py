"""A lack of memory gets a plain message with a remedy, in whichever process it happens."""

import errno
import os
import signal
import subprocess

import numpy as np
import pytest
from support import prose, write_jsonl

from prepkit.cli import start
from prepkit.job.options import Job
from prepkit.launch.start import plan_job
from prepkit.launch.status.monitor import Monitor
from prepkit.launch.worker import Worker
from prepkit.stages.tokenize import Tokenize
from prepkit.tokenize import staging

TOO_MANY_BYTES = 1 << 60


def in_python(*_, **__):
    bytearray(TOO_MANY_BYTES)


def in_numpy(*_, **__):
    np.empty(TOO_MANY_BYTES, np.uint8)


def in_a_system_call(*_, **__):
    raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))


ALLOCATIONS = [in_python, in_numpy, in_a_system_call]


def assert_is_plain(message):
    assert "prepkit ran out of memory" in message
    assert "--workers" in message
    assert "MemoryError" not in message
    assert "traceback" not in message.lower()


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "corpus.jsonl", prose(3))


@pytest.mark.parametrize("allocate", ALLOCATIONS)
def test_in_the_command(lm, data, monkeypatch, allocate):
    monkeypatch.setattr(start, "plan_job", allocate)
    assert_is_plain(lm(data, expect=1).stderr)


@pytest.mark.parametrize("allocate", ALLOCATIONS)
def test_in_a_worker(data, save_dir, monkeypatch, allocate):
    run = plan_job(Job(data=[str(data)], recipe="text", save_dir=str(save_dir))).hand_over()
    monkeypatch.setattr(Tokenize, "run", allocate)
    Worker(run).do(next(stage for stage in run.stages if stage.is_main))
    (problem,) = Monitor(run).status().failures
    assert_is_plain(problem.message)
    assert problem.cause == "out of memory"
    assert problem.remedy.endswith("--workers 1")


def test_in_the_process_that_holds_the_pool(run, data, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        f"import os\nos.fork = lambda: bytearray({TOO_MANY_BYTES})\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert_is_plain(run("--data", data, "--recipe", "text", expect=1).stderr)


def test_in_the_staging_process(cli, data, tmp_path, monkeypatch):
    (tmp_path / "transformers.py").write_text(f"bytearray({TOO_MANY_BYTES})\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    flags = ("--recipe", "lm", "--tokenizer", tmp_path, "--save-dir", tmp_path / "save")
    result = cli("run", "--data", data, *flags)
    assert result.returncode == 1
    assert_is_plain(result.stderr)


def test_when_the_kernel_kills_the_staging_process(cli, data, tmp_path, monkeypatch):
    killed = subprocess.CompletedProcess([], -signal.SIGKILL, b"")
    monkeypatch.setattr(staging, "_run_module", lambda *_, **__: killed)
    flags = ("--recipe", "lm", "--tokenizer", tmp_path, "--save-dir", tmp_path / "save")
    assert_is_plain(cli("run", "--data", data, *flags).stderr)
