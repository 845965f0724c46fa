"""One process in an interactive step gets every row, on the real test cluster."""

import os
import pty
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slurm

PROGRAM = """
import os, sys
from prepkit.loading.ranks import resolve_rank
with open(sys.argv[1], "a") as file:
    print(*resolve_rank(None, None), file=file)
"""


def places(folder, *words, typed=""):
    (folder / "place.py").write_text(PROGRAM)
    ours, theirs = pty.openpty()
    with subprocess.Popen(["srun", *words], stdin=theirs, stdout=theirs, stderr=theirs, cwd=folder):
        os.write(ours, f"{typed}\nexit\n".encode())
    printed = os.read(ours, 1 << 16).decode(errors="replace")
    os.close(ours), os.close(theirs)
    return sorted((folder / "found").read_text().splitlines()), printed


def test_a_command_typed_into_the_shell_of_four_tasks_is_alone(tmp_path):
    typed = f"{sys.executable} place.py found"
    assert places(tmp_path, "-n4", "--pty", "bash", "--norc", typed=typed)[0] == ["0 1"]


def test_independent_tasks_each_get_all_the_rows(tmp_path):
    assert places(tmp_path, "-n4", sys.executable, "place.py", "found")[0] == ["0 1"] * 4


def test_four_tasks_that_train_together_share_the_rows(tmp_path, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    found, _ = places(tmp_path, "-n4", "--pty", sys.executable, "place.py", "found")
    assert found == ["0 4", "1 4", "2 4", "3 4"]
