"""Planning one output: its parts' names, which of them are there, and why it is built."""

from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from prepkit.errors import InputError, SkippableError
from prepkit.job import choices
from prepkit.job.options import Job
from prepkit.plan.edits import Edits
from prepkit.plan.inputs import Input
from prepkit.plan.lanes import Counter, SliceFiles
from prepkit.plan.plan import OutputPlan, PartPlan, SplitPlan
from prepkit.plan.replacement import refuse_loss, why_build
from prepkit.plan.step_planner import LanePlan, StepPlanner, rewrite_keys, source_key
from prepkit.recipes import AnyRecipe
from prepkit.recipes.control_tokens import refuse_rendered_text, with_live_tokens
from prepkit.sources.fields.lookup import fold
from prepkit.sources.fields.usage import Roles
from prepkit.sources.rewritten import rewrite_receipt
from prepkit.steps.base import ColumnStep, Compare
from prepkit.store.digest import digest
from prepkit.store.keys import key_of
from prepkit.store.manifest import (
    BUILD_VERSION,
    DOCUMENT_LAYOUTS,
    NO_TOKENIZER,
    NOISY_LAYOUTS,
    REPEATS,
    Description,
    FieldUsage,
    Manifest,
    require_exportable,
)
from prepkit.store.network import names_in
from prepkit.store.parts import read_receipt
from prepkit.store.paths import EXPORT_SUFFIXES, OutputDir, SaveDir
from prepkit.store.switch import is_whole
from prepkit.tokenize.staged import StagedTokenizer

_MIN_HELD_OUT_LIMIT = 4096


class Target(NamedTuple):
    """One dataset with one tokenizer, and what its output holds now."""

    given: Input
    model_number: int  # among the job's
    label: str
    staged: StagedTokenizer | None
    path: str  # under the save folder
    folder: OutputDir
    old: Manifest | None
    rebuild_salt: str | None


class _Fitted(NamedTuple):
    """A recipe for one tokenizer."""

    recipe: AnyRecipe
    held_out_recipe: AnyRecipe
    seq_len: int


def _fitted(given: Input, staged: StagedTokenizer) -> _Fitted:
    recipe: AnyRecipe = given.recipe.for_family(staged)
    seq_len = given.seq_len or recipe.seq_len_for(staged)
    recipe = recipe.for_tokenizer(seq_len, staged)
    recipe.require_fit(staged)
    recipe = with_live_tokens(recipe, staged, given.changes.add_tokens, is_task=given.is_task)
    refuse_rendered_text(recipe, staged, given.name, given.sample)
    # A held-out row may be longer, to keep its whole question. More could exhaust a GPU's memory.
    limit = max(2 * seq_len, _MIN_HELD_OUT_LIMIT)
    limit = max(min(limit, staged.max_length or limit), seq_len)
    return _Fitted(recipe, recipe.for_held_out(limit), seq_len)


def _with_roles(reading: FieldUsage | None, roles: Roles) -> FieldUsage | None:
    """Add the fields that steps use. The first records were read before those were planned."""
    if reading is None:
        return None
    taken = {fold(name.partition(".")[0]) for name, _ in roles}
    unused = {name: kind for name, kind in reading.unused.items() if fold(name) not in taken}
    used = set(map(fold, reading.used))
    more = {name: role for name, role in roles if fold(name) not in used}
    return replace(reading, used=reading.used | more, unused=unused)


