"""Simulated outputs of any size. Their manifests are real, and their parts are links or tiny."""

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

import prepkit
from prepkit.store.commit import write_json
from prepkit.store.digest import digest
from prepkit.store.index import keep_version
from prepkit.store.manifest import PartInfo, read_manifest
from prepkit.store.parts import PartWriter
from prepkit.store.paths import OutputDir

DOCUMENTS_PER_PART, MEAN_TOKENS = 10_000, 830


def _write_part(folder, ids, lengths):
    folder.mkdir(parents=True)
    column = pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), ids)
    batch = pa.record_batch({"input_ids": column})
    writer = PartWriter(lambda: folder / "data.arrow", batch.schema)
    writer.write(batch)
    written = writer.finish()
    return PartInfo(folder.name, written.size, written.sha256, writer.chunks)


def _seal(output, like, parts):
    model, version = read_manifest(OutputDir(like)), digest(str(output.root))
    rows, tokens = np.array([part.chunks[0] for part in parts]).sum(axis=0).tolist()
    counts = {"records": rows, "kept": rows, "rows": rows, "tokens": tokens}
    split = replace(model.splits["train"], fingerprint=version, parts=parts, **counts)
    manifest = replace(model, fingerprint=version, splits={"train": split})
    keep_version(output, manifest)
    write_json(output.manifest, manifest)
    return output.root


def linked(root, like, count):
    """Every part is a link to one of 32 MB of text, with documents of web pages' lengths."""
    draw, output = np.random.default_rng(0), OutputDir(root)
    lengths = draw.lognormal(np.log(MEAN_TOKENS) - 0.5, 1, DOCUMENTS_PER_PART).astype(int) + 1
    ids = draw.integers(50_000, size=lengths.sum(), dtype=np.uint16)
    real = _write_part(root / "real", ids, lengths)
    output.split("train").mkdir()
    parts = [replace(real, name=digest(number)) for number in range(count)]
    for part in parts:
        output.part("train", part.name).root.symlink_to("../real")
    return _seal(output, like, parts)


def numbered(root, like, count, tokens_a_part):
    """Every part is a file of its own, and every token another number."""
    output, ids = OutputDir(root), np.arange(count * tokens_a_part, dtype=np.uint32)
    parts = [
        _write_part(output.part("train", digest(number)).root, own, [5, tokens_a_part - 5])
        for number, own in enumerate(ids.reshape(count, -1))
    ]
    return _seal(output, like, parts)


def store_sparse_packing(root, packed_like, seq_len, **loading):
    """A packing of full size for `root`, in which only the rows of the first steps are written."""
    (model,) = OutputDir(packed_like).index.glob("packing-*.npy")
    manifest = read_manifest(OutputDir(root))
    info, real = manifest.splits["train"], np.load(model, mmap_mode="r")
    scale = info.rows // read_manifest(OutputDir(packed_like)).splits["train"].rows
    rows, pieces = int(real[-1]) * scale, int(real[-2]) * scale
    name = f"{manifest.fingerprint[:16]}-{digest(info.fingerprint, 0, info.rows)[:16]}"
    path = OutputDir(root).index / f"packing-{name}-best_fit-{seq_len}.npy"
    whole = np.lib.format.open_memmap(path, "w+", np.int64, (2 * pieces + rows + 2,))
    whole[-1], draw = rows, np.random.default_rng(0)
    batches = prepkit.loader(
        prepkit.load(root, "train", seq_len, "best_fit", numpy=True), **loading
    )
    for _, picks in zip(range(256), batches._steps.from_step(0, 0), strict=False):
        for row in picks.rows[: loading["batch_size"]].tolist():
            first, starts = row * (pieces // rows), draw.integers(info.tokens - seq_len, size=4)
            whole[2 * pieces + row : 2 * pieces + row + 2] = first, first + 4
            whole[2 * first : 2 * first + 8] = [n for at in starts for n in (at, seq_len // 4)]
    whole.flush()
