"""The seal stage: every output whose parts are all there gets its exports and its manifest."""

import logging
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from prepkit.errors import InputError, NotReadyError, counted
from prepkit.plan.bundles import receipts_of, with_parts
from prepkit.plan.plan import OutputPlan, Plan
from prepkit.plan.replacement import FILES_ARE_MISSING, refuse_loss
from prepkit.stages.base import Item, Messages, Stage
from prepkit.stages.summary import summarise
from prepkit.steps import RULES
from prepkit.steps.base import Resources
from prepkit.store.commit import copy_files, lock, new_file, read_json, temporary_folder, write_json
from prepkit.store.digest import checksum, digest, sizes_in
from prepkit.store.index import MANY_PARTS, keep_command, kept_version, sealed_version
from prepkit.store.manifest import FileInfo, Manifest, added_up
from prepkit.store.network import names_in, refresh
from prepkit.store.parts import Receipt, read_receipt
from prepkit.store.paths import EXPORT_SUFFIXES, OutputDir
from prepkit.store.switch import is_complete, last_manifest, switch, write_index
from prepkit.tokenize.staged import SAVED_FOLDER, WORDS_FILE, StagedTokenizer

log = logging.getLogger("prepkit.work")

_SECONDS_PER_PART = 0.005
_EXPORTED_BYTES_PER_SECOND = 2e6  # of input
_PARTS_PER_MEGABYTE = 100  # of memory
_MAX_NAMED_PARTS = 3


def _all_receipts(
    folder: OutputDir, output: OutputPlan, known: dict[str, Receipt]
) -> dict[str, list[Receipt]]:
    """Return the receipts of each split's parts in order, or raise NotReadyError.

    Those in `known`, by the name of their part, need not be read from the disk.
    """
    receipts: dict[str, list[Receipt]] = {split: [] for split in output.splits}
    missing = []
    for split, split_plan in output.splits.items():
        # The listing also tells this node of parts that it has looked for, and another has built.
        present = names_in(folder.split(split))
        for part in split_plan.parts:
            receipt = known.get(part.name) if part.name in present else None
            receipt = receipt or read_receipt(folder.part(split, part.name))
            if receipt:
                receipts[split].append(receipt)
            else:
                missing.append(f"{split}/{part.name[:12]}")
    if missing:
        names = ", ".join(missing[:_MAX_NAMED_PARTS])
        if len(missing) > _MAX_NAMED_PARTS:
            names += ", ..."
        verb = "is" if len(missing) == 1 else "are"
        parts = counted(len(output.parts), "part")
        raise NotReadyError(f"{len(missing):,} of {parts} {verb} missing ({names}).")
    return receipts


def _write_exports(
    manifest: Manifest, formats: frozenset[str], folder: OutputDir, draft: OutputDir
) -> Manifest:
    """Export the parts in `folder` to files in `draft`. Return a manifest that lists those."""
    from prepkit.export import write_split
    from prepkit.loading.views import open_view

    splits = {}
    for split, info in manifest.splits.items():
        view = open_view(folder, manifest, split)
        files = {}
        for name in sorted(formats):
            paths = {suffix: draft.export(split, suffix) for suffix in EXPORT_SUFFIXES[name]}
            write_split(view, name, list(paths.values()))
            for suffix, path in paths.items():
                files[suffix] = FileInfo(path.stat().st_size, checksum(path))
        pt_file = files.pop("pt", None)
        splits[split] = replace(info, pt=pt_file, exports=files)
    return replace(manifest, splits=splits)


def _add_words(staged: StagedTokenizer, folder: OutputDir) -> None:
    """Copy in the table for whole-word masks, as an output must work without its tokenizer."""
    staged.require_whole()
    with new_file(folder.words(staged.info.digest)) as path:
        shutil.copyfile(staged.file(WORDS_FILE), path)


def _add_tokenizer(staged: StagedTokenizer, output: OutputPlan, draft: OutputDir) -> dict[str, int]:
    """Copy in the tokenizer if flags or the recipe have changed it. Return its files' sizes."""
    recipe_files = output.recipe.tokenizer_files(staged)
    has_files = bool(staged.sizes)  # a stand-in has none
    if not (output.changes_tokenizer or (recipe_files and has_files)):
        return {}
    if draft.tokenizer.name in output.splits:
        raise InputError(
            "A split cannot be named tokenizer here, as the output saves its tokenizer in a folder "
            "of that name. Rename the split with --splits."
        )
    staged.require_whole()
    copy_files(staged.file(SAVED_FOLDER), draft.tokenizer)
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
    """Draft a version and switch to it. Return its manifest, or None if another run came first."""
    folder = plan.output_dir(output)
    old = last_manifest(folder)
    if old and output.is_sealed_by(old) and is_complete(folder, old):
        return old
    formats = output.formats
    if old and old.fingerprint == manifest.fingerprint:
        formats |= old.formats  # the same version keeps the exports that it has
    if not plan.overwrite:  # another run may have sealed something here since the planning
        refuse_loss(folder, output)
    with temporary_folder(beside=folder.manifest) as parent:
        # `switch` needs the draft alone in a folder, under a name that no other sealer has.
        draft = OutputDir(parent / parent.name.removeprefix("."))
        draft.root.mkdir()
        if manifest.has_words:
            _add_words(plan.tokenizers[output.tokenizer], folder)
        if output.tokenizer:
            files = _add_tokenizer(plan.tokenizers[output.tokenizer], output, draft)
            manifest = replace(manifest, tokenizer_files=files)
        if formats:
            manifest = _write_exports(manifest, formats, folder, draft)
        write_index(draft, folder, manifest)
        _add_readme(manifest, draft)
        write_json(draft.manifest, manifest)
        keep_command(folder, manifest.fingerprint, plan.command)
        return manifest if switch(draft, folder, manifest, old) else None


