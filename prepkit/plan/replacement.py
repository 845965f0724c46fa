"""When a new version may take an output's place without --overwrite, and why it is built."""

from typing import Any

from prepkit.errors import LossError, counted
from prepkit.plan.plan import OutputPlan
from prepkit.steps import STEPS
from prepkit.store.manifest import Description, Manifest
from prepkit.store.network import names_in
from prepkit.store.paths import EXPORT_SUFFIXES, PART_NAME, OutputDir
from prepkit.store.switch import indexed_parts, is_complete, last_manifest

FILES_ARE_MISSING = "files are missing"  # the reason to repair an output at the same version
_FOREIGN_FILES = "files that prepkit did not write"


def _lost_records(old: Description, output: OutputPlan) -> str | None:
    """Say which of the same source's records `old` has and `output` would lack, if any."""
    before = old.source
    after = output.description.source
    if left_out := set(before.paths) - set(after.paths):
        # A file may still be read under another path, such as that of its folder.
        files = {piece.file for part in output.parts for piece in part.slice.pieces}
        left_out -= {member.path for file in files for member in file.with_companions()}
        if left_out:
            return f"data from {min(left_out)} by data without it"
    if after.limit and (not before.limit or after.limit < before.limit):
        return f"more data by the first {counted(after.limit, 'record')}"
    if after.shards and before.shards and after.shards < before.shards:
        return f"{before.shards} shards by {after.shards}"

    # An empty choice of subjects or splits stands for all of them.
    if after.subjects and not (before.subjects and set(before.subjects) <= set(after.subjects)):
        return "more subjects by fewer"
    if not after.splits:
        return None
    if before.splits:
        loses_splits = not before.splits.keys() <= after.splits.keys()
    else:
        loses_splits = isinstance(old, Manifest) and not old.splits.keys() <= output.splits.keys()
    return "more splits by fewer" if loses_splits else None


def loss_by(old: Description, output: OutputPlan) -> str | None:
    """Say what would be lost if `output` took the place of `old`, or return None if nothing would.

    The words complete the sentence "This would replace ...".
    """
    new = output.description
    if old.synthetic:
        return None
    if new.synthetic:
        return "real data by synthetic rows"
    if new.tokenizer.name != old.tokenizer.name and new.tokenizer.digest != old.tokenizer.digest:
        return f"the ids of {old.tokenizer.name} by those of {new.tokenizer.name}"
    if new.source.name != old.source.name:
        return f"data from {old.source.name} by data from {new.source.name}"
    if loss := _lost_records(old, output):
        return loss
    for kind in STEPS:
        if loss := kind.loss(old, new):
            return loss
    return None


def _would_overwrite_files(folder: OutputDir, output: OutputPlan) -> bool:
    """Return whether a folder has a file with a name that sealing this output would take."""
    paths = [folder.manifest, folder.dataset_dict]
    if output.changes_tokenizer:
        paths.append(folder.tokenizer)
    suffixes = {suffix for name in {"pt", *output.formats} for suffix in EXPORT_SUFFIXES[name]}
    paths += [folder.export(split, suffix) for split in output.splits for suffix in suffixes]
    present = names_in(folder.root)  # listed, as this host may remember files that have gone
    return any(path.name in present for path in paths)


def _loss_without_manifest(folder: OutputDir, output: OutputPlan) -> str | None:
    """Say what would be lost in a folder that has no manifest, by its index and its parts."""
    if not _would_overwrite_files(folder, output) or folder.switching.exists():
        return None
    splits = [path.parent.name for path in folder.root.glob("*/state.json")]
    indexed = {name for split in splits for name in indexed_parts(folder, split)}
    if not indexed <= {part.name for part in output.parts}:
        if all(PART_NAME.fullmatch(name) for name in indexed):
            return "an output that has lost its manifest.json by other data"
        return _FOREIGN_FILES
    has_parts_of_this_output = indexed or not all(part.missing for part in output.parts)
    return None if has_parts_of_this_output else _FOREIGN_FILES


def loss_error(folder: OutputDir, loss: str) -> LossError:
    return LossError(
        f"In {folder.root}, this would replace {loss}. "
        "Add --overwrite, or choose another --save-dir or --name."
    )


def refuse_loss(folder: OutputDir, output: OutputPlan) -> None:
    """Raise LossError if sealing `output` in a folder would replace data that it does not hold."""
    old = last_manifest(folder)
    loss = loss_by(old, output) if old else _loss_without_manifest(folder, output)
    if loss:
        raise loss_error(folder, loss)


def _settings(description: Description) -> dict[str, Any]:
    return {
        **description.recipe,
        **description.options,
        "seq_len": description.seq_len,
        "limit": description.source.limit,
    }


def _what_changed(old: Manifest, new: Description) -> str:
    """Say why an output gets a new version."""
    if old.synthetic != new.synthetic:
        return "synthetic rows replace real" if new.synthetic else "real rows replace synthetic"
    if old.build_version != new.build_version:
        return "an earlier release built it, and its rows may be wrong (see CHANGELOG.md)"
    if new.options.get("rebuild") != old.options.get("rebuild"):
        return "rebuilt, as asked"
    changes = []
    if old.tokenizer.digest != new.tokenizer.digest:
        changes.append("the tokenizer or its chat template")
    before = _settings(old)
    after = _settings(new)
    changes += sorted(name for name in before | after if before.get(name) != after.get(name))
    return f"changed: {', '.join(changes) or 'the input'}"


def reason_to_build(folder: OutputDir, old: Manifest | None, output: OutputPlan) -> str | None:
    """Say why an output must be built, or return None if `folder` has all of it already.

    `old` is the manifest of the version that is sealed there.
    """
    if old is None:
        return "new" if output.missing_count == output.part_count else "resumed"
    if old.fingerprint != output.description.fingerprint:
        return _what_changed(old, output.description)
    if output.missing_count:
        return FILES_ARE_MISSING
    if new_formats := sorted(output.formats - old.formats):
        suffixes = [f".{EXPORT_SUFFIXES[name][0]}" for name in new_formats]
        return f"adding {' and '.join(suffixes)} files"
    if output.changes_tokenizer and not old.tokenizer_files:
        return "adding the tokenizer"
    return None if is_complete(folder, old) else FILES_ARE_MISSING
