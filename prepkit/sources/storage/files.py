"""From what a user typed to pinned files: paths, globs, folders and URLs."""

import glob
import json
import os
import re
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple, get_args

from msgspec.structs import replace

from prepkit.errors import InputError, suggest
from prepkit.sources.formats.warc import WARC_START
from prepkit.sources.records import File, Format
from prepkit.sources.storage import remote
from prepkit.sources.storage.streams import local_path, open_bytes
from prepkit.store.paths import PART_NAME, SaveDir

FORMATS: dict[str, Format] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
    ".text": "text",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".warc": "warc",
    ".wet": "wet",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".tmx": "tmx",
    ".xlf": "xliff",
    ".xliff": "xliff",
    ".sdlxliff": "xliff",
}
# In a folder, such a file is often a description of the data, or another copy of it.
_OFFICE_FORMATS = ("xlsx", "tmx", "xliff")
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?", re.I)
_SHARD_NUMBER = re.compile(r"[.-]\d+(-of-\d+)?$")  # as in b.jsonl.1 and a.csv-00001-of-00008
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"([^"\\\n]|\\.)*"\s*:')


# The format of every file, or a function that knows the formats of further extensions.
FormatChoice = Format | Callable[[str], Format | None] | None


def html_suffix(suffix: str) -> Format | None:
    return "html" if suffix.lower() in (".html", ".htm", ".xhtml") else None


def conll_suffix(suffix: str) -> Format | None:
    """Only a recipe that takes CoNLL asks this, so others do not trip over such files."""
    return "conll" if suffix.lower() in (".conll", ".conllu", ".iob", ".iob2", ".bio") else None


def _format_and_compression(
    path: str, format_choice: FormatChoice
) -> tuple[Format | None, str | None]:
    """Return the format and the compression that a file's name says."""
    name = path.partition("#")[0] if path.startswith("http") else path
    stem, suffix = os.path.splitext(_SHARD_NUMBER.sub("", name))  # noqa: PTH122
    compression = COMPRESSIONS.get(suffix.lower())
    if compression:
        suffix = PurePosixPath(stem).suffix
    if isinstance(format_choice, str):
        return format_choice, compression
    if suffix.lower() in FORMATS or format_choice is None:
        return FORMATS.get(suffix.lower()), compression
    return format_choice(suffix), compression


def starts_with(file: File, prefix: bytes) -> bool:
    """Return whether a file that this machine has starts with some bytes."""
    if not local_path(file):
        return False
    with open_bytes(file) as stream:
        return stream.read(len(prefix)) == prefix


def holds_json(file: File) -> bool:
    """Return whether a local file starts as JSON records do."""
    if file.is_remote:
        return False
    with open_bytes(file) as stream:
        return bool(_JSON_START.match(stream.read(4096)))


def _unknown_format(path: str, name: str) -> InputError:
    """Return the error for a file whose format is not known, with the remedy for its kind."""
    if _format_and_compression(name, html_suffix)[0]:
        return InputError(
            f"{path} is a web page. To take its main text, give --extract resiliparse."
        )
    if name.lower().endswith((".zip", ".tar", ".tgz", ".tar.gz")):
        return InputError(f"{path} is an archive. Unpack it, and give the folder to --data.")
    if name.lower().endswith((".xls", ".xlsb", ".ods", ".numbers")):
        return InputError(
            f"{path} is a kind of spreadsheet that is not read. Save it as .xlsx or CSV."
        )
    return InputError(
        f"Cannot tell the format of {path} from its name. Give --input-format "
        f"({', '.join(get_args(Format))})."
    )


def pin(path: str, version: tuple[int, str], format_choice: FormatChoice, name: str = "") -> File:
    """Describe a file for a plan. `version` is its size and stamp.

    Its format comes from `name` or else from its path, and failing those from its first bytes.
    """
    if not path.isascii() and re.search("[\udc80-\udcff]", path):
        is_utf8_locale = sys.getfilesystemencoding() == "utf-8"
        remedy = "Rename it" if is_utf8_locale else "Rename it, or set PYTHONUTF8=1"
        raise InputError(f"The name of {path} is not UTF-8, so no plan can hold it. {remedy}.")
    file_format, compression = _format_and_compression(name or path, format_choice)
    as_text = File(path, *version, "text", compression)
    if file_format is None and holds_json(as_text):
        file_format = "json"
    is_unsure = file_format is None or (
        file_format == "text" and not isinstance(format_choice, str)
    )
    if is_unsure and starts_with(as_text, WARC_START):
        file_format = "warc"
    if file_format is None:
        raise _unknown_format(path, name or path)
    if compression and file_format in ("parquet", "arrow", "xlsx"):
        raise InputError(
            f"{path}: a {file_format} file cannot be read inside {compression}. Unpack it."
        )
    return File(path, *version, file_format, compression)


