"""An output's facts and rows, as lines for one screen."""

from itertools import starmap
from json import dumps
from os.path import commonpath
from pathlib import Path

from rich.console import Console
from rich.text import Text

from prepkit.cli.terminal import Cell, columns, line, say, warn
from prepkit.declarations import flag
from prepkit.launch.status.monitor import Status
from prepkit.loading.origins import Origin
from prepkit.recipes.base import LENGTH_REASONS
from prepkit.review.dropped import Dropped
from prepkit.review.facts import (
    PADDINGS,
    Facts,
    Lengths,
    Sample,
    SplitFacts,
    cut_off_effect,
)
from prepkit.review.versions import Version, shown
from prepkit.store.index import kept_version, sealed_version
from prepkit.store.manifest import Manifest
from prepkit.store.paths import OutputDir
from prepkit.store.reports import CheckReport
from prepkit.store.switch import last_manifest

_BAR = 40
_MAX_LABELS = 6
_MAX_WARNINGS = 3
_MAX_OUTPUTS = 12
_NOT_FOR_REWARDS = "# Its chosen_ids hold no prompt. For RewardTrainer, use --recipe reward."


def _field(name: str, *cells: Cell) -> Text:
    flat = [c.replace("\n", "\\n") if isinstance(c, str) else c for c in cells]
    return line((f"{name:9} ", "dim"), *flat)


def _reading(facts: Facts) -> list[Text]:
    return [_field("fields", str(facts.reading))] if facts.reading else []


def _making(facts: Facts) -> list[Text]:
    if facts.layout == "text":
        characters = sum(split.counts.get("characters", 0) for split in facts.splits.values())
        return [_field("recipe", f"text, {characters:,} characters")]
    tokenizer = facts.tokenizer
    return [
        _field("tokenizer", f"{tokenizer.name} ({tokenizer.family}, {tokenizer.vocab_size:,} ids)"),
        _field(
            "recipe", f"{facts.recipe['name']}, seq_len {facts.seq_len}; {', '.join(facts.formats)}"
        ),
    ]


def _curation(facts: Facts) -> list[Text]:
    options = {name: value for name, value in facts.options.items() if name != "rebuild"}
    flags = [
        flag(n) if value is True else f"{flag(n)} {shown(value)}" for n, value in options.items()
    ]
    return [_field("curation", " ".join(flags))] if flags else []


def versions(output: OutputDir, history: list[Version]) -> list[Text]:
    lines = [line((str(output.root), "bold"))]
    for version in history:
        rows = ", ".join(f"{split} {count:,} rows" for split, count in version.rows.items())
        state = "  (current)" if version.is_current else ""
        created = version.created[:16].replace("T", " ")
        lines.append(line((version.fingerprint[:16], "bold"), f"  {created} UTC  {rows}{state}"))
        lines += [_field("  changed", change) for change in version.changes]
        if version.command:
            lines.append(_field("  command", version.command))
    return lines


def _heading(facts: Facts) -> list[Text]:
    source, tokenizer = facts.source, facts.tokenizer
    more = f" and {len(source.paths) - 2} more" if len(source.paths) > 2 else ""
    where = ", ".join(source.paths[:2]) + more
    revision = f" @ {source.revision[:12]}" if source.revision else ""
    limit = f", the first {source.limit:,} records" if source.limit else ""
    packages = ", ".join(f"{package} {version}" for package, version in tokenizer.versions.items())
    made = (
        f"{facts.created[:10]} by prepkit {facts.prepkit_version} (format {facts.format_version})"
    )
    return [
        line(
            (facts.path, "bold"), ("  SYNTHETIC rows, not real data" * facts.synthetic, "bold red")
        ),
        _field("source", (where or source.name) + revision + limit),
        *_making(facts),
        *_reading(facts),
        *_curation(facts),
        _field("made", made + (f"; {packages}" if packages else "")),
        _field("version", f"fingerprint {facts.fingerprint[:16]}"),
        *([_field("DAMAGED", (facts.damage, "bold red"))] if facts.damage else []),
    ]


def _ledger(facts: Facts) -> list[Text]:
    is_text = facts.layout == "text"

    def row(name: str, split: SplitFacts) -> list[str]:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in split.dropped.items())
        sizes = [split.rows] if is_text else [split.rows, split.tokens]
        numbers = (*sizes, split.records, split.kept)
        dropped = f"{sum(split.dropped.values()):,}" + f" ({reasons})" * bool(reasons)
        return [name, *(f"{number:,}" for number in numbers), dropped]

    header = ["split", "rows", *([] if is_text else ["tokens"]), "records", "= kept", "+ dropped"]
    return columns([header, *(row(name, split) for name, split in facts.splits.items())])


