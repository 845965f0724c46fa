"""From a job to its plan."""

import logging
import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from prepkit.errors import InputError, blaming
from prepkit.job import choices
from prepkit.job.choices import output_name
from prepkit.job.job_file import naming
from prepkit.job.options import Data, Job, check_ranges
from prepkit.plan.bundles import BundleWriter, in_bundles
from prepkit.plan.dataset_steps import DatasetSteps, check_steps, step_options
from prepkit.plan.earlier_outputs import earlier_splits
from prepkit.plan.edits import Edits
from prepkit.plan.inputs import Input, PlanContext
from prepkit.plan.outputs import OutputPlanner, Target
from prepkit.plan.plan import Failure, Plan, Refused
from prepkit.plan.step_planner import EarlierSplit, StepPlanner, steps_for
from prepkit.plan.step_work import StepWork
from prepkit.plan.task_inputs import task_input
from prepkit.plan.user_datasets import user_dataset
from prepkit.sources.records import Slice
from prepkit.steps.base import Compare
from prepkit.store.commit import read_json, require_access, require_writable
from prepkit.store.manifest import BUILD_VERSION
from prepkit.store.paths import TEXT_FOLDER, OutputDir
from prepkit.store.switch import last_manifest
from prepkit.tokenize.aliases import Model, stand_in
from prepkit.tokenize.staging import stage_tokenizers

log = logging.getLogger("prepkit")

DEFAULT_BATCH_SIZE = 16


class Draft(NamedTuple):
    """A plan that no run has stored yet."""

    plan: Plan  # with every part listed
    stored_plan: Plan  # with bundles in their place
    bundles: BundleWriter
    pinned_files: dict[Path, bytes]
    read_by_steps: list[Slice]
    cached_folders: dict[str, list[str]]


def _gather(makers: dict[str, Callable[[], Input]]) -> tuple[list[Input], dict[str, InputError]]:
    """One dataset at fault does not stop the others."""
    inputs = []
    faults = {}
    for name, make in makers.items():
        try:
            inputs.append(make())
        except InputError as error:
            faults[name] = error
        except (PermissionError, FileNotFoundError) as error:
            faults[name] = InputError(f"Cannot read {error.filename}: {error.strerror}.")
    if not inputs:
        raise next(iter(faults.values()))
    return inputs, faults


def _counts_tokens(given: Input) -> bool:
    splits = (
        steps_for(given.steps, split, given.role_of(split), given.stored_columns(split))
        for split in given.splits
    )
    return any(step.needs_tokenizer for steps in splits for step, _ in steps)


def _models_for(given: Input, models: list[Model], job: Job) -> list[Model | None]:
    """Return the tokenizer of each of a dataset's outputs."""
    if given.recipe.needs_tokenizer:
        return [msgspec.structs.replace(model, changes=given.changes) for model in models]
    if not _counts_tokens(given):
        return [None]
    if len(models) > 1 or not (job.models or job.tokenizer):
        raise InputError(
            f"{given.name} is written as text, and an option counts its tokens. Name the one "
            "tokenizer to count with, as --tokenizer gpt2."
        )
    return list(models)


def _earlier_splits(inputs: list[Input], context: PlanContext) -> list[EarlierSplit]:
    compares = [step for given in inputs for step in given.steps if isinstance(step, Compare)]
    paths = {path: step for step in compares for path in step.earlier_outputs}
    return [
        split
        for path, step in paths.items()
        for split in earlier_splits(path, context.save_dir, is_lenient=step.is_lenient)
    ]


def _targets(
    inputs: list[Input], models: list[Model], job: Job, context: PlanContext, model_folders: bool
) -> list[Target]:
    wanted = [
        (place, given, model)
        for given in inputs
        for place, model in enumerate(_models_for(given, models, job))
    ]
    if (job.models or job.tokenizer) and not any(model for *_, model in wanted):
        log.info("Text needs no tokenizer, so none is loaded.")
    real = stage_tokenizers(
        [
            model
            for _, given, model in wanted
            if model and not (given.synthetic and stand_in(model))
        ],
        context.save_dir,
        context.mirror,
    )
    new_salt = secrets.token_hex(8) if context.rebuild else None
    targets = []
    for place, given, model in sorted(wanted, key=lambda entry: entry[0]):
        staged = ((given.synthetic and stand_in(model)) or real[model.key]) if model else None
        label = model.label if model and given.recipe.needs_tokenizer else TEXT_FOLDER
        path = str(Path(label if model_folders else "", given.name))
        folder = OutputDir(context.save_dir.root / path)
        old = last_manifest(folder)
        # Parts never change, so --rebuild gives them new names, which later runs must keep to.
        salt = (
            new_salt or read_json(folder.rebuild_mark, str) or (old and old.options.get("rebuild"))
        )
        targets.append(Target(given, place, label, staged, path, folder, old, salt or None))
    return targets


