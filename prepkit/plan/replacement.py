"""When a new version may take an output's place unasked, and why it is built."""

from prepkit.errors import LossError
from prepkit.plan.plan import OutputPlan
from prepkit.steps import STEPS
from prepkit.store.manifest import Description, Manifest
from prepkit.store.network import names_in
from prepkit.store.paths import EXPORT_SUFFIXES, PART_NAME, OutputDir
from prepkit.store.switch import indexed_parts, last_manifest

MENDING = "files are missing"
_FOREIGN = "files that prepkit did not write"


def loss_by(old: Description, output: OutputPlan) -> str | None:
    """What would be lost if `output` took the place of `old`."""
    new = output.description
    was, now = old.source, new.source
    if new.synthetic != old.synthetic:
        return "real data by synthetic rows" if new.synthetic else None
    if old.synthetic:
        return None
    if new.tokenizer.name != old.tokenizer.name and new.tokenizer.digest != old.tokenizer.digest:
        return f"the ids of {old.tokenizer.name} by those of {new.tokenizer.name}"
    if now.name != was.name:
        return f"data from {was.name} by data from {now.name}"
    if left_out := set(was.paths) - set(now.paths):
        left_out -= {piece.file.path for part in output.parts for piece in part.slice.pieces}
        if left_out:
            return f"data from {min(left_out)} by data without it"
    if now.limit and now.limit < (was.limit or now.limit + 1):
        return f"more data by the first {now.limit:,} records"
    if now.shards and was.shards and now.shards < was.shards:
        return f"{was.shards} shards by {now.shards}"
    if now.subjects and not (was.subjects and set(was.subjects) <= set(now.subjects)):
        return "more subjects by fewer"
    if now.splits and not (was.splits and was.splits.keys() <= now.splits.keys()):
        lost = set(old.splits) - set(output.splits) if isinstance(old, Manifest) else set()
        if lost or was.splits:
            return "more splits by fewer"
    return next(filter(None, (kind.loss(old, new) for kind in STEPS)), None)


def _loss_unlisted(folder: OutputDir, output: OutputPlan) -> str | None:
    """With no manifest to read, the index and the parts tell whose files these are."""
    suffixes = {suffix for name in {"pt", *output.formats} for suffix in EXPORT_SUFFIXES[name]}
    exports = (folder.export(split, suffix) for split in output.splits for suffix in suffixes)
    ours = (folder.manifest, folder.dataset_dict, *[folder.tokenizer] * output.changes_tokenizer)
    present = names_in(folder.root)  # this host may remember files that another has removed
    is_taken = any(path.name in present for path in (*ours, *exports))
    if not is_taken or folder.switching.exists():
        return None
    splits = [path.parent.name for path in folder.root.glob("*/state.json")]
    indexed = {name for split in splits for name in indexed_parts(folder, split)}
    if not indexed <= {part.name for part in output.parts}:
        is_ours = all(map(PART_NAME.fullmatch, indexed))
        return "an output that has lost its manifest.json by other data" if is_ours else _FOREIGN
    return None if indexed or not all(part.missing for part in output.parts) else _FOREIGN


def loss_error(folder: OutputDir, loss: str) -> LossError:
    return LossError(
        f"In {folder.root}, this would replace {loss}. "
        "Add --overwrite, or choose another --save-dir or --name."
    )


def refuse_loss(folder: OutputDir, output: OutputPlan) -> None:
    old = last_manifest(folder)
    if loss := loss_by(old, output) if old else _loss_unlisted(folder, output):
        raise loss_error(folder, loss)


def why_build(old: Manifest | None, new: Description, missing: int, total: int) -> str:
    if old is None:
        return "new" if missing == total else "resumed"
    if old.fingerprint == new.fingerprint:
        return MENDING
    if old.synthetic != new.synthetic:
        return "synthetic rows replace real" if new.synthetic else "real rows replace synthetic"
    if old.build_version != new.build_version:
        return "an earlier release built it, and its rows may be wrong (see CHANGELOG.md)"
    changes = []
    if old.tokenizer.digest != new.tokenizer.digest:
        changes.append("the tokenizer or its chat template")
    if new.options.get("rebuild") != old.options.get("rebuild"):
        return "rebuilt, as asked"
    was, now = (
        {**d.recipe, **d.options, "seq_len": d.seq_len, "limit": d.source.limit} for d in (old, new)
    )
    changes += sorted(key for key in was | now if was.get(key) != now.get(key))
    return f"changed: {', '.join(changes) or 'the input'}"
