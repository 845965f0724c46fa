"""A manifest from its parts' receipts, and what its maker should be told."""

from collections import Counter
from datetime import UTC, datetime
from importlib.metadata import version

from msgspec.structs import asdict

from prepkit.errors import InputError
from prepkit.plan.plan import OutputPlan
from prepkit.sources.examples import SKIPPED
from prepkit.store.digest import digest
from prepkit.store.manifest import Manifest, PartInfo, SplitInfo
from prepkit.store.receipts import Receipt

HIGH_UNKNOWN_SHARE = 0.05
_LISTED_RECORDS = 100  # the receipts list them all
_SHOWN_RECORDS = 5


def _total(counters: list[dict[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for counter in counters:
        total.update(counter)
    return dict(sorted(total.items()))


def _split_info(output: OutputPlan, split: str, receipts: list[Receipt]) -> SplitInfo:
    names = [part.name for part in output.splits[split].parts]
    counts = _total([receipt.counts for receipt in receipts])
    rows = sum(rows for receipt in receipts for rows, _ in receipt.chunks)
    unlabelled = counts.get("unlabelled_rows", 0)
    if 0 < unlabelled < rows and not output.description.label_names:
        raise InputError(
            f"{unlabelled:,} of the {rows:,} rows of the {split} split have no score, and a "
            "regression loss cannot skip them. Leave them out, with --map for instance."
        )
    return SplitInfo(
        fingerprint=digest(
            [receipt.sha256 for receipt in receipts], output.description.label_names
        ),
        records=sum(receipt.records for receipt in receipts),
        kept=sum(receipt.kept for receipt in receipts),
        rows=rows,
        tokens=sum(tokens for receipt in receipts for _, tokens in receipt.chunks),
        labelled=unlabelled < rows or not rows,
        dropped=_total([receipt.dropped for receipt in receipts]),
        counts=counts,
        label_counts=_total([receipt.label_counts for receipt in receipts]),
        skipped=[line for receipt in receipts for line in receipt.skipped][:_LISTED_RECORDS],
        parts=[
            PartInfo(n, r.size, r.sha256, r.chunks) for n, r in zip(names, receipts, strict=True)
        ],
    )


def _notices(output: OutputPlan, splits: dict[str, SplitInfo]) -> list[str]:
    infos = list(splits.values())
    dropped, counts = _total([i.dropped for i in infos]), _total([i.counts for i in infos])
    records, tokens = sum(i.records for i in infos), sum(i.tokens for i in infos)
    notices = [f"dropped {n:,} of {records:,} records: {reason}" for reason, n in dropped.items()]
    if SKIPPED in dropped:
        notices += [f"skipped {line}" for i in infos for line in i.skipped][:_SHOWN_RECORDS]
    if lost := counts.get("dropped_samples"):
        notices.append(f"dropped {lost:,} empty samples from --map")
    if shortened := counts.get("shortened_rows"):
        seq_len, cut = output.description.seq_len, counts["cut_tokens"]
        notices.append(f"shortened {shortened:,} rows to {seq_len} tokens ({cut:,} tokens cut)")
    if control := counts.get("control_tokens"):
        notices.append(f"{control:,} special tokens are written out in the text, and act as such")
    if unknown := counts.get("unknown_tokens"):
        share = unknown / max(tokens + counts.get("cut_tokens", 0), unknown)
        high = ". Warning: this tokenizer may not suit this text" * (share > HIGH_UNKNOWN_SHARE)
        notices.append(f"{unknown:,} unknown tokens ({share:.1%}){high}")
    for split, info in splits.items():
        unlabelled = info.counts.get("unlabelled_rows", 0)
        if not info.rows:
            notices.append(f"Warning: the {split} split is empty")
        elif unlabelled and (info.labelled or split == "train"):
            notices.append(f"{unlabelled:,} rows of the {split} split have no label")
        elif len(info.label_counts) == 1 and info.rows >= 10:
            notices.append(f"Warning: every row of the {split} split has the same label")
    return notices


def summarise(output: OutputPlan, receipts: dict[str, list[Receipt]]) -> Manifest:
    splits = {split: _split_info(output, split, found) for split, found in receipts.items()}
    everything = [receipt for found in receipts.values() for receipt in found]
    from_parts = dict.fromkeys(notice for receipt in everything for notice in receipt.notices)
    notices = [*from_parts, *_notices(output, splits)]
    if not any(info.rows for info in splits.values()):
        why = "; ".join(notice for notice in notices if notice.startswith(("dropped", "skipped")))
        raise InputError(f"The data gave no rows ({why or 'it has no records'}).")
    return Manifest(
        **asdict(output.description),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        prepkit_version=version("prepkit"),
        engines=sorted({receipt.engine for receipt in everything}),
        notices=notices,
        splits=splits,
    )
