"""A user's retrieval set in BEIR's layout: which files are its queries, corpus and judgments."""

import logging
import re
from os.path import commonprefix

from msgspec.structs import replace

from prepkit.errors import InputError, counted
from prepkit.job.options import DatasetOptions, given_options
from prepkit.sources.formats.beir import BEIR, CORPUS, QUERIES, SCORED_BEIR, count_irrelevant
from prepkit.sources.pieces import read_file
from prepkit.sources.records import File, Files
from prepkit.sources.storage.files import starts_with

log = logging.getLogger("prepkit")

_QRELS = "qrels"
_ROLE = re.compile(rf"(?<![a-z])({_QRELS}|{QUERIES}|{CORPUS})(?![a-z])")


def _role_of(path: str) -> str | None:
    """Return what a file is, by its name, or else by its folder's name, as in qrels/test.tsv."""
    *_, folder, name = f"/{path}".casefold().split("/")
    if roles := _ROLE.findall(name):
        return _QRELS if _QRELS in roles else str(roles[-1])
    return folder if _ROLE.fullmatch(folder) else None


class RetrievalSet:
    """The queries, corpus and judgments among the files of a dataset, if it has judgments."""

    def __init__(self, files_by_name: dict[str, File], data: DatasetOptions) -> None:
        """`files_by_name` has the paths as the user's folder shows them, before any link."""
        self._form = SCORED_BEIR if given_options(data).get("label_column") else BEIR
        self._names = {file.path: name for name, file in files_by_name.items()}
        by_role: dict[str | None, list[File]] = {_QRELS: [], QUERIES: [], CORPUS: [], None: []}
        if data.recipe == "embed":
            for name, file in files_by_name.items():
                by_role[_role_of(name)].append(file)
        self._qrels = [file for file in by_role[_QRELS] if file.format in ("tsv", "csv", "json")]
        self._texts = {role: by_role[role] for role in (QUERIES, CORPUS)}
        missing = [role for role, files in self._texts.items() if not files]
        if self._qrels and missing:
            if len(missing) == 1 or starts_with(self._qrels[0], b"query-id"):
                raise InputError(
                    f"{self._qrels[0].path} holds only the ids of queries and passages. Give "
                    f"--data their texts too, in {' and '.join(f'{m}.jsonl' for m in missing)}."
                )
            self._qrels = []

    def holds_texts(self, file: File) -> bool:
        """Return whether a file is read only through the judgments, and so is in no split."""
        return bool(self._qrels) and any(file in files for files in self._texts.values())

    def _nearest(self, role: str, qrels: File) -> list[File]:
        """Return the files of a role that lie closest to some judgments, among several sets."""

        def shared_folders(file: File) -> int:
            folders = [self._names[member.path].split("/")[:-1] for member in (file, qrels)]
            return len(commonprefix(folders))  # noqa: RUF071

        closest = max(map(shared_folders, self._texts[role]))
        return [replace(f, tag=role) for f in self._texts[role] if shared_folders(f) == closest]

    def joined(self, file: File) -> File:
        """Return a file of judgments with its queries and corpus, and any other file as it is."""
        if file not in self._qrels:
            return file
        companions = self._nearest(QUERIES, file) + self._nearest(CORPUS, file)
        return replace(file, form=self._form).joined_by(companions)


def announce_irrelevant(splits: Files) -> None:
    """Say how many judgments give no pair, and why."""
    for file in (file for files in splits.values() for file in files if file.form == BEIR):
        if count := count_irrelevant(file, read_file):
            log.warning(
                "%s: %s a score of 0 or less. Those are not positives, so they give no row and "
                "are counted as empty. To store every pair with its score, give --label-column "
                "score.",
                file.path,
                counted(count, "judgment has", "judgments have"),
            )
