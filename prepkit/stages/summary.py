"""From the receipts of an output's parts to its manifest, with what the user should be told."""

from datetime import UTC, datetime
from importlib.metadata import version

from msgspec.structs import asdict, replace

from prepkit.errors import InputError
from prepkit.plan.plan import OutputPlan
from prepkit.sources.fields.usage import merged
from prepkit.stages.step_reports import drop_lines, report_steps
from prepkit.steps import RULES
from prepkit.store.digest import digest
from prepkit.store.manifest import (
    ColumnInfo,
    FieldUsage,
    Manifest,
    PartInfo,
    Repeats,
    SplitInfo,
    added_up,
    all_cleaning,
    unknown_share,
)
from prepkit.store.parts import Receipt

HIGH_UNKNOWN_SHARE = 0.05
_LISTED_RECORDS = 100  # `prepkit dropped` lists them all
_SHOWN_RECORDS = 5
_COUNTED = {
    "control_tokens": (False, "special token(s) written in the text act as such"),
    "control_tokens_as_text": (False, "special token(s) written in the text were kept as text"),
    "absorbed_end_tokens": (False, "answer(s) were written with their end token, and have it once"),
}
_KEPT = ColumnInfo("kept", in_batch=False)
_REPEATS = ColumnInfo("repeats", in_batch=False)


def _total(counters: list[dict[str, int]]) -> dict[str, int]:
    return dict(sorted(added_up(counters).items()))


def _split_info(output: OutputPlan, split: str, receipts: list[Receipt]) -> SplitInfo:
    names = [part.name for part in output.splits[split].parts]
    counts = _total([receipt.counts for receipt in receipts])
    rows = sum(rows for receipt in receipts for rows, _ in receipt.chunks)
    unlabelled = counts.get("unlabelled_rows", 0)
    output.recipe.verify_split(split, counts)
    meanings = {c.meaning for c in output.recipe.columns(output.description.tokenizer).values()}
    if 0 < unlabelled < rows and meanings & {"score", "class_flags"}:
        lacks, loss = ("score", "regression") if "score" in meanings else ("labels", "multi-label")
        raise InputError(
            f"{unlabelled:,} of the {rows:,} rows of the {split} split have no {lacks}, and a "
            f"{loss} loss cannot skip them. Leave them out, with --map for instance."
        )
    longest_row = max((receipt.longest_row for receipt in receipts), default=0)
    repeats = None
    if column := next((receipt.repeats_column for receipt in receipts), ""):
        chunks = [chunk for receipt in receipts for chunk in receipt.repeated_chunks]
        repeats = Repeats(column, sum(n for n, _ in chunks), sum(tokens for _, tokens in chunks))
    return SplitInfo(
        repeats=repeats,
        fingerprint=digest(
            [receipt.sha256 for receipt in receipts], output.description.label_names
        ),
        records=sum(receipt.records for receipt in receipts),
        kept=sum(receipt.kept for receipt in receipts),
        rows=rows,
        tokens=sum(tokens for receipt in receipts for _, tokens in receipt.chunks),
        labelled=unlabelled < rows or not rows,
        held_out=output.splits[split].held_out_recipe is not None,
        drawn=output.splits[split].is_drawn,
        longest_row=longest_row if longest_row > output.description.seq_len else 0,
        dropped=_total([receipt.dropped for receipt in receipts]),
        counts=counts,
        label_counts=_total([receipt.label_counts for receipt in receipts]),
        skipped=[line for receipt in receipts for line in receipt.skipped][:_LISTED_RECORDS],
        parts=[
            PartInfo(name, r.size, r.sha256, r.chunks, r.repeated_chunks)
            for name, r in zip(names, receipts, strict=True)
        ],
    )


def _oddities(split: str, info: SplitInfo) -> list[str]:
    unlabelled = info.counts.get("unlabelled_rows", 0)
    if not info.rows:
        return [f"the {split} split is empty"]
    if unlabelled and (info.labelled or split == "train"):
        return [f"{unlabelled:,} rows of the {split} split have no label"]
    if len(info.label_counts) == 1 and info.rows >= 10:
        return [f"every row of the {split} split has the same label"]
    return []


