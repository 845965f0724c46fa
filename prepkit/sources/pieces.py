"""Which reader takes a piece of a file, and whether that file is still as it was planned."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from prepkit.errors import DamagedError, InputError
from prepkit.sources.benchmarks.publishers import PUBLISHERS, FileForm
from prepkit.sources.formats.beir import BEIR, SCORED_BEIR, read_beir
from prepkit.sources.formats.conll import read_conll
from prepkit.sources.formats.delimited import read_delimited
from prepkit.sources.formats.excel import read_workbook
from prepkit.sources.formats.json_document import is_array, read_json_array, read_json_document
from prepkit.sources.formats.json_lists import JSON_LISTS, read_json_lists
from prepkit.sources.formats.lines import read_json_lines, read_text
from prepkit.sources.formats.paired_text import PAIRED_TEXT, read_paired_text
from prepkit.sources.formats.tables import read_arrow, read_parquet
from prepkit.sources.formats.translation_xml import read_translation_units
from prepkit.sources.formats.warc import read_html, read_warc
from prepkit.sources.records import (
    File,
    Piece,
    Record,
)
from prepkit.sources.storage import remote
from prepkit.sources.storage.files import local_version
from prepkit.store.digest import has_size


def read_piece(piece: Piece, document: str, columns: list[str] | None) -> Iterator[Record]:
    """Yield a piece's records. Formats that store columns apart read only `columns`."""
    if piece.file.form:
        return FORMS[piece.file.form].read(piece)
    match piece.file.format:
        case "parquet":
            return read_parquet(piece, columns)
        case "arrow":
            return read_arrow(piece, columns)
        case "csv" | "tsv":
            return read_delimited(piece.file)
        case "text":
            return read_text(piece, document)
        case "warc" | "wet":
            return read_warc(piece)
        case "html":
            return read_html(piece.file)
        case "xlsx":
            return read_workbook(piece.file)
        case "tmx" | "xliff":
            return read_translation_units(piece.file)
        case "conll":
            return read_conll(piece)
        case "json" if piece.file.records:
            return read_json_document(piece.file)
        case "json":
            if piece.span is None and is_array(piece.file):
                return read_json_array(piece.file)
            return read_json_lines(piece)


def read_file(file: File) -> Iterator[Record]:
    """Yield all the records of a file, with all their columns."""
    return read_piece(Piece(file), "line", None)


# A judgment of about 20 bytes stands for a query and a passage.
_RETRIEVAL_SET = FileForm(partial(read_beir, read=read_file), expansion=50, is_by_line=False)

FORMS = PUBLISHERS | {
    BEIR: _RETRIEVAL_SET,
    SCORED_BEIR: _RETRIEVAL_SET,
    JSON_LISTS: FileForm(read_json_lists, is_by_line=False),
    PAIRED_TEXT: FileForm(read_paired_text, is_by_line=False),
}


def text_bytes_of(file: File) -> int:
    """Return about how many bytes of text a file's records hold."""
    expansion = FORMS[file.form].expansion if file.form else None
    return file.size * expansion if expansion else file.weight


def _version_now(file: File) -> tuple[int, str]:
    """Return the size and the stamp that a file has now."""
    if file.form and (version_of := FORMS[file.form].version):
        return version_of(file)
    return remote.stat(file.path) if file.is_remote else local_version(file.path)


def require_unchanged(file: File) -> None:
    """Raise InputError if a file is gone, or is not as it was when the plan was made."""
    for companion in file.companions:
        require_unchanged(companion)
    if file.hub:  # it is read at its commit
        return
    if file.copy:
        if not has_size(Path(file.copy), file.size):
            raise DamagedError(
                f"The download of {file.path} is lost or cut short. Run the same command again."
            )
        return
    try:
        version = _version_now(file)
    except FileNotFoundError:
        raise InputError(
            f"{file.path} is not there. It was removed after the submission, or is on a disk "
            "that this node does not see."
        ) from None
    if version != (file.size, file.stamp):
        raise InputError(
            f"{file.path} changed after the run was planned. Run the same command again."
        )
