"""Edits that a part's name does not show: to a file that kept its size and modification time, and
to the files that a rewrite has read.

A part's receipt is the evidence. A slice that has been edited gets a salt, and so new parts.
"""

import logging
import tempfile
from pathlib import Path

from msgspec import Struct

from prepkit.sources.read import content_hash
from prepkit.sources.records import SizedSlice, Slice
from prepkit.steps.opened_files import Versions, version_of
from prepkit.store.commit import read_json, write_json
from prepkit.store.digest import digest
from prepkit.store.parts import Receipt
from prepkit.store.paths import SaveDir
from prepkit.store.waiting import still_working

log = logging.getLogger("prepkit")

# After a chmod or a restore, every file's change time has moved. Past this, the jobs hash them.
MAX_HASHED_HERE = 1 << 30

Salts = tuple[str, str]  # for edits to a slice's files, and to those that its rewrites have read


class _Known(Struct):
    salts: dict[str, str] = {}
    # For a slice whose change time has moved and that was not hashed: its salt before that.
    unverified: dict[str, str] = {}
    confirmed: dict[str, list[int]] = {}  # the change times at which a content still held


class Edits:
    def __init__(self, save_dir: SaveDir, *, verifies_all: bool) -> None:
        self._path = save_dir.edits
        self._known = read_json(self._path, _Known) or _Known()
        self._verifies_all = verifies_all
        self._hashes: dict[str, str] = {}
        self._versions: dict[str, str] = {}
        self._hashed_bytes = 0
        self._announced = set[str]()
        self._changed = set[str]()  # in this round of planning
        self._is_unsaved = False

    @property
    def has_new_salts(self) -> bool:
        """Whether what has been planned in this round must be planned again."""
        return bool(self._changed)

    def start_round(self) -> None:
        self._changed.clear()

    def salts(self, slice_: Slice, rewrites: list[str]) -> Salts:
        salts = self._known.salts
        if not salts:
            return "", ""
        identity = slice_.identity()
        of_rewrites = salts.get(digest(identity, rewrites), "") if rewrites else ""
        return salts.get(digest(identity), ""), of_rewrites

    def unverified_salts(self, slice_: Slice) -> Salts | None:
        """Return the salts of an earlier part that a job may keep, if the content is the same."""
        if not self._known.unverified:
            return None
        earlier = self._known.unverified.get(digest(slice_.identity()))
        return None if earlier is None else (earlier, "")

    def _change_salt(self, key: str, evidence: object) -> None:
        if key in self._changed:  # another output's part has shown the same edit
            return
        self._changed.add(key)
        self._known.salts[key] = digest(self._known.salts.get(key), evidence)[:16]
        self._known.unverified.pop(key, None)
        self._is_unsaved = True

    def _announce(self, message: str) -> None:
        if message not in self._announced:
            self._announced.add(message)
            log.info("%s", message)

    def _content_hash(self, slice_: Slice, columns: list[str] | None) -> str:
        key = digest(slice_.identity(), columns)
        if key not in self._hashes:
            with still_working("checking the inputs for edits"):
                self._hashes[key] = content_hash(slice_, columns, self._cuts)
        return self._hashes[key]

    def __enter__(self) -> "Edits":
        self._scratch = tempfile.TemporaryDirectory(prefix="prepkit-")
        self._cuts = Path(self._scratch.name)  # one in the save folder may be older than the edit
        return self

    def __exit__(self, *_: object) -> None:
        self._scratch.cleanup()

    def _notice_input(self, sized: SizedSlice, columns: list[str] | None, receipt: Receipt) -> None:
        slice_, weight = sized
        times = slice_.change_times()
        if not slice_.pieces or (receipt.change_times == times and not self._verifies_all):
            return
        key = digest(slice_.identity())
        if key in self._changed:
            return
        content = digest(key, receipt.input_sha256)
        if not self._verifies_all:
            if self._known.confirmed.get(content) == times:
                return
            if digest(slice_.identity(), columns) not in self._hashes:
                self._hashed_bytes += weight
                if self._hashed_bytes > MAX_HASHED_HERE:
                    earlier = self._known.salts.get(key, "")
                    self._change_salt(key, times)
                    self._known.unverified[key] = earlier
                    self._announce("Inputs may have been edited. The jobs keep what is unchanged.")
                    return
        current = self._content_hash(slice_, columns)
        if current != receipt.input_sha256:
            self._announce(f"{slice_.pieces[0].file.path} was edited, with the same size and time.")
            self._change_salt(key, current)
        elif receipt.change_times != times:
            self._known.confirmed[content] = times
            self._is_unsaved = True

    def notice_opened_files(self, slice_: Slice, rewrites: list[str], opened: Versions) -> None:
        for path in opened.keys() - self._versions.keys():
            self._versions[path] = version_of(path)
        edited = {
            path: self._versions[path] for path in opened if opened[path] != self._versions[path]
        }
        if edited:
            self._announce(f"{min(edited)}, which your function reads, has changed.")
            self._change_salt(digest(slice_.identity(), rewrites), edited)

    def notice_edits(
        self, receipt: Receipt, sized: SizedSlice, columns: list[str] | None, rewrites: list[str]
    ) -> None:
        """Give a slice new salts if its part was built before an edit."""
        self._notice_input(sized, columns, receipt)
        self.notice_opened_files(sized.slice, rewrites, receipt.opened_files)

    def save(self) -> None:
        if self._is_unsaved:
            write_json(self._path, self._known, indent=-1)
