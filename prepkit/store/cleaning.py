"""The counts of what cleaning steps have changed, as receipts and manifests store them."""

from collections.abc import Iterable
from os.path import commonprefix

from msgspec import Struct

from prepkit.errors import counted

_CHARACTERS_BEFORE_CHANGE = 50
_CHARACTERS_AFTER_CHANGE = 130


def _excerpt(text: str, change_start: int) -> str:
    start = max(change_start - _CHARACTERS_BEFORE_CHANGE, 0)
    stop = change_start + _CHARACTERS_AFTER_CHANGE
    return text[start:stop].encode(errors="replace").decode()  # JSON cannot hold a lone surrogate


class Cleaning(Struct):
    """What one kind of cleaning has changed, with an example that shows nothing that was masked."""

    changes: int = 0  # the texts that it changed
    places: int = 0  # the edits in those texts
    characters: int = 0  # removed or masked
    before: str = ""
    after: str = ""

    def count(self, places: int, characters: int) -> None:
        """Count one changed text."""
        self.changes += 1
        self.places += places
        self.characters += characters

    def show(self, before: str, after: str) -> None:
        """Keep the first change in a text as the example, unless there already is one."""
        if self.before:
            return
        change_start = len(commonprefix([before, after]))  # noqa: RUF071
        self.before = _excerpt(before, change_start)
        self.after = _excerpt(after, change_start)

    def add(self, other: "Cleaning") -> None:
        self.changes += other.changes
        self.places += other.places
        self.characters += other.characters
        if not self.before:
            self.before = other.before
            self.after = other.after

    def __str__(self) -> str:
        return (
            f"{counted(self.characters, 'character')}, in {counted(self.places, 'place')} of "
            f"{counted(self.changes, 'text')}"
        )


def all_cleaning(counts: Iterable[dict[str, Cleaning]]) -> dict[str, Cleaning]:
    """Add up the counts of each kind of cleaning, and leave out the kinds that changed nothing."""
    totals: dict[str, Cleaning] = {}
    for by_name in counts:
        for name, cleaning in by_name.items():
            if cleaning.changes:
                totals.setdefault(name, Cleaning()).add(cleaning)
    return totals
