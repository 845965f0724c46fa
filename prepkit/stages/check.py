"""The check stage: the loader check of each output that the run sealed."""

from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from prepkit.errors import NotReadyError
from prepkit.plan.plan import Failure
from prepkit.stages.base import Item, Messages, Stage, outputs_of
from prepkit.stages.seal import Seal, output_items
from prepkit.stages.verify import Verify
from prepkit.store.commit import read_json, write_json
from prepkit.store.reports import CheckReport


class Check(Stage):
    name, verb, is_array, is_check, needs_gpu = "check", "Checked", False, True, True

    def list_items(self) -> list[Item]:
        items = output_items(self.plan, lambda output: 0 if self._verify else output.weight / 20e6)
        return [item for item in items if item.work.tokenizer]  # text has no loader

    @cached_property
    def _verify(self) -> Verify | None:
        """The stage that sees to the checksums, if this one does not."""
        stage = Verify(self.plan, self.folder)
        return stage if stage.name in self.plan.stages and stage.items else None

    def remarks(self) -> dict[str, Messages]:
        left = self._verify.unfinished(self._verify.items) if self._verify else []
        passed = {path for path, problem in self._problems().items() if not problem}
        notice = "its checksums were not verified: see `prepkit check`"
        return dict.fromkeys(passed & outputs_of(left), Messages(notices=[notice]))

    def report(self) -> CheckReport | None:
        return read_json(self.folder / "check.json", CheckReport)

    def _problems(self) -> dict[str, str | None]:
        checked = report.outputs if (report := self.report()) else []
        return {str(Path(c.path).relative_to(self.plan.root)): c.problem for c in checked}

    def failures(self) -> dict[str, Failure]:
        found = self._problems().items()
        return {path: Failure(text, cause="failed check") for path, text in found if text}

    def unfinished(self, items: list[Item]) -> list[Item]:
        passed = {path for path, problem in self._problems().items() if not problem}
        return [item for item in items if item.label not in passed]

    def is_done(self, item: Item) -> bool:
        return not self.unfinished([item])

    def run(self, item: Item) -> None:
        if Seal(self.plan, self.folder).unfinished([item]):
            raise NotReadyError("It is not sealed.")
        from prepkit.loading.check import check_outputs

        path, earlier = self.plan.output_dir(item.work).root, self.report()
        report = check_outputs(
            [path], self.plan.batch_size, no_gpu=self.no_gpu, checksums=not self._verify
        )
        others = [o for o in earlier.outputs if o.path != str(path)] if earlier else []
        write_json(self.folder / "check.json", replace(report, outputs=others + report.outputs))
