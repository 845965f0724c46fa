"""Shuffled 32 × 1,024 batches with labels: prepkit beside datasets and litdata, in one run.

    python benchmarks/loader.py CORPUS [--device cuda] [--peers datasets] [--work WORK]

It prints a table of docs/performance.md. It checks a whole epoch of each of prepkit's loaders
against the documents as datasets reads them, and exits 1 if an id is wrong or a target is missed.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from itertools import chain, islice, pairwise, repeat
from pathlib import Path
from statistics import median

import datasets
import numpy as np
import torch
from xxhash import xxh3_64_intdigest

import prepkit

BATCH = 32
SEQ_LEN = 1024
IGNORE = -100
PLAIN = "prepkit"
MIXED = "prepkit, a mixture of two"
PACKED = "prepkit, packed"
WEIGHTS = {"a": 1, "b": 3}
PEER_TARGETS = {"datasets": 12, "litdata": 2}
TARGET_AGAINST_PLAIN = 0.7
SEEK_TARGET_SECONDS = 1


def with_datasets(rows, folder, workers):
    """Return a DataLoader over the usual recipe's three columns, as wide as `map` leaves them."""
    if not folder.exists():
        table = rows.to_hf().select(range(len(rows) - 1))
        ids = datasets.List(datasets.Value("int32"))
        table = table.cast(
            datasets.Features(input_ids=ids, labels=datasets.List(datasets.Value("int64")))
        )
        ones = np.ones((len(table), SEQ_LEN), np.int8)
        table.add_column("attention_mask", list(ones)).save_to_disk(folder)
    saved = datasets.load_from_disk(folder).with_format("torch")
    return torch.utils.data.DataLoader(saved, BATCH, shuffle=True, num_workers=workers)


def lm_batch(blocks):
    ids = torch.stack(blocks).long()
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}


def with_litdata(output, folder, workers):
    """Return litdata's loader for blocks of tokens, over chunks of 64 MB."""
    import litdata
    from litdata.streaming import Cache

    if not folder.exists():
        folder.mkdir()
        cache = Cache(str(folder), chunk_size=SEQ_LEN * 16384, item_loader=litdata.TokensLoader())
        for index, row in enumerate(datasets.load_from_disk(output)["train"].with_format("numpy")):
            cache[index] = torch.from_numpy(row["input_ids"].astype(np.int32))
        cache.done()
        cache.merge()
    blocks = litdata.StreamingDataset(
        str(folder), item_loader=litdata.TokensLoader(SEQ_LEN), shuffle=True
    )
    return litdata.StreamingDataLoader(
        blocks, batch_size=BATCH, num_workers=workers, collate_fn=lm_batch
    )


