"""An output's facts and rows, as lines for one screen."""

from itertools import starmap
from json import dumps
from math import ceil
from os.path import commonpath
from pathlib import Path

from rich.console import Console
from rich.text import Text

from prepkit.cli.terminal import Cell, columns, first_few, line
from prepkit.declarations import flag
from prepkit.errors import counted
from prepkit.loading.origins import RecordOrigin
from prepkit.recipes.base import LENGTH_REASONS
from prepkit.review.dropped import Dropped
from prepkit.review.facts import PADDINGS, DecodedRow, Facts, Lengths, SplitFacts, cut_off_effect
from prepkit.review.versions import Version, shown
from prepkit.store.manifest import DOCUMENT_LAYOUTS, Manifest
from prepkit.store.paths import OutputDir

_BAR_WIDTH = 40
_MAX_LABELS = 6
_MAX_WARNINGS = 3
_NOT_FOR_REWARDS = "# Its chosen_ids hold no prompt. For RewardTrainer, use --recipe reward."


def _field(name: str, *cells: Cell) -> Text:
    """Return a line with a dim label, and with its line breaks written as \\n."""
    one_line = [cell.replace("\n", "\\n") if isinstance(cell, str) else cell for cell in cells]
    return line((f"{name:9} ", "dim"), *one_line)


def _title(facts: Facts, synthetic_note: str) -> Text:
    if facts.synthetic:
        return line((facts.path, "bold"), (f"  {synthetic_note}", "bold red"))
    return line((facts.path, "bold"))


def _fields_used(facts: Facts) -> list[Text]:
    return [_field("fields", str(facts.reading))] if facts.reading else []


def _source(facts: Facts) -> Text:
    source = facts.source
    text = first_few(source.paths, 2) or source.name
    if source.revision:
        text += f" @ {source.revision[:12]}"
    if source.limit:
        text += f", the first {counted(source.limit, 'record')}"
    return _field("source", text)


def _tokenizer_and_recipe(facts: Facts) -> list[Text]:
    if facts.layout == "text":
        characters = sum(split.counts.get("characters", 0) for split in facts.splits.values())
        return [_field("recipe", f"text, {counted(characters, 'character')}")]
    tokenizer = facts.tokenizer
    formats = ", ".join(facts.formats)
    return [
        _field("tokenizer", f"{tokenizer.name} ({tokenizer.family}, {tokenizer.vocab_size:,} ids)"),
        _field("recipe", f"{facts.recipe['name']}, seq_len {facts.seq_len}; {formats}"),
    ]


def _curation(facts: Facts) -> list[Text]:
    flags = [
        flag(name) if value is True else f"{flag(name)} {shown(value)}"
        for name, value in facts.options.items()
        if name != "rebuild"
    ]
    return [_field("curation", " ".join(flags))] if flags else []


def _heading(facts: Facts) -> list[Text]:
    made_by = f"prepkit {facts.prepkit_version} (format {facts.format_version})"
    if packages := facts.tokenizer.versions:
        made_by += "; " + ", ".join(f"{name} {version}" for name, version in packages.items())
    lines = [
        _title(facts, "SYNTHETIC rows, not real data"),
        _source(facts),
        *_tokenizer_and_recipe(facts),
        *_fields_used(facts),
        *_curation(facts),
        _field("made", f"{facts.created[:10]} by {made_by}"),
        _field("version", f"fingerprint {facts.fingerprint[:16]}"),
    ]
    if facts.damage:
        lines.append(_field("DAMAGED", (facts.damage, "bold red")))
    return lines


def _counts_table(facts: Facts) -> list[Text]:
    """Return a table that accounts for each split's records, as kept or dropped."""
    is_text = facts.layout == "text"

    def row(name: str, split: SplitFacts) -> list[str]:
        sizes = [split.rows] if is_text else [split.rows, split.tokens]
        dropped = f"{sum(split.dropped.values()):,}"
        if split.dropped:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in split.dropped.items())
            dropped += f" ({reasons})"
        return [name, *(f"{number:,}" for number in (*sizes, split.records, split.kept)), dropped]

    size_names = ["rows"] if is_text else ["rows", "tokens"]
    header = ["split", *size_names, "records", "= kept", "+ dropped"]
    return columns([header, *starmap(row, facts.splits.items())])


