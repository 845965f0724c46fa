"""What a plan will fetch and write, and the fetching itself."""

from collections.abc import Iterator
from typing import NamedTuple

from prepkit.plan.plan import PartTask
from prepkit.plan.planner import Draft
from prepkit.sources.pieces import text_bytes_of
from prepkit.sources.read import SliceReader
from prepkit.sources.records import File, Slice
from prepkit.sources.storage.downloads import download_all, to_download
from prepkit.sources.storage.streams import is_streamed

_BYTES_PER_TOKEN = 4  # of English text
_PT_BYTES_PER_TOKEN = 16  # an id and a label, each as int64
_INODES_PER_PART = 3


def slices_to_read(draft: Draft) -> Iterator[Slice]:
    """Yield the slices that the run will read, for parts or for steps. Some may come twice."""
    yield from (task.part.slice for task in draft.plan.missing_parts())
    yield from draft.read_by_steps


def _files_read_in_full(draft: Draft) -> list[File]:
    slices = (slice_ for slice_ in slices_to_read(draft) if not slice_.limit)
    return list(dict.fromkeys(piece.file for slice_ in slices for piece in slice_.pieces))


def fetch_inputs(draft: Draft) -> None:
    """Download what the jobs will read of Hub datasets, as their nodes may have no network."""
    download_all(to_download(_files_read_in_full(draft)))
    # With --limit, reading the first records here caches just the bytes that they take.
    for slice_ in {slice_ for slice_ in slices_to_read(draft) if slice_.limit}:
        if to_download(piece.file for piece in slice_.pieces):
            for _ in SliceReader(slice_, None, draft.plan.save_dir.cuts).batches():
                pass


class Costs(NamedTuple):
    """What a run will take of the network and the disk."""

    download_bytes: int  # to the save folder, or by the jobs themselves
    written_bytes: int
    inodes: int  # beside the run's own


def _bytes_written_for(task: PartTask) -> int:
    """Estimate the size of a part, and of its rows in each export."""
    output = task.output
    bytes_per_id = 2 if 0 < output.description.tokenizer.vocab_size <= 2**16 else 4
    bytes_per_token = bytes_per_id * (1 + len(output.exports))
    if output.pt:
        bytes_per_token += _PT_BYTES_PER_TOKEN
    return task.part.weight // _BYTES_PER_TOKEN * bytes_per_token


def costs_of(draft: Draft) -> Costs:
    """Estimate what a run will cost, from the sizes of its inputs alone."""
    files = _files_read_in_full(draft)
    downloaded = to_download(files)
    downloaded_bytes = sum(file.size for file in downloaded)
    members = (member for file in files for member in file.with_companions())
    streamed_bytes = sum(member.size for member in members if is_streamed(member))
    cut_files = {
        piece.file for slice_ in slices_to_read(draft) for piece in slice_.pieces if piece.needs_cut
    }
    cut_bytes = sum(map(text_bytes_of, cut_files)) // 2  # a cut file is compressed
    part_sizes = [_bytes_written_for(task) for task in draft.plan.missing_parts()]

    inodes = len(downloaded) + len(cut_files) + len(part_sizes) * _INODES_PER_PART
    if draft.read_by_steps:
        inodes += sum(1 + len(results) for results in draft.cached_folders.values())
        inodes += 2 * len(part_sizes)  # each part then also lists its drops and its rows' origins
    return Costs(
        download_bytes=downloaded_bytes + streamed_bytes,
        written_bytes=downloaded_bytes + cut_bytes + sum(part_sizes),
        inodes=inodes,
    )
