"""What a manifest says of its curation."""

import re
from collections import Counter
from typing import NamedTuple

from prepkit.curation.rules import AMOUNTS, CONTAMINATED, REASONS, TOKEN_BUDGET
from prepkit.errors import InputError
from prepkit.plan.plan import OutputPlan, Plan
from prepkit.store.manifest import BenchmarkInfo, SplitInfo, added_up
from prepkit.store.parts import Receipt

_MANY_FOREIGN = 0.1


class Summary(NamedTuple):
    warnings: list[str]
    notices: list[str]
    benchmarks: dict[str, BenchmarkInfo]


def _benchmarks(
    plan: Plan, output: OutputPlan, receipts: list[Receipt]
) -> dict[str, BenchmarkInfo]:
    if plan.curation is None:
        return {}
    sources = (source for source in plan.curation.sources if output.path in source.outputs)
    names = {source.filters.benchmarks for source in sources}
    return {
        name: BenchmarkInfo(
            own.items,
            own.too_short,
            len({item for receipt in receipts for item in receipt.found_items.get(name, ())}),
        )
        for file in filter(None, names)
        for name, own in plan.curation.benchmarks[file].items()
    }


def curation_remarks(
    plan: Plan, output: OutputPlan, splits: dict[str, SplitInfo], receipts: list[Receipt]
) -> Summary:
    found, options = (
        Summary([], [], _benchmarks(plan, output, receipts)),
        output.description.options,
    )
    records = sum(info.records for info in splits.values())
    dropped = added_up(info.dropped for info in splits.values())
    counts = added_up(info.counts for info in splits.values())
    for reason in filter(dropped.get, REASONS):
        found.notices.append(f"dropped {dropped[reason]:,} of {records:,} records: {reason}")
    by_option = Counter[str]()
    for reason in set(REASONS) - set(AMOUNTS):
        by_option[re.sub("^(gopher|fineweb)_.*", r"\1", reason)] += dropped[reason]
    for rule, count in by_option.most_common(1):
        if 2 * count > records:
            found.warnings.append(
                f"the rule {rule} takes most of the records ({count / records:.0%}). "
                "`prepkit dropped` shows which"
            )
    if {"dedup", "against"} & options.keys() and not any("duplicate" in r for r in dropped):
        found.notices.append("no duplicate was found")
    for name, own in found.benchmarks.items():
        held = f"{own.found:,}" if own.found else "none"
        found.notices.append(
            f"{name}: {held} of its {own.items:,} items found; "
            f"{own.too_short:,} too short to look for"
        )
    if "decontaminate" in options and not (found.benchmarks or dropped[CONTAMINATED]):
        found.warnings.append("--decontaminate leaves held-out splits whole, and there is no other")
    foreign = counts["foreign_records"]
    judged = sum(info.records for info in splits.values() if not info.held_out)
    if 2 * foreign > judged:
        raise InputError(
            f"--quality is made for English prose, and {foreign:,} of {judged:,} records seem to "
            "be other text, which it would drop whatever its quality. Leave --quality out, or "
            "choose the English records with --language en or --where."
        )
    if foreign > _MANY_FOREIGN * records:
        found.warnings.append(
            f"--quality is made for English prose, and {foreign:,} of {records:,} records seem to "
            "be other text. To keep those, make a dataset of them, by --language or --where"
        )
    if nulls := counts["null_conditions"]:
        found.warnings.append(f"--where is null for {nulls:,} record(s), which were dropped")
    for split, planned in output.splits.items():
        budget, info = planned.amounts.token_budget, splits[split]
        if budget and info.tokens < budget and TOKEN_BUDGET not in info.dropped:
            found.warnings.append(
                f"{split} has only {info.tokens:,} of the {budget:,} tokens asked for"
            )
    return found
