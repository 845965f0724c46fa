"""The real pipeline on a few records, in this process and in a folder that is thrown away."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from prepkit.errors import InputError
from prepkit.job.options import Job, given_options
from prepkit.launch.start import plan_job
from prepkit.loading.views import open_view
from prepkit.plan.plan import OutputPlan, Plan
from prepkit.review.facts import Facts, facts_of, main_split
from prepkit.review.samples import samples_of, text_samples
from prepkit.sources.storage import remote
from prepkit.steps import STEPS
from prepkit.store.manifest import read_manifest
from prepkit.store.paths import SaveDir
from prepkit.store.scratch import scratch_caches
from prepkit.tokenize.engines import ENVIRONMENT
from prepkit.tokenize.references import load_reference
from prepkit.tokenize.staged import StagedTokenizer

DEFAULT_RECORDS = 200
CURATED_RECORDS = 2000  # more, as a rule may drop only one record in hundreds


def _is_curated(job: Job) -> bool:
    options = {option.name for kind in STEPS if kind.is_curation for option in kind.options}
    return any(given_options(data).keys() & options for data in (job, *(job.datasets or [])))


def _describe_engine(staged: StagedTokenizer) -> str:
    engine = staged.engine or f"none but the reference ({staged.reference})"
    if staged.why_engine:
        engine += f", as {staged.why_engine}"
    return engine


def _facts_with_rows(plan: Plan, output: OutputPlan, rows: int) -> Facts:
    """Return the facts of an output that has just been built, with its first rows."""
    folder = plan.output_dir(output)
    manifest = read_manifest(folder)
    split = main_split(manifest)
    if output.tokenizer:
        staged = plan.tokenizers[output.tokenizer]
        view = open_view(folder, manifest, split)
        samples = samples_of(view, split, range(rows), load_reference(staged).decode)
        engine = _describe_engine(staged)
    else:
        samples = text_samples(folder, manifest, split, range(rows))
        engine = ""
    facts = facts_of(folder, manifest, split, damage=None)
    # The folder will be gone, so neither its path nor the code to load it is of any use.
    return msgspec.structs.replace(
        facts, path=output.path, samples=samples, python=[], engine=engine
    )


def preview_job(job: Job, rows: int, job_file: Path | None = None) -> Iterator[Facts]:
    """Yield each output's facts, with its first rows. Their `path` is `<model>/<task>`."""
    os.environ.update(ENVIRONMENT)
    with (
        tempfile.TemporaryDirectory(prefix="prepkit-") as folder,
        scratch_caches(SaveDir.at(job.save_dir)) as scratch,
    ):
        default_limit = CURATED_RECORDS if _is_curated(job) else DEFAULT_RECORDS
        small_job = replace(
            job, save_dir=folder, limit=job.limit or default_limit, format=["arrow"]
        )
        planned = plan_job(small_job, job_file=job_file, scratch=scratch)
        plan = planned.plan
        if plan.refused:
            raise InputError(plan.refused[0].failure.message)
        planned.build_in_process()
        for output in plan.outputs:
            with remote.using(planned.credentials):  # to find the rows in a remote source
                facts = _facts_with_rows(plan, output, rows)
            yield facts
