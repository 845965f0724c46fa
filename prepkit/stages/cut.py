"""The cut stage: each large file that reads only from its start is cut once, for all its parts."""

from msgspec.structs import astuple

from prepkit.sources.cuts import cut_path, open_blocks, write_cut
from prepkit.sources.pieces import weight_of
from prepkit.stages.base import Item, Stage

_BYTES_PER_SECOND = 15e6


class Cut(Stage):
    name = "cut"
    verb = "Cut"
    scratch = "cuts"
    is_optional = True

    def list_items(self) -> list[Item]:
        return [
            Item(
                name=cut_path(self.plan.save_dir.cuts, file, document).name,
                label=file.path,
                outputs=outputs,
                seconds=weight_of(file) / _BYTES_PER_SECOND,
                work=(file, document),
            )
            for file, document, outputs in map(astuple, self.plan.cuts or [])
        ]

    def is_done(self, item: Item) -> bool:
        return open_blocks(self.scratch_file(item)) is not None

    def run(self, item: Item) -> None:
        write_cut(self.plan.save_dir.cuts, *item.work).close()
