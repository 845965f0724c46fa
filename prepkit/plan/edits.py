"""Finding the edits that a part's name does not show.

Those are edits to a file that kept its size and modification time, and to the files that a rewrite
has read. A part's receipt is the evidence. An edited slice gets a *salt*, which enters its key, and
so it gets new parts.
"""

import logging
import tempfile
from pathlib import Path

from msgspec import Struct

from prepkit.plan.slice_keys import NO_SALTS, Salts
from prepkit.sources.read import content_hash
from prepkit.sources.records import SizedSlice, Slice
from prepkit.steps.opened_files import Versions, version_of
from prepkit.store.commit import read_json, write_json
from prepkit.store.digest import digest
from prepkit.store.parts import Receipt
from prepkit.store.paths import SaveDir
from prepkit.store.waiting import still_working

log = logging.getLogger("prepkit")

# After a chmod or a restore, every file's change time has moved. Planning hashes up to this many
# bytes to see if they were edited, and leaves the rest to the jobs.
MAX_HASHED_HERE = 1 << 30


class _EditRecord(Struct):
    """What earlier commands have found out about edits, as the save folder stores it."""

    salts: dict[str, str] = {}  # by a hash of the slice, or of the slice and its rewrites
    # For a slice whose change time has moved and that was not hashed: its salt before that.
    unverified: dict[str, str] = {}
    # By a hash of a slice and its content: the change times at which it still had that content.
    confirmed: dict[str, list[int]] = {}


class EditDetector:
    """Compares inputs with the receipts of their parts, and gives edited slices new salts.

    Use it in a `with` block. With `verifies_all`, it hashes every input, whatever its times say.
    """

    def __init__(self, save_dir: SaveDir, *, verifies_all: bool) -> None:
        self._path = save_dir.edits
        self._record = read_json(self._path, _EditRecord) or _EditRecord()
        self._verifies_all = verifies_all
        self._content_hashes: dict[str, str] = {}
        self._file_versions: dict[str, str] = {}
        self._hashed_bytes = 0
        self._announced = set[str]()
        self._newly_salted = set[str]()  # in this round of planning
        self._is_unsaved = False

    def __enter__(self) -> "EditDetector":
        self._scratch = tempfile.TemporaryDirectory(prefix="prepkit-")
        # Files are cut afresh, as a cut in the save folder may be older than the edit.
        self._cuts = Path(self._scratch.name)
        return self

    def __exit__(self, *_: object) -> None:
        self._scratch.cleanup()

    @property
    def has_new_salts(self) -> bool:
        """Whether what has been planned in this round must be planned again."""
        return bool(self._newly_salted)

    def start_round(self) -> None:
        self._newly_salted.clear()

    def salts(self, slice_: Slice, rewrites: list[str]) -> Salts:
        """Return a slice's salts. `rewrites` are the keys of the rewrites that it goes through."""
        salts = self._record.salts
        if not salts:
            return NO_SALTS
        identity = slice_.identity()
        return Salts(
            source=salts.get(digest(identity), ""),
            rewrites=salts.get(digest(identity, rewrites), "") if rewrites else "",
        )

    def unverified_salts(self, slice_: Slice) -> Salts | None:
        """Return the salts of an earlier part that a job may keep, if the content is the same."""
        if not self._record.unverified:
            return None
        earlier_salt = self._record.unverified.get(digest(slice_.identity()))
        if earlier_salt is None:
            return None
        return Salts(source=earlier_salt, rewrites="")

    def _change_salt(self, key: str, evidence: object) -> None:
        """Derive a new salt from the last one and from what showed the edit."""
        if key in self._newly_salted:  # another output's part has shown the same edit
            return
        self._newly_salted.add(key)
        self._record.salts[key] = digest(self._record.salts.get(key), evidence)[:16]
        self._record.unverified.pop(key, None)
        self._is_unsaved = True

    def _announce_once(self, message: str) -> None:
        if message not in self._announced:
            self._announced.add(message)
            log.info("%s", message)

    def _content_hash(self, slice_: Slice, columns: list[str] | None) -> str:
        key = digest(slice_.identity(), columns)
        if key not in self._content_hashes:
            with still_working("checking the inputs for edits"):
                self._content_hashes[key] = content_hash(slice_, columns, self._cuts)
        return self._content_hashes[key]

    def _may_hash_here(self, sized: SizedSlice, columns: list[str] | None) -> bool:
        """Count a slice against MAX_HASHED_HERE, and return whether it is within that."""
        if digest(sized.slice.identity(), columns) in self._content_hashes:
            return True
        self._hashed_bytes += sized.weight
        return self._hashed_bytes <= MAX_HASHED_HERE

    def _check_input(self, sized: SizedSlice, columns: list[str] | None, receipt: Receipt) -> None:
        """Give a slice a new salt if its files no longer hold what its part was built from."""
        slice_ = sized.slice
        change_times = slice_.change_times()
        is_untouched = receipt.change_times == change_times
        if not slice_.pieces or (is_untouched and not self._verifies_all):
            return
        key = digest(slice_.identity())
        if key in self._newly_salted:
            return
        content_key = digest(key, receipt.input_sha256)
        if not self._verifies_all:
            if self._record.confirmed.get(content_key) == change_times:
                return
            if not self._may_hash_here(sized, columns):
                earlier_salt = self._record.salts.get(key, "")
                self._change_salt(key, change_times)
                self._record.unverified[key] = earlier_salt
                self._announce_once("Inputs may have been edited. The jobs keep what is unchanged.")
                return
        current_hash = self._content_hash(slice_, columns)
        if current_hash != receipt.input_sha256:
            path = slice_.pieces[0].file.path
            self._announce_once(f"{path} was edited, with the same size and time.")
            self._change_salt(key, current_hash)
        elif not is_untouched:
            self._record.confirmed[content_key] = change_times
            self._is_unsaved = True

    def check_opened_files(self, slice_: Slice, rewrites: list[str], opened: Versions) -> None:
        """Give a slice a new salt if a file that its rewrites opened has changed since."""
        edited = {}
        for path, version_then in opened.items():
            if path not in self._file_versions:
                self._file_versions[path] = version_of(path)
            if self._file_versions[path] != version_then:
                edited[path] = self._file_versions[path]
        if edited:
            self._announce_once(f"{min(edited)}, which your function reads, has changed.")
            self._change_salt(digest(slice_.identity(), rewrites), edited)

    def check_part(
        self, receipt: Receipt, sized: SizedSlice, columns: list[str] | None, rewrites: list[str]
    ) -> None:
        """Give a slice new salts if its part was built before an edit.

        `columns` are those that were read of the slice, or None for all of them.
        """
        self._check_input(sized, columns, receipt)
        self.check_opened_files(sized.slice, rewrites, receipt.opened_files)

    def save(self) -> None:
        if self._is_unsaved:
            write_json(self._path, self._record, indent=-1)
