"""From a job to its plan."""

import secrets
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from prepkit.curation.rules import Amounts
from prepkit.errors import InputError
from prepkit.job import choices
from prepkit.job.choices import output_name
from prepkit.job.job_file import naming
from prepkit.job.options import Curating, Job, check_ranges, flag
from prepkit.plan.curating import Curator, cache_name, check_curating, curation_options
from prepkit.plan.edits import Edits, Salts
from prepkit.plan.inputs import Input, PlanContext
from prepkit.plan.plan import Failure, OutputPlan, PartPlan, Plan, Refused, SplitPlan
from prepkit.plan.replacement import refuse_loss, why_build
from prepkit.plan.task_inputs import task_input
from prepkit.plan.user_datasets import user_dataset
from prepkit.recipes import AnyRecipe
from prepkit.recipes.control_tokens import refuse_rendered_text, with_live_tokens
from prepkit.sources.fields.lookup import fold, split_commas
from prepkit.sources.sampling import Selection
from prepkit.steps.map_function import refuse_reentry
from prepkit.store.commit import names_in, read_json, require_access, require_writable
from prepkit.store.digest import digest
from prepkit.store.manifest import (
    BUILD_VERSION,
    DOCUMENT_LAYOUTS,
    NOISY_LAYOUTS,
    Description,
    Manifest,
    Reading,
    require_exportable,
)
from prepkit.store.parts import Receipt, read_receipt
from prepkit.store.paths import EXPORT_SUFFIXES, OutputDir
from prepkit.store.switch import is_whole, last_manifest
from prepkit.tokenize.aliases import Model, stand_in
from prepkit.tokenize.staged import Staged
from prepkit.tokenize.staging import stage_tokenizers

DEFAULT_BATCH_SIZE = 16
_MIN_HELD_OUT_LIMIT = 4096


def _selection_options(selection: Selection) -> dict[str, object]:
    options = {
        "map": selection.mapper and ":".join(selection.mapper.identity),
        "validation_fraction": selection.holdout and selection.holdout.fraction,
        "split_key": selection.holdout and selection.holdout.key,
        "keep_columns": [column.name for column in selection.kept],
        "skip_bad": selection.skip_bad,
    }
    return {name: value for name, value in options.items() if value}


def _earlier_rebuild_salt(folder: OutputDir, old: Manifest | None) -> str | None:
    """Parts never change, so --rebuild gives them new names, which later runs must keep to."""
    return read_json(folder.rebuild_mark, str) or (old.options.get("rebuild") if old else None)


def _with_tested(reading: Reading | None, tested: tuple[str, ...]) -> Reading | None:
    """The first records were read before --where was."""
    if reading is None:
        return None
    taken = {fold(name.partition(".")[0]) for name in tested}
    unused = {name: kind for name, kind in reading.unused.items() if fold(name) not in taken}
    more = {name: "condition" for name in tested if name not in reading.used}
    return replace(reading, used=reading.used | more, unused=unused)


def _held_out_limit(seq_len: int, staged: Staged) -> int:
    """Return how long a held-out row may be in order to keep its whole question."""
    limit = max(2 * seq_len, _MIN_HELD_OUT_LIMIT)  # more could exhaust an evaluation's memory
    return max(min(limit, staged.max_length or limit), seq_len)


def _require_possible(
    curating: dict[str, Any], recipe: AnyRecipe, seq_len: int, folder: OutputDir
) -> None:
    for name in ("min_tokens", "max_tokens") if recipe.layout not in DOCUMENT_LAYOUTS else ():
        if curating.get(name, 0) >= seq_len:
            raise InputError(
                f"{flag(name)} counts a record's stored tokens, and its rows end at --seq-len "
                f"{seq_len}. Give less, or raise --seq-len. --overlong drop drops what is longer."
            )
    if folder.root in (
        Path(p).expanduser().resolve() for p in split_commas(curating.get("against"))
    ):
        raise InputError(f"--against {folder.root} is the output being built. Give another --name.")


class _Target(NamedTuple):
    """One dataset with one tokenizer, and what its output holds now."""

    given: Input
    model: Model
    staged: Staged
    path: str  # under the save folder
    folder: OutputDir
    old: Manifest | None
    rebuild_salt: str | None


def _fitted_recipe(given: Input, staged: Staged) -> tuple[AnyRecipe, int]:
    """Return the recipe for this tokenizer, and the length of its rows."""
    recipe: AnyRecipe = given.recipe.for_family(staged)
    seq_len = given.seq_len or recipe.seq_len_for(staged)
    recipe = recipe.for_tokenizer(seq_len, staged)
    recipe.require_fit(staged)
    recipe = with_live_tokens(recipe, staged, given.changes.add_tokens, is_task=given.is_task)
    refuse_rendered_text(recipe, staged, given.name, given.sample)
    return recipe, seq_len


