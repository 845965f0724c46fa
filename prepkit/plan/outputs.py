"""Planning one output: its parts' names, which of them are there, and why it is built."""

from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from prepkit.errors import InputError, SkippableError
from prepkit.job import choices
from prepkit.job.options import Job
from prepkit.plan.edits import EditDetector
from prepkit.plan.inputs import DatasetInput
from prepkit.plan.lanes import Lane, SliceFiles, TokenCounter
from prepkit.plan.plan import OutputPlan, PartPlan, SplitPlan
from prepkit.plan.replacement import reason_to_build, refuse_loss
from prepkit.plan.slice_keys import rewrite_keys, source_key
from prepkit.plan.step_planner import LanePlan, SplitId, StepPlanner
from prepkit.recipes import AnyRecipe
from prepkit.recipes.control_tokens import refuse_rendered_text, with_live_tokens
from prepkit.sources.fields.lookup import fold
from prepkit.sources.fields.usage import Roles
from prepkit.sources.rewritten import rewrite_receipt
from prepkit.steps.base import ColumnStep, Compare
from prepkit.store.column_info import REPEATS
from prepkit.store.digest import digest
from prepkit.store.keys import key_of
from prepkit.store.manifest import (
    BUILD_VERSION,
    DOCUMENT_LAYOUTS,
    NO_TOKENIZER,
    NOISY_LAYOUTS,
    Description,
    FieldUsage,
    Manifest,
    require_exportable,
)
from prepkit.store.network import names_in
from prepkit.store.parts import read_receipt
from prepkit.store.paths import OutputDir, SaveDir
from prepkit.tokenize.staged import StagedTokenizer

_MIN_HELD_OUT_LIMIT = 4096


class OutputTarget(NamedTuple):
    """One dataset with one tokenizer, and what its output holds now."""

    dataset: DatasetInput
    model_number: int  # among the job's tokenizers
    label: str  # the tokenizer's, or TEXT_FOLDER
    staged: StagedTokenizer | None  # a text output has one only if a step counts its tokens
    path: str  # under the save folder
    folder: OutputDir
    old: Manifest | None
    rebuild_salt: str | None

    @property
    def tokenizer(self) -> StagedTokenizer | None:
        """The tokenizer whose ids the output holds. A text output holds none."""
        return self.staged if self.dataset.recipe.needs_tokenizer else None


class _OutputRecipes(NamedTuple):
    """A dataset's recipe, as it is set up for one tokenizer."""

    recipe: AnyRecipe
    held_out_recipe: AnyRecipe
    seq_len: int

    def for_split(self, dataset: DatasetInput, split: str) -> AnyRecipe:
        return self.held_out_recipe if split in dataset.held_out else self.recipe


def _recipes_for(dataset: DatasetInput, staged: StagedTokenizer) -> _OutputRecipes:
    """Set a dataset's recipe up for a tokenizer, or raise InputError if the two do not fit."""
    recipe: AnyRecipe = dataset.recipe.for_family(staged)
    seq_len = dataset.seq_len or recipe.seq_len_for(staged)
    recipe = recipe.for_tokenizer(seq_len, staged)
    recipe.require_fit(staged)
    recipe = with_live_tokens(recipe, staged, dataset.changes.add_tokens, is_task=dataset.is_task)
    refuse_rendered_text(recipe, staged, dataset.name, dataset.sample)
    # A held-out row may be longer, to keep its whole question. More could exhaust a GPU's memory.
    held_out_limit = max(2 * seq_len, _MIN_HELD_OUT_LIMIT)
    if staged.max_length:
        held_out_limit = max(min(held_out_limit, staged.max_length), seq_len)
    return _OutputRecipes(recipe, recipe.for_held_out(held_out_limit), seq_len)


def _with_step_fields(usage: FieldUsage, roles: Roles) -> FieldUsage:
    """Add the fields that steps use. The first records were read before those were planned."""
    top_level_names = {fold(name.partition(".")[0]) for name, _ in roles}
    unused = {
        name: kind for name, kind in usage.unused.items() if fold(name) not in top_level_names
    }
    already_used = {fold(name) for name in usage.used}
    newly_used = {name: role for name, role in roles if fold(name) not in already_used}
    return replace(usage, used=usage.used | newly_used, unused=unused)


def _stored_column_keys(lane: Lane, *, is_text: bool) -> list[str]:
    """Return the keys of the steps whose columns a part holds, and then the names asked for.

    A text output holds the public columns of every step.
    """
    keys = []
    for planned in lane.steps:
        public = planned.step.public if isinstance(planned.step, ColumnStep) else ()
        if any(is_text or name in lane.stored_columns for name in public):
            keys.append(planned.key)
    return [*keys, *lane.stored_columns]


