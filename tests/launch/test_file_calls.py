"""A curated run asks no more of the file server than its work needs."""

import io
import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
from support import write_jsonl
from support.corpora import document

from prepkit.launch.run import Run
from prepkit.launch.slurm.shares import finish_stage
from prepkit.launch.worker import Worker

CURATED = ("--dedup", "near")


@contextmanager
def calls_under(folder):
    paths = []

    def counted(function):
        def call(path, *more, **options):
            if str(path).startswith(str(folder)):
                paths.append(path)
            return function(path, *more, **options)

        return call

    names = ("stat", "lstat", "open", "listdir", "scandir")
    with (
        patch.multiple(os, **{name: counted(getattr(os, name)) for name in names}),
        patch.object(io, "open", counted(io.open)),
    ):
        yield paths


@pytest.fixture
def plan(cli, new_save_dir, tmp_path):
    def make(parts, *flags):
        data = write_jsonl(tmp_path / f"{parts}.jsonl", [document(n, 40) for n in range(parts)])
        size = data.stat().st_size / parts / 2**20
        what = ("--data", data, "--recipe", "text", "--slice-mb", size)
        return Run(Path(cli("plan", *what, *flags, "--save-dir", new_save_dir()).stdout.strip()))

    return make


def test_status_does_not_look_at_each_slice(plan, cli):
    def calls(parts):
        run = plan(parts, *CURATED)
        with calls_under(run.save_dir.root) as paths:
            assert cli("status", "--save-dir", run.save_dir.root).stdout
        return len(paths)

    assert 0 < calls(600) <= calls(6) + 5


def test_an_element_of_a_plain_array_does_not_scan_the_run_for_each_other_element(plan):
    def calls(parts):
        run = plan(parts, *CURATED)
        worker = Worker(run, "1_0", 1)
        for stage in run.stages[: next(n for n, s in enumerate(run.stages) if s.is_main)]:
            for item in stage.items:
                stage.run(item)
        with calls_under(run.save_dir.root) as paths:
            for stage in run.stages:
                if "curate" in stage.job:
                    finish_stage(run, worker, stage, 0, 50)
        return len(paths)

    assert 0 < calls(100) <= calls(5) + 5
