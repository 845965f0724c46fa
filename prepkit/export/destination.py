"""Where an export goes: a folder, or a bucket by way of temporary files."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from prepkit.errors import InputError
from prepkit.sources.storage import remote
from prepkit.store.commit import require_writable


@dataclass(frozen=True)
class Destination:
    path: Path  # what the writers take for the user's --to
    bucket: str | None = None  # the URL of that path's parent

    def name_of(self, path: Path) -> str:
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

    def finish(self, path: Path) -> tuple[str, int]:
        """The name and size of a file that has been written."""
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
