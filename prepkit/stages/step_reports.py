"""What a manifest says of its steps."""

from collections import Counter

from prepkit.errors import counted
from prepkit.plan.plan import OutputPlan
from prepkit.steps import RULES
from prepkit.steps.base import StepReport
from prepkit.store.manifest import BenchmarkInfo, SplitInfo, added_up
from prepkit.store.parts import Receipt


def drop_lines(splits: dict[str, SplitInfo], reasons: list[str]) -> list[str]:
    """Return a line for each of these reasons for which records were dropped."""
    records = sum(info.records for info in splits.values())
    dropped = added_up(info.dropped for info in splits.values())
    return [
        f"dropped {dropped[reason]:,} of {counted(records, 'record')}: {reason}"
        for reason in reasons
        if dropped[reason]
    ]


def _harsh_rule_warning(output: OutputPlan, splits: dict[str, SplitInfo]) -> str | None:
    """Return a warning if one rule drops over half of the records, unless it is there to sample."""
    records = sum(info.records for info in splits.values())
    dropped = added_up(info.dropped for info in splits.values())
    dropped_by_rule = Counter[str]()
    for step in output.steps:
        if not step.is_sample:
            for reason, rule in step.rules.items():
                dropped_by_rule[rule] += dropped[reason]
    for rule, count in dropped_by_rule.items():
        if count > records / 2:
            return (
                f"the rule {rule} takes most of the records ({count / records:.0%}). "
                "`prepkit dropped` shows which"
            )
    return None


def report_steps(
    output: OutputPlan, splits: dict[str, SplitInfo], receipts: list[Receipt]
) -> StepReport:
    """Gather the steps' reports into one. A step that finds the output unsound raises an error."""
    warnings: list[str] = []
    notices = drop_lines(splits, list(RULES))
    benchmarks: list[tuple[str, BenchmarkInfo]] = []
    originals = Counter[str]()
    scores: list[tuple[str, dict[str, int]]] = []
    if warning := _harsh_rule_warning(output, splits):
        warnings.append(warning)
    for step in output.steps:
        label = step.label_in_receipts
        findings = [receipt.findings[label] for receipt in receipts if label in receipt.findings]
        report = step.report(findings, splits)
        warnings += report.warnings
        notices += report.notices
        benchmarks += report.benchmarks
        originals.update(dict(report.originals))
        scores += report.scores
    return StepReport(
        warnings=tuple(warnings),
        notices=tuple(notices),
        benchmarks=tuple(benchmarks),
        originals=tuple(originals.most_common()),
        scores=tuple(scores),
    )
