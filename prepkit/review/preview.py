"""The real pipeline on a few records, in this process and in a folder that is thrown away."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from prepkit.errors import InputError
from prepkit.job.options import Job
from prepkit.launch.start import plan_job
from prepkit.loading.views import open_view
from prepkit.plan.curating import curation_options
from prepkit.review.facts import Facts, facts_of, main_split
from prepkit.review.samples import samples_of
from prepkit.sources.storage import remote
from prepkit.stages import run_before_parts
from prepkit.stages.part import build_part
from prepkit.stages.seal import seal_output
from prepkit.store.paths import SaveDir
from prepkit.store.scratch import scratch_caches
from prepkit.tokenize.encoder import Encoder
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
        is_curated = any(map(curation_options, (job, *(job.datasets or []))))
        limit = job.limit or (CURATED_RECORDS if is_curated else DEFAULT_RECORDS)
        few = replace(job, save_dir=folder, limit=limit, format=["arrow"])
        planned = plan_job(few, job_file=job_file, scratch=scratch)
        plan = planned.plan
        for refused in plan.refused:
            raise InputError(refused.failure.message)
        with remote.using(planned.credentials):
            run_before_parts(plan)
        for output in plan.outputs:
            staged = plan.tokenizers[output.tokenizer]
            encoder, decode = Encoder(staged), load_reference(staged).decode
            with remote.using(planned.credentials):
                for unit in plan.units():
                    if unit.output is output:
                        build_part(plan, unit, encoder)
                manifest, root = seal_output(plan, output), plan.output_dir(output)
                split = main_split(manifest)
                samples = samples_of(open_view(root, manifest, split), split, range(rows), decode)
            facts = facts_of(root, manifest, split, None)
            why = f", as {staged.why_engine}" * bool(staged.why_engine)
            engine = f"{staged.engine or f'none but the reference ({staged.reference})'}{why}"
            yield msgspec.structs.replace(
                facts, path=output.path, samples=samples, python=[], engine=engine
            )