def _regular_status(path: str) -> os.stat_result:
    status = Path(path).stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is not a regular file, so jobs could not read it. Save it first.")
    return status


def local_version(path: str) -> tuple[int, str]:
    """Return the size and the stamp that a local file has now."""
    status = _regular_status(path)
    return status.st_size, str(status.st_mtime_ns)


def pin_local(path: Path, format_choice: FormatChoice = None) -> File:
    """Describe a local file for a plan, by the path that its links lead to."""
    status = _regular_status(str(path))
    version = status.st_size, str(status.st_mtime_ns)
    # The name that was given tells the format: a Hub cache links it to a bare hash.
    file = pin(str(path.resolve()), version, format_choice, name=path.name)
    return replace(file, change_time=status.st_ctime_ns)


def names_hub_dataset(place: str, folder: Path = Path()) -> bool:
    """Return whether a place is ORG/NAME[:CONFIG], and no path that starts in a folder."""
    match = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(:[\w.-]+)?", place)
    is_file = re.search(r"\.(jsonl?|[ct]sv|txt|parquet|arrow|gz|zst|bz2|xz)$", place, re.IGNORECASE)
    return bool(match and not is_file and not (folder / match[1]).exists())


def split_paths_and_names(entries: list[str] | None) -> list[str]:
    """Split A,B into names, paths and URLs. A comma inside a URL is part of it."""
    places = []
    for entry in entries or []:
        pieces = list[str]()
        for piece in entry.split(","):
            if pieces and "://" in pieces[-1] and "://" not in piece:
                pieces[-1] += f",{piece}"
            else:
                pieces.append(piece)
        places += [piece.strip() for piece in pieces if piece.strip()]
    return list(dict.fromkeys(places))


def natural_sort_key(path: str) -> list[str | int]:
    """Return a sorting key that puts part-2 before part-10."""
    runs = re.split(r"([0-9]+)", path)  # every second one is a number
    return [int(run) if index % 2 else run for index, run in enumerate(runs)]


class Listing(NamedTuple):
    """What a path, glob, folder or URL names."""

    files: dict[str, File]  # by their paths from `root`, which may say their splits
    root: str
    left_out: list[str]  # the files there that are not data


def _is_unnamed_json(name: str) -> bool:
    """Return whether a local file with no extension, such as Spark's part-00002, holds JSON."""
    path = Path(name)
    compression = COMPRESSIONS.get(path.suffix.lower())
    has_extension = PurePosixPath(path.stem if compression else path.name).suffix
    if "://" in name or has_extension or not path.is_file():
        return False
    with suppress(InputError):
        return holds_json(File(name, *local_version(name), "json", compression))
    return False


def _is_hidden(name: str) -> bool:
    """Return whether a file or folder is a program's own, as Excel's lock `~$a.xlsx` is."""
    return name.startswith((".", "~$")) or name in ("_SUCCESS", "__MACOSX")


def _data_if_alone(names: list[str], format_choice: FormatChoice) -> set[str]:
    """Return those of a folder's data files that give way to the others, which are surer."""
    if isinstance(format_choice, str):
        return set()
    usual_formats = {name: _format_and_compression(name, None)[0] for name in names}
    office_files = {name for name in names if usual_formats[name] in _OFFICE_FORMATS}
    # Beside JSON or a table, `model.pt` is not Portuguese.
    by_language = {
        n
        for n in names
        if not usual_formats[n] and _format_and_compression(n, format_choice)[0] == "text"
    }
    surer = set(names) - office_files - by_language
    if any(usual_formats[name] != "text" for name in surer):
        return office_files | by_language
    return office_files if surer or by_language else set()


def _data_among(
    names: list[str], root: str, format_choice: FormatChoice
) -> tuple[list[str], list[str]]:
    """Return the data files of a folder, in order, and the others that are not hidden."""
    data = []
    others = []
    for name in names:
        steps = name.removeprefix(root).split("/")
        if any(map(_is_hidden, steps)):
            continue
        has_format = _format_and_compression(name, format_choice)[0] or _is_unnamed_json(name)
        if has_format and not _NOT_DATA.fullmatch(steps[-1]):
            data.append(name)
        else:
            others.append(name)
    giving_way = _data_if_alone(data, format_choice)
    data = [name for name in data if name not in giving_way]
    return sorted(data, key=natural_sort_key), sorted(
        [*others, *sorted(giving_way)], key=natural_sort_key
    )


