"""prepkit clean"""

import re
from collections import defaultdict

from prepkit.cli.terminal import say, table, warn
from prepkit.errors import InputError
from prepkit.store.paths import SaveDir

_DAYS = {"": 1, "d": 1, "h": 1 / 24, "m": 1 / 1440, "s": 1 / 86400}


def clean(*, save_dir: str | None = None, older_than: str = "14", dry_run: bool = False) -> int:
    """Remove prepkit's own unused parts, dead temporary folders and old logs.

    Example: prepkit clean --dry-run --older-than 7

    Args:
        save_dir: The save folder. Default: ./prepared_benchmark_data.
        older_than: Days (or 12h, 30m) since a part or run was in use. Default: 14.
        dry_run: Report, and remove nothing.
    """
    from prepkit.launch.clean import find_leftovers, remove

    age, root = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([dhms]?)", older_than), SaveDir.at(save_dir)
    if not age:
        raise InputError(f"--older-than takes days, or a time such as 12h, not {older_than!r}.")
    if not root.private.is_dir():
        raise InputError(f"{root.root} is not a save folder of prepkit's. Give its --save-dir.")
    found = find_leftovers(root, float(age[1]) * _DAYS[age[2]])
    done = found if dry_run else list(filter(remove, found))
    kinds = defaultdict(list)
    for leftover in done:
        kinds[leftover.kind].append(leftover)
    rows = [
        (kind, str(len(some)), f"{sum(s.size for s in some):,}", f"{sum(s.inodes for s in some):,}")
        for kind, some in kinds.items()
    ]
    if rows:
        table([("", "count", "bytes", "inodes"), *rows])
    size, inodes = sum(item.size for item in done), sum(item.inodes for item in done)
    say(f"{'Would remove' if dry_run else 'Removed'} {size:,} bytes and {inodes:,} inodes.")
    if refused := len(found) - len(done):
        warn(f"{refused} item(s) belong to another user, and could not be removed.")
    return int(bool(refused))