class OutputPlanner:
    def __init__(
        self, job: Job, save_dir: SaveDir, targets: list[Target], steps: StepPlanner, edits: Edits
    ) -> None:
        self._job = job
        self._save_dir = save_dir
        self._edits = edits
        self._fitted = {t.path: _fitted(t.given, t.staged) for t in targets if t.staged}
        self._lanes = {}
        for number in sorted({target.model_number for target in targets}):
            counters = {}
            for target in targets:  # a text output counts with the first tokenizer
                if target.staged and (
                    target.model_number == number or not target.given.recipe.needs_tokenizer
                ):
                    fitted = self._fitted[target.path]
                    for split in target.given.splits:
                        recipe = (
                            fitted.held_out_recipe
                            if split in target.given.held_out
                            else fitted.recipe
                        )
                        counters[target.given.name, split] = Counter(
                            recipe, target.staged.info.digest
                        )
            self._lanes[number] = steps.plan(counters)

    def _notice_stale_documents(self, plan: LanePlan, index: int, rewrites: list[str]) -> None:
        """A slice may have been rewritten, though not built, before a file was edited."""
        files = SliceFiles(self._save_dir, plan.lane, plan.folders[index], ())
        for place in range(len(rewrites)):
            if receipt := rewrite_receipt(files.path(place)):
                opened = receipt.source.opened_files
                self._edits.notice_opened_files(plan.slices[index].slice, rewrites, opened)

    def _split(self, target: Target, split: str, recipe: AnyRecipe, tokenizer: str) -> SplitPlan:
        given = target.given
        plan = self._lanes[target.model_number][given.name, split]
        steps = plan.lane.steps
        stored_columns = [
            planned.key
            for planned in steps
            if isinstance(planned.step, ColumnStep)
            and planned.step.public
            and (
                recipe.layout == "text" or set(planned.step.public) & set(plan.lane.stored_columns)
            )
        ]
        stored_columns += plan.lane.stored_columns
        # All that decides a part's bytes, and nothing else: no worker count, no Slurm option.
        # --skip-bad is left out too, so that adding it keeps the parts that had no bad record.
        settings = key_of(
            "part settings",
            *(recipe.version, recipe, tokenizer, given.read_options.kept, target.rebuild_salt),
            *(plan.selection_key, stored_columns),
        )
        compares = [at for at, planned in enumerate(steps) if isinstance(planned.step, Compare)]
        compared = [
            keys
            for keys, place in zip(plan.compared, compares, strict=True)
            if plan.lane.has_result(place)
        ]
        rewrites = rewrite_keys(given.steps)
        columns = None if rewrites else given.read_options.columns(recipe.fields)
        there = names_in(target.folder.split(split))
        stored_folders = names_in(self._save_dir.slices) if rewrites else set()

        parts = []
        for index, sized in enumerate(plan.slices):
            name = key_of(
                "part", settings, plan.source_keys[index], [keys[index] for keys in compared]
            )
            receipt = read_receipt(target.folder.part(split, name)) if name in there else None
            folder = plan.folders[index]
            if receipt:
                self._edits.notice_edits(receipt, sized, columns, rewrites)
            elif rewrites and folder in stored_folders:
                self._notice_stale_documents(plan, index, rewrites)
            is_strict = not (given.read_options.skip_bad or self._edits.has_new_salts)
            if receipt and receipt.skipped and is_strict:
                raise SkippableError(receipt.skipped[0])
            earlier = None
            # Where there are steps, other files than its own decide a part, so it is built again.
            if not (receipt or steps) and (salts := self._edits.unverified_salts(sized.slice)):
                earlier = key_of("part", settings, source_key(sized.slice, salts), [])
            parts.append(
                PartPlan(
                    name,
                    sized.slice,
                    sized.weight,
                    missing=receipt is None,
                    folder=folder,
                    compare_keys=plan.compare_keys(index),
                    earlier=earlier,
                )
            )
        return SplitPlan(
            given.read_options,
            parts,
            held_out_recipe=recipe if split in given.held_out else None,
            is_drawn=split in given.drawn,
            lane=plan.number if steps else None,
        )

    def _description(
        self, target: Target, fitted: _Fitted, splits: dict[str, SplitPlan]
    ) -> Description:
        given = target.given
        recipe = fitted.recipe
        staged = target.staged if recipe.needs_tokenizer else None
        options = given.step_options | {
            "keep_columns": [
                *(column.name for column in given.read_options.kept),
                *given.kept_of_steps,
            ],
            "skip_bad": given.read_options.skip_bad,
            "document": given.document if given.document != "line" else None,
            "rebuild": target.rebuild_salt,
        }
        has_noise = recipe.layout in NOISY_LAYOUTS or (
            recipe.layout == "blocks" and staged and staged.fim_ids
        )
        names = {split: [part.name for part in plan.parts] for split, plan in splits.items()}
        description = Description(
            fingerprint=digest(names, fitted.seq_len),
            build_version=BUILD_VERSION,
            task=given.name,
            model=target.label,
            synthetic=given.synthetic,
            seq_len=fitted.seq_len,
            layout=recipe.layout,
            label_names=recipe.label_names,
            recipe=msgspec.json.decode(msgspec.json.encode(recipe)),
            options={
                name: value
                for name, value in options.items()
                if value or name in given.step_options
            },
            source=given.source,
            tokenizer=staged.info if staged else NO_TOKENIZER,
            special_tokens=staged.special_tokens() if staged and has_noise else None,
            head=recipe.head,
            step_columns=[name for name in given.kept_of_steps if name != REPEATS],
            rewritten=bool(rewrite_keys(given.steps)),
        )
        for step in given.steps:
            description = step.describe(description)
        return description

    def output(self, target: Target) -> OutputPlan:
        given = target.given
        old = target.old
        staged = target.staged if given.recipe.needs_tokenizer else None
        fitted = self._fitted[target.path] if staged else _Fitted(given.recipe, given.recipe, 0)
        recipe = fitted.recipe
        tokenizer = staged.info if staged else NO_TOKENIZER
        kept = {*(column.name for column in given.read_options.kept), *given.kept_of_steps}
        if taken := kept & recipe.columns(tokenizer).keys():
            raise InputError(
                f"--keep-columns {min(taken)}: this recipe stores a column of that name itself. "
                "Leave it out, or rename it with --map."
            )
        for step in given.steps:
            step.require_fit(
                target.folder.root, None if recipe.layout in DOCUMENT_LAYOUTS else fitted.seq_len
            )
        splits = {
            split: self._split(
                target,
                split,
                fitted.held_out_recipe if split in given.held_out else recipe,
                tokenizer.digest,
            )
            for split in given.splits
        }
        if reading := _with_roles(given.reading, given.read_options.other_roles):
            recipe.require_fields_used(reading, given.name)

        description = self._description(target, fitted, splits)
        formats = choices.exports(self._job, given.is_task)
        if not staged and len(self._fitted) > bool(target.staged):
            formats = set()  # they are for the job's other outputs
        require_exportable(description, formats)
        missing = [part.missing for split in splits.values() for part in split.parts]
        changes = given.changes
        has_languages = bool(
            staged and staged.languages and (changes.source_lang or changes.target_lang)
        )
        changes_tokenizer = bool(staged) and (changes.alters_tokens or has_languages)

        reason: str | None = why_build(old, description, sum(missing), len(missing))
        if old and old.fingerprint == description.fingerprint and not any(missing):
            if added := sorted(formats - old.formats):
                reason = (
                    f"adding .{' and .'.join(EXPORT_SUFFIXES[name][0] for name in added)} files"
                )
            elif changes_tokenizer and not old.tokenizer_files:
                reason = "adding the tokenizer"
            elif is_whole(target.folder, old):
                reason = None
        output = OutputPlan(
            path=target.path,
            description=description,
            recipe=recipe,
            tokenizer=tokenizer.digest,
            splits=splits,
            steps=given.steps,
            pt="pt" in formats,
            exports=sorted(formats - {"pt"}),
            reading=reading,
            changes_tokenizer=changes_tokenizer,
            reason=reason,
        )
        if reason and not (self._job.overwrite or self._edits.has_new_salts):
            refuse_loss(target.folder, output)
        return output