def _histogram(split: str, lengths: Lengths, facts: Facts) -> list[Text]:
    """Return a bar for each range of a split's lengths, with a line across them at seq_len."""
    title = split
    if lengths.measured_rows < facts.splits[split].rows:
        title += f" ({counted(lengths.measured_rows, 'row')})"
    percentiles = ", ".join(f"{name} {length:,}" for name, length in lengths.percentiles.items())

    bars = []
    tallest = max(bucket.rows for bucket in lengths.histogram)
    shortest = 1
    for bucket in lengths.histogram:
        label = f"{shortest:,}-{bucket.up_to:,}"
        bar = "#" * ceil(bucket.rows * _BAR_WIDTH / tallest)
        bars.append(line(f"{label:>17} ", (bar, "cyan"), f" {bucket.rows:,}"))
        shortest = bucket.up_to + 1
    cut_off = f"{'-' * 17} cut-off {facts.seq_len:,}: {cut_off_effect(facts, split)}"
    bars_that_fit = sum(bucket.up_to <= facts.seq_len for bucket in lengths.histogram)
    bars.insert(bars_that_fit, line((cut_off, "yellow")))
    return [_field("lengths", f"{title}: {percentiles}"), *bars]


def _label_shares(split: SplitFacts) -> str:
    total = max(sum(split.label_counts.values()), 1)
    commonest = sorted(split.label_counts.items(), key=lambda item: -item[1])
    labels = [f"{name} {count / total:.1%}" for name, count in commonest[:_MAX_LABELS]]
    if len(commonest) > _MAX_LABELS:
        labels.append(f"{len(commonest) - _MAX_LABELS:,} more")
    if unlabelled := split.counts.get("unlabelled_rows"):
        labels.append(f"{unlabelled:,} unlabelled")
    return ", ".join(labels)


def _token_statistics(split: SplitFacts) -> list[Text]:
    unknown_tokens = counted(split.counts.get("unknown_tokens", 0), "token")
    texts = {
        "labels": _label_shares(split),
        "padding": ", ".join(
            f"{fraction:.1%} {PADDINGS[batching]}" for batching, fraction in split.padding.items()
        ),
        "unknown": f"{unknown_tokens} ({split.unknown_share:.2%})",
    }
    return [_field(name, text) for name, text in texts.items() if text]


def _warnings(warnings: list[str]) -> list[Text]:
    lines = [_field("warning", text) for text in warnings[:_MAX_WARNINGS]]
    if len(warnings) > _MAX_WARNINGS:
        lines.append(_field("warning", f"{len(warnings) - _MAX_WARNINGS} more: see --json"))
    return lines


def _samples(samples: list[DecodedRow]) -> list[Text]:
    """Return decoded rows. Their trained tokens are in colour, or else in brackets."""
    console = Console()
    has_colour = console.is_terminal and not console.no_color and console.color_system is not None

    def marked(text: str, is_trained: bool) -> Cell:
        text = text.replace("\n", "\\n")
        if not is_trained:
            return text
        return (text, "bold green") if has_colour else f"⟦{text}⟧"

    lines = []
    if any(text.name != "text" for sample in samples for text in sample.texts):
        lines.append(line("Trained tokens are ", marked("marked so", is_trained=True), "."))
    for sample in samples:
        lines.append(line((f"{sample.split} row {sample.row}", "bold"), f", from {sample.places}"))
        for text in sample.texts:
            lines.append(_field(f"  {text.name}", *starmap(marked, text.shortened())))
    return lines


def _cleaning(facts: Facts, *, with_examples: bool) -> list[Text]:
    """Return lines on what was passed over, cleaned and repeated."""
    lines = []
    if facts.passed_over:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in facts.passed_over.items())
        lines.append(_field("not pages", kinds))
    for name, cleaning in facts.cleaning.items():
        lines.append(_field("cleaned", f"{name}: {cleaning}"))
        if with_examples and cleaning.before:
            lines += [_field("  before", cleaning.before), _field("  after", cleaning.after)]
    for name, split in facts.splits.items():
        if split.repeats:
            size = counted(split.repeats.rows, "row")
            if split.repeats.tokens:
                size += f" and {counted(split.repeats.tokens, 'token')}"
            lines.append(_field("repeats", f"an epoch of {name} has {size}"))
    return lines


def inspection(facts: Facts, split_name: str) -> list[Text]:
    """Return all that `inspect` shows of one output, with one of its splits in detail."""
    split = facts.splits[split_name]
    lines = [*_heading(facts), *_counts_table(facts), *_cleaning(facts, with_examples=False)]
    if split.lengths:
        lines += _histogram(split_name, split.lengths, facts)
    if facts.layout != "text":
        lines += _token_statistics(split)
    for name, info in facts.benchmarks.items():
        items = f"{info.found:,} of {counted(info.items, 'item')}"
        lines.append(_field("benchmark", f"{name}: {items}, {info.too_short:,} too short"))
    lines += _warnings(facts.warnings[facts.drop_warnings :])  # the table has shown the drops
    lines += map(line, facts.python)
    if facts.layout == "preferences":
        lines.append(line(_NOT_FOR_REWARDS))
    return lines + _samples(facts.samples)


