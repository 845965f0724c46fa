"""What a split's name says of it, and which split the name of a file or a folder says."""

import re
from collections.abc import Collection

from prepkit.errors import InputError

TRAIN = "train"
# The words that `datasets` knows, and a few more that must never be taken for training data.
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
    **dict.fromkeys(("holdout", "heldout"), "holdout"),
    "devtest": "devtest",
}
_USUAL_ORDER = (TRAIN, "dev", "validation", "test")
_WORD = re.compile(r"[^\W\d_]+")
_SAYS_TRAIN = re.compile(r"(?<![a-z])(pre)?train")
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
# Up to two, as in a.jsonl.gz. The last word of corpus.dev is not one.
_EXTENSIONS = re.compile(r"(\.(?!(train|test|dev|val|eval)\w*)\w{1,8}){1,2}$")
_FILLERS = {"split", "set", "data", "part", "shard", "of"}


def _words(name: str) -> list[str]:
    """Return a name's words, with `holdout` for `hold-out` and `test` for `testset`."""
    joined = re.sub(r"\b(hold|held)[-_ ]out", r"\1out", name.casefold())
    return [re.sub(r"(?<=...)set$", "", word) for word in _WORD.findall(joined)]


def splits_named_in(name: str) -> set[str]:
    """Return the usual names of the splits that any word of a name means."""
    return {_SPLIT_OF_WORD[word] for word in _words(name) if word in _SPLIT_OF_WORD}


def usual_name(value: str) -> str:
    """Return `validation` for `Dev`, and a name that is no usual one as it is."""
    return _SPLIT_OF_WORD.get(value.strip().casefold(), value.strip())


def is_usual(value: str) -> bool:
    """Return whether a value is a usual word for a split, such as `train` or `Dev`."""
    return value.strip().casefold() in _SPLIT_OF_WORD


def held_out_splits(splits: Collection[str]) -> set[str]:
    """Return the splits that are not to be trained on.

    If some split's name says `train`, those are all the others. Otherwise they are the splits with
    names such as `test` and `validation`.
    """
    by_name = {split for split in splits if splits_named_in(split) - {TRAIN}}
    trained = {split for split in splits if _SAYS_TRAIN.search(split.casefold())} - by_name
    return set(splits) - trained if trained else by_name


def in_usual_order(splits: Collection[str]) -> list[str]:
    """Sort splits: training first, then validation, then test, then the others by name."""

    def rank(split: str) -> int:
        for position, prefix in enumerate(_USUAL_ORDER):
            if split.startswith(prefix):
                return position
        return len(_USUAL_ORDER)

    return sorted(splits, key=lambda split: (rank(split), split))


def _splits_of_path(path: str) -> set[str]:
    """Return the split that a relative path says: none, one, or several if that is unclear."""
    *folders, file = path.split("/")
    names = [*folders, _EXTENSIONS.sub("", file)]
    # A name that says nothing else is surer than a word among others, as in `blood test.txt`.
    for name in reversed(names):
        words = [word for word in _words(name) if word not in _FILLERS]
        if len(words) == 1 and words[0] in _SPLIT_OF_WORD:
            return splits_named_in(name)
    mentions = [splits for splits in map(splits_named_in, names) if splits]
    for splits in mentions:
        if len(splits) == 1:
            return splits
    return mentions[0] if mentions else set()


def _splits_of_shards(paths: list[str]) -> list[str] | None:
    """Return each file's split if all are named as the Hub's `train_sft-00000-of-00003` is."""
    matches = [_SHARD.match(path.rpartition("/")[2]) for path in paths]
    names = [match[1] for match in matches if match]
    is_hub_style = any(name.startswith(tuple(_SPLIT_OF_WORD)) for name in names)
    return names if len(names) == len(paths) and is_hub_style else None


def splits_of_paths(paths: list[str], folder: str) -> list[str]:
    """Return each file's split, from its path within `folder`, as `datasets` would.

    `datasets` leaves out a file that says no split where others do. That is never done here.
    """
    if names := _splits_of_shards(paths):
        return names
    candidates = list(map(_splits_of_path, paths))
    if set().union(*candidates) <= {TRAIN}:
        return [TRAIN] * len(paths)
    has_train = {TRAIN} in candidates
    for path, splits in zip(paths, candidates, strict=True):
        if len(splits) > 1 or (has_train and not splits):
            raise InputError(
                f"The names in {folder} say which split each file is for, but that of {path} does "
                "not. Name each split's files, as in --data train=PATH test=PATH, or train on "
                f"all of them with --data train={folder}"
            )
    return [min(splits, default=TRAIN) for splits in candidates]
