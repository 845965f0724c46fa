"""A token budget: records are taken in the order of their draws until the next would not fit.

weigh counts each record's tokens, and budget finds the draw at which the total is reached. It
reads a summary of each slice, and then only the records near that draw.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from prepkit.kernels.columns import offsets_of
from prepkit.plan.plan import PartTask
from prepkit.stages.base import Item
from prepkit.stages.curate.shares import CuratingStage, read_array
from prepkit.stages.curate.verdicts import DRAWS, Verdicts
from prepkit.stages.part import weigh_part
from prepkit.stages.tokenize import Tokenize
from prepkit.store.arrays import write_array

_STEPS = 1024  # of the summary, which gives the records and the tokens before each step
_STEP = DRAWS // _STEPS


class _OfBudgets(CuratingStage):
    @cached_property
    def budgets(self) -> dict[str, list[PartTask]]:
        """All the parts of each split that has a budget and a part to build."""
        return {
            planned.cutoff: [PartTask(output, split, part) for part in planned.parts]
            for output in self.plan.stale
            for split, planned in output.splits.items()
            if planned.cutoff and any(part.missing for part in planned.parts)
        }


class Weigh(_OfBudgets):
    name, verb = "weigh", "Weighed"

    @cached_property
    def _tokenize(self) -> Tokenize:
        return Tokenize(self.plan, self.folder)

    def list_items(self) -> list[Item]:
        units = (unit for own in self.budgets.values() for unit in own)
        return [replace(self._tokenize.item(unit), name=str(unit.part.weighing)) for unit in units]

    def worker_megabytes(self) -> int:
        return self._tokenize.worker_megabytes()

    def run(self, item: Item) -> None:
        verdicts = Verdicts(self.plan, item.work, with_budget=False)
        encoder = self._tokenize.encoder_for(item.work)
        positions, tokens = weigh_part(self.plan, item.work, encoder, verdicts)
        order = np.argsort(verdicts.draws[positions])
        draws, tokens = verdicts.draws[positions][order], tokens[order]
        before = draws.searchsorted(np.arange(_STEPS + 1) * _STEP)
        pieces = [before, offsets_of(tokens)[before], np.stack([draws, tokens], axis=1).ravel()]
        write_array(self.path(item.name), np.dtype("<i8"), pieces)


class Budget(_OfBudgets):
    name, verb = "budget", "Found the end of"

    def list_items(self) -> list[Item]:
        return [
            Item(
                name,
                f"{units[0].output.path} {units[0].split}",
                [units[0].output.path],
                len(units) / 50,
                units,
            )
            for name, units in self.budgets.items()
        ]

    def run(self, item: Item) -> None:
        first: PartTask = item.work[0]
        budget = first.output.splits[first.split].amounts.token_budget or 0
        paths, size = [self.path(unit.part.weighing) for unit in item.work], _STEPS + 1
        totals, cutoff = np.zeros(size, np.int64), DRAWS
        for path in paths:
            totals += read_array(path)[size : 2 * size]
        if totals[-1] > budget:
            step = int(totals.searchsorted(budget, "right")) - 1
            near = [
                np.array(own[2 * size :].reshape(-1, 2)[own[step] : own[step + 1]])
                for own in map(read_array, paths)
            ]
            draws, tokens = np.concatenate(near).T
            order = np.argsort(draws)
            fitting = np.cumsum(tokens[order]).searchsorted(budget - totals[step], "right")
            cutoff = draws[order][fitting]
        write_array(self.path(item.name), np.dtype("<i8"), [np.array([cutoff])])
