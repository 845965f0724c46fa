"""What a manifest says of its steps."""

from collections import Counter

from prepkit.plan.plan import OutputPlan
from prepkit.steps import RULES
from prepkit.steps.base import Report
from prepkit.store.manifest import BenchmarkInfo, SplitInfo, added_up
from prepkit.store.parts import Receipt


def drop_lines(splits: dict[str, SplitInfo], reasons: list[str]) -> list[str]:
    records = sum(info.records for info in splits.values())
    dropped = added_up(info.dropped for info in splits.values())
    return [f"dropped {dropped[r]:,} of {records:,} records: {r}" for r in reasons if dropped[r]]


def report_steps(
    output: OutputPlan, splits: dict[str, SplitInfo], receipts: list[Receipt]
) -> Report:
    """Raises InputError if a step finds the output unsound."""
    warnings: list[str] = []
    notices = drop_lines(splits, list(RULES))
    benchmarks: list[tuple[str, BenchmarkInfo]] = []
    originals = Counter[str]()
    scores: list[tuple[str, dict[str, int]]] = []
    records = sum(info.records for info in splits.values())
    dropped = added_up(info.dropped for info in splits.values())
    by_rule = Counter[str]()
    for step in output.steps:
        for reason, rule in {} if step.is_sample else step.rules.items():
            by_rule[rule] += dropped[reason]
    for rule, count in by_rule.most_common(1):
        if 2 * count > records:
            warnings.append(
                f"the rule {rule} takes most of the records ({count / records:.0%}). "
                "`prepkit dropped` shows which"
            )
    for step in output.steps:
        label = step.label_in_receipts
        findings = [receipt.findings[label] for receipt in receipts if label in receipt.findings]
        report = step.report(findings, splits)
        warnings += report.warnings
        notices += report.notices
        benchmarks += report.benchmarks
        originals.update(dict(report.originals))
        scores += report.scores
    return Report(
        warnings=tuple(warnings),
        notices=tuple(notices),
        benchmarks=tuple(benchmarks),
        originals=tuple(originals.most_common()),
        scores=tuple(scores),
    )
