"""Every path that prepkit keeps under a save folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from prepkit.errors import InputError

DEFAULT_SAVE_DIR = "./prepared_benchmark_data"
TEXT_FOLDER = "text"  # in a tokenizer's place, for the outputs that need none
README_MARK = "<!-- prepkit writes this file again with each version. -->"  # at both its ends
PART_NAME = re.compile(r"[0-9a-f]{64}")
EXPORT_SUFFIXES = {"pt": ("pt",), "parquet": ("parquet",), "megatron": ("bin", "idx")}


def folder_name(kind: str, name: str) -> str:
    """Return a user's name for a folder, unless it could leave its parent or hide in it."""
    if not re.fullmatch(r"[^./\\\x00-\x1f\x7f][^/\\\x00-\x1f\x7f]*", name) or len(name) > 100:
        raise InputError(
            f"The {kind} {name!r} cannot name a folder. Use 1 to 100 characters, "
            "with no slash, control character or leading dot."
        )
    return name


def require_local(flag: str, path: str | Path | None) -> None:
    """Refuse a URL, which would be written as a folder named `https:`."""
    if re.match(r"[a-z][a-z0-9+.-]*://|(https?|s3|gs):/", str(path)):
        raise InputError(f"{flag} takes a path on this machine, and no URL.")


def damage_mark(path: Path) -> Path:
    """Return the path of the mark that says a file has the right size and the wrong content."""
    return path.with_name(f".{path.name}.damaged")


@dataclass(frozen=True)
class SaveDir:
    """The outputs, and beside them what prepkit keeps for itself."""

    root: Path
    scratch: Path | None = None  # if set, what planning caches goes there: see scratch.py

    @classmethod
    def at(cls, path: str | Path | None) -> "SaveDir":
        require_local("--save-dir", path)
        return cls(Path(path or DEFAULT_SAVE_DIR).expanduser().resolve())

    def outputs(self) -> list["OutputDir"]:
        """Return the sealed outputs. Those made through `prepkit.compat` have no <model> folder."""
        manifests = [
            *self.root.glob("[!.]*/manifest.json"),
            *self.root.glob("[!.]*/[!.]*/manifest.json"),
        ]
        return [OutputDir(path.parent) for path in sorted(manifests)]

    @property
    def private(self) -> Path:
        return self.root / ".prepkit"

    @property
    def downloads(self) -> Path:
        return (self.scratch or self.private) / "downloads"

    @property
    def tokenizers(self) -> Path:
        return (self.scratch or self.private) / "tokenizers"

    @property
    def models(self) -> Path:
        """The classifiers that steps have fetched from the Hub."""
        return (self.scratch or self.private) / "models"

    @property
    def scans(self) -> Path:
        """What planning has found by reading whole files, such as their labels."""
        return (self.scratch or self.private) / "scans"

    @property
    def cuts(self) -> Path:
        """Copies of files such as gzip files, in blocks that workers can read on their own."""
        return self.private / "cuts"

    @property
    def curation(self) -> Path:
        return self.private / "curation"

    @property
    def slices(self) -> Path:
        """It has a folder for each slice, with all that steps have stored for it."""
        return self.curation / "slices"

    def slice_folder(self, name: str) -> Path:
        return self.slices / name

    @property
    def pinned(self) -> Path:
        """What steps need as they run, such as a benchmark's items."""
        return self.curation / "pinned"

    @property
    def users(self) -> Path:
        """The lists of the cached files that outputs rest on."""
        return self.curation / "users"

    @property
    def planning(self) -> Path:
        """A mark for each command that is planning a run."""
        return self.private / "planning"

    @property
    def edits(self) -> Path:
        """The record of inputs that were edited and kept their size and time."""
        return self.private / "edits.json"

    @property
    def locks(self) -> Path:
        return self.private / "locks"

    @property
    def runs(self) -> Path:
        return self.private / "runs"


@dataclass(frozen=True)
class OutputDir:
    """The folder of one dataset as one tokenizer's ids. Nothing in it points outside it."""

    root: Path

    @property
    def manifest(self) -> Path:
        return self.root / "manifest.json"

    @property
    def retired_manifest(self) -> Path:
        """Where the manifest waits during a switch, so a kill does not forget what was here."""
        return self.root / ".manifest.retired.json"

    @property
    def switching(self) -> Path:
        """The folder that holds the new version during a switch, and after one that was killed."""
        return self.root / ".switching"

    @property
    def readme(self) -> Path:
        return self.root / "README.md"

    @property
    def dataset_dict(self) -> Path:
        return self.root / "dataset_dict.json"

    @property
    def tokenizer(self) -> Path:
        """The tokenizer, if flags have changed it."""
        return self.root / "tokenizer"

    @property
    def rebuild_mark(self) -> Path:
        """What the latest --rebuild put into the parts' names, until the manifest holds it."""
        return self.root / ".rebuild.json"

    @property
    def index(self) -> Path:
        """What makes opening quick, and earlier versions' manifests. The current rows need none."""
        return self.root / ".index"

    def split(self, split: str) -> Path:
        return self.root / split

    def state(self, split: str) -> Path:
        """Return the file from which `datasets` learns a split's parts."""
        return self.root / split / "state.json"

    def info(self, split: str) -> Path:
        """Return the file from which `datasets` learns a split's columns."""
        return self.root / split / "dataset_info.json"

    def export(self, split: str, suffix: str) -> Path:
        return self.root / f"{split}.{suffix}"

    def words(self, tokenizer_digest: str) -> Path:
        """Return the table of which tokens join into words. Each tokenizer has its own."""
        return self.root / f"words-{tokenizer_digest[:16]}.npy"

    def part(self, split: str, name: str) -> "PartDir":
        return PartDir(self.root / split / name)


@dataclass(frozen=True)
class PartDir:
    """The folder of one part: the rows that one slice gave, and the account of them."""

    root: Path

    @property
    def data(self) -> Path:
        return self.root / "data.arrow"

    @property
    def receipt(self) -> Path:
        return self.root / "receipt.json"

    @property
    def origins(self) -> Path:
        """For each row, its record's position in the slice. Absent when row i is record i."""
        return self.root / "origins.npy"

    @property
    def drops(self) -> Path:
        """The records that gave no row, and why. Absent when there are none."""
        return self.root / "dropped.arrow"


def users_cache() -> Path:
    """Return this user's cache folder, which lies outside every save folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "prepkit")
    # Path.expanduser would raise an error for a user who has no home folder.
    return Path(os.path.expanduser(os.environ.get("PREPKIT_CACHE") or default))  # noqa: PTH111
