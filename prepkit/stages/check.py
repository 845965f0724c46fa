"""The check stage: the loader check of each output that the run sealed."""

from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from prepkit.errors import NotReadyError
from prepkit.plan.plan import Failure, OutputPlan
from prepkit.stages.base import Item, Messages, Stage, outputs_of
from prepkit.stages.seal import Seal, output_items
from prepkit.stages.verify import Verify
from prepkit.store.commit import read_json, write_json
from prepkit.store.reports import CheckReport

_HASHED_BYTES_PER_SECOND = 20e6  # of input


class Check(Stage):
    """Loads batches of each output, on a GPU if there is one. All results go into one report."""

    name = "check"
    verb = "Checked"
    is_array = False
    is_check = True
    needs_gpu = True

    @cached_property
    def _verify_stage(self) -> Verify | None:
        """The stage that verifies the checksums. If there is none, this stage does that too."""
        stage = Verify(self.plan, self.folder)
        return stage if stage.name in self.plan.stages and stage.items else None

    def _seconds_for(self, output: OutputPlan) -> float:
        return 0 if self._verify_stage else output.weight / _HASHED_BYTES_PER_SECOND

    def list_items(self) -> list[Item]:
        items = output_items(self.plan, self._seconds_for)
        return [item for item in items if item.work.tokenizer]  # a text output has no loader

    def report(self) -> CheckReport | None:
        return read_json(self.folder / "check.json", CheckReport)

    def _problems(self) -> dict[str, str | None]:
        """Return what is wrong with each output that has been checked, or None if it passed."""
        report = self.report()
        if report is None:
            return {}
        return {
            str(Path(output.path).relative_to(self.plan.root)): output.problem
            for output in report.outputs
        }

    def _passed_outputs(self) -> set[str]:
        return {path for path, problem in self._problems().items() if not problem}

    def messages(self) -> dict[str, Messages]:
        verify = self._verify_stage
        unverified = outputs_of(verify.unfinished(verify.items)) if verify else set()
        notice = "its checksums were not verified: see `prepkit check`"
        return dict.fromkeys(self._passed_outputs() & unverified, Messages(notices=[notice]))

    def failures(self) -> dict[str, Failure]:
        return {
            path: Failure(problem, cause="failed check")
            for path, problem in self._problems().items()
            if problem
        }

    def unfinished(self, items: list[Item]) -> list[Item]:
        passed = self._passed_outputs()
        return [item for item in items if item.label not in passed]

    def is_done(self, item: Item) -> bool:
        return not self.unfinished([item])

    def run(self, item: Item) -> None:
        if Seal(self.plan, self.folder).unfinished([item]):
            raise NotReadyError("It is not sealed.")
        from prepkit.loading.check import check_outputs

        path = self.plan.output_dir(item.work).root
        earlier_report = self.report()
        report = check_outputs(
            [path], self.plan.batch_size, no_gpu=self.no_gpu, checksums=not self._verify_stage
        )
        if earlier_report:
            others = [output for output in earlier_report.outputs if output.path != str(path)]
            report = replace(report, outputs=others + report.outputs)
        write_json(self.folder / "check.json", report)
