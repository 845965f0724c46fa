"""The seal stage: every output whose parts are all there gets its exports and its manifest."""

import logging
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from prepkit.errors import InputError, NotReadyError
from prepkit.plan.bundles import receipts_of, with_parts
from prepkit.plan.plan import OutputPlan, Plan
from prepkit.plan.replacement import MENDING, refuse_loss
from prepkit.stages.base import Item, Messages, Stage
from prepkit.stages.summary import summarise
from prepkit.steps import RULES
from prepkit.steps.base import Resources
from prepkit.store.commit import copy_files, lock, new_file, read_json, temporary_folder, write_json
from prepkit.store.digest import checksum, digest, sizes_in
from prepkit.store.index import MANY_PARTS, keep_command, kept_version, sealed_version
from prepkit.store.manifest import FileInfo, Manifest
from prepkit.store.network import names_in, refresh
from prepkit.store.parts import Receipt, read_receipt
from prepkit.store.paths import EXPORT_SUFFIXES, OutputDir
from prepkit.store.switch import is_whole, last_manifest, switch, write_index
from prepkit.tokenize.staged import SAVED_FOLDER, WORDS_FILE, StagedTokenizer

log = logging.getLogger("prepkit.work")

_SECONDS_PER_PART, _PARTS_PER_MEGABYTE = 0.005, 100


def _receipts(
    folder: OutputDir, output: OutputPlan, known: dict[str, Receipt]
) -> dict[str, list[Receipt]]:
    def of(split: str) -> dict[str, Receipt | None]:
        # The listing also tells this node of parts that it has looked for, and another has built.
        there, names = names_in(folder.split(split)), [p.name for p in output.splits[split].parts]
        return {
            n: (known.get(n) if n in there else None) or read_receipt(folder.part(split, n))
            for n in names
        }

    found = {split: of(split) for split in output.splits}
    missing = [
        f"{split}/{name[:12]}" for split in found for name, r in found[split].items() if not r
    ]
    if missing:
        named = ", ".join(missing[:3]) + ", ..." * (len(missing) > 3)
        raise NotReadyError(f"{len(missing)} of {len(output.parts)} parts are missing ({named}).")
    return {split: [r for r in receipts.values() if r] for split, receipts in found.items()}


def _with_exports(
    manifest: Manifest, formats: frozenset[str], folder: OutputDir, draft: OutputDir
) -> Manifest:
    from prepkit.export import write_split
    from prepkit.loading.views import open_view

    splits = {}
    for split, info in manifest.splits.items():
        view, paths = open_view(folder, manifest, split), []
        for name in sorted(formats):
            some = [draft.export(split, suffix) for suffix in EXPORT_SUFFIXES[name]]
            write_split(view, name, some)
            paths += some
        files = {path.suffix[1:]: FileInfo(path.stat().st_size, checksum(path)) for path in paths}
        splits[split] = replace(info, pt=files.pop("pt", None), exports=files)
    return replace(manifest, splits=splits)


def _add_words(staged: StagedTokenizer, folder: OutputDir) -> None:
    """An output is self-contained, so whole-word masks cannot go back to the tokenizer."""
    staged.require_whole()
    with new_file(folder.words(staged.info.digest)) as path:
        shutil.copyfile(staged.file(WORDS_FILE), path)


def _add_tokenizer(staged: StagedTokenizer, output: OutputPlan, draft: OutputDir) -> dict[str, int]:
    """If flags have changed it. Gives its files' sizes."""
    recipe_files, saved = output.recipe.tokenizer_files(staged), staged.file(SAVED_FOLDER)
    if not (output.changes_tokenizer or (recipe_files and staged.sizes)):
        return {}
    if draft.tokenizer.name in output.splits:
        raise InputError("A split cannot be named tokenizer here, as the tokenizer is saved so.")
    staged.require_whole()
    copy_files(saved, draft.tokenizer)
    if recipe_files:
        shutil.rmtree(draft.tokenizer / "additional_chat_templates", ignore_errors=True)
    for name, text in recipe_files.items():
        with new_file(draft.tokenizer / name) as path:
            path.write_text(text, encoding="utf-8")
    return sizes_in(draft.tokenizer)


def _add_readme(manifest: Manifest, draft: OutputDir) -> None:
    from prepkit.export.card import output_readme

    with new_file(draft.readme) as path:
        path.write_text(output_readme(manifest), encoding="utf-8")


