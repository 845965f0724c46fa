"""The cut stage, for large files that can only be read from their start, such as gzip files."""

from prepkit.sources.cuts import cut_path, open_blocks, write_cut
from prepkit.sources.pieces import text_bytes_of
from prepkit.stages.base import Item, Stage

_BYTES_PER_SECOND = 15e6


class Cut(Stage):
    """Copies each such file once into blocks, so that each of its parts can read just its own."""

    name = "cut"
    verb = "Cut"
    scratch = "cuts"
    is_optional = True

    def list_items(self) -> list[Item]:
        return [
            Item(
                name=cut_path(self.plan.save_dir.cuts, cut.file, cut.document).name,
                label=cut.file.path,
                outputs=cut.outputs,
                seconds=text_bytes_of(cut.file) / _BYTES_PER_SECOND,
                work=cut,
            )
            for cut in self.plan.cuts or []
        ]

    def is_done(self, item: Item) -> bool:
        return open_blocks(self.scratch_file(item)) is not None

    def run(self, item: Item) -> None:
        write_cut(self.plan.save_dir.cuts, item.work.file, item.work.document).close()
