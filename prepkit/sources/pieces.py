"""Which reader takes a piece of a file, and whether that file is still as it was planned."""

from collections.abc import Iterator
from pathlib import Path

from prepkit.errors import DamagedError, InputError
from prepkit.sources.benchmarks.publishers import PUBLISHERS
from prepkit.sources.formats.conll import read_conll
from prepkit.sources.formats.delimited import read_delimited
from prepkit.sources.formats.json_document import is_array, read_json_array, read_json_document
from prepkit.sources.formats.lines import read_json_lines, read_text
from prepkit.sources.formats.tables import read_arrow, read_parquet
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
    """A piece's records. Formats that store columns apart read only `columns`."""
    if piece.file.form:
        return PUBLISHERS[piece.file.form].read(piece)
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
        case "conll":
            return read_conll(piece)
        case "json" if piece.file.records:
            return read_json_document(piece.file)
        case "json":
            whole_array = piece.span is None and is_array(piece.file)
            return read_json_array(piece.file) if whole_array else read_json_lines(piece)


def weight_of(file: File) -> int:
    expansion = file.form and PUBLISHERS[file.form].expansion
    return file.size * expansion if expansion else file.weight


def _version_now(file: File) -> tuple[int, str]:
    if file.form and (version := PUBLISHERS[file.form].version):
        return version(file)
    return remote.stat(file.path) if file.is_remote else local_version(file.path)


def require_unchanged(file: File) -> None:
    if file.hub:  # it is read at its commit
        return
    if file.copy:
        if not has_size(Path(file.copy), file.size):
            raise DamagedError(
                f"The download of {file.path} is lost or cut short. Run the same command again."
            )
        return
    try:
        now = _version_now(file)
    except FileNotFoundError:
        raise InputError(
            f"{file.path} is not there. It was removed after the submission, or is on a disk "
            "that this node does not see."
        ) from None
    if now != (file.size, file.stamp):
        raise InputError(
            f"{file.path} changed after the run was planned. Run the same command again."
        )