@lru_cache(maxsize=256)
def _is_output(folder: Path) -> bool:
    """Return whether prepkit has put parts in a folder."""
    is_saved = any(SaveDir(root).private.is_dir() for root in folder.parents[:2])
    return is_saved and any(PART_NAME.fullmatch(part.name) for part in folder.glob("*/*"))


def _walk(folder: Path) -> list[str]:
    """Return all the files below a folder, apart from those in hidden folders and in outputs."""

    def refuse(error: OSError) -> None:
        raise error

    paths = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [n for n in folders if not (n.startswith(".") or _is_output(Path(parent, n)))]
        paths += [f"{parent}/{name}" for name in names]
    return paths


def saved_dataset(folder: Path) -> dict[str, list[Path]] | None:
    """Return the Arrow files, by split, of a folder from `save_to_disk`; None for another folder.

    A lone Dataset has the split "".
    """

    def arrow_files(split: Path) -> list[Path]:
        # Not a glob: `.map` leaves cache files beside them.
        state = json.loads((split / "state.json").read_bytes())
        return [split / entry["filename"] for entry in state["_data_files"]]

    if (folder / "dataset_dict.json").is_file():
        splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
        return {split: arrow_files(folder / split) for split in splits}
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return {"": arrow_files(folder)}
    return None


def _glob(pattern: str) -> tuple[str, list[str]]:
    """Return the folder that a pattern starts from, and its matches.

    Brackets in the folders that exist are mere letters.
    """
    root = next(folder for folder in Path(pattern).parents if folder.is_dir())
    matches = glob.glob(str(Path(pattern).relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return str(root), sorted((str(root / match) for match in matches), key=natural_sort_key)


def _is_in_output(path: Path, root: Path) -> bool:
    """Return whether a path, or a folder between it and `root`, is an output."""
    below_root = takewhile(lambda folder: folder != root, (path, *path.parents))
    return any(map(_is_output, below_root))


def _matched_files(matches: list[str], root: str, *, is_recursive: bool) -> list[str]:
    """Return the files that a pattern matched, and those in the folders that it matched."""
    files = []
    for match in matches:
        path = Path(match)
        if path.is_dir():
            # A pattern with ** has matched the folder's files too.
            if not is_recursive and not _is_in_output(path, Path(root)):
                files += _walk(path)
        elif not (is_recursive and _is_in_output(path, Path(root))):
            files.append(match)
    return files


def _find_local(pattern: str, format_choice: FormatChoice) -> Listing:
    path = Path(pattern)
    _is_output.cache_clear()
    if path.is_dir():
        root = pattern
        names, others = _data_among(_walk(path), pattern, format_choice)
    elif path.exists():
        root = str(path.parent)
        names = [pattern]
        others = []
    else:
        root, matches = _glob(pattern)
        if not matches:
            neighbours = sorted(file.name for file in path.parent.glob("[!.]*"))
            raise InputError(f"No file matches {pattern}. {suggest(path.name, neighbours)}")
        matched = _matched_files(matches, root, is_recursive="**" in pattern)
        names, others = _data_among(matched, root, format_choice)
    files = {
        name.removeprefix(root).lstrip("/"): pin_local(Path(name), format_choice) for name in names
    }
    return Listing(files, root, others)


def _find_remote(pattern: str, format_choice: FormatChoice) -> Listing:
    versions = remote.find(pattern)
    if pattern in versions:
        root = pattern.rpartition("/")[0]
        names = [pattern]
        others: list[str] = []
    else:
        root = re.sub(r"/[^/]*[*?\[].*", "", pattern).rstrip("/")  # above the first wildcard
        names, others = _data_among(list(versions), pattern, format_choice)
    files = {n.removeprefix(root).lstrip("/"): pin(n, versions[n], format_choice) for n in names}
    return Listing(files, root, others)


def normalise(pattern: str) -> str:
    """Return a path or URL as plans and manifests may hold it."""
    if "://" in pattern:
        return remote.public_url(pattern)
    return os.path.abspath(Path(pattern).expanduser())  # noqa: PTH100


def find_files(pattern: str, format_choice: FormatChoice) -> Listing:
    """List the files that a normalised path, glob, folder or URL names."""
    listing = (
        _find_remote(pattern, format_choice)
        if "://" in pattern
        else _find_local(pattern, format_choice)
    )
    if not listing.files:
        has_pages = any(
            _format_and_compression(name, html_suffix)[0] == "html" for name in listing.left_out
        )
        remedy = " For the text of its web pages, give --extract resiliparse." if has_pages else ""
        raise InputError(f"{pattern} holds no data file ({', '.join(FORMATS)}).{remedy}")
    return listing
