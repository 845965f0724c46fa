"""Local runs with the real worker, but with no pool of processes around it."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from prepkit.launch import local, worker
from prepkit.stages import encoders
from prepkit.tokenize import resolve, staging
from prepkit.tokenize.encoder import Encoder

_encoders = {}


def _shared_encoder(plan, tokenizer):
    """A tokenizer stays loaded from one test to the next, whichever save folder links to it."""
    staged = plan.tokenizers[tokenizer]
    key = tokenizer, Path(staged.folder).resolve(), Path(staged.engine_folder).name
    if key not in _encoders:
        _encoders[key] = Encoder(staged)
    return _encoders[key]


def _items_in_turn(items, workers, work, on_death, watch):
    for item in items:
        watch([item])
        work(item)


def _stages_in_turn(run, stages, workers, secrets):
    with (
        patch.dict(os.environ, secrets),
        patch.object(worker, "run_pool", _items_in_turn),
        patch.object(encoders, "_encoder", _shared_encoder),
    ):
        run.prepare_to_work()
        for stage in stages:
            worker.Worker(run).do(stage)


def _stage_here(requests):
    """transformers is imported here already, and another process would take seconds over it."""
    staging.log.info("Staging %s", ", ".join(request.name for request in requests))
    for request in requests:
        resolve._stage(request)


@contextmanager
def work_in_this_process():
    with (
        patch.object(local, "_run_pool", _stages_in_turn),
        patch.object(staging, "_resolve", _stage_here),
    ):
        yield