def _histogram(name: str, lengths: Lengths, facts: Facts) -> list[Text]:
    split = facts.splits[name]
    points = ", ".join(f"{point} {value:,}" for point, value in lengths.percentiles.items())
    sampled = f" ({lengths.measured_rows:,} rows)" * (lengths.measured_rows < split.rows)
    lines, low = [_field("lengths", f"{name}{sampled}: {points}")], 1
    tallest = max(found.rows for found in lengths.histogram)
    for found in lengths.histogram:
        bar = "#" * -(-found.rows * _BAR // tallest)
        lines.append(line(f"{f'{low:,}-{found.up_to:,}':>17} ", (bar, "cyan"), f" {found.rows:,}"))
        low = found.up_to + 1
    effect = cut_off_effect(facts, name)
    mark = line((f"{'-' * 17} cut-off {facts.seq_len:,}: {effect}", "yellow"))
    lines.insert(1 + sum(found.up_to <= facts.seq_len for found in lengths.histogram), mark)
    return lines


def _quality(split: SplitFacts) -> list[Text]:
    total = max(sum(split.label_counts.values()), 1)
    commonest = sorted(split.label_counts.items(), key=lambda item: -item[1])
    labels = [f"{name} {count / total:.1%}" for name, count in commonest[:_MAX_LABELS]]
    labels += [f"{len(commonest) - _MAX_LABELS:,} more"] * (len(commonest) > _MAX_LABELS)
    if unlabelled := split.counts.get("unlabelled_rows"):
        labels.append(f"{unlabelled:,} unlabelled")
    padding = ", ".join(f"{share:.1%} {PADDINGS[how]}" for how, share in split.padding.items())
    unknown = f"{split.counts.get('unknown_tokens', 0):,} tokens ({split.unknown_share:.2%})"
    found = {"labels": ", ".join(labels), "padding": padding, "unknown": unknown}
    return [_field(name, text) for name, text in found.items() if text]


def _warnings(warnings: list[str]) -> list[Text]:
    more = [f"{len(warnings) - _MAX_WARNINGS} more: see --json"] * (len(warnings) > _MAX_WARNINGS)
    return [_field("warning", text) for text in warnings[:_MAX_WARNINGS] + more]


def _is_plain() -> bool:
    console = Console()
    return not console.is_terminal or console.no_color or console.color_system is None


def _run(text: str, trained: bool, plain: bool) -> Cell:
    text = text.replace("\n", "\\n")
    if not trained:
        return text
    return f"⟦{text}⟧" if plain else (text, "bold green")


def step(found: list[Origin]) -> list[Text]:
    rows = [
        (o.get("source", ""), f"{o['row']:,}", o["origin"], dumps(o["columns"], ensure_ascii=False))
        for o in found
    ]
    return columns([("source", "row", "record", "kept columns"), *rows])


def samples(found: list[Sample]) -> list[Text]:
    plain, lines = _is_plain(), []
    if any(text.name != "text" for sample in found for text in sample.texts):
        lines.append(line("Trained tokens are ", _run("marked so", True, plain), "."))
    for sample in found:
        lines.append(line((f"{sample.split} row {sample.row}", "bold"), f", from {sample.places}"))
        lines += [
            _field(f"  {t.name}", *(_run(*run, plain) for run in t.shortened()))
            for t in sample.texts
        ]
    return lines


def _cleaning(facts: Facts, *, with_examples: bool) -> list[Text]:
    lines = []
    if facts.passed_over:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in facts.passed_over.items())
        lines.append(_field("no pages", kinds))
    for name, cleaning in facts.cleaning.items():
        lines.append(_field("cleaned", f"{name}: {cleaning}"))
        if with_examples and cleaning.before:
            lines += [_field("  before", cleaning.before), _field("  after", cleaning.after)]
    for name, split in facts.splits.items():
        if split.repeats:
            tokens = f" and {split.repeats.tokens:,} tokens" if split.repeats.tokens else ""
            lines.append(
                _field("repeats", f"an epoch of {name} has {split.repeats.rows:,} rows{tokens}")
            )
    return lines


def inspection(facts: Facts, split: str) -> list[Text]:
    chosen = facts.splits[split]
    return [
        *_heading(facts),
        *_ledger(facts),
        *_cleaning(facts, with_examples=False),
        *(_histogram(split, chosen.lengths, facts) if chosen.lengths else []),
        *([] if facts.layout == "text" else _quality(chosen)),
        *(
            _field(
                "benchmark", f"{name}: {b.found:,} of {b.items:,} items, {b.too_short:,} too short"
            )
            for name, b in facts.benchmarks.items()
        ),
        *_warnings(facts.warnings[facts.drop_warnings :]),
        *map(line, facts.python),
        *[line(_NOT_FOR_REWARDS)] * (facts.layout == "preferences"),
        *samples(facts.samples),
    ]


