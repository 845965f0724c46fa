"""The verify stage: a large run's checksums, as a CPU array, so that no GPU waits for them."""

from functools import cache
from pathlib import Path

from prepkit.errors import NotReadyError
from prepkit.plan.plan import OutputPlan
from prepkit.stages.base import Item, Stage
from prepkit.steps.base import Resources
from prepkit.store.commit import leave_mark
from prepkit.store.digest import digest
from prepkit.store.integrity import listed_files, verify_checksums
from prepkit.store.manifest import FileInfo
from prepkit.store.network import names_in
from prepkit.store.paths import OutputDir
from prepkit.store.switch import last_manifest

SMALL_RUN_BYTES = 512 << 20  # of input. Up to this, the check stage does the hashing itself
_ITEM_BYTES = 4 << 30
_BYTES_PER_SECOND = 100e6
_PARTS_PER_MEGABYTE = 500  # of memory


@cache
def _sealed_files(folder: OutputDir, fingerprint: str) -> dict[Path, FileInfo]:
    """Return the files of one version of an output, or raise NotReadyError if it is not sealed."""
    manifest = last_manifest(folder)
    if not manifest or manifest.fingerprint != fingerprint:
        raise NotReadyError("It is not sealed.")
    return listed_files(folder, manifest)


class Verify(Stage):
    """Hashes each output's files, in shards of about _ITEM_BYTES. Each shard leaves a mark."""

    name = "verify"
    verb = "Verified"
    is_check = True

    def _items_of(self, output: OutputPlan) -> list[Item]:
        shards = output.weight // _ITEM_BYTES + 1
        hashed_bytes = output.weight / shards
        if output.formats:  # an export is one file, so whichever shard holds it reads all of it
            hashed_bytes += 2 * output.weight
        items = []
        for shard in range(shards):
            # The label also names the mark, so it must not change while a run may be resumed.
            label = f"{output.path}, share {shard + 1} of {shards}"
            item = Item(
                name=digest(label)[:16],
                label=label,
                outputs=[output.path],
                seconds=hashed_bytes / _BYTES_PER_SECOND,
                work=(output, shard, shards),
            )
            items.append(item)
        return items

    def list_items(self) -> list[Item]:
        if sum(output.weight for output in self.plan.stale) <= SMALL_RUN_BYTES:
            return []
        return [item for output in self.plan.stale for item in self._items_of(output)]

    def is_done(self, item: Item) -> bool:
        return (self.folder / "verified" / item.name).exists()

    def unfinished(self, items: list[Item]) -> list[Item]:
        verified = names_in(self.folder / "verified")
        return [item for item in items if item.name not in verified]

    def run(self, item: Item) -> None:
        output, shard, shards = item.work
        files = _sealed_files(self.plan.output_dir(output), output.description.fingerprint)
        verify_checksums(dict(list(files.items())[shard::shards]))
        leave_mark(self.folder / "verified" / item.name)

    def resources(self) -> Resources:
        parts = sum(output.part_count for output in self.plan.stale)
        return Resources(megabytes=512 + parts // _PARTS_PER_MEGABYTE)