def _deciding_compare_keys(plan: LanePlan) -> list[list[str]]:
    """Return every slice's key, for each Compare that has a say in the lane's own parts."""
    lane = plan.lane
    indices = [i for i, planned in enumerate(lane.steps) if isinstance(planned.step, Compare)]
    return [
        keys for keys, index in zip(plan.part_keys, indices, strict=True) if lane.has_result(index)
    ]


def _recorded_options(target: OutputTarget) -> dict[str, Any]:
    """Return the options for a manifest: those of the steps, and the others that are set."""
    dataset = target.dataset
    options = dataset.step_options | {
        "keep_columns": dataset.kept_column_names,
        "skip_bad": dataset.read_options.skip_bad,
        "document": dataset.document if dataset.document != "line" else None,
        "rebuild": target.rebuild_salt,
    }
    return {name: value for name, value in options.items() if value or name in dataset.step_options}


def _describe(
    target: OutputTarget, recipes: _OutputRecipes, splits: dict[str, SplitPlan]
) -> Description:
    """Return all that an output's manifest can say before any work is done."""
    dataset = target.dataset
    recipe = recipes.recipe
    staged = target.tokenizer
    special_tokens = None
    if staged:
        can_be_infilled = recipe.layout == "blocks" and staged.fim_ids
        if recipe.layout in NOISY_LAYOUTS or can_be_infilled:
            special_tokens = staged.special_tokens()
    part_names = {split: [part.name for part in plan.parts] for split, plan in splits.items()}
    description = Description(
        fingerprint=digest(part_names, recipes.seq_len),
        build_version=BUILD_VERSION,
        task=dataset.name,
        model=target.label,
        synthetic=dataset.synthetic,
        seq_len=recipes.seq_len,
        layout=recipe.layout,
        label_names=recipe.label_names,
        recipe=msgspec.json.decode(msgspec.json.encode(recipe)),  # as a manifest gives it back
        options=_recorded_options(target),
        source=dataset.source,
        tokenizer=staged.info if staged else NO_TOKENIZER,
        special_tokens=special_tokens,
        head=recipe.head,
        step_columns=[name for name in dataset.kept_step_columns if name != REPEATS],
        rewritten=bool(rewrite_keys(dataset.steps)),
    )
    for step in dataset.steps:
        description = step.describe(description)
    return description


def _changes_tokenizer(target: OutputTarget) -> bool:
    """Return whether flags have changed the tokenizer, so that the output must hold a copy."""
    staged = target.tokenizer
    if staged is None:
        return False
    changes = target.dataset.changes
    sets_languages = bool(staged.languages and (changes.source_lang or changes.target_lang))
    return changes.alters_tokens or sets_languages


