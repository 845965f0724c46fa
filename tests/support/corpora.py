"""Made-up documents with few words in common, edited copies, and the brute-force measure."""

import random
import re

from prepkit.launch.run import Run
from prepkit.review.dropped import dropped_records
from prepkit.store.paths import OutputDir, SaveDir

_WORDS = [a + b + c for a in "bdfgklmnprst" for b in ("a", "ee", "i", "oo", "u") for c in "dlmnpst"]
_HAN = list(map(chr, range(0x4E00, 0x5200)))


def document(seed, words=200, chinese=False):
    draw = random.Random(seed)
    if chinese:
        return "".join(draw.choice(_HAN) + "\u3002" * (n % 17 == 16) for n in range(words))
    pool = _WORDS + ["the", "of", "and", "with"] * 20
    return " ".join(draw.choice(pool) + "." * (n % 13 == 12) for n in range(words)) + "."


def edited(text, edits, seed=0):
    """With so many words or characters replaced."""
    draw, joiner = random.Random(seed), " " * (" " in text)
    words = text.split(" ") if joiner else list(text)
    for at in draw.sample(range(len(words)), edits):
        words[at] = f"zz{draw.randrange(10**6)}" if joiner else draw.choice(_HAN)
    return joiner.join(words)


def jaccard(*texts):
    found = [re.findall(r"[\u4e00-\u9fff]|\w+", text.lower()) for text in texts]
    first, second = ({tuple(words[at : at + 5]) for at in range(len(words) - 4)} for words in found)
    return len(first & second) / len(first | second)


def drops(made):
    reasons = {reason for info in made.manifest.splits.values() for reason in info.dropped}
    return list(
        dropped_records(
            OutputDir(made.path), made.manifest, list(made.manifest.splits), reasons, None
        )
    )


def line_of(origin):
    return int(origin.rpartition(" ")[2]) - 1


def numbered(texts):
    return [{"n": n, "text": text} for n, text in enumerate(texts)]


def stage_items(save_dir):
    """Of the latest run."""
    return {stage.name: len(stage.items) for stage in Run.all(SaveDir(save_dir))[-1].stages}


def stored_results(save_dir, step):
    """Each file that a step has stored, with when it was written."""
    files = save_dir.glob(f".prepkit/curation/*/*/{step}-*")
    return {path: path.stat().st_mtime_ns for path in files}