def overview(
    manifests: dict[OutputDir, Manifest], damage: dict[OutputDir, str | None]
) -> list[Text]:
    """Return a line for each output, with its splits added up."""
    top = Path(commonpath([output.root.parent.parent for output in manifests]))

    def row(output: OutputDir, manifest: Manifest) -> list[Cell]:
        splits = manifest.splits.values()
        numbers = [
            manifest.seq_len,
            sum(split.records for split in splits),
            sum(split.records - split.kept for split in splits),
            sum(split.rows for split in splits),
            sum(split.tokens for split in splits),
        ]
        notes = []
        if manifest.synthetic:
            notes.append("SYNTHETIC")
        if damage[output]:
            notes.append("DAMAGED")
        if manifest.warnings:
            notes.append(counted(len(manifest.warnings), "warning"))
        return [
            str(output.root.relative_to(top)),
            manifest.recipe["name"],
            *(f"{number:,}" for number in numbers),
            ", ".join(notes),
        ]

    header = ["output", "recipe", "seq_len", "records", "dropped", "rows", "tokens", "notes"]
    table = columns([header, *starmap(row, manifests.items())])
    return [line(f"In {top}:"), *table, *(_field("DAMAGED", why) for why in damage.values() if why)]


def versions(output: OutputDir, history: list[Version]) -> list[Text]:
    lines = [line((str(output.root), "bold"))]
    for version in history:
        rows = ", ".join(f"{name} {counted(count, 'row')}" for name, count in version.rows.items())
        state = "  (current)" if version.is_current else ""
        created = version.created[:16].replace("T", " ")
        lines.append(line((version.fingerprint[:16], "bold"), f"  {created} UTC  {rows}{state}"))
        lines += [_field("  changed", change) for change in version.changes]
        if version.command:
            lines.append(_field("  command", version.command))
    return lines


def training_step(records: list[RecordOrigin]) -> list[Text]:
    rows = [
        (
            record.get("source", ""),
            f"{record['row']:,}",
            record["origin"],
            dumps(record["columns"], ensure_ascii=False),
        )
        for record in records
    ]
    return columns([("source", "row", "record", "kept columns"), *rows])


def dropped(reason: str, count: int, examples: list[Dropped]) -> list[Text]:
    lines = [line((f"{reason}: {counted(count, 'record')}", "bold"))]
    for record in examples:
        texts = {"text": record.text, "because": record.why, "kept": record.kept_text}
        lines.append(line(f"  {record.split}, {record.origin}"))
        lines += [_field(f"    {name:7}", text) for name, text in texts.items() if text]
    return lines


def _preview_summary(name: str, split: SplitFacts, lengths: Lengths, facts: Facts) -> Text:
    records = f"{name}, {counted(split.records, 'record')}"
    unknown = f"{split.unknown_share:.2%} unknown tokens"
    if facts.layout in DOCUMENT_LAYOUTS:  # documents are stored whole, and have no labels
        return line(f"{records}: {unknown}")
    # Rows that were shortened or dropped are no longer among those that are measured as too long.
    too_long = split.counts.get("shortened_rows", 0)
    too_long += sum(split.dropped.get(reason, 0) for reason in LENGTH_REASONS)
    over_length = lengths.over_length or min(too_long / split.records, 1)
    unlabelled = split.counts.get("unlabelled_rows", 0) / split.rows
    return line(
        f"{records}: {over_length:.1%} over {facts.seq_len:,} tokens, "
        f"{unlabelled:.1%} unlabelled, {unknown}"
    )


def preview(facts: Facts) -> list[Text]:
    lines = [_title(facts, "SYNTHETIC")]
    if facts.engine:
        lines.append(_field("engine", facts.engine))
    lines += _fields_used(facts)
    for name, split in facts.splits.items():
        if split.lengths:
            lines.append(_preview_summary(name, split, split.lengths, facts))
        if split.dropped:
            fractions = ", ".join(
                f"{reason} {count / split.records:.1%}" for reason, count in split.dropped.items()
            )
            lines.append(_field("dropped", f"of these in {name}: {fractions}"))
    lines += _cleaning(facts, with_examples=True)
    lines += [_field("warning", text) for text in facts.warnings]
    return lines + _samples(facts.samples)