def make_plan(
    job: Job,
    context: PlanContext,
    stages: tuple[str, ...],
    job_file: Path | None = None,
    *,
    model_folders: bool = True,
    command: str = "",
) -> Draft:
    """Download, stage and slice what the job needs. Nothing is tokenized or queued."""
    with naming(job_file, job):
        check_ranges(job)
        datasets = choices.user_datasets(job, job_file)
        with blaming("tasks"):
            tasks = choices.chosen_tasks(job, datasets)
        with blaming("models" if job.models else "tokenizer"):
            models = choices.chosen_models(job)
        choices.require_distinct_names(tasks, datasets)
        with blaming("format"):
            choices.exports(job, is_task=True)
        if job.stream and (job.download or not any(data.dataset for data in datasets)):
            raise InputError("--stream goes with --dataset, and not with --download.")
    asked: dict[str, Data] = {task.output: choices.for_tasks(job) for task in tasks}
    asked |= {output_name(data): data for data in datasets}
    for data in asked.values():
        with naming(job_file, data):
            check_steps(step_options(data))
    require_usable = require_access if context.is_dry_run else require_writable
    require_usable(context.save_dir.root)

    steps = DatasetSteps(job, context, list(map(step_options, asked.values())))
    makers: dict[str, Callable[[], Input]] = {
        task.output: partial(task_input, task, job, context) for task in tasks
    }
    for data in datasets:
        makers[output_name(data)] = partial(user_dataset, data, context, steps, bool(job.download))
    inputs, faults = _gather(makers)
    for place, given in enumerate(inputs):
        with naming(job_file, asked[given.name]):
            inputs[place] = steps.with_steps(given, step_options(asked[given.name]))
    earlier = _earlier_splits(inputs, context)
    targets = _targets(inputs, models, job, context, model_folders)

    rebuild_salts = {
        given.name: sorted({t.rebuild_salt for t in targets if t.given is given and t.rebuild_salt})
        for given in inputs
    }
    with Edits(context.save_dir, verifies_all=bool(job.verify_inputs)) as edits:
        while True:  # an edit renames what was planned before it was found
            edits.start_round()
            planner = StepPlanner(inputs, earlier, edits, rebuild_salts)
            output_planner = OutputPlanner(job, context.save_dir, targets, planner, edits)
            outputs = list(map(output_planner.output, targets))
            if not edits.has_new_salts:
                break
    if not context.is_dry_run:
        edits.save()

    refused = [
        Refused(str(Path(label if model_folders else "", name)), label, name, Failure.of(error))
        for name, error in faults.items()
        for label in choices.output_labels(asked[name], models)
    ]
    bundles = BundleWriter()
    work = StepWork(planner, outputs, context.save_dir, bundles)
    plan = Plan(
        root=str(context.save_dir.root),
        batch_size=job.batch_size or DEFAULT_BATCH_SIZE,
        overwrite=bool(job.overwrite),
        tokenizers={
            target.staged.info.digest: target.staged for target in targets if target.staged
        },
        outputs=outputs,
        refused=refused,
        stages=stages,
        build_version=BUILD_VERSION,
        steps=work.plan(),
        command=command,
    )
    for output in plan.stale:
        folder = plan.output_dir(output).root
        require_usable(next(path for path in (folder, *folder.parents) if path.exists()))
    stored_plan = in_bundles(plan, bundles, work.slices_to_read)
    return Draft(
        plan,
        stored_plan,
        bundles,
        steps.pinned_files,
        list(work.slices_to_read),
        work.cached_folders(),
    )
