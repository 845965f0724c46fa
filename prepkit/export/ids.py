"""The export of an output's or a mixture's ids: its shards, their blend and their tokenizer."""

import logging
import re
import shutil
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from prepkit.errors import InputError, SyntheticDataWarning, unknown
from prepkit.export import SUFFIXES, write_shard
from prepkit.export.destination import Destination, synthetic_mark
from prepkit.export.for_trainers import TRAINER_FORMATS
from prepkit.export.token_files import (
    WRITERS,
    TokenShard,
    olmo_config,
    shards_of,
    shuffled_shards_of,
)
from prepkit.loading.opening import open_output
from prepkit.loading.views import View, open_view
from prepkit.store.commit import new_file
from prepkit.store.manifest import Manifest, require_exportable
from prepkit.store.paths import OutputDir

log = logging.getLogger("prepkit")


@dataclass(frozen=True)
class _ShardFiles:
    """The files of one shard in one format."""

    format: str
    shard: TokenShard
    split_stem: Path  # the split's path, less a shard's number and the suffix
    number: int | None  # None if the split is not sharded
    split: str
    weight: float  # its share of the split's blend
    output: OutputDir

    @property
    def stem(self) -> Path:
        if self.number is None:
            return self.split_stem
        return Path(f"{self.split_stem}-{self.number:05d}")

    @property
    def paths(self) -> list[Path]:
        return [Path(f"{self.stem}.{suffix}") for suffix in SUFFIXES[self.format]]


