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
from prepkit.review.facts import Facts, facts_of, main_split
from prepkit.review.samples import samples_of, text_samples
from prepkit.sources.storage import remote
from prepkit.steps import STEPS
from prepkit.store.manifest import read_manifest
from prepkit.store.paths import SaveDir
from prepkit.store.scratch import scratch_caches
from prepkit.tokenize.engines import ENVIRONMENT
from prepkit.tokenize.references import load_reference

DEFAULT_RECORDS, CURATED_RECORDS = 200, 2000  # a rule may take one record in hundreds


def preview_job(job: Job, rows: int, job_file: Path | None = None) -> Iterator[Facts]:
    """Each output's facts, with its first rows. Their `path` is `<model>/<task>`."""
    os.environ.update(ENVIRONMENT)
    with (
        tempfile.TemporaryDirectory(prefix="prepkit-") as folder,
        scratch_caches(SaveDir.at(job.save_dir)) as scratch,
    ):
        curating = {option.name for kind in STEPS if kind.is_curation for option in kind.options}
        is_curated = any(
            given_options(data).keys() & curating for data in (job, *(job.datasets or []))
        )
        limit = job.limit or (CURATED_RECORDS if is_curated else DEFAULT_RECORDS)
        few = replace(job, save_dir=folder, limit=limit, format=["arrow"])
        planned = plan_job(few, job_file=job_file, scratch=scratch)
        plan = planned.plan
        for refused in plan.refused:
            raise InputError(refused.failure.message)
        planned.build_in_process()
        for output in plan.outputs:
            root = plan.output_dir(output)
            manifest = read_manifest(root)
            split = main_split(manifest)
            engine = ""
            with remote.using(planned.credentials):
                if output.tokenizer:
                    staged = plan.tokenizers[output.tokenizer]
                    view = open_view(root, manifest, split)
                    samples = samples_of(view, split, range(rows), load_reference(staged).decode)
                    engine = staged.engine or f"none but the reference ({staged.reference})"
                    engine += f", as {staged.why_engine}" if staged.why_engine else ""
                else:
                    samples = text_samples(root, manifest, split, range(rows))
            facts = facts_of(root, manifest, split, None)
            yield msgspec.structs.replace(
                facts, path=output.path, samples=samples, python=[], engine=engine
            )