class _Planner:
    def __init__(
        self,
        job: Job,
        places: PlanContext,
        asked: list[tuple[Input, Curating]],
        targets: list[_Target],
        edits: Edits,
    ) -> None:
        self._job = job
        self._edits = edits
        self._asked = {given.name: curation_options(options) for given, options in asked}
        rebuild_salts = {
            name: sorted(
                {t.rebuild_salt for t in targets if t.given.name == name and t.rebuild_salt}
            )
            for name in self._asked
        }
        self.curator = Curator(asked, job, places, edits, rebuild_salts)

    def _split(self, target: _Target, split: str, recipe: AnyRecipe, seq_len: int) -> SplitPlan:
        given, folder = target.given, target.folder
        selection = given.selections.get(split, Selection(skip_bad=bool(self._job.skip_bad)))
        mapper = selection.mapper
        is_held_out = split in given.held_out
        if is_held_out:
            recipe = recipe.for_held_out(_held_out_limit(seq_len, target.staged))
        # All that decides a part's bytes, and nothing else: no worker count, no Slurm option.
        # --skip-bad is left out too, so that adding it keeps the parts that had no bad record.
        settings = digest(
            *(BUILD_VERSION, recipe.version, recipe, target.staged.info.digest),
            *(mapper and mapper.identity, selection.holdout, selection.kept, target.rebuild_salt),
        )
        curated = self.curator.splits.get((given.name, split))
        amounts = curated.amounts if curated else Amounts()
        if curated:
            selection = replace(selection, tested=curated.tested)
        columns = selection.columns(recipe.fields)
        slices = given.splits[split]
        there = names_in(folder.split(split))

        def name_of(index: int, *more: object, salts: Salts | None = None) -> str:
            slice_ = slices[index].slice
            salts = salts or self._edits.salts(slice_, mapper)
            return digest(
                settings, slice_.identity(), salts, curated and curated.names[index], more
            )

        # Where a budget ends depends on every slice. What each one weighs does not.
        weighings: Sequence[str | None] = [None] * len(slices)
        cutoff = budget_key = None
        if curated and amounts.token_budget and slices:
            others = amounts.min_tokens, amounts.max_tokens, amounts.sample, amounts.seed
            keys = [name_of(index, others) for index in range(len(slices))]
            weighings = list(map(cache_name, keys, curated.freshness))
            budget_key = digest(keys, amounts)
            cutoff = cache_name(budget_key, curated.freshness)

        def receipt_of(name: str) -> Receipt | None:
            return read_receipt(folder.part(split, name)) if name in there else None

        parts = []
        for index, sized in enumerate(slices):
            name = name_of(index, amounts, budget_key)
            receipt = receipt_of(name)
            while receipt and self._edits.outdates(receipt, sized, columns, mapper):
                name = name_of(index, amounts, budget_key)
                receipt = receipt_of(name)
            if receipt and receipt.skipped and not selection.skip_bad:
                raise InputError(f"{receipt.skipped[0]} Mend it, or add --skip-bad.")
            earlier = None
            # Other files than its own decide a curated or a mapped part, so that is built again.
            if not (receipt or curated or mapper) and (
                salts := self._edits.unverified_salts(sized.slice)
            ):
                earlier = name_of(index, amounts, budget_key, salts=salts)
            planned = PartPlan(
                name,
                sized.slice,
                sized.weight,
                missing=receipt is None,
                damaged=receipt is None and name in there,
                share=curated.shares[index] if curated else None,
                weighing=weighings[index],
                earlier=earlier,
            )
            parts.append(planned)
        held_out_recipe = recipe if is_held_out else None
        return SplitPlan(selection, parts, amounts, cutoff, held_out_recipe=held_out_recipe)

    def output(self, target: _Target) -> OutputPlan:
        given, model, staged, path, folder, old, salt = target
        recipe, seq_len = _fitted_recipe(given, staged)
        kept = {column.name for selection in given.selections.values() for column in selection.kept}
        if taken := kept & recipe.columns(staged.info).keys():
            raise InputError(
                f"--keep-columns {min(taken)}: this recipe stores a column of that name itself. "
                "Leave it out, or rename it with --map."
            )
        curating = self._asked[given.name]
        _require_possible(curating, recipe, seq_len, folder)
        splits = {split: self._split(target, split, recipe, seq_len) for split in given.splits}
        reading = _with_tested(given.reading, next(iter(splits.values())).selection.tested)
        if reading:
            recipe.require_fields_used(reading, given.name)
        names = {split: [part.name for part in plan.parts] for split, plan in splits.items()}
        options = _selection_options(next(iter(splits.values())).selection)
        options |= {"document": given.document} if given.document != "line" else {}
        options |= curating | ({"rebuild": salt} if salt else {})
        is_drawn = recipe.layout in NOISY_LAYOUTS or (recipe.layout == "blocks" and staged.fim_ids)
        description = Description(
            fingerprint=digest(names, seq_len),
            build_version=BUILD_VERSION,
            task=given.name,
            model=model.label,
            synthetic=given.synthetic,
            seq_len=seq_len,
            layout=recipe.layout,
            label_names=recipe.label_names,
            recipe=msgspec.json.decode(msgspec.json.encode(recipe)),
            options=options,
            source=given.source,
            tokenizer=staged.info,
            special_tokens=staged.special_tokens() if is_drawn else None,
            draws=given.draws,
            head=recipe.head,
        )
        formats = choices.exports(self._job, given.is_task)
        require_exportable(description, formats)
        missing = [part.missing for split in splits.values() for part in split.parts]
        changes = given.changes
        has_languages = bool(staged.languages and (changes.source_lang or changes.target_lang))
        is_changed = changes.alters_tokens or has_languages
        reason: str | None = why_build(old, description, sum(missing), len(missing))
        if old and old.fingerprint == description.fingerprint and not any(missing):
            if added := sorted(formats - old.formats):
                reason = f"adding .{' and .'.join(EXPORT_SUFFIXES[a][0] for a in added)} files"
            elif is_changed and not old.tokenizer_files:
                reason = "adding the tokenizer"
            elif is_whole(folder, old):
                reason = None
        output = OutputPlan(
            path=path,
            description=description,
            recipe=recipe,
            tokenizer=staged.info.digest,
            splits=splits,
            pt="pt" in formats,
            exports=sorted(formats - {"pt"}),
            reading=reading,
            changes_tokenizer=is_changed,
            reason=reason,
        )
        if reason and not self._job.overwrite:
            refuse_loss(folder, output)
        return output