@dataclass(frozen=True)
class IdExport:
    """An export of ids, with the options that `prepkit export` was given."""

    formats: list[str]
    to: Destination
    splits: list[str]
    seq_len: int | None
    shard_tokens: int | None
    overwrite: bool
    seed: int | None = None

    def _is_folder(self, to: Path) -> bool:
        """Return whether a path is a folder to write in, and not the name of a file."""
        return to.is_dir() or not any(to.suffix[1:] in SUFFIXES[name] for name in self.formats)

    def _tokenizer_folder(self, manifest: Manifest) -> Path:
        """Return the folder for a copy of the tokenizer, which a mixture's outputs share."""
        folder = self.to.path if self._is_folder(self.to.path) else self.to.path.parent
        return folder / f"tokenizer-{manifest.tokenizer.digest[:8]}"

    def _shards(self, view: View, format_: str) -> list[TokenShard]:
        if format_ == "nanotron":  # it trains in the order of the files
            shards = shuffled_shards_of(view, self.shard_tokens, self.seed or 0)
        else:
            shards = shards_of(view, self.shard_tokens)
        tokenizer = view.manifest.tokenizer.name
        if view.manifest.tokenizer_files:
            tokenizer = self.to.full_name_of(self._tokenizer_folder(view.manifest))
        return [shard._replace(tokenizer=tokenizer) for shard in shards]

    def _stem(self, to: Path, format_: str, split: str, splits: list[str]) -> Path:
        """Return a split's path, less the suffix."""
        if self._is_folder(to):
            # nanotron reads every file of a folder.
            return to / split / split if format_ == "nanotron" else to / split
        if len(splits) > 1:
            raise InputError(
                f"{self.to.name_of(to)} can hold one split, not {', '.join(splits)}. Give a "
                "folder, or --split."
            )
        return to.with_suffix("")

    def _files_of(self, output: Path, to: Path, weight: float) -> Iterator[_ShardFiles]:
        """Yield the files that one output will have under `to`, and write none of them."""
        with warnings.catch_warnings(action="ignore", category=SyntheticDataWarning):
            folder, manifest = open_output(output)
        for name in self.splits:
            if name not in manifest.splits:
                raise unknown("split", name, manifest.splits)
        require_exportable(manifest, self.formats)
        if to.resolve().is_relative_to(folder.root):
            raise InputError(
                f"{to} is inside the output. To add files there, prepare it with --format."
            )
        if manifest.synthetic:
            log.warning("These rows are SYNTHETIC. A .SYNTHETIC file beside each export says so.")
        splits = self.splits or list(manifest.splits)
        for split in splits:
            view = open_view(folder, manifest, split, seq_len=self.seq_len)
            for format_ in self.formats:
                split_stem = self._stem(to, format_, split, splits)
                for number, shard in enumerate(self._shards(view, format_)):
                    yield _ShardFiles(
                        format=format_,
                        shard=shard,
                        split_stem=split_stem,
                        number=number if self.shard_tokens else None,
                        split=split,
                        weight=weight * (shard.tokens / max(view.stored.info.tokens, 1)),
                        output=folder,
                    )

    def _check_options(self, *, is_mixture: bool) -> None:
        for name in self.formats:
            if name not in SUFFIXES:
                raise unknown("format", name, [*SUFFIXES, "jsonl", *TRAINER_FORMATS])
            if name not in WRITERS and (self.shard_tokens or is_mixture):
                feature = "--shard-tokens" if self.shard_tokens else "A blend of a job's outputs"
                raise InputError(f"{feature} goes with {', '.join(WRITERS)}, not with {name}.")
        if self.seed is not None and "nanotron" not in self.formats:
            raise InputError("--seed goes with --format nanotron: the others keep the rows' order.")
        if self.seq_len and "pt" not in self.formats:
            raise InputError(
                "--seq-len goes with --format pt: the others hold whole, unpadded rows."
            )

    def _blend_path(self, files: _ShardFiles) -> Path:
        if self._is_folder(self.to.path):
            return self.to.path / f"{files.split}.blend"
        return self.to.path.with_suffix(".blend")

    def _blends(self, shards: list[_ShardFiles]) -> dict[Path, str]:
        """Return each blend file's text, as --data-args-path takes it: weights and prefixes."""
        blend_format = "megatron" if "megatron" in self.formats else self.formats[0]
        blends: dict[Path, str] = {}
        for files in shards:
            if files.format != blend_format or not files.weight:
                continue
            prefix = self.to.full_name_of(files.stem)
            if blend_format == "megatron" and len(prefix.split()) > 1:
                raise InputError(
                    f"Megatron splits a blend file at white space, and {prefix!r} has some. "
                    "Choose a --to whose whole path has none."
                )
            path = self._blend_path(files)
            blends[path] = blends.get(path, "") + f"{files.weight:.12g} {prefix}\n"
        return blends

    def _stale_files(self, shards: list[_ShardFiles]) -> list[Path]:
        """Return the files of an export with other shards, which would pass for part of this."""
        new_paths = {path for files in shards for path in files.paths}
        first_shards = [files for files in shards if files.format in WRITERS and not files.number]
        stale: list[Path] = []
        for files in first_shards:
            suffixes = "|".join(map(re.escape, SUFFIXES[files.format]))
            name = re.compile(rf"{re.escape(files.split_stem.name)}(-\d{{5,}})?\.({suffixes})")
            existing = self.to.files_in(files.split_stem.parent)
            old = [path for path in existing if name.fullmatch(path.name) and path not in new_paths]
            stale += sorted(old)
            stale += [mark for mark in map(synthetic_mark, old) if mark in existing]
            if old and files.format == "megatron" and self.to.holds(self._blend_path(files)):
                stale.append(self._blend_path(files))
        return list(dict.fromkeys(stale))

    def _write_tokenizers(self, shards: list[_ShardFiles]) -> Iterator[tuple[str, int]]:
        """Copy each tokenizer that flags have changed, without which the ids cannot be read."""
        copies = {
            self._tokenizer_folder(files.shard.view.manifest) / name: files.output.tokenizer / name
            for files in shards
            if files.format in WRITERS
            for name in files.shard.view.manifest.tokenizer_files
        }
        for target, source in copies.items():
            with new_file(target) as path:
                shutil.copyfile(source, path)
            yield self.to.finish(target)

    def write(self, outputs: dict[Path, float], *, is_mixture: bool) -> Iterator[tuple[str, int]]:
        """Export outputs, which come with their weights. Yield each file's name and size."""
        self._check_options(is_mixture=is_mixture)
        shards: list[_ShardFiles] = []
        for output, weight in outputs.items():
            to = self.to.path / output.name if is_mixture else self.to.path
            shards += self._files_of(output, to, weight)
        texts = self._blends(shards) if is_mixture or self.shard_tokens else {}
        for files in shards:
            if files.format == "olmo":
                texts[Path(f"{files.split_stem}.olmo.json")] = olmo_config(files.shard)
        for path in (*(path for files in shards for path in files.paths), *texts):
            self.to.require_free(path, overwrite=self.overwrite)
        for path in self._stale_files(shards):
            if not self.overwrite:
                raise self.to.stale_file_error(path)
            self.to.remove(path)
            log.info("Removed %s, of the earlier export.", self.to.name_of(path))
        yield from self._write_tokenizers(shards)
        for files in shards:
            with self.to.marking(files.paths[0], is_synthetic=files.shard.view.manifest.synthetic):
                write_shard(files.shard, files.format, files.paths)
            yield from map(self.to.finish, files.paths)
        for path, text in texts.items():
            yield self.to.write_text(path, text)
