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

SMALL_RUN_BYTES = 512 << 20  # of input. The check hashes what that gives in seconds.
_ITEM_BYTES = 4 << 30
_BYTES_PER_SECOND = 100e6


@cache
def _sealed_files(folder: OutputDir, fingerprint: str) -> dict[Path, FileInfo]:
    manifest = last_manifest(folder)
    if not manifest or manifest.fingerprint != fingerprint:
        raise NotReadyError("It is not sealed.")
    return listed_files(folder, manifest)


class Verify(Stage):
    name, verb, is_check = "verify", "Verified", True

    def _items_of(self, output: OutputPlan) -> list[Item]:
        shares = output.weight // _ITEM_BYTES + 1
        # An export is one file, so whichever share holds it reads all of it.
        seconds = output.weight * (1 / shares + 2 * bool(output.formats)) / _BYTES_PER_SECOND
        labels = [f"{output.path}, share {share + 1} of {shares}" for share in range(shares)]
        return [
            Item(digest(label)[:16], label, [output.path], seconds, (output, share, shares))
            for share, label in enumerate(labels)
        ]

    def list_items(self) -> list[Item]:
        is_large = sum(output.weight for output in self.plan.stale) > SMALL_RUN_BYTES
        return [item for output in self.plan.stale if is_large for item in self._items_of(output)]

    def is_done(self, item: Item) -> bool:
        return (self.folder / "verified" / item.name).exists()

    def unfinished(self, items: list[Item]) -> list[Item]:
        verified = names_in(self.folder / "verified")
        return [item for item in items if item.name not in verified]

    def run(self, item: Item) -> None:
        output, share, shares = item.work
        files = _sealed_files(self.plan.output_dir(output), output.description.fingerprint)
        verify_checksums(dict(list(files.items())[share::shares]))
        leave_mark(self.folder / "verified" / item.name)

    def resources(self) -> Resources:
        return Resources(512 + sum(output.part_count for output in self.plan.stale) // 500)