def take_turn(batches, device, seconds):
    """Return the batches a second, and this process's CPU seconds for each batch."""
    count = 0
    cpu_started = time.process_time()
    started = time.perf_counter()
    while time.perf_counter() - started < seconds:
        batch = next(batches)
        if batch["labels"].device.type != device:
            batch = {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
        assert batch["labels"].shape[1] == SEQ_LEN and batch["labels"].dtype == torch.int64
        count += 1
    if device == "cuda":
        torch.cuda.synchronize()
    return count / (time.perf_counter() - started), (time.process_time() - cpu_started) / count


def measure(loaders, device, rounds, seconds):
    """Return each loader's rates and CPU times. They take turns, as the machine's speed drifts."""
    streams = {name: chain.from_iterable(repeat(loader)) for name, loader in loaders.items()}
    for stream in streams.values():
        list(islice(stream, 20))
    rates = {name: [] for name in loaders}
    cpu_seconds = {name: [] for name in loaders}
    for _ in range(rounds):
        for name, stream in streams.items():
            rate, cpu = take_turn(stream, device, seconds)
            rates[name].append(rate)
            cpu_seconds[name].append(cpu)
    return rates, cpu_seconds


def median_ratio(rates, other_rates):
    """Return the median, over the rounds, of one loader's rate divided by another's."""
    return median(rate / other for rate, other in zip(rates, other_rates, strict=True))


def hash_of(ids):
    return xxh3_64_intdigest(ids.astype(np.int64).tobytes())


def cut(ids):
    """Return the hashes of the pieces of SEQ_LEN tokens that some ids are cut into."""
    return [hash_of(ids[start : start + SEQ_LEN]) for start in range(0, len(ids), SEQ_LEN)]


def blocks_in(batches):
    """Count each block's hash. Return None if any label is not its id, or IGNORE on padding."""
    blocks = Counter()
    for batch in batches:
        ids = batch["input_ids"].cpu().numpy()
        is_real = batch["attention_mask"].cpu().numpy() == 1
        if not np.array_equal(batch["labels"].cpu(), np.where(is_real, ids, IGNORE)):
            return None
        blocks.update(hash_of(row[mask]) for row, mask in zip(ids, is_real, strict=True))
    return blocks


def packed_pieces_in(batches, pad_id):
    """Count each packed document's hash. Return None if any label or position is wrong."""
    pieces = Counter()
    for batch in batches:
        ids, labels, positions, numbers = (
            batch[name].cpu().numpy().ravel()
            for name in ("input_ids", "labels", "position_ids", "seq_idx")
        )
        for number, (start, stop) in enumerate(pairwise(batch["cu_seq_lens_q"].tolist())):
            piece = ids[start:stop]
            is_untrained = (labels[start:stop] == IGNORE).all()
            is_padding = is_untrained and (piece == pad_id).all()
            is_right = (
                labels[start] == IGNORE
                and (is_padding or np.array_equal(labels[start + 1 : stop], piece[1:]))
                and np.array_equal(positions[start:stop], np.arange(len(piece)))
                and (numbers[start:stop] == number).all()
            )
            if not is_right:
                return None
            if not is_padding:
                pieces[hash_of(piece)] += 1
    return pieces


def check_ids(output, rows, packed, device):
    """Return, for each of prepkit's loaders, whether an epoch holds exactly the stored tokens."""
    column = datasets.load_from_disk(output)["train"].data["input_ids"]
    documents = [document.values.to_numpy() for document in column]
    blocks = Counter(cut(np.concatenate(documents)))
    pieces = Counter(piece for document in documents for piece in cut(document))
    # gpt2 pads with its end token, so a piece of only that token cannot be told from padding.
    pad_id = documents[0][-1]
    del pieces[hash_of(np.array([pad_id]))]
    # These weights go through the first source once, and the second three times.
    passes = sum(WEIGHTS.values())
    mixed = prepkit.mix({"a": rows, "b": rows}, WEIGHTS, passes=WEIGHTS)
    repeated_blocks = Counter({block: passes * count for block, count in blocks.items()})
    return {
        PLAIN: blocks_in(prepkit.loader(rows, BATCH, device=device)) == blocks,
        MIXED: blocks_in(prepkit.loader(mixed, BATCH, device=device)) == repeated_blocks,
        PACKED: packed_pieces_in(prepkit.loader(packed, BATCH, device=device), pad_id) == pieces,
    }


def seek_seconds(output):
    """Return the time to open eight sources and reach row 10**9 of a cosine schedule."""
    started = time.perf_counter()
    sources = {f"s{n}": prepkit.load(output, seq_len=SEQ_LEN - n) for n in range(8)}
    rising = {name: 2**n for n, name in enumerate(sources)}
    falling = {name: 2**n for n, name in enumerate(reversed(sources))}
    schedule = {0: rising, 10**7: falling, 10**8: rising}
    mixed = prepkit.mix(sources, schedule=schedule, interpolation="cosine", by="tokens")
    batches = prepkit.loader(mixed, BATCH)
    batches.load_state_dict(batches.state_dict() | {"step": 10**9 // BATCH})
    next(iter(batches))
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--peers", nargs="+", default=list(PEER_TARGETS), choices=PEER_TARGETS)
    parser.add_argument("--work", type=Path, help="keep the prepared data here, for another run")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=0.5, help="of each loader's turn")
    args = parser.parse_args()
    datasets.disable_progress_bars()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        work = args.work or Path(folder)
        (output,) = prepkit.prepare(
            data=args.corpus, recipe="lm", models="gpt2", save_dir=work
        ).values()
        rows = prepkit.load(output, seq_len=SEQ_LEN)
        mixed = prepkit.mix({"a": rows, "b": rows}, WEIGHTS)
        packed = prepkit.load(output, seq_len=SEQ_LEN, pack="best_fit")
        loaders = {
            "prepkit, no thread": prepkit.loader(rows, BATCH, device=args.device, workers=0),
            MIXED: prepkit.loader(mixed, BATCH, device=args.device),
            PLAIN: prepkit.loader(rows, BATCH, device=args.device),
            PACKED: prepkit.loader(packed, BATCH, device=args.device),
        }
        for workers in (0, 2):
            if "datasets" in args.peers:
                loader = with_datasets(rows, work / "datasets", workers)
                loaders[f"datasets, {workers} workers"] = loader
            if "litdata" in args.peers:
                loader = with_litdata(output, work / "litdata", workers)
                loaders[f"litdata, {workers} workers"] = loader
        rates, cpu_seconds = measure(loaders, args.device, args.rounds, args.seconds)
        seek = seek_seconds(output)
        has_right_ids = check_ids(output, rows, packed, args.device)

    print(f"| Loader, to {args.device} | Batches a second | CPU µs a batch, in this process |")
    print("|---|--:|--:|")
    for name in loaders:
        print(f"| {name} | {median(rates[name]):,.0f} | {median(cpu_seconds[name]) * 1e6:,.0f} |")
    missed = seek > SEEK_TARGET_SECONDS or not all(has_right_ids.values())
    for peer in args.peers:
        best = max((rates[name] for name in rates if name.startswith(peer)), key=median)
        ratio = median_ratio(rates[PLAIN], best)
        print(f"Against {peer} at its best: {ratio:.1f}× (target {PEER_TARGETS[peer]}×)")
        missed |= ratio < PEER_TARGETS[peer]
    for name in (PACKED, MIXED):
        ratio = median_ratio(rates[name], rates[PLAIN])
        print(f"{name}, against plain batches: {ratio:.2f}× (target {TARGET_AGAINST_PLAIN}×)")
        missed |= ratio < TARGET_AGAINST_PLAIN
    print(f"Opening and seeking to row 10**9: {seek:.3f} s (target {SEEK_TARGET_SECONDS} s)")
    for name, is_right in has_right_ids.items():
        print(
            f"{name}: the ids, labels and masks of an epoch are {'right' if is_right else 'WRONG'}"
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
