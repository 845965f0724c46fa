"""The counts that a part collects while it is built."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Tally:
    records: int = 0
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # records that gave no row, by reason
    counts: Counter[str] = field(default_factory=Counter)  # what was cut, unknown or unlabelled
    labels: Counter[str] = field(default_factory=Counter)
    skipped: list[str] = field(default_factory=list)

    def cut(self, tokens: int) -> None:
        """Count one shortened row."""
        if tokens:
            self.counts["shortened_rows"] += 1
            self.counts["cut_tokens"] += tokens
