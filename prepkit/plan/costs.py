"""What a plan will fetch and write, and the fetching itself."""

from collections.abc import Iterator
from typing import NamedTuple

from prepkit.plan.plan import Plan
from prepkit.sources.pieces import weight_of
from prepkit.sources.read import SliceReader
from prepkit.sources.records import File, Slice
from prepkit.sources.storage.downloads import download_all, to_download

_BYTES_A_TOKEN = 4  # of English text
_INODES_A_PART = 3


def _slices(plan: Plan) -> Iterator[Slice]:
    yield from (unit.part.slice for unit in plan.units())
    yield from (
        (share.slice for share in plan.curation.shares if share.missing) if plan.curation else ()
    )


def _whole_files(plan: Plan) -> list[File]:
    return list(dict.fromkeys(p.file for own in _slices(plan) if not own.limit for p in own.pieces))


def fetch_inputs(plan: Plan) -> None:
    """What the jobs will read of Hub datasets, as their nodes may have no network."""
    download_all(to_download(_whole_files(plan)))
    for head in {own for own in _slices(plan) if own.limit}:
        if to_download(piece.file for piece in head.pieces):
            for _ in SliceReader(head, None, plan.save_dir.cuts).batches():
                pass


class Costs(NamedTuple):
    download_bytes: int  # to the save folder, or by the jobs themselves
    written_bytes: int
    inodes: int


def costs_of(plan: Plan) -> Costs:
    """Estimates, from the inputs' sizes alone."""
    files = _whole_files(plan)
    kept = to_download(files)
    streamed = [f for f in files if f.is_remote and not (f.copy or (f.hub and f.hub.downloads))]
    cut = {p.file for own in _slices(plan) for p in own.pieces if p.needs_cut}
    written = sum(file.size for file in kept) + sum(map(weight_of, cut)) // 2
    parts = 0
    for output, _, part in plan.units():
        width = 2 if output.description.tokenizer.vocab_size <= 2**16 else 4
        copies = 1 + len(output.exports) + output.pt * 2 * 8 // width  # ids and labels as int64
        written, parts = written + part.weight // _BYTES_A_TOKEN * width * copies, parts + 1
    inodes = len(kept) + len(cut) + parts * _INODES_A_PART
    return Costs(sum(file.size for file in kept + streamed), written, inodes)
