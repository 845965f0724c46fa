"""Going on with another `seq_len`: the tokens that a pass has not read yet make rows of their own.

Those rows come after a view's usual ones, and take the last places of the pass under way.
"""

import numpy as np
from msgspec.structs import replace

from prepkit.errors import InputError
from prepkit.loading.order import Shuffle
from prepkit.loading.progress import Content, Progress
from prepkit.loading.views import View

MAX_UNREAD_ROWS = 100_000_000  # they are listed in memory


def _with_unread(view: View, earlier: Progress, breaks: tuple[int, ...], shuffle: Shuffle) -> View:
    old_view = view.with_seq_len(earlier.content.options["seq_len"])
    old_view = view_for(replace(earlier, breaks=breaks), old_view, shuffle)
    places = np.arange(earlier.at, earlier.size)
    places = places[~np.isin(places, earlier.read_ahead)]
    rows, _ = earlier.rows_under_way(old_view, places, shuffle)
    return view.in_segments(breaks).with_rest(*old_view.token_runs(rows))


def view_for(progress: Progress, view: View, shuffle: Shuffle) -> View:
    """Return a view with every row that a source's progress may lead to."""
    if progress.earlier:
        return _with_unread(view, progress.earlier, progress.breaks, shuffle)
    return view.in_segments(progress.breaks) if progress.breaks else view


def resized(progress: Progress, view: View, shuffle: Shuffle) -> Progress:
    """Return where a source goes on in a view of the same data with another `seq_len`."""
    content = Content.of(view)
    if not view.joins_rows:
        return replace(progress, content=content)
    size = len(view.in_segments(progress.breaks))
    fresh = Progress(content, progress.order, size, progress.passes, breaks=progress.breaks)
    if not (progress.at or int(progress.ahead, 16) or progress.earlier):
        return fresh
    if progress.size - progress.at > MAX_UNREAD_ROWS:
        raise InputError(
            f"Cannot resume with another seq_len: over {MAX_UNREAD_ROWS:,} rows of "
            f"{view.output.root} are still unread. Give the new stage sources of its own."
        )
    rest = _with_unread(view, progress, progress.breaks, shuffle).rest_rows
    return replace(fresh, at=size - rest, earlier=progress, rest=rest)
