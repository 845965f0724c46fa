"""From the receipts of an output's parts to its manifest, with what the user should be told."""

from collections.abc import Iterable
from datetime import UTC, datetime
from importlib.metadata import version

from msgspec.structs import asdict, replace

from prepkit.errors import InputError, counted
from prepkit.plan.plan import OutputPlan
from prepkit.sources.fields.usage import merged
from prepkit.stages.base import Messages
from prepkit.stages.step_reports import drop_lines, report_steps
from prepkit.steps import RULES
from prepkit.store.cleaning import all_cleaning
from prepkit.store.column_info import ColumnInfo, Columns
from prepkit.store.digest import digest
from prepkit.store.manifest import (
    FieldUsage,
    Manifest,
    PartInfo,
    Repeats,
    SplitInfo,
    added_up,
    unknown_share,
)
from prepkit.store.parts import Receipt

HIGH_UNKNOWN_SHARE = 0.05
_MAX_LISTED_RECORDS = 100  # of those that were skipped. `prepkit dropped` lists them all
_MAX_SHOWN_RECORDS = 5
_MIN_ROWS_FOR_ONE_LABEL = 10  # fewer may have the same label by chance
# The counts that any recipe may have: whether each is a warning, and its singular and plural.
_COUNTED = {
    "control_tokens": (
        False,
        "special token written in the text was read as a special token",
        "special tokens written in the text were read as special tokens",
    ),
    "control_tokens_as_text": (
        False,
        "special token written in the text was kept as text",
        "special tokens written in the text were kept as text",
    ),
    "absorbed_end_tokens": (
        False,
        "answer already had its end token, so none was added",
        "answers already had their end token, so none was added",
    ),
}
_KEPT = ColumnInfo("kept", in_batch=False)
_REPEATS = ColumnInfo("repeats", in_batch=False)


def _total(counters: Iterable[dict[str, int]]) -> dict[str, int]:
    """Add counts up, in the order of their names."""
    return dict(sorted(added_up(counters).items()))


def _require_all_labelled(output: OutputPlan, split: str, unlabelled: int, rows: int) -> None:
    """Raise InputError if some of a split's rows lack a label that its loss cannot do without."""
    columns = output.recipe.columns(output.description.tokenizer)
    meanings = {column.meaning for column in columns.values()}
    if "score" in meanings:
        problem = "no score, and a regression loss cannot skip them"
    elif "class_flags" in meanings:
        problem = "no labels, and a multi-label loss cannot skip them"
    else:
        return
    if 0 < unlabelled < rows:
        verb = "has" if unlabelled == 1 else "have"
        raise InputError(
            f"{unlabelled:,} of the {rows:,} rows of the {split} split {verb} {problem}. "
            "Leave them out, with --map for instance."
        )


def _repeats(receipts: list[Receipt]) -> Repeats | None:
    """Return the size of a split's epoch, if some of its rows come several times."""
    if not (receipts and receipts[0].repeats_column):
        return None
    chunks = [chunk for receipt in receipts for chunk in receipt.repeated_chunks]
    return Repeats(
        column=receipts[0].repeats_column,
        rows=sum(rows for rows, _ in chunks),
        tokens=sum(tokens for _, tokens in chunks),
    )


def _split_info(output: OutputPlan, split: str, receipts: list[Receipt]) -> SplitInfo:
    """Add up the receipts of a split's parts. Raise InputError if the split is unsound."""
    plan = output.splits[split]
    counts = _total(receipt.counts for receipt in receipts)
    rows = sum(rows for receipt in receipts for rows, _ in receipt.chunks)
    unlabelled = counts.get("unlabelled_rows", 0)
    output.recipe.verify_split(split, counts)
    _require_all_labelled(output, split, unlabelled, rows)
    longest_row = max((receipt.longest_row for receipt in receipts), default=0)
    checksums = [receipt.sha256 for receipt in receipts]
    return SplitInfo(
        fingerprint=digest(checksums, output.description.label_names),
        records=sum(receipt.records for receipt in receipts),
        kept=sum(receipt.kept for receipt in receipts),
        rows=rows,
        tokens=sum(tokens for receipt in receipts for _, tokens in receipt.chunks),
        labelled=unlabelled < rows or not rows,
        held_out=plan.held_out_recipe is not None,
        drawn=plan.is_drawn,
        longest_row=longest_row if longest_row > output.description.seq_len else 0,
        dropped=_total(receipt.dropped for receipt in receipts),
        counts=counts,
        label_counts=_total(receipt.label_counts for receipt in receipts),
        skipped=[line for receipt in receipts for line in receipt.skipped][:_MAX_LISTED_RECORDS],
        repeats=_repeats(receipts),
        parts=[
            PartInfo(
                part.name, receipt.size, receipt.sha256, receipt.chunks, receipt.repeated_chunks
            )
            for part, receipt in zip(plan.parts, receipts, strict=True)
        ],
    )