def seal_output(
    plan: Plan, output: OutputPlan, known: dict[str, Receipt] | None = None
) -> Manifest:
    """Seal an output whose parts are all built, and return its manifest.

    `known` holds receipts that need not be read from the parts.
    """
    folder = plan.output_dir(output)
    manifest = summarise(output, _all_receipts(folder, output, known or {}))
    with lock(plan.save_dir.locks, str(folder.root)):
        for path in (folder.manifest, *map(folder.state, output.splits)):
            refresh(path)  # another host may have sealed a version since this one last looked
        while True:
            if sealed := _try_to_seal(plan, output, manifest):
                return sealed
            log.info("Another run sealed %s at the same moment. Trying again.", output.path)


def output_items(plan: Plan, seconds_for: Callable[[OutputPlan], float]) -> list[Item]:
    """Return an item for each output that the run builds, labelled with the output's path."""
    return [
        Item(
            name=digest(output.path),
            label=output.path,
            outputs=[output.path],
            seconds=seconds_for(output),
            work=output,
            size=output.weight,
        )
        for output in plan.stale
    ]


def _seconds_to_seal(output: OutputPlan) -> float:
    seconds = output.part_count * _SECONDS_PER_PART
    if output.formats:
        seconds += output.weight / _EXPORTED_BYTES_PER_SECOND
    return seconds


class _SealRecord(Struct):
    """What a run sealed, which stays true when a later run replaces it."""

    sealed: dict[str, Messages] = {}  # by the output's path


def _messages_of(manifest: Manifest) -> Messages:
    dropped_by_rule = Counter[str]()
    dropped = added_up(info.dropped for info in manifest.splits.values())
    for reason, rule in RULES.items():  # in the order in which they are applied
        if reason in dropped:
            dropped_by_rule[rule] += dropped[reason]
    return Messages(manifest.warnings, manifest.notices, dict(dropped_by_rule), manifest.benchmarks)


def _messages_if_sealed(folder: OutputDir, output: OutputPlan) -> Messages | None:
    """Return the messages in a folder's manifest, if the folder has all of the planned version."""
    manifest = None
    if output.part_count >= MANY_PARTS:  # then the brief copy is far quicker to read
        manifest = kept_version(folder, output.description.fingerprint)
    manifest = manifest or last_manifest(folder)
    if manifest and output.is_sealed_by(manifest) and is_complete(folder, manifest):
        return _messages_of(manifest)
    return None


class Seal(Stage):
    """Seals each output, and records that in the run's folder."""

    name = "seal"
    verb = "Sealed"
    is_array = False
    is_final = True

    def __init__(self, plan: Plan, folder: Path, no_gpu: str | None = None) -> None:
        super().__init__(plan, folder, no_gpu)
        self._record_path = folder / "sealing.json"
        # By an output's path and its manifest's modification time, so that each is read once.
        self._messages_cache: dict[tuple[str, int], Messages | None] = {}

    def list_items(self) -> list[Item]:
        return output_items(self.plan, _seconds_to_seal)

    def resources(self) -> Resources:
        parts = max((output.part_count for output in self.plan.stale), default=0)
        return Resources(megabytes=1024 + parts // _PARTS_PER_MEGABYTE)

    def _recorded(self) -> dict[str, Messages]:
        """Return the messages of each output that this run has recorded as sealed."""
        record = read_json(self._record_path, _SealRecord)
        return record.sealed if record else {}

    def _unrecorded_messages(self, output: OutputPlan) -> Messages | None:
        """Return an output's messages if it is sealed after all, in case the record was lost."""
        if output.reason == FILES_ARE_MISSING:  # its manifest was there all along
            return None
        folder = self.plan.output_dir(output)
        with suppress(FileNotFoundError, NotADirectoryError):
            key = (output.path, folder.manifest.stat().st_mtime_ns)
            if sealed_version(folder) not in (None, output.description.fingerprint):
                return None
            if key not in self._messages_cache:
                self._messages_cache[key] = _messages_if_sealed(folder, output)
            return self._messages_cache[key]
        return None

    def _has_later_run(self) -> bool:
        number = int(self.folder.name.rpartition("-")[2])
        # The folder is listed, as asking for a name would have this host remember it as missing.
        return f"run-{number + 1}" in names_in(self.folder.parent)

    def messages(self) -> dict[str, Messages]:
        sealed = self._recorded()
        if self._has_later_run():  # what the outputs hold now may be that run's work
            return sealed
        for output in self.plan.stale:
            if output.path not in sealed and (messages := self._unrecorded_messages(output)):
                sealed[output.path] = messages
        return sealed

    def unfinished(self, items: list[Item]) -> list[Item]:
        sealed = self.messages()
        return [item for item in items if item.label not in sealed]

    def is_done(self, item: Item) -> bool:
        return item.label in self._recorded()

    def run(self, item: Item) -> None:
        output: OutputPlan = item.work
        receipts: dict[str, Receipt] = {}
        for bundle in output.bundles:
            receipts |= receipts_of(self.folder, bundle)
        manifest = seal_output(self.plan, with_parts(self.folder, output), receipts)
        sealed = self._recorded() | {output.path: _messages_of(manifest)}
        write_json(self._record_path, _SealRecord(sealed))
