"""What curation is asked of a dataset, and the reasons for which a record can go."""

import re
from decimal import Decimal

from msgspec import Struct

from prepkit.curation.where import Condition
from prepkit.errors import InputError, unknown
from prepkit.kernels import quality

WHERE, LANGUAGE, CONTAMINATED = "where", "language", "contaminated"
DUPLICATE, NEAR_DUPLICATE = "duplicate", "near_duplicate"
SAMPLE, TOKEN_BUDGET, MIN_TOKENS, MAX_TOKENS = "sample", "token_budget", "min_tokens", "max_tokens"
AMOUNTS = (SAMPLE, TOKEN_BUDGET)
REASONS = (
    *(WHERE, LANGUAGE, *(rule.reason for rule in quality.RULES), CONTAMINATED),
    *(DUPLICATE, NEAR_DUPLICATE, MIN_TOKENS, MAX_TOKENS, *AMOUNTS),
)
DEFAULT_SIMILARITY = 0.8
_AMOUNT = re.compile(r"(\d[\d_]*(?:,\d{3})*(?:\.\d+)?(?:e\+?\d\d?)?) ?([kmbgt]?)", re.I)
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}


class Filters(Struct, frozen=True, omit_defaults=True):
    """What is judged from a record alone, whatever the tokenizer."""

    where: Condition | None = None
    languages: tuple[str, ...] = ()
    quality: tuple[str, ...] = ()
    thresholds: tuple[tuple[str, float], ...] = ()
    benchmarks: str | None = None  # the name of the file with their items


class Amounts(Struct, frozen=True, omit_defaults=True):
    """What is settled as a part is built."""

    min_tokens: int | None = None
    max_tokens: int | None = None
    sample: float | None = None
    token_budget: int | None = None
    seed: int = 0


def parse_budget(written: str, flag: str = "--token-budget") -> int:
    match = _AMOUNT.fullmatch(written.strip())
    tokens = match and int(Decimal(re.sub("[,_]", "", match[1])).scaleb(_POWERS[match[2].lower()]))
    if not tokens or tokens >= 2**62:
        raise InputError(f"{flag} takes a number such as 500M or 10B, not {written!r}.")
    return tokens


def parse_thresholds(written: list[str], families: tuple[str, ...]) -> dict[str, float]:
    names = [rule.name for rule in quality.RULES if rule.family in families]
    found = {}
    for name, _, value in (entry.partition("=") for entry in written):
        name = re.sub(f"^({'|'.join(families)})_", "", name.strip().replace("-", "_"))
        if name not in names:
            raise unknown(f"threshold of --quality {','.join(families)}:", name, names)
        if not re.fullmatch(r"\d*\.?\d+(e[+-]?\d\d?)?", value.strip()):
            raise InputError(f"--thresholds takes NAME=NUMBER, not {name}={value}.")
        found[name] = float(value)
    return found
