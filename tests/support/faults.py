"""Runs that are killed at a commit, and a corpus whose fourth file holds its worker."""

import json
import shlex
import time
from pathlib import Path

import prepkit
from support import output_bytes, prose, wait_until, write_jsonl
from support.cluster import job_ids

# Python imports this as it starts. It kills the whole run just before one of a stage's commits.
_KILLS = """
import os, signal, sys

def kill_at_a_commit(event, arguments):
    global commits
    if event != "os.rename" or "prepkit-kernels" in str(arguments[0]):
        return
    frame = sys._getframe()
    while frame and not hasattr(frame.f_locals.get("self"), "list_items"):
        frame = frame.f_back
    if frame and frame.f_locals["self"].name == os.environ["KILLED_STAGE"]:
        commits += 1
        if commits == int(os.environ["KILLED_COMMIT"]):
            os.killpg(int(os.environ["KILLED_GROUP"]), signal.SIGKILL)

commits = 0
if "KILLED_GROUP" not in os.environ:
    os.setsid()
    os.environ["KILLED_GROUP"] = str(os.getpid())
sys.addaudithook(kill_at_a_commit)
"""


def killed_in(stage, commit, folder):
    """The environment in which a run is killed, as a stage is about to commit for the nth time."""
    (folder / "sitecustomize.py").write_text(_KILLS)
    return {"PYTHONPATH": str(folder), "KILLED_STAGE": stage, "KILLED_COMMIT": str(commit)}


class Gated:
    def __init__(self, folder, new_save_dir, cli, monkeypatch, formats="arrow"):
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("gate")), prepend=":")
        self.gate, self.corpus, self.save_dir = folder / "gate", folder / "corpus", new_save_dir()
        self.gate.mkdir()
        for number in range(5):
            marked = ["held"] * (number == 3)  # so that it is a little larger than the others
            write_jsonl(self.corpus / f"{number}.jsonl", [*prose(50, 50 * number), *marked])
        self._options = {"data": self.corpus, "recipe": "lm", "format": formats}
        flags = (word for name, value in self._options.items() for word in (f"--{name}", value))
        self.flags = [*map(str, flags), "--save-dir", str(self.save_dir)]
        self.output = self.save_dir / "bert" / "corpus"
        self._new_save_dir, self._cli = new_save_dir, cli

    def wait_held(self):
        wait_until((self.gate / "held").exists)
        (self.gate / "held").unlink()

    def held_job(self, *flags):
        """Submit it as one element, and wait until that holds."""
        one = () if "--max-jobs" in flags else ("--max-jobs", 1)
        jobs = job_ids(self._cli("submit", *self.flags, *one, "--cpus", 1, *flags))
        self.wait_held()
        return jobs

    def finishes(self):
        self.do("open")
        assert (status := self.ended())["state"] == "done", status
        assert self.parts_built() == 5
        self.assert_clean_bytes()

    def paste(self, remedy, *more):
        program, *words = shlex.split(remedy)
        assert program == "prepkit"
        return self._cli(*words, *more)

    def do(self, action):
        (self.gate / action).touch()

    def status(self, *run):
        return json.loads(self._cli("status", *run, "--json", "--save-dir", self.save_dir).stdout)

    def ended(self, *run, seconds=180):
        def poll():
            time.sleep(0.5)
            status = self.status(*run)
            return status["state"] not in ("pending", "running") and status

        return wait_until(poll, seconds)

    def parts_built(self):
        """By all runs together, from their logs."""
        logs = self.save_dir.glob(".prepkit/runs/*/logs/*.out")
        return sum(log.read_text().count(" Built ") for log in logs)

    def assert_clean_bytes(self):
        self.do("open")
        (clean,) = prepkit.prepare(
            save_dir=self._new_save_dir(), workers=1, **self._options
        ).values()
        assert output_bytes(self.output) == output_bytes(clean)