def _split_warning(split: str, info: SplitInfo) -> str | None:
    unlabelled = info.counts.get("unlabelled_rows", 0)
    if not info.rows:
        return f"the {split} split is empty"
    if unlabelled and (info.labelled or split == "train"):  # a test split often has no labels
        verb = "has" if unlabelled == 1 else "have"
        return f"{counted(unlabelled, 'row')} of the {split} split {verb} no label"
    if len(info.label_counts) == 1 and info.rows >= _MIN_ROWS_FOR_ONE_LABEL:
        return f"every row of the {split} split has the same label"
    return None


def _split_notices(split: str, info: SplitInfo) -> list[str]:
    notices = []
    if info.repeats:
        size = counted(info.repeats.rows, "row")
        if info.repeats.tokens:
            size += f" and {counted(info.repeats.tokens, 'token')}"
        notices.append(f"with its repeats, {split} has {size}")
    if info.longest_row:
        notices.append(
            f"the {split} split keeps its questions whole, in rows of up to "
            f"{info.longest_row:,} tokens"
        )
    return notices


def _row_messages(output: OutputPlan, splits: dict[str, SplitInfo]) -> Messages:
    """Return what the splits' counts call for: warnings, and notices of what is routine."""
    description = output.description
    counts = _total(info.counts for info in splits.values())
    warnings = []
    notices = []
    for split, info in splits.items():
        if warning := _split_warning(split, info):
            warnings.append(warning)
    if shortened := counts.get("shortened_rows"):
        limit = "their limits" if output.recipe.has_own_limits else f"{description.seq_len} tokens"
        cut_tokens = counted(counts.get("cut_tokens", 0), "token")
        notices.append(f"shortened {counted(shortened, 'row')} to {limit} ({cut_tokens} cut)")
    for name, (is_warning, singular, plural) in (_COUNTED | output.recipe.counted).items():
        if count := counts.get(name):
            line = counted(count, singular, plural)
            if is_warning:
                warnings.append(line)
            else:
                notices.append(line)
    for split, info in splits.items():
        notices += _split_notices(split, info)
    if left_out := description.source.left_out:
        count = description.source.left_out_count
        if count == 1:
            notices.append(f"left out 1 file that is not data: {left_out[0]}")
        else:
            notices.append(f"left out {count:,} files that are not data, such as {left_out[0]}")
    if unknown := counts.get("unknown_tokens"):
        fraction = unknown_share(splits.values())
        line = f"{counted(unknown, 'unknown token')} ({fraction:.1%})"
        if fraction > HIGH_UNKNOWN_SHARE:
            warnings.append(f"{line}: this tokenizer may not suit this text")
        else:
            notices.append(line)
    return Messages(warnings, notices)


def _field_usage(output: OutputPlan, receipts: list[Receipt]) -> FieldUsage | None:
    """Return what became of the fields of all the records. A task's fields are not tracked."""
    if output.reading is None:
        return None
    of_parts = [receipt.reading for receipt in receipts if receipt.reading]
    # The parts have counted the forms of the first records again.
    usage = merged([*of_parts, replace(output.reading, forms={})])
    output.recipe.require_fields_used(usage, output.path)  # a field may come late in a file
    return usage


