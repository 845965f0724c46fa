"""Going on with another `seq_len`: the tokens that a pass has not read yet make rows of their own.

These *leftover rows* come after a view's usual ones, and take the last positions of that pass.
"""

import numpy as np
from msgspec.structs import replace

from prepkit.errors import InputError
from prepkit.loading.order import Shuffle
from prepkit.loading.progress import SourceContent, SourceProgress
from prepkit.loading.views import View

MAX_UNREAD_ROWS = 100_000_000  # they are listed in memory


def _with_leftovers(
    view: View, before_resize: SourceProgress, breaks: tuple[int, ...], shuffle: Shuffle
) -> View:
    """Return a view with leftover rows for the tokens that were unread under the old `seq_len`."""
    old_view = view.with_seq_len(before_resize.content.options["seq_len"])
    old_view = view_for(replace(before_resize, breaks=breaks), old_view, shuffle)
    positions = np.arange(before_resize.position, before_resize.size)
    unread = positions[~np.isin(positions, before_resize.read_ahead)]
    rows, _ = before_resize.rows_under_way(old_view, unread, shuffle)
    return view.in_segments(breaks).with_leftovers(*old_view.token_runs(rows))


def view_for(progress: SourceProgress, view: View, shuffle: Shuffle) -> View:
    """Return a view with every row that a source's progress may lead to."""
    if progress.before_resize:
        return _with_leftovers(view, progress.before_resize, progress.breaks, shuffle)
    return view.in_segments(progress.breaks) if progress.breaks else view


def resized(progress: SourceProgress, view: View, shuffle: Shuffle) -> SourceProgress:
    """Return where a source goes on in a view of the same data with another `seq_len`."""
    content = SourceContent.of(view)
    if not view.joins_rows:
        return replace(progress, content=content)
    size = len(view.in_segments(progress.breaks))
    pass_start = SourceProgress(
        content, progress.order, size=size, passes=progress.passes, breaks=progress.breaks
    )
    has_begun = progress.position or progress.ahead_bits or progress.before_resize
    if not has_begun:
        return pass_start
    if progress.size - progress.position > MAX_UNREAD_ROWS:
        raise InputError(
            f"Cannot resume with another seq_len: over {MAX_UNREAD_ROWS:,} rows of "
            f"{view.output.root} are still unread. Give the new stage sources of its own."
        )
    leftover_rows = _with_leftovers(view, progress, progress.breaks, shuffle).leftover_rows
    return replace(
        pass_start,
        position=size - leftover_rows,
        before_resize=progress,
        leftover_rows=leftover_rows,
    )
