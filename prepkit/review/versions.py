"""An output's versions, and what changed from each to the next."""

from typing import Any

from msgspec import Struct

from prepkit.store.index import brief_manifest, earlier_versions, kept_version, stored_command
from prepkit.store.manifest import Manifest
from prepkit.store.paths import OutputDir

_SHOWN_CHARACTERS = 60


class Version(Struct, frozen=True):
    fingerprint: str
    created: str
    is_current: bool
    command: str
    rows: dict[str, int]  # by split
    changes: list[str]  # since the version before it


def _settings(manifest: Manifest) -> dict[str, Any]:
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
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return "none" if value is None else text


def _changes(old: Manifest, new: Manifest) -> list[str]:
    was, now = _settings(old), _settings(new)
    changes = []
    for name in (name for name in was | now if was.get(name) != now.get(name)):
        before, after = shown(was.get(name)), shown(now.get(name))
        is_long = max(len(before), len(after)) > _SHOWN_CHARACTERS
        changes.append(f"{name} differs" if is_long else f"{name}: {before} -> {after}")
    if not changes:
        changes.append("the input differs")
    for split in old.splits | new.splits:
        for count in ("records", "rows", "tokens"):
            earlier, later = (getattr(m.splits.get(split), count, 0) for m in (old, new))
            if earlier != later:
                changes.append(f"{split} {count}: {earlier:,} -> {later:,}")
    return changes


def versions_of(output: OutputDir) -> list[Version]:
    """The oldest comes first."""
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
            changes=_changes(manifests[place - 1], manifest) if place else [],
        )
        for place, manifest in enumerate(manifests)
    ]
