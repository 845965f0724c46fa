"""From what a user typed to pinned files: paths, globs, folders and URLs."""

import glob
import json
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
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


def _kind(path: str, chosen: FormatChoice) -> tuple[Format | None, str | None]:
    """Return the format and the compression that a file's name says."""
    name = path.partition("#")[0] if path.startswith("http") else path
    stem, suffix = os.path.splitext(_SHARD_NUMBER.sub("", name))  # noqa: PTH122
    compression = COMPRESSIONS.get(suffix.lower())
    if compression:
        suffix = PurePosixPath(stem).suffix
    if isinstance(chosen, str):
        return chosen, compression
    if suffix.lower() in FORMATS or chosen is None:
        return FORMATS.get(suffix.lower()), compression
    return chosen(suffix), compression


def starts_with(file: File, prefix: bytes) -> bool:
    """Return whether a file that this machine has starts so."""
    if not local_path(file):
        return False
    with open_bytes(file) as stream:
        return stream.read(len(prefix)) == prefix


def holds_json(file: File) -> bool:
    """Whether a local file starts as JSON records do."""
    if file.is_remote:
        return False
    with open_bytes(file) as stream:
        return bool(_JSON_START.match(stream.read(4096)))


def pin(path: str, version: tuple[int, str], chosen: FormatChoice, named: str = "") -> File:
    kind, compression = _kind(named or path, chosen)
    if not path.isascii() and re.search("[\udc80-\udcff]", path):
        is_utf8_locale = sys.getfilesystemencoding() == "utf-8"
        remedy = "Rename it" if is_utf8_locale else "Rename it, or set PYTHONUTF8=1"
        raise InputError(f"The name of {path} is not UTF-8, so no plan can hold it. {remedy}.")
    if kind is None and holds_json(File(path, *version, "json", compression)):
        kind = "json"
    is_unsure = kind is None or (kind == "text" and not isinstance(chosen, str))
    if is_unsure and starts_with(File(path, *version, "text", compression), WARC_START):
        kind = "warc"
    if kind is None and _kind(named or path, html_suffix)[0]:
        raise InputError(
            f"{path} is a web page. To take its main text, give --extract resiliparse."
        )
    if kind is None and (named or path).lower().endswith((".zip", ".tar", ".tgz", ".tar.gz")):
        raise InputError(f"{path} is an archive. Unpack it, and give the folder to --data.")
    if kind is None and (named or path).lower().endswith((".xls", ".xlsb", ".ods", ".numbers")):
        raise InputError(
            f"{path} is a kind of spreadsheet that is not read. Save it as .xlsx or CSV."
        )
    if kind is None:
        raise InputError(
            f"Cannot tell the format of {path} from its name. Give --input-format "
            f"({', '.join(get_args(Format))})."
        )
    if compression and kind in ("parquet", "arrow", "xlsx"):
        raise InputError(f"{path}: a {kind} file cannot be read inside {compression}. Unpack it.")
    return File(path, *version, kind, compression)


def _regular_status(path: str) -> os.stat_result:
    status = Path(path).stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is not a regular file, so jobs could not read it. Save it first.")
    return status


def local_version(path: str) -> tuple[int, str]:
    status = _regular_status(path)
    return status.st_size, str(status.st_mtime_ns)


def pin_local(path: Path, chosen: FormatChoice = None) -> File:
    status = _regular_status(str(path))
    version = status.st_size, str(status.st_mtime_ns)
    # The name that was given tells the format: a Hub cache links it to a bare hash.
    file = pin(str(path.resolve()), version, chosen, named=path.name)
    return replace(file, change_time=status.st_ctime_ns)


def names_hub_dataset(place: str, folder: Path = Path()) -> bool:
    """Return whether a place is ORG/NAME[:CONFIG], and no path that starts in a folder."""
    match = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(:[\w.-]+)?", place)
    is_file = re.search(r"\.(jsonl?|[ct]sv|txt|parquet|arrow|gz|zst|bz2|xz)$", place, re.IGNORECASE)
    return bool(match and not is_file and not (folder / match[1]).exists())


def split_places(entries: list[str] | None) -> list[str]:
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


def natural(path: str) -> list[str | int]:
    """Orders part-2 before part-10."""
    return [int(run) if at % 2 else run for at, run in enumerate(re.split(r"([0-9]+)", path))]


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


def _is_hidden(step: str) -> bool:
    """Return whether a file or folder is a program's own, as Excel's lock `~$a.xlsx` is."""
    return step.startswith((".", "~$")) or step in ("_SUCCESS", "__MACOSX")


