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
from prepkit.job.choices import Task, output_name
from prepkit.job.job_file import naming_job_file
from prepkit.job.options import DatasetOptions, Job, check_ranges
from prepkit.plan.bundles import BundleWriter, in_bundles
from prepkit.plan.dataset_steps import DatasetSteps, check_steps, step_options
from prepkit.plan.earlier_outputs import earlier_splits
from prepkit.plan.edits import EditDetector
from prepkit.plan.inputs import DatasetInput, PlanContext
from prepkit.plan.outputs import OutputPlanner, OutputTarget
from prepkit.plan.plan import Failure, OutputPlan, Plan, RefusedOutput
from prepkit.plan.step_order import steps_of_split
from prepkit.plan.step_planner import EarlierSplit, StepPlanner
from prepkit.plan.step_work import StepWork
from prepkit.plan.task_inputs import task_input
from prepkit.plan.user_datasets import user_dataset
from prepkit.sources.records import Slice
from prepkit.steps.base import Compare
from prepkit.store.commit import read_json, require_access, require_writable
from prepkit.store.manifest import BUILD_VERSION, Manifest
from prepkit.store.paths import TEXT_FOLDER, OutputDir
from prepkit.store.switch import last_manifest
from prepkit.tokenize.aliases import TokenizerChoice, stand_in
from prepkit.tokenize.staged import StagedTokenizer
from prepkit.tokenize.staging import stage_tokenizers

log = logging.getLogger("prepkit")

DEFAULT_BATCH_SIZE = 16


class Draft(NamedTuple):
    """A plan that no run has stored yet."""

    plan: Plan  # with every part listed
    stored_plan: Plan  # with bundles in their place
    bundles: BundleWriter
    pinned_files: dict[Path, bytes]  # what steps need the run to write before it starts
    read_by_steps: list[Slice]
    cached_folders: dict[str, list[str]]  # each slice's folder, with the prefixes in use there


def _chosen_work(
    job: Job, job_file: Path | None
) -> tuple[list[Task], list[DatasetOptions], list[TokenizerChoice]]:
    """Check a job's own options. Return its tasks, the user's datasets and the tokenizers."""
    with naming_job_file(job_file, job):
        check_ranges(job)
        user_datasets = choices.user_datasets(job, job_file)
        with blaming("tasks"):
            tasks = choices.chosen_tasks(job, user_datasets)
        with blaming("models" if job.models else "tokenizer"):
            models = choices.chosen_models(job)
        choices.require_distinct_names(tasks, user_datasets)
        with blaming("format"):
            choices.exports(job, is_task=True)  # only to refuse an unknown format early
        if job.stream and (job.download or not any(data.dataset for data in user_datasets)):
            raise InputError("--stream goes with --dataset, and not with --download.")
    return tasks, user_datasets, models


def _open_datasets(
    openers: dict[str, Callable[[], DatasetInput]],
) -> tuple[list[DatasetInput], dict[str, InputError]]:
    """Return the datasets that open, and by name the errors of those that do not.

    One dataset at fault does not stop the others. If all fail, the first error is raised.
    """
    datasets = []
    errors = {}
    for name, open_dataset in openers.items():
        try:
            datasets.append(open_dataset())
        except InputError as error:
            errors[name] = error
        except (PermissionError, FileNotFoundError) as error:
            errors[name] = InputError(f"Cannot read {error.filename}: {error.strerror}.")
    if not datasets:
        raise next(iter(errors.values()))
    return datasets, errors


def _counts_tokens(dataset: DatasetInput) -> bool:
    return any(
        step.needs_tokenizer
        for split in dataset.splits
        for step, _ in steps_of_split(dataset, split)
    )


def _models_for(
    dataset: DatasetInput, models: list[TokenizerChoice], job: Job
) -> list[TokenizerChoice | None]:
    """Return the tokenizer of each of a dataset's outputs. A text output may need none."""
    if dataset.recipe.needs_tokenizer:
        return [msgspec.structs.replace(model, changes=dataset.changes) for model in models]
    if not _counts_tokens(dataset):
        return [None]
    if len(models) > 1 or not (job.models or job.tokenizer):
        raise InputError(
            f"{dataset.name} is written as text, and an option counts its tokens. Name the one "
            "tokenizer to count with, as --tokenizer gpt2."
        )
    return list(models)


def _earlier_splits(datasets: list[DatasetInput], context: PlanContext) -> list[EarlierSplit]:
    """Return the splits of every earlier output that some dataset is compared with."""
    steps = [step for dataset in datasets for step in dataset.steps if isinstance(step, Compare)]
    step_by_path = {path: step for step in steps for path in step.earlier_outputs}
    splits: list[EarlierSplit] = []
    for path, step in step_by_path.items():
        splits += earlier_splits(path, context.save_dir, is_lenient=step.is_lenient)
    return splits


def _stand_in_for(dataset: DatasetInput, model: TokenizerChoice) -> StagedTokenizer | None:
    """Return the tokenizer that synthetic rows use in place of a real one, if there is one."""
    return stand_in(model) if dataset.synthetic else None


def _output_path(label: str, name: str, model_folders: bool) -> str:
    return str(Path(label, name) if model_folders else Path(name))


