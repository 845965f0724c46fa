"""The command `prepkit export`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from prepkit.cli.blend import blend_weights
from prepkit.cli.targets import for_job_file
from prepkit.cli.terminal import say
from prepkit.errors import InputError, unknown
from prepkit.export.destination import Destination, destination
from prepkit.export.documents import DEFAULT_SHARD_BYTES, FORMATS, DocumentExport
from prepkit.export.for_trainers import TRAINER_FORMATS
from prepkit.export.ids import IdExport
from prepkit.export.mixtures import times_drawn, write_tables
from prepkit.job.options import JSON_OBJECT
from prepkit.loading.model_types import NO_MODEL
from prepkit.sources.fields.lookup import split_commas
from prepkit.sources.storage import remote
from prepkit.steps.budget import parse_tokens
from prepkit.store.index import brief_manifest
from prepkit.store.paths import OutputDir
from prepkit.training import JobMixture

_TEXT_FORMATS = ("jsonl", *TRAINER_FORMATS)


def _check_document_export(
    formats: list[str], shard_mb: float | None, id_flags: dict[str, int | None]
) -> None:
    """Refuse options that do not suit documents. `id_flags` are those that only ids take."""
    choices = [*FORMATS, *TRAINER_FORMATS]
    if len(formats) != 1 or formats[0] not in choices:
        raise InputError(
            f"Documents take one --format, of {', '.join(choices)}; not {','.join(formats)}."
        )
    if shard_mb is not None and formats[0] in TRAINER_FORMATS:
        raise InputError(f"--format {formats[0]} writes one file a split, and takes no --shard-mb.")
    if shard_mb is not None and not 0 < shard_mb < 2**30:
        raise InputError(f"--shard-mb must be above 0, not {shard_mb}.")
    for flag, value in id_flags.items():
        if value is not None:
            raise InputError(f"{flag} goes with an export of ids, and this one is of documents.")


def _mixture_tables(
    mixture: JobMixture, splits: list[str], to: Destination, *, overwrite: bool
) -> Iterator[tuple[str, int]]:
    """Write a mixture's ids as one Parquet file a split. Yield each file's name and size."""
    manifests = [brief_manifest(OutputDir(path)) for path in mixture.outputs.values()]
    known = dict.fromkeys(
        split for manifest in manifests for split, info in manifest.splits.items() if info.rows
    )
    for split in splits:
        if split not in known:
            raise unknown("split", split, known)
    mixtures = {
        split: mixture.load(split, numpy=True, model_type=NO_MODEL) for split in splits or known
    }
    return write_tables(mixtures, to, overwrite=overwrite)


def export(
    output: Path,
    /,
    *,
    format: list[str],
    to: str,
    split: list[str] | None = None,
    seq_len: int | None = None,
    shard_tokens: str | None = None,
    seed: int | None = None,
    documents: bool = False,
    shard_mb: float | None = None,
    storage_options: Annotated[dict[str, Any] | None, JSON_OBJECT] = None,
    model: str | None = None,
    save_dir: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write the text or the ids of an output or a mixture, for another tool.

    Example: prepkit export prepared_benchmark_data/gpt2/corpus --format megatron --to corpus/

    Args:
        output: A sealed output, SAVE_DIR/<model>/<task>; or a job file, for its mixture.
        format: For ids, any of parquet, pt, megatron, nanotron and olmo, as A,B. For the text,
            one of jsonl, verl, axolotl and llamafactory.
        to: A folder or s3:// URL for <split>.<suffix>; or, for one split, a file such as a.parquet.
        split: The splits, as A,B. Default: all.
        seq_len: The width of a .pt file's rows. Default: as prepared.
        shard_tokens: Write files of about this many tokens, such as 10B, with their blend weights.
        seed: Of the shuffle of nanotron's documents. Default: 0.
        documents: With parquet: write the kept documents, and not the ids.
        shard_mb: Write the documents, in files of about this many megabytes of JSON. Default: 256.
        storage_options: fsspec's options for a URL, as JSON.
        model: For a job file that has several: the tokenizer's folder, such as gpt2.
        save_dir: For a job file: where its outputs are, if it does not say so itself.
        overwrite: Replace files that are there, and remove the other shards of their export.
    """

    if storage_options and "://" not in to:
        raise InputError("--storage-options goes with a URL in --to.")
    tokens = None if shard_tokens is None else parse_tokens(shard_tokens, "--shard-tokens")
    id_flags = {"--seq-len": seq_len, "--shard-tokens": tokens, "--seed": seed}
    job_options = for_job_file(output, model=model, save_dir=save_dir)
    mixture = JobMixture.of(output, **job_options) if output.is_file() else None
    outputs = mixture.outputs if mixture else {output.name: output}
    formats = split_commas(format)
    splits = split_commas(split)
    first = next(iter(outputs.values()))
    is_text = first.is_dir() and brief_manifest(OutputDir(first)).layout == "text"
    wants_text = documents or shard_mb is not None or not set(formats).isdisjoint(_TEXT_FORMATS)
    with remote.using(remote.Secrets(storage_options or {})), destination(to) as target:
        if is_text or wants_text:
            _check_document_export(formats, shard_mb, id_flags)
            times = None
            if mixture and mixture.table.draws_rows and "train" in (splits or ["train"]):
                times = times_drawn(mixture.load("train", numpy=True, model_type=NO_MODEL))
            written = DocumentExport(
                format=formats[0],
                to=target,
                splits=splits,
                shard_bytes=DEFAULT_SHARD_BYTES if shard_mb is None else int(shard_mb * 2**20),
                overwrite=overwrite,
                is_mixture=mixture is not None,
                times_drawn=times,
            ).write(outputs)
        elif mixture and formats == ["parquet"] and set(id_flags.values()) == {None}:
            written = _mixture_tables(mixture, splits, target, overwrite=overwrite)
        else:
            weights = blend_weights(output, mixture, formats) if mixture else {output: 1.0}
            written = IdExport(
                formats=formats,
                to=target,
                splits=splits,
                seq_len=seq_len,
                shard_tokens=tokens,
                overwrite=overwrite,
                seed=seed,
            ).write(weights, is_mixture=mixture is not None)
        for name, size in written:
            say(f"Wrote {name} ({size:,} bytes)")