def _try_to_seal(plan: Plan, output: OutputPlan, manifest: Manifest) -> Manifest | None:
    """None if another user sealed this output meanwhile."""
    folder = plan.output_dir(output)
    old = last_manifest(folder)
    if old and output.is_sealed_by(old) and is_whole(folder, old):
        return old
    is_same = old is not None and old.fingerprint == manifest.fingerprint
    formats = output.formats | (old.formats if old and is_same else set())
    if not plan.overwrite:  # another run may have sealed something here since the planning
        refuse_loss(folder, output)
    with temporary_folder(folder.manifest) as turn:
        draft = OutputDir(turn / turn.name.removeprefix("."))
        draft.root.mkdir()
        if manifest.has_words:
            _add_words(plan.tokenizers[output.tokenizer], folder)
        if output.tokenizer:
            files = _add_tokenizer(plan.tokenizers[output.tokenizer], output, draft)
            manifest = replace(manifest, tokenizer_files=files)
        if formats:
            manifest = _with_exports(manifest, formats, folder, draft)
        write_index(draft, folder, manifest)
        _add_readme(manifest, draft)
        write_json(draft.manifest, manifest)
        keep_command(folder, manifest.fingerprint, plan.command)
        return manifest if switch(draft, folder, manifest, old) else None


def seal_output(
    plan: Plan, output: OutputPlan, known: dict[str, Receipt] | None = None
) -> Manifest:
    """`known` holds receipts that need not be read from the parts."""
    folder = plan.output_dir(output)
    manifest = summarise(output, _receipts(folder, output, known or {}))
    with lock(plan.save_dir.locks, str(folder.root)):
        for path in (folder.manifest, *map(folder.state, output.splits)):
            refresh(path)  # another host may have sealed a version since this one last looked
        while not (sealed := _try_to_seal(plan, output, manifest)):
            log.info("Another run sealed %s at the same moment. Trying again.", output.path)
    return sealed


def output_items(plan: Plan, seconds: Callable[[OutputPlan], float]) -> list[Item]:
    return [Item(digest(o.path), o.path, [o.path], seconds(o), o, o.weight) for o in plan.stale]


class _Sealing(Struct):
    """What a run sealed, which stays true when a later run replaces it."""

    sealed: dict[str, Messages] = {}


def _remarks_of(manifest: Manifest) -> Messages:
    by_rule = Counter[str]()
    for info in manifest.splits.values():
        for reason in info.dropped.keys() & RULES.keys():
            by_rule[RULES[reason]] += info.dropped[reason]
    return Messages(manifest.warnings, manifest.notices, dict(by_rule), manifest.benchmarks)


class Seal(Stage):
    name, verb, is_array, is_final = "seal", "Sealed", False, True

    @cached_property
    def _manifests(self) -> dict[tuple[str, int], Messages | None]:
        return {}

    def list_items(self) -> list[Item]:
        def seconds(output: OutputPlan) -> float:
            return output.part_count * _SECONDS_PER_PART + output.weight / 2e6 * bool(
                output.formats
            )

        return output_items(self.plan, seconds)

    def resources(self) -> Resources:
        parts = max((output.part_count for output in self.plan.stale), default=0)
        return Resources(1024 + parts // _PARTS_PER_MEGABYTE)

    def _recorded(self) -> dict[str, Messages]:
        return (read_json(self.folder / "sealing.json", _Sealing) or _Sealing()).sealed

    def _found(self, output: OutputPlan) -> Messages | None:
        """From the output itself, in case the record was lost. A manifest is read once."""
        if output.reason == MENDING:  # its manifest was there all along
            return None
        folder = self.plan.output_dir(output)
        with suppress(FileNotFoundError, NotADirectoryError):
            key = output.path, folder.manifest.stat().st_mtime_ns
            if sealed_version(folder) not in (None, output.description.fingerprint):
                return None
            if key not in self._manifests:
                is_large = output.part_count >= MANY_PARTS
                brief = kept_version(folder, output.description.fingerprint) if is_large else None
                old = brief or last_manifest(folder)
                is_ours = old and output.is_sealed_by(old) and is_whole(folder, old)
                self._manifests[key] = _remarks_of(old) if old and is_ours else None
            return self._manifests[key]
        return None

    def remarks(self) -> dict[str, Messages]:
        sealed, number = self._recorded(), int(self.folder.name.rpartition("-")[2])
        # Asking for the next run by name would have this host remember it as missing.
        if f"run-{number + 1}" in names_in(self.folder.parent):  # it may be that run's work
            return sealed
        found = ((o.path, self._found(o)) for o in self.plan.stale if o.path not in sealed)
        return sealed | {path: remarks for path, remarks in found if remarks}

    def unfinished(self, items: list[Item]) -> list[Item]:
        sealed = self.remarks()
        return [item for item in items if item.label not in sealed]

    def is_done(self, item: Item) -> bool:
        return item.label in self._recorded()

    def run(self, item: Item) -> None:
        known = {n: r for b in item.work.bundles for n, r in receipts_of(self.folder, b).items()}
        remarks = _remarks_of(seal_output(self.plan, with_parts(self.folder, item.work), known))
        write_json(self.folder / "sealing.json", _Sealing(self._recorded() | {item.label: remarks}))
