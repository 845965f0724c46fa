"""Other file formats, made from the Arrow parts: in an output, or outside it by `export`."""

import logging
import re
import shutil
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from prepkit.errors import InputError, SyntheticDataWarning, unknown
from prepkit.export.destination import Destination
from prepkit.export.token_files import WRITERS, Shard, olmo_config, shards_of, shuffled_shards_of
from prepkit.loading.opening import open_output
from prepkit.loading.views import View, open_view
from prepkit.store.commit import new_file
from prepkit.store.manifest import Manifest, require_exportable
from prepkit.store.paths import EXPORT_SUFFIXES, OutputDir

log = logging.getLogger("prepkit")

SUFFIXES = EXPORT_SUFFIXES | {
    "nanotron": ("ds", "ds.index", "ds.metadata"),
    "olmo": ("npy", "csv.gz"),
}


def _write(shard: Shard, format_: str, paths: list[Path]) -> None:
    if format_ in WRITERS:
        WRITERS[format_](shard, *paths)
    else:  # a module here, imported late because .pt needs torch
        import_module(f"{__name__}.{format_}").write(shard.view, *paths)


def write_split(view: View, format_: str, paths: list[Path]) -> None:
    _write(shards_of(view, None)[0], format_, paths)


@dataclass(frozen=True)
class _Files:
    """One shard in one format."""

    format: str
    shard: Shard
    split_stem: Path  # the split's path, less a shard's number and the suffix
    number: int | None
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
class Export:
    formats: list[str]
    to: Destination
    splits: list[str]
    seq_len: int | None
    shard_tokens: int | None
    overwrite: bool
    seed: int | None = None

    def _is_folder(self, to: Path) -> bool:
        return to.is_dir() or not any(to.suffix[1:] in SUFFIXES[name] for name in self.formats)

    def _tokenizer_folder(self, manifest: Manifest) -> Path:
        """Its name says what it holds, so that the outputs of a mixture share one."""
        folder = self.to.path if self._is_folder(self.to.path) else self.to.path.parent
        return folder / f"tokenizer-{manifest.tokenizer.digest[:8]}"

    def _shards(self, view: View, format_: str) -> list[Shard]:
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

    def _files_of(self, output: Path, to: Path, weight: float) -> Iterator[_Files]:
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
        for split in (splits := self.splits or list(manifest.splits)):
            view = open_view(folder, manifest, split, seq_len=self.seq_len)
            for name in self.formats:
                stem = self._stem(to, name, split, splits)
                for place, shard in enumerate(self._shards(view, name)):
                    number = place if self.shard_tokens else None
                    fraction = shard.tokens / max(view.stored.info.tokens, 1)
                    yield _Files(name, shard, stem, number, split, weight * fraction, folder)

    def _check(self, *, is_mixture: bool) -> None:
        for name in self.formats:
            if name not in SUFFIXES:
                raise unknown(
                    "format", name, [*SUFFIXES, "jsonl", "verl", "axolotl", "llamafactory"]
                )
            if name not in WRITERS and (self.shard_tokens or is_mixture):
                asked = "--shard-tokens" if self.shard_tokens else "A blend of a job's outputs"
                raise InputError(f"{asked} goes with {', '.join(WRITERS)}, not with {name}.")
        if self.seed is not None and "nanotron" not in self.formats:
            raise InputError("--seed goes with --format nanotron: the others keep the rows' order.")
        if self.seq_len and "pt" not in self.formats:
            raise InputError(
                "--seq-len goes with --format pt: the others hold whole, unpadded rows."
            )

    def _blend_path(self, files: _Files) -> Path:
        if self._is_folder(self.to.path):
            return self.to.path / f"{files.split}.blend"
        return self.to.path.with_suffix(".blend")

    def _blends(self, shards: list[_Files]) -> dict[Path, str]:
        """Return each blend file's text, as --data-args-path takes it: weights and prefixes."""
        listed = "megatron" if "megatron" in self.formats else self.formats[0]
        blends: dict[Path, str] = {}
        for files in shards:
            if files.format != listed or not files.weight:
                continue
            prefix = self.to.full_name_of(files.stem)
            if listed == "megatron" and len(prefix.split()) > 1:
                raise InputError(
                    f"Megatron splits a blend file at white space, and {prefix!r} has some. "
                    "Choose a --to whose whole path has none."
                )
            path = self._blend_path(files)
            blends[path] = blends.get(path, "") + f"{files.weight:.12g} {prefix}\n"
        return blends

    def _earlier_files(self, shards: list[_Files]) -> list[Path]:
        """Return the files of an export with other shards, which would pass for part of this."""
        written = {path for files in shards for path in files.paths}
        earlier: list[Path] = []
        for files in shards:
            if files.number or files.format not in WRITERS:
                continue
            suffixes = "|".join(map(re.escape, SUFFIXES[files.format]))
            name = re.compile(rf"{re.escape(files.split_stem.name)}(-\d{{5,}})?\.({suffixes})")
            present = self.to.files_in(files.split_stem.parent)
            others = [path for path in present if name.fullmatch(path.name) and path not in written]
            earlier += sorted(others)
            marks = (Path(f"{path}.SYNTHETIC") for path in others)
            earlier += [mark for mark in marks if mark in present]
            if others and files.format == "megatron" and self.to.holds(self._blend_path(files)):
                earlier.append(self._blend_path(files))
        return list(dict.fromkeys(earlier))

    def _write_tokenizers(self, shards: list[_Files]) -> Iterator[tuple[str, int]]:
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

    def _write_shard(self, files: _Files) -> Iterator[tuple[str, int]]:
        mark = Path(f"{files.paths[0]}.SYNTHETIC")
        is_synthetic = files.shard.view.manifest.synthetic
        if is_synthetic:
            mark.write_text(f"{files.paths[0].name} holds made-up rows, not real data.\n", "utf-8")
            self.to.finish(mark)
        _write(files.shard, files.format, files.paths)
        if not is_synthetic:
            mark.unlink(missing_ok=True)
        yield from map(self.to.finish, files.paths)

    def write(self, outputs: dict[Path, float], *, is_mixture: bool) -> Iterator[tuple[str, int]]:
        """Export outputs, which come with their weights. Yield each file's name and size."""
        self._check(is_mixture=is_mixture)
        shards: list[_Files] = []
        for output, weight in outputs.items():
            to = self.to.path / output.name if is_mixture else self.to.path
            shards += self._files_of(output, to, weight)
        texts = self._blends(shards) if is_mixture or self.shard_tokens else {}
        for files in shards:
            if files.format == "olmo":
                texts[Path(f"{files.split_stem}.olmo.json")] = olmo_config(files.shard)
        for path in (*(path for files in shards for path in files.paths), *texts):
            self.to.require_free(path, overwrite=self.overwrite)
        for path in self._earlier_files(shards):
            if not self.overwrite:
                raise InputError(
                    f"{self.to.name_of(path)} is of an export with other shards, and would pass "
                    "for part of this one. Add --overwrite to replace it, or choose another --to."
                )
            self.to.remove(path)
            log.info("Removed %s, of the earlier export.", self.to.name_of(path))
        yield from self._write_tokenizers(shards)
        for files in shards:
            yield from self._write_shard(files)
        for path, text in texts.items():
            with new_file(path) as new:
                new.write_text(text, "utf-8")
            yield self.to.finish(path)