def overview(
    manifests: dict[OutputDir, Manifest], damage: dict[OutputDir, str | None]
) -> list[Text]:
    """A line for each output, with its splits added up."""
    top = Path(commonpath([output.root.parent.parent for output in manifests]))

    def row(output: OutputDir, manifest: Manifest) -> list[Cell]:
        splits = manifest.splits.values()
        records, kept, rows, tokens = (
            sum(getattr(info, name) for info in splits)
            for name in ("records", "kept", "rows", "tokens")
        )
        notes = ["SYNTHETIC"] * manifest.synthetic + ["DAMAGED"] * bool(damage[output])
        notes += [f"{len(manifest.warnings)} warning(s)"] * bool(manifest.warnings)
        numbers = (f"{n:,}" for n in (manifest.seq_len, records, records - kept, rows, tokens))
        return [
            str(output.root.relative_to(top)),
            manifest.recipe["name"],
            *numbers,
            ", ".join(notes),
        ]

    header = ["output", "recipe", "seq_len", "records", "dropped", "rows", "tokens", "notes"]
    table = columns([header, *starmap(row, manifests.items())])
    return [line(f"In {top}:"), *table, *(_field("DAMAGED", why) for why in damage.values() if why)]


def dropped(reason: str, count: int, records: list[Dropped]) -> list[Text]:
    lines = [line((f"{reason}: {count:,} record(s)", "bold"))]
    for record in records:
        told = {"text": record.text, "because": record.why, "kept": record.kept_text}
        lines.append(line(f"  {record.split}, {record.origin}"))
        lines += [_field(f"    {name:7}", text) for name, text in told.items() if text]
    return lines


def preview(facts: Facts) -> list[Text]:
    lines = [line((facts.path, "bold"), ("  SYNTHETIC" * facts.synthetic, "bold red"))]
    if facts.engine:
        lines.append(_field("engine", facts.engine))
    lines += _reading(facts)
    for name, split in facts.splits.items():
        if split.lengths:
            too_long = sum(split.dropped.get(reason, 0) for reason in LENGTH_REASONS)
            cut = split.counts.get("shortened_rows", 0) + too_long
            over = split.lengths.over_length or min(cut / split.records, 1)
            unlabelled = split.counts.get("unlabelled_rows", 0) / split.rows
            lines.append(
                line(
                    f"{name}, {split.records:,} records: {over:.1%} over {facts.seq_len:,} tokens, "
                    f"{unlabelled:.1%} unlabelled, {split.unknown_share:.2%} unknown tokens"
                )
            )
        shares = [f"{reason} {n / split.records:.1%}" for reason, n in split.dropped.items()]
        lines += [_field("dropped", f"of these in {name}: {', '.join(shares)}")] * bool(shares)
    lines += _cleaning(facts, with_examples=True)
    return [*lines, *(_field("warning", text) for text in facts.warnings), *samples(facts.samples)]


def made(status: Status, root: str) -> list[Text]:
    """What a run's finished outputs hold, and where they are."""
    done = {o.path: OutputDir(Path(o.path)) for o in status.outputs if o.state == "done"}
    found = {p: kept_version(o, sealed_version(o)) or last_manifest(o) for p, o in done.items()}
    manifests = {path: manifest for path, manifest in found.items() if manifest}
    groups = {path: [manifest] for path, manifest in manifests.items()}
    if len(groups) > _MAX_OUTPUTS:
        groups = {f"{len(groups)} outputs in {root}": list(manifests.values())}
    lines = []
    for place, some in groups.items():
        splits = [info for manifest in some for info in manifest.splits.values()]
        rows, tokens = sum(info.rows for info in splits), sum(info.tokens for info in splits)
        characters = sum(info.counts.get("characters", 0) for info in splits)
        size = f"{tokens:,} tokens" if tokens or not characters else f"{characters:,} characters"
        lines.append(line(f"Ready: {rows:,} rows, {size}: ", (place, "bold")))
    return lines


def show_check(report: CheckReport) -> None:
    for output in report.outputs:
        if output.problem:
            warn(f"FAILED {output.path}: {output.problem}")
            continue
        say(f"ok {output.path}{' (SYNTHETIC)' if output.synthetic else ''}")
        for split in output.splits:
            batches, tokens = split.batches_per_second, split.tokens_per_second
            speed = f"{batches:,.0f} batches/s, {tokens:,.0f} tokens/s"
            say(f"  {split.split} ({split.format}): {split.rows:,} rows, {speed}")
            say("    " + ", ".join(f"{name} {kind}" for name, kind in split.tensors.items()))
        for proof in output.proofs:
            say(f"  On the model: {proof}")
    if report.gpu_not_checked:
        say(f"Checked on {report.device}. GPU not checked: {report.gpu_not_checked}.")
    else:
        say(f"Checked on the GPU: {report.device}.")