def _gather(makers: dict[str, Callable[[], Input]]) -> tuple[list[Input], dict[str, InputError]]:
    """One dataset at fault does not stop the others."""
    inputs, faults = [], {}
    for name, make in makers.items():
        try:
            inputs.append(make())
        except InputError as error:
            faults[name] = error
        except OSError as error:
            if not isinstance(error, PermissionError | FileNotFoundError):
                raise
            faults[name] = InputError(f"Cannot read {error.filename}: {error.strerror}.")
    if not inputs:
        raise next(iter(faults.values()))
    return inputs, faults


def make_plan(
    job: Job,
    places: PlanContext,
    stages: tuple[str, ...],
    job_file: Path | None = None,
    *,
    model_folders: bool = True,
) -> Plan:
    """Download, stage and slice what the job needs. Nothing is tokenized or queued."""
    refuse_reentry()
    with naming(job_file):
        check_ranges(job)
        datasets = choices.user_datasets(job)
        tasks, models = choices.chosen_tasks(job, datasets), choices.chosen_models(job)
        choices.require_distinct_names(tasks, datasets)
        choices.exports(job, is_task=True)
        options: dict[str, Curating] = {task.output: job for task in tasks}
        options |= {output_name(data): data for data in datasets}
        for own in options.values():
            check_curating(own)
        if job.stream and (job.download or not any(data.dataset for data in datasets)):
            raise InputError("--stream goes with --dataset, and not with --download.")
    require_usable = require_access if places.is_dry_run else require_writable
    require_usable(places.save_dir.root)

    makers = {task.output: partial(task_input, task, job, places) for task in tasks}
    for data in datasets:
        makers[output_name(data)] = partial(user_dataset, data, places, download=bool(job.download))
    inputs, faults = _gather(dict(makers))

    def changed(model: Model, given: Input) -> Model:
        return msgspec.structs.replace(model, changes=given.changes)

    wanted = [(changed(model, given), given.synthetic) for model in models for given in inputs]
    real = stage_tokenizers(
        [model for model, synthetic in wanted if not (synthetic and stand_in(model))],
        places.save_dir,
        places.mirror,
    )

    new_salt = secrets.token_hex(8) if places.rebuild else None

    def path_of(model: Model, name: str) -> str:
        return str(Path(model.label if model_folders else "", name))

    def target_of(model: Model, given: Input) -> _Target:
        with_changes = changed(model, given)
        staged = (given.synthetic and stand_in(with_changes)) or real[with_changes.key]
        path = path_of(model, given.name)
        folder = OutputDir(places.save_dir.root / path)
        old = last_manifest(folder)
        salt = new_salt or _earlier_rebuild_salt(folder, old)
        return _Target(given, model, staged, path, folder, old, salt)

    targets = [target_of(model, given) for model, given in product(models, inputs)]
    asked = [(given, options[given.name]) for given in inputs]
    with Edits(places.save_dir, verifies_all=bool(job.verify_inputs)) as edits:
        while True:  # an edit renames what was planned before it was found
            edits.has_new_salts = False
            planner = _Planner(job, places, asked, targets, edits)
            outputs = list(map(planner.output, targets))
            if not edits.has_new_salts:
                break
    if not places.is_dry_run:
        edits.save()
    refused = [
        Refused(path_of(model, name), model.label, name, Failure.of(error))
        for model, (name, error) in product(models, faults.items())
    ]
    plan = Plan(
        root=str(places.save_dir.root),
        batch_size=job.batch_size or DEFAULT_BATCH_SIZE,
        overwrite=bool(job.overwrite),
        tokenizers={target.staged.info.digest: target.staged for target in targets},
        outputs=outputs,
        refused=refused,
        stages=stages,
        build_version=BUILD_VERSION,
        curation=planner.curator.curation(outputs),
    )
    for output in plan.stale:
        folder = plan.output_dir(output).root
        require_usable(next(path for path in (folder, *folder.parents) if path.exists()))
    return plan
