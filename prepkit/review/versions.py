"""An output's versions, and what changed from each to the next."""

from typing import Any

from msgspec import Struct

from prepkit.store.index import brief_manifest, earlier_versions, kept_version, stored_command
from prepkit.store.manifest import Manifest
from prepkit.store.paths import OutputDir

_SHOWN_CHARACTERS = 60


class Version(Struct, frozen=True):
    """One version of an output, as `inspect --versions` shows it."""

    fingerprint: str
    created: str
    is_current: bool
    command: str
    rows: dict[str, int]  # by split
    changes: list[str]  # since the version before it


def _settings(manifest: Manifest) -> dict[str, Any]:
    """Return all that a manifest says of how its version was asked for, by name."""
    source = manifest.source
    return {
        "prepkit": manifest.prepkit_version,
        "source": source.paths or source.name,
        "revision": source.revision,
        "limit": source.limit,
        "tokenizer": f"{manifest.tokenizer.name} {manifest.tokenizer.digest[:8]}",
        **{"recipe" if name == "name" else name: value for name, value in manifest.recipe.items()},
        **manifest.options,
        "seq_len": manifest.seq_len,
        "synthetic": manifest.synthetic,
    }


def shown(value: Any) -> str:
    """Return a setting's value as it would be typed after its flag."""
    if value is None:
        return "none"
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value)


def _count(manifest: Manifest, split: str, name: str) -> int:
    """Return one of a split's counts, which is 0 if the version has no such split."""
    return getattr(manifest.splits[split], name) if split in manifest.splits else 0


def _changes(old: Manifest, new: Manifest) -> list[str]:
    """Return a line for each setting and each count that differs between two versions."""
    old_settings = _settings(old)
    new_settings = _settings(new)
    changes = []
    for name in old_settings | new_settings:
        if old_settings.get(name) == new_settings.get(name):
            continue
        before = shown(old_settings.get(name))
        after = shown(new_settings.get(name))
        is_long = max(len(before), len(after)) > _SHOWN_CHARACTERS
        changes.append(f"{name} differs" if is_long else f"{name}: {before} -> {after}")
    if not changes:
        changes.append("the input differs")
    for split in old.splits | new.splits:
        for name in ("records", "rows", "tokens"):
            old_count = _count(old, split, name)
            new_count = _count(new, split, name)
            if old_count != new_count:
                changes.append(f"{split} {name}: {old_count:,} -> {new_count:,}")
    return changes


def versions_of(output: OutputDir) -> list[Version]:
    """Return the versions that an output still has, the oldest first."""
    current = brief_manifest(output)
    earlier = (kept_version(output, name) for name in earlier_versions(output))
    manifests = [*filter(None, earlier), current]
    return [
        Version(
            fingerprint=manifest.fingerprint,
            created=manifest.created,
            is_current=manifest is current,
            command=stored_command(output, manifest.fingerprint),
            rows={split: info.rows for split, info in manifest.splits.items()},
            changes=_changes(manifests[index - 1], manifest) if index else [],
        )
        for index, manifest in enumerate(manifests)
    ]