def _field_messages(output: OutputPlan, usage: FieldUsage | None) -> Messages:
    """Return a warning for each unused field that seems to matter, and a notice of the others."""
    if usage is None:
        return Messages()
    warnings = []
    notices = []
    harmless = []
    for name, kind in usage.unused.items():
        if advice := output.recipe.advice(name, kind, usage):
            warnings.append(f"the field {name!r} is not used: {advice}")
        else:
            harmless.append(name)
    if harmless:
        notices.append(f"fields not used: {', '.join(harmless)}")
    if len(usage.forms) > 1:
        forms = ", ".join(f"{count:,} of {form}" for form, count in usage.forms.items())
        notices.append(f"the records have several forms: {forms}")
    return Messages(warnings, notices)


def _rewrite_notices(output: OutputPlan, receipts: dict[str, list[Receipt]]) -> list[str]:
    """Return a notice if a rewrite split records up, as all other counts are then of the pieces."""
    documents = 0
    records = 0
    for split, split_receipts in receipts.items():
        documents += sum(receipt.records for receipt in split_receipts)
        if not output.splits[split].is_drawn:  # a drawn split reads another's records again
            records += sum(receipt.source_records or 0 for receipt in split_receipts)
    if not output.description.rewritten or documents <= records:
        return []
    subject = counted(records, "record was", "records were")
    return [f"the source's {subject} rewritten into {documents:,}"]


def _columns(output: OutputPlan, splits: dict[str, SplitInfo]) -> Columns:
    """Return every stored column: the recipe's, the kept ones, and that of the repeats."""
    columns = dict(output.recipe.columns(output.description.tokenizer))
    for plan in output.splits.values():
        for column in plan.options.kept:
            columns[column.name] = _KEPT
    for name in output.description.step_columns:
        columns[name] = _KEPT
    for info in splits.values():
        if info.repeats:
            columns[info.repeats.column] = _REPEATS
    return columns


def summarise(output: OutputPlan, receipts: dict[str, list[Receipt]]) -> Manifest:
    """Make an output's manifest from the receipts of each split's parts.

    Raise InputError if the output has no rows, or is unsound in another way.
    """
    splits = {split: _split_info(output, split, receipts[split]) for split in receipts}
    all_receipts = [receipt for split in receipts for receipt in receipts[split]]

    # What a step's rule drops was asked for, and gets a notice. Any other drop gets a warning.
    reasons = _total(info.dropped for info in splits.values())
    drop_warnings = drop_lines(splits, [reason for reason in reasons if reason not in RULES])
    skipped = [f"skipped {line}" for info in splits.values() for line in info.skipped]
    losses = [*drop_warnings, *skipped[:_MAX_SHOWN_RECORDS]]
    steps_report = report_steps(output, splits, all_receipts)
    if not any(info.rows for info in splits.values()):
        causes = "; ".join([*losses, *drop_lines(splits, list(RULES))])
        raise InputError(
            f"The data gave no rows ({causes or 'it has no records'}). Fix the data before a "
            "retry, or run the command again with other flags."
        )

    row_messages = _row_messages(output, splits)
    field_usage = _field_usage(output, all_receipts)
    field_messages = _field_messages(output, field_usage)
    cleaning = all_cleaning(receipt.cleaning for receipt in all_receipts)
    passed_over = _total(receipt.passed_over for receipt in all_receipts)

    notices = [*_rewrite_notices(output, receipts), *steps_report.notices]
    if passed_over:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in passed_over.items())
        notices.append(f"passed over the records that are not web pages: {kinds}")
    notices += [f"cleaned {name}: {changes}" for name, changes in cleaning.items()]
    notices += field_messages.notices + row_messages.notices
    notices += dict.fromkeys(line for receipt in all_receipts for line in receipt.warnings)
    return Manifest(
        **asdict(output.description),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        prepkit_version=version("prepkit"),
        engines=sorted({receipt.engine for receipt in all_receipts}),
        warnings=[
            *losses,
            *steps_report.warnings,
            *field_messages.warnings,
            *row_messages.warnings,
        ],
        notices=notices,
        drop_warnings=len(drop_warnings),
        columns=_columns(output, splits),
        reading=field_usage,
        benchmarks=dict(steps_report.benchmarks),
        originals=dict(steps_report.originals),
        scores=dict(steps_report.scores),
        cleaning=cleaning,
        passed_over=passed_over,
        splits=splits,
    )
