"""Where an export goes: a folder, or a bucket by way of temporary files."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from prepkit.errors import InputError
from prepkit.sources.storage import remote
from prepkit.store.commit import new_file, require_writable


def synthetic_mark(path: Path) -> Path:
    """Return the path of the file that says that an exported one holds made-up rows."""
    return Path(f"{path}.SYNTHETIC")


@dataclass(frozen=True)
class Destination:
    """The user's --to. Files are written to local paths, and `finish` uploads them if need be."""

    path: Path  # what the writers take for the user's --to
    bucket: str | None = None  # the URL of that path's parent

    def name_of(self, path: Path) -> str:
        """Return a local path as the user knows it, which in a bucket is its URL."""
        return f"{self.bucket}/{path.relative_to(self.path.parent)}" if self.bucket else str(path)

    def full_name_of(self, path: Path) -> str:
        """Return a name that holds in any working folder."""
        return self.name_of(path if self.bucket else path.absolute())

    def files_in(self, folder: Path) -> list[Path]:
        if not self.bucket:
            return list(folder.iterdir()) if folder.is_dir() else []
        prefix = self.bucket if folder == self.path.parent else self.name_of(folder)
        return [folder / name for name in remote.names_in(prefix)]

    def remove(self, path: Path) -> None:
        if self.bucket:
            remote.remove(self.name_of(path))
        else:
            path.unlink(missing_ok=True)

    def holds(self, path: Path) -> bool:
        return remote.exists(self.name_of(path)) if self.bucket else path.exists()

    def require_free(self, path: Path, *, overwrite: bool) -> None:
        name = self.name_of(path)
        if not overwrite and self.holds(path):
            raise InputError(f"{name} is already there. Add --overwrite, or choose another --to.")
        require_writable(path.parent)

    def stale_file_error(self, path: Path) -> InputError:
        return InputError(
            f"{self.name_of(path)} belongs to an export with other shards, and would pass for "
            "part of this one. Add --overwrite to replace it, or choose another --to."
        )

    @contextmanager
    def marking(self, path: Path, *, is_synthetic: bool) -> Iterator[None]:
        """Around the writing of a file: mark it as synthetic first, or remove an old mark after."""
        mark = synthetic_mark(path)
        if is_synthetic:
            mark.write_text(f"{path.name} holds made-up rows, not real data.\n", "utf-8")
            self.finish(mark)
        yield
        if not is_synthetic:
            mark.unlink(missing_ok=True)

    def write_text(self, path: Path, text: str) -> tuple[str, int]:
        """Write a whole text file, and return its name and size."""
        with new_file(path) as draft:
            draft.write_text(text, "utf-8")
        return self.finish(path)

    def finish(self, path: Path) -> tuple[str, int]:
        """Upload a written file if it is for a bucket, and return its name and size."""
        size = path.stat().st_size
        if self.bucket:
            remote.upload(path, self.name_of(path))
            path.unlink()
        return self.name_of(path), size


@contextmanager
def destination(to: str) -> Iterator[Destination]:
    if "://" not in to:
        yield Destination(Path(to))
        return
    if not to.startswith(("s3://", "gs://", "gcs://")):
        raise InputError("--to takes a folder, or an s3:// or gs:// URL.")
    parent, _, name = remote.public_url(to).rstrip("/").rpartition("/")
    with tempfile.TemporaryDirectory(prefix="prepkit-") as local:
        yield Destination(Path(local, name), parent)
