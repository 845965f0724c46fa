"""Talking to the test cluster."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest


def slurm(*words):
    return subprocess.check_output(list(map(str, words)), text=True)


def status_of(cli, save_dir):
    return json.loads(cli("status", "--json", "--save-dir", save_dir).stdout)


def job_ids(result):
    return {step: job for job, step in re.findall(r"Queued job (\d+) \(([\w-]+)", result.stdout)}


def quick_on(name):
    """Run on a cluster of the test's own; on the other kind too under `make test-all`."""
    kinds = [
        pytest.param(k, marks=[pytest.mark.slow] * (k != name)) for k in ("accounting", "plain")
    ]
    return pytest.mark.parametrize("cluster", kinds, indirect=True)


def inside(cluster):
    """The words that run a command in a cluster's own network."""
    return ["nsenter", f"--net=/proc/{Path(cluster, 'pid/net').read_text().split()[0]}/ns/net"]


def as_user(uid, group):
    """The words that run a command as another user, who may read everything but not write."""
    ids = (f"--reuid={uid}", f"--regid={uid}", f"--groups={group}")
    return ["setpriv", *ids, "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]


def wrap_tool(folder, monkeypatch, tool, before="", after=""):
    """Put a site's wrapper around one of Slurm's commands."""
    folder.mkdir(exist_ok=True)
    real = f'{shutil.which(tool)} "$@" || exit'
    (folder / tool).write_text("\n".join(["#!/bin/bash", before, real, after, ""]))
    (folder / tool).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