def _last_rebuild_salt(folder: OutputDir, old: Manifest | None) -> str | None:
    """Return what the latest --rebuild put into the names of an output's parts.

    Parts never change, so --rebuild gives them new names, which later runs must keep to.
    """
    salt = read_json(folder.rebuild_mark, str)
    if not salt and old:
        salt = old.options.get("rebuild")
    return salt or None


def _targets(
    datasets: list[DatasetInput],
    models: list[TokenizerChoice],
    job: Job,
    context: PlanContext,
    model_folders: bool,
) -> list[OutputTarget]:
    """Stage the tokenizers, and return a target for each output, in the tokenizers' order."""
    pairs = [
        (model_number, dataset, model)
        for dataset in datasets
        for model_number, model in enumerate(_models_for(dataset, models, job))
    ]
    if (job.models or job.tokenizer) and not any(model for _, _, model in pairs):
        log.info("Text needs no tokenizer, so none is loaded.")
    real_models = [
        model for _, dataset, model in pairs if model and not _stand_in_for(dataset, model)
    ]
    staged_by_key = stage_tokenizers(
        real_models, context.save_dir, context.mirror, tries_engines=False
    )

    new_salt = secrets.token_hex(8) if context.rebuild else None
    targets = []
    for model_number, dataset, model in sorted(pairs, key=lambda pair: pair[0]):
        staged = None
        if model:
            staged = _stand_in_for(dataset, model) or staged_by_key[model.key]
        label = model.label if model and dataset.recipe.needs_tokenizer else TEXT_FOLDER
        path = _output_path(label, dataset.name, model_folders)
        folder = OutputDir(context.save_dir.root / path)
        old = last_manifest(folder)
        salt = new_salt or _last_rebuild_salt(folder, old)
        targets.append(OutputTarget(dataset, model_number, label, staged, path, folder, old, salt))
    return targets


def _plan_outputs(
    job: Job,
    context: PlanContext,
    datasets: list[DatasetInput],
    earlier: list[EarlierSplit],
    targets: list[OutputTarget],
) -> tuple[list[OutputPlan], StepPlanner]:
    """Plan every output. Return them, and the planner that holds their lanes."""
    salts_by_dataset: dict[str, set[str]] = {dataset.name: set() for dataset in datasets}
    for target in targets:
        if target.rebuild_salt:
            salts_by_dataset[target.dataset.name].add(target.rebuild_salt)
    rebuild_salts = {name: sorted(salts) for name, salts in salts_by_dataset.items()}

    with EditDetector(context.save_dir, verifies_all=bool(job.verify_inputs)) as edits:
        while True:  # an edit renames what was planned before it was found, so start again
            edits.start_round()
            step_planner = StepPlanner(datasets, earlier, edits, rebuild_salts)
            output_planner = OutputPlanner(job, context.save_dir, targets, step_planner, edits)
            outputs = [output_planner.plan(target) for target in targets]
            if not edits.has_new_salts:
                break
    if not context.is_dry_run:
        edits.save()
    return outputs, step_planner


def make_plan(
    job: Job,
    context: PlanContext,
    stages: tuple[str, ...],
    job_file: Path | None = None,
    *,
    model_folders: bool = True,
    command: str = "",
) -> Draft:
    """Download, stage and slice what the job needs. Nothing is tokenized or queued.

    Without `model_folders`, the outputs lie right in the save folder.
    """
    tasks, user_datasets, models = _chosen_work(job, job_file)
    options_by_name: dict[str, DatasetOptions] = {
        task.output: choices.for_tasks(job) for task in tasks
    }
    options_by_name |= {output_name(data): data for data in user_datasets}
    for data in options_by_name.values():
        with naming_job_file(job_file, data):
            check_steps(step_options(data))
    require_usable = require_access if context.is_dry_run else require_writable
    require_usable(context.save_dir.root)

    steps = DatasetSteps(job, context, [step_options(data) for data in options_by_name.values()])
    openers: dict[str, Callable[[], DatasetInput]] = {}
    for task in tasks:
        openers[task.output] = partial(task_input, task, job, context)
    for data in user_datasets:
        openers[output_name(data)] = partial(user_dataset, data, context, steps, bool(job.download))
    opened, errors = _open_datasets(openers)
    datasets = []
    for dataset in opened:
        data = options_by_name[dataset.name]
        with naming_job_file(job_file, data):
            datasets.append(steps.with_steps(dataset, step_options(data)))

    earlier = _earlier_splits(datasets, context)
    targets = _targets(datasets, models, job, context, model_folders)
    outputs, step_planner = _plan_outputs(job, context, datasets, earlier, targets)
    refused = [
        RefusedOutput(_output_path(label, name, model_folders), label, name, Failure.of(error))
        for name, error in errors.items()
        for label in choices.output_labels(options_by_name[name], models)
    ]
    bundles = BundleWriter()
    work = StepWork(step_planner, outputs, context.save_dir, bundles)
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
        nearest_existing = next(path for path in (folder, *folder.parents) if path.exists())
        require_usable(nearest_existing)
    return Draft(
        plan=plan,
        stored_plan=in_bundles(plan, bundles, work.slices_to_read),
        bundles=bundles,
        pinned_files=steps.pinned_files,
        read_by_steps=list(work.slices_to_read),
        cached_folders=work.cached_folders(),
    )
