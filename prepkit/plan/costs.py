"""What a plan will fetch and write, and the fetching itself."""

from collections.abc import Iterator
from typing import NamedTuple

from prepkit.plan.planner import Draft
from prepkit.sources.pieces import weight_of
from prepkit.sources.read import SliceReader
from prepkit.sources.records import File, Slice
from prepkit.sources.storage.downloads import download_all, to_download
from prepkit.sources.storage.streams import is_streamed

_BYTES_PER_TOKEN = 4  # of English text
_INODES_PER_PART = 3


def slices_to_read(draft: Draft) -> Iterator[Slice]:
    yield from (task.part.slice for task in draft.plan.missing_parts())
    yield from draft.read_by_steps


def _whole_files(draft: Draft) -> list[File]:
    slices = (slice_ for slice_ in slices_to_read(draft) if not slice_.limit)
    return list(dict.fromkeys(piece.file for slice_ in slices for piece in slice_.pieces))


def fetch_inputs(draft: Draft) -> None:
    """Download what the jobs will read of Hub datasets, as their nodes may have no network."""
    download_all(to_download(_whole_files(draft)))
    for head in {slice_ for slice_ in slices_to_read(draft) if slice_.limit}:
        if to_download(piece.file for piece in head.pieces):
            for _ in SliceReader(head, None, draft.plan.save_dir.cuts).batches():
                pass


class Costs(NamedTuple):
    download_bytes: int  # to the save folder, or by the jobs themselves
    written_bytes: int
    inodes: int  # beside the run's own


def costs_of(draft: Draft) -> Costs:
    """Estimates, from the inputs' sizes alone."""
    files = _whole_files(draft)
    kept = to_download(files)
    streamed = list(filter(is_streamed, files))
    cut = {p.file for own in slices_to_read(draft) for p in own.pieces if p.needs_cut}
    written = sum(file.size for file in kept) + sum(map(weight_of, cut)) // 2
    parts = 0
    for output, _, part in draft.plan.missing_parts():
        width = 2 if 0 < output.description.tokenizer.vocab_size <= 2**16 else 4
        copies = 1 + len(output.exports) + output.pt * 2 * 8 // width  # ids and labels as int64
        written, parts = written + part.weight // _BYTES_PER_TOKEN * width * copies, parts + 1
    of_steps = sum(1 + len(results) for results in draft.cached_folders.values())
    inodes = len(kept) + len(cut) + parts * _INODES_PER_PART
    if draft.read_by_steps:  # and a part then also lists what was dropped, and where rows are from
        inodes += of_steps + 2 * parts
    return Costs(sum(file.size for file in kept + streamed), written, inodes)
