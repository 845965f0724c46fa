"""Paired text files, such as train.en and train.de, whose lines go together one for one.

A large pair is shared out by the cut stage, which reads its files side by side. So no slice can
hold the lines of one file against the wrong lines of another.
"""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import zip_longest

from prepkit.errors import InputError, counted
from prepkit.sources.formats.languages import translation_fields
from prepkit.sources.formats.lines import read_text
from prepkit.sources.records import File, Origin, Piece, Record
from prepkit.sources.storage.streams import open_bytes

PAIRED_TEXT = "paired_text"  # as a file's form
SIDES = ("source", "target")  # as the tags of files that are not named for languages

_MAX_PRECOUNTED_BYTES = 256 << 20


@lru_cache(maxsize=256)
def _count_lines(file: File) -> int:
    count = 0
    last_block = b"\n"
    with open_bytes(file) as stream:
        for last_block in iter(partial(stream.read, 1 << 22), b""):
            count += last_block.count(b"\n")
    return count if last_block.endswith(b"\n") else count + 1


def _unequal_lengths(files: tuple[File, ...]) -> InputError:
    lengths = [f"{file.path} has {counted(_count_lines(file), 'line')}" for file in files]
    return InputError(
        f"{', and '.join(lengths)}. Paired files must have the same number, as a line that is "
        "missing puts every later text with the wrong one. Align the files again."
    )


def _side_by_side(files: tuple[File, ...]) -> Iterator[tuple[Record, ...]]:
    """Yield the files' lines together. Only blank lines may follow the end of the shortest."""
    for lines in zip_longest(*(read_text(Piece(file), "line") for file in files)):
        if all(lines):
            yield lines
        elif any(line and line.payload != {"text": ""} for line in lines):
            raise _unequal_lengths(files)


def read_paired_text(piece: Piece) -> Iterator[Record]:
    files = piece.file.with_companions()
    # A reader that stops early, as with --limit, would never come to the end of the shorter file.
    is_quickly_counted = piece.file.weight <= _MAX_PRECOUNTED_BYTES
    if is_quickly_counted and len(set(map(_count_lines, files))) > 1:
        for _ in _side_by_side(files):
            pass
    origin = Origin(piece.file.path)
    has_languages = piece.file.tag not in SIDES
    for lines in _side_by_side(files):
        texts: dict[str, str | None] = {}
        for file, line in zip(files, lines, strict=True):
            if not isinstance(line.payload, dict):
                yield Record(f"in {file.path}, {line.payload!s}", origin, line.number)
                break
            texts[file.tag] = line.payload["text"]
        else:
            fields = translation_fields(texts, piece.file.languages) if has_languages else texts
            yield Record(fields, origin, lines[0].number)