class OutputPlanner:
    """Plans a job's outputs, one at a time, once it has had the lanes of all of them planned."""

    def __init__(
        self,
        job: Job,
        save_dir: SaveDir,
        targets: list[OutputTarget],
        steps: StepPlanner,
        edits: EditDetector,
    ) -> None:
        self._job = job
        self._save_dir = save_dir
        self._edits = edits
        self._recipes = {
            target.path: _recipes_for(target.dataset, target.staged)
            for target in targets
            if target.staged
        }
        self._lanes_by_model = {
            number: steps.plan(self._token_counters(targets, number))
            for number in sorted({target.model_number for target in targets})
        }

    def _token_counters(
        self, targets: list[OutputTarget], model_number: int
    ) -> dict[SplitId, TokenCounter]:
        """Return how each split's tokens are counted for the outputs of one tokenizer."""
        counters = {}
        for target in targets:
            dataset = target.dataset
            is_text = not dataset.recipe.needs_tokenizer  # it always counts with its one tokenizer
            if target.staged and (target.model_number == model_number or is_text):
                for split in dataset.splits:
                    recipe = self._recipes[target.path].for_split(dataset, split)
                    counters[dataset.name, split] = TokenCounter(recipe, target.staged.info.digest)
        return counters

    def _check_rewritten(self, plan: LanePlan, slice_index: int, rewrites: list[str]) -> None:
        """Look for edits by the receipts of a slice's rewrites, for a slice that has no part."""
        slice_ = plan.slices[slice_index].slice
        files = SliceFiles(self._save_dir, plan.lane, plan.folders[slice_index], compare_keys=())
        for step_index in range(len(rewrites)):
            if receipt := rewrite_receipt(files.path(step_index)):
                self._edits.check_opened_files(slice_, rewrites, receipt.source.opened_files)

    def _plan_split(self, target: OutputTarget, split: str, recipe: AnyRecipe) -> SplitPlan:
        """Name a split's parts, see which of them are there, and check those for edits."""
        dataset = target.dataset
        plan = self._lanes_by_model[target.model_number][dataset.name, split]
        has_steps = bool(plan.lane.steps)
        # All that decides a part's bytes, and nothing else: no worker count, no Slurm option.
        # --skip-bad is left out too, so that adding it keeps the parts that had no bad record.
        settings_key = key_of(
            "part settings",
            recipe.version,
            recipe,
            target.tokenizer.info.digest if target.tokenizer else NO_TOKENIZER.digest,
            dataset.read_options.kept,
            target.rebuild_salt,
            plan.selection_key,
            _stored_column_keys(plan.lane, is_text=recipe.layout == "text"),
        )
        keys_by_compare = _deciding_compare_keys(plan)
        rewrites = rewrite_keys(dataset.steps)
        columns_read = None if rewrites else dataset.read_options.columns(recipe.fields)
        stored_parts = names_in(target.folder.split(split))
        rewritten_folders = names_in(self._save_dir.slices) if rewrites else set()

        parts = []
        for index, sized in enumerate(plan.slices):
            compare_keys = [keys[index] for keys in keys_by_compare]
            name = key_of("part", settings_key, plan.source_keys[index], compare_keys)
            receipt = None
            if name in stored_parts:
                receipt = read_receipt(target.folder.part(split, name))

            earlier_name = None
            if receipt:
                self._edits.check_part(receipt, sized, columns_read, rewrites)
                # After an edit, this part may be replaced, and its bad record may be gone.
                is_strict = not (dataset.read_options.skip_bad or self._edits.has_new_salts)
                if receipt.skipped and is_strict:
                    raise SkippableError(receipt.skipped[0])
            elif plan.folders[index] in rewritten_folders:
                self._check_rewritten(plan, index, rewrites)
            elif not has_steps:  # with steps, other files decide a part too, so it is built again
                salts = self._edits.unverified_salts(sized.slice)
                if salts:
                    earlier_name = key_of("part", settings_key, source_key(sized.slice, salts), [])
            parts.append(
                PartPlan(
                    name,
                    sized.slice,
                    sized.weight,
                    missing=receipt is None,
                    folder=plan.folders[index],
                    compare_keys=plan.compare_keys(index),
                    earlier=earlier_name,
                )
            )
        return SplitPlan(
            dataset.read_options,
            parts,
            held_out_recipe=recipe if split in dataset.held_out else None,
            is_drawn=split in dataset.drawn,
            lane=plan.number if has_steps else None,
        )

    def _export_formats(self, target: OutputTarget) -> set[str]:
        """Return the formats that an output is to have beside Arrow."""
        formats = choices.exports(self._job, target.dataset.is_task)
        others_have_tokenizers = any(path != target.path for path in self._recipes)
        if target.tokenizer is None and others_have_tokenizers:
            return set()  # --format was meant for those, and not for this text output
        return formats

    def plan(self, target: OutputTarget) -> OutputPlan:
        """Plan one output. Raise InputError if it is unsound, or would replace other data."""
        dataset = target.dataset
        if target.tokenizer:
            tokenizer = target.tokenizer.info
            recipes = self._recipes[target.path]
        else:
            tokenizer = NO_TOKENIZER
            recipes = _OutputRecipes(dataset.recipe, dataset.recipe, seq_len=0)
        recipe = recipes.recipe
        if clashes := recipe.columns(tokenizer).keys() & dataset.kept_column_names:
            raise InputError(
                f"--keep-columns {min(clashes)}: this recipe stores a column of that name itself. "
                "Leave it out, or rename it with --map."
            )
        row_length = None if recipe.layout in DOCUMENT_LAYOUTS else recipes.seq_len
        for step in dataset.steps:
            step.require_fit(target.folder.root, row_length)

        splits = {
            split: self._plan_split(target, split, recipes.for_split(dataset, split))
            for split in dataset.splits
        }
        field_usage = None
        if dataset.reading:
            field_usage = _with_step_fields(dataset.reading, dataset.read_options.other_roles)
            recipe.require_fields_used(field_usage, dataset.name)
        description = _describe(target, recipes, splits)
        formats = self._export_formats(target)
        require_exportable(description, formats)

        output = OutputPlan(
            path=target.path,
            description=description,
            recipe=recipe,
            tokenizer=tokenizer.digest,
            splits=splits,
            steps=dataset.steps,
            pt="pt" in formats,
            exports=sorted(formats - {"pt"}),
            reading=field_usage,
            changes_tokenizer=_changes_tokenizer(target),
            reason=None,
        )
        output = replace(output, reason=reason_to_build(target.folder, target.old, output))
        # With new salts, this plan is thrown away, and the next round does the check.
        if output.reason and not (self._job.overwrite or self._edits.has_new_salts):
            refuse_loss(target.folder, output)
        return output
