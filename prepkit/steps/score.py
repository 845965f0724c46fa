"""--score: a classifier's score of each document. Each model is a step of its own."""

import re
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from prepkit.declarations import Option
from prepkit.errors import InputError, counted, unknown
from prepkit.kernels.columns import Array
from prepkit.sources.fields.lookup import has_column, split_commas
from prepkit.steps.base import Measure, MeasureBatch, Options, Resources, StepReport
from prepkit.steps.classifiers import load_classifier, load_fasttext
from prepkit.steps.context import StepContext
from prepkit.steps.model_files import LABEL_PREFIX, PinnedModel, pin_model
from prepkit.store.column_files import Notes
from prepkit.store.manifest import SCORE_BIN, SplitInfo, added_up

RANK_SUFFIX = "_rank"
_TORCH_MEGABYTES = 3072
_MAX_SCORE = 100  # the histogram puts any larger score in its last bin


class ScoreOption(NamedTuple):
    """One NAME=MODEL[:LABEL] of --score."""

    name: str
    model: str
    label: str | None


def scores_in(options: Options) -> list[ScoreOption]:
    """Parse --score, or raise InputError."""
    scores = []
    for entry in split_commas(options.get("score")):
        match = re.fullmatch(r'([A-Za-z]\w{0,40})\s*=\s*"?([^:"]+)(?::([^"]+))?"?', entry, re.ASCII)
        if not match:
            raise InputError(
                f"--score takes NAME=MODEL or NAME=MODEL:LABEL, not {entry!r}. NAME is a word, "
                "such as edu."
            )
        scores.append(ScoreOption(name=match[1].lower(), model=match[2], label=match[3]))
    return scores


def _chosen_label(score: ScoreOption, model: PinnedModel) -> str | None:
    """Return the label to score by, as the model spells it, or None for its one output."""
    if score.label is None:
        if model.is_fasttext or len(model.labels) > 1:
            raise InputError(
                f"{model.name} has the labels {', '.join(model.labels[:20])}. Name the one to "
                f"score by, as --score {score.name}={model.name}:{model.labels[-1]}."
            )
        return None
    written = score.label.removeprefix(LABEL_PREFIX)
    if written in model.labels:
        return written
    in_other_case = [label for label in model.labels if label.casefold() == written.casefold()]
    if len(in_other_case) != 1:
        raise unknown(f"label of {model.name}:", written, model.labels)
    return in_other_case[0]


class Score(Measure, frozen=True, kw_only=True, tag="score"):
    """Scores each document with one classifier. It drops nothing: --where does that."""

    options: ClassVar = (
        Option(
            "score",
            list[str],
            "NAME=MODEL[:LABEL] gives the columns NAME and NAME_rank, by a fastText model or a "
            "sequence classifier, from the Hub or a folder. Repeat it for more.",
            takes_table=True,
            names_models=True,
        ),
    )
    is_costly: ClassVar = True
    is_alone: ClassVar = True

    name: str
    model: PinnedModel
    label: str | None

    @classmethod
    def check(cls, options: Options) -> None:
        scores_in(options)

    @classmethod
    def plan_all(cls, options: Options, context: StepContext) -> list[Self]:
        steps = []
        for score in scores_in(options):
            context.require_text("score")
            for name in (score.name, score.name + RANK_SUFFIX):
                if any(has_column(fields, name) for fields in context.sample):
                    raise InputError(f"The data has a column {name!r}. Give --score another NAME.")
            model = pin_model(score.model, "--score", context)
            steps.append(cls(name=score.name, model=model, label=_chosen_label(score, model)))
        return steps

    def parameters(self) -> object:
        return self.name, self.model.digest, self.label

    @property
    def label_in_receipts(self) -> str:
        return f"{self.tag()} {self.name}"

    @property
    def public(self) -> tuple[str, ...]:  # type: ignore[override]
        return (self.name,)

    @property
    def megabytes_per_second(self) -> float:  # type: ignore[override]
        return 3 if self.model.is_fasttext else 0.3  # the latter on a GPU

    @property
    def resources(self) -> Resources:
        if self.model.is_fasttext:
            return Resources(1024 + self.model.megabytes)
        return Resources(_TORCH_MEGABYTES + 2 * self.model.megabytes, gpus=1)

    @property
    def has_conditions(self) -> bool:
        return False

    @property
    def _truncated_column(self) -> str:
        """The column that says whether the model saw only the start of a text."""
        return f"{self.name} is of a start"

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([(self.name, "<f4"), (self._truncated_column, "?")])

    def measure(self, batch: MeasureBatch) -> Array:
        columns = np.zeros(len(batch), self.columns)
        if self.model.is_fasttext:
            assert self.label
            columns[self.name] = load_fasttext(self.model).probabilities(batch.texts, self.label)
            return columns
        classifier = load_classifier(self.model)
        label = None if self.label is None else self.model.labels.index(self.label)
        columns[self.name], columns[self._truncated_column] = classifier.scores(batch.texts, label)
        batch.notes.update(device=classifier.device, max_tokens=classifier.max_tokens)
        return columns

    def findings(self, columns: Array, notes: Notes, reached: Array) -> dict[str, Any]:
        truncated = np.count_nonzero(columns[self._truncated_column] & reached)
        scores = np.nan_to_num(columns[self.name][reached].astype(float))
        bins = np.floor(scores.clip(-_MAX_SCORE, _MAX_SCORE) / SCORE_BIN + 1e-6)
        edges, counts = np.unique(bins * SCORE_BIN, return_counts=True)
        histogram = {f"{edge:.2f}": int(n) for edge, n in zip(edges, counts, strict=True)}
        return notes | {"scored": len(scores), "long": int(truncated), "histogram": histogram}

    def report(self, findings: list[dict[str, Any]], splits: dict[str, SplitInfo]) -> StepReport:
        scored = sum(finding["scored"] for finding in findings)
        truncated = sum(finding["long"] for finding in findings)
        notice = f"{self.name}: scored {counted(scored, 'record')}"
        if devices := sorted({finding["device"] for finding in findings if "device" in finding}):
            notice += f" on {' and '.join(devices)}"
        if truncated:
            limit = max(finding.get("max_tokens", 0) for finding in findings)
            notice += (
                f", {truncated:,} of them by the first {limit:,} tokens, which the model takes"
            )
        histogram = added_up(finding.get("histogram", {}) for finding in findings)
        ordered = {edge: histogram[edge] for edge in sorted(histogram, key=float)}
        return StepReport(notices=(notice,), scores=((self.name, ordered),))