def _data_if_alone(names: list[str], chosen: FormatChoice) -> set[str]:
    """Return those of a folder's data files that give way to the others, which are surer."""
    if isinstance(chosen, str):
        return set()
    usual_formats = {name: _kind(name, None)[0] for name in names}
    office_files = {name for name in names if usual_formats[name] in _OFFICE_FORMATS}
    # Beside JSON or a table, `model.pt` is not Portuguese.
    by_language = {n for n in names if not usual_formats[n] and _kind(n, chosen)[0] == "text"}
    surer = set(names) - office_files - by_language
    if any(usual_formats[name] != "text" for name in surer):
        return office_files | by_language
    return office_files if surer or by_language else set()


def _data_among(names: list[str], root: str, chosen: FormatChoice) -> tuple[list[str], list[str]]:
    """Return the data files of a folder, in order, and the others that are not hidden."""
    visible = [n for n in names if not any(map(_is_hidden, n.removeprefix(root).split("/")))]
    data = {
        name
        for name in visible
        if (_kind(name, chosen)[0] or _is_unnamed_json(name))
        and not _NOT_DATA.fullmatch(name.rpartition("/")[2])
    }
    data -= _data_if_alone(list(data), chosen)
    others = [name for name in visible if name not in data]
    return sorted(dict.fromkeys(name for name in visible if name in data), key=natural), sorted(
        others, key=natural
    )


@lru_cache(maxsize=256)
def _is_output(folder: Path) -> bool:
    """Whether prepkit has put parts there."""
    is_saved = any(SaveDir(root).private.is_dir() for root in folder.parents[:2])
    return is_saved and any(PART_NAME.fullmatch(part.name) for part in folder.glob("*/*"))


def _walk(folder: Path) -> list[str]:
    def refuse(error: OSError) -> None:
        raise error

    found = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [n for n in folders if not (n.startswith(".") or _is_output(Path(parent, n)))]
        found += [f"{parent}/{name}" for name in names]
    return found


def saved_dataset(folder: Path) -> dict[str, list[Path]] | None:
    """The Arrow files, by split, of a folder from `save_to_disk`. The split of a lone one is ""."""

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
    """The folder that a pattern starts from, whose brackets are mere letters, and its matches."""
    fixed = next(folder for folder in Path(pattern).parents if folder.is_dir())
    matches = glob.glob(str(Path(pattern).relative_to(fixed)), root_dir=fixed, recursive=True)  # noqa: PTH207
    return str(fixed), sorted((str(fixed / match) for match in matches), key=natural)


def _find_local(pattern: str, chosen: FormatChoice) -> Listing:
    path = Path(pattern)
    _is_output.cache_clear()
    if path.is_dir():
        fixed = pattern
        names, others = _data_among(_walk(path), pattern, chosen)
    elif path.exists():
        fixed = str(path.parent)
        names, others = [pattern], []
    else:
        fixed, matches = _glob(pattern)
        if not matches:
            beside = sorted(file.name for file in path.parent.glob("[!.]*"))
            raise InputError(f"No file matches {pattern}. {suggest(path.name, beside)}")
        is_recursive = "**" in pattern

        def passed(match: str) -> Iterator[Path]:
            return takewhile(Path(fixed).__ne__, (Path(match), *Path(match).parents))

        inside = [
            _walk(Path(m)) if Path(m).is_dir() else [m]
            for m in matches
            if not (is_recursive and Path(m).is_dir())
            and not any(map(_is_output, passed(m) if is_recursive or Path(m).is_dir() else ()))
        ]
        names, others = _data_among([name for group in inside for name in group], fixed, chosen)
    files = {name.removeprefix(fixed).lstrip("/"): pin_local(Path(name), chosen) for name in names}
    return Listing(files, fixed, others)


def _find_remote(pattern: str, chosen: FormatChoice) -> Listing:
    versions = remote.find(pattern)
    if pattern in versions:
        root = pattern.rpartition("/")[0]
        names, others = [pattern], list[str]()
    else:
        root = re.sub(r"/[^/]*[*?\[].*", "", pattern).rstrip("/")
        names, others = _data_among(list(versions), pattern, chosen)
    files = {n.removeprefix(root).lstrip("/"): pin(n, versions[n], chosen) for n in names}
    return Listing(files, root, others)


def normalise(pattern: str) -> str:
    """A path or URL as plans and manifests may hold it."""
    if "://" in pattern:
        return remote.public_url(pattern)
    return os.path.abspath(Path(pattern).expanduser())  # noqa: PTH100


def find_files(pattern: str, chosen: FormatChoice) -> Listing:
    """List the files that a normalised path, glob, folder or URL names."""
    listing = (_find_remote if "://" in pattern else _find_local)(pattern, chosen)
    if not listing.files:
        has_pages = any(_kind(name, html_suffix)[0] == "html" for name in listing.left_out)
        remedy = " For the text of its web pages, give --extract resiliparse." if has_pages else ""
        raise InputError(f"{pattern} holds no data file ({', '.join(FORMATS)}).{remedy}")
    return listing