def _remarks(output: OutputPlan, splits: dict[str, SplitInfo]) -> tuple[list[str], list[str]]:
    """Warnings, and notices of what is routine."""
    warnings = [line for split, info in splits.items() for line in _oddities(split, info)]
    counts, notices = _total([info.counts for info in splits.values()]), []
    cut, description = counts.get("cut_tokens", 0), output.description
    if shortened := counts.get("shortened_rows"):
        limit = "their limits" if output.recipe.has_own_limits else f"{description.seq_len} tokens"
        notices.append(f"shortened {shortened:,} row(s) to {limit} ({cut:,} tokens cut)")
    for name, (is_warning, text) in (_COUNTED | output.recipe.counted).items():
        if count := counts.get(name):
            (warnings if is_warning else notices).append(f"{count:,} {text}")
    for split, info in splits.items():
        if info.repeats:
            tokens = f" and {info.repeats.tokens:,} tokens" if info.repeats.tokens else ""
            notices.append(f"with its repeats, {split} has {info.repeats.rows:,} rows{tokens}")
        if info.longest_row:
            notices.append(
                f"the {split} split keeps its questions whole, in rows of up to "
                f"{info.longest_row:,} tokens"
            )
    if left_out := description.source.left_out:
        count = description.source.left_out_count
        notices.append(f"left out {count:,} file(s) that are not data, such as {left_out[0]}")
    if unknown := counts.get("unknown_tokens"):
        share = unknown_share(splits.values())
        line = f"{unknown:,} unknown token(s) ({share:.1%})"
        if share > HIGH_UNKNOWN_SHARE:
            warnings.append(f"{line}: this tokenizer may not suit this text")
        else:
            notices.append(line)
    return warnings, notices


def _field_remarks(output: OutputPlan, reading: FieldUsage) -> tuple[list[str], list[str]]:
    advice = {
        name: output.recipe.advice(name, kind, reading) for name, kind in reading.unused.items()
    }
    warnings = [f"the field {name!r} is not used: {text}" for name, text in advice.items() if text]
    quiet = [name for name, text in advice.items() if not text]
    notices = [f"fields not used: {', '.join(quiet)}"] * bool(quiet)
    if len(reading.forms) > 1:
        forms = ", ".join(f"{count:,} of {form}" for form, count in reading.forms.items())
        notices.append(f"the records have several forms: {forms}")
    return warnings, notices


def _rewrite_notices(output: OutputPlan, receipts: dict[str, list[Receipt]]) -> list[str]:
    """Where records were split up, the counts are of their pieces."""
    documents = sum(receipt.records for of_split in receipts.values() for receipt in of_split)
    records = sum(
        receipt.source_records or 0
        for split, of_split in receipts.items()
        for receipt in of_split
        if not output.splits[split].is_drawn
    )
    if not output.description.rewritten or documents <= records:
        return []
    return [f"the source's {records:,} records were rewritten into {documents:,}"]


def summarise(output: OutputPlan, receipts: dict[str, list[Receipt]]) -> Manifest:
    splits = {split: _split_info(output, split, found) for split, found in receipts.items()}
    everything = [receipt for found in receipts.values() for receipt in found]
    reasons = _total([info.dropped for info in splits.values()])
    dropped = drop_lines(splits, [reason for reason in reasons if reason not in RULES])
    skipped = [f"skipped {line}" for info in splits.values() for line in info.skipped]
    losses = [*dropped, *skipped[:_SHOWN_RECORDS]]
    curated = report_steps(output, splits, everything)
    if not any(info.rows for info in splits.values()):
        causes = "; ".join([*losses, *drop_lines(splits, list(RULES))])
        raise InputError(
            f"The data gave no rows ({causes or 'it has no records'}). Fix the data before a "
            "retry, or run the command again with other flags."
        )
    from_parts = dict.fromkeys(line for receipt in everything for line in receipt.warnings)
    warnings, notices = _remarks(output, splits)
    reading = None
    if output.reading:
        readings = [receipt.reading for receipt in everything]
        reading = merged([*filter(None, readings), replace(output.reading, forms={})])
        output.recipe.require_fields_used(reading, output.path)  # a field may come late in a file
        of_fields = _field_remarks(output, reading)
        warnings, notices = of_fields[0] + warnings, of_fields[1] + notices

    kept = {column.name: _KEPT for split in output.splits.values() for column in split.options.kept}
    kept |= dict.fromkeys(output.description.step_columns, _KEPT)
    kept |= {info.repeats.column: _REPEATS for info in splits.values() if info.repeats}
    cleaning = all_cleaning(receipt.cleaning for receipt in everything)
    notices = [f"cleaned {name}: {changed}" for name, changed in cleaning.items()] + notices
    if passed_over := _total([receipt.passed_over for receipt in everything]):
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in passed_over.items())
        notices.insert(0, f"passed over the records that are no pages: {kinds}")
    return Manifest(
        cleaning=cleaning,
        passed_over=passed_over,
        **asdict(output.description),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        prepkit_version=version("prepkit"),
        engines=sorted({receipt.engine for receipt in everything}),
        warnings=[*losses, *curated.warnings, *warnings],
        notices=[*_rewrite_notices(output, receipts), *curated.notices, *notices, *from_parts],
        drop_warnings=len(dropped),
        benchmarks=dict(curated.benchmarks),
        originals=dict(curated.originals),
        scores=dict(curated.scores),
        columns=output.recipe.columns(output.description.tokenizer) | kept,
        reading=reading,
        splits=splits,
    )
