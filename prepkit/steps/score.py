"""--score: a classifier's score of each document. Each model is a step of its own."""

import re
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from prepkit.declarations import Option
from prepkit.errors import InputError, unknown
from prepkit.kernels.columns import Array
from prepkit.sources.fields.lookup import has_column, split_commas
from prepkit.steps.base import Batch, Measure, Options, Report, Resources, StepContext
from prepkit.steps.classifiers import load_classifier, load_fasttext
from prepkit.steps.model_files import LABEL_PREFIX, Model, pin_model
from prepkit.store.column_files import Notes
from prepkit.store.manifest import SCORE_BIN, SplitInfo, added_up

RANK_SUFFIX = "_rank"
_TORCH_MEGABYTES = 3072
_MAX_SCORE = 100  # that a histogram tells apart


class AskedScore(NamedTuple):
    name: str
    model: str
    label: str | None


def scores_in(options: Options) -> list[AskedScore]:
    asked = []
    for entry in split_commas(options.get("score")):
        match = re.fullmatch(r'([A-Za-z]\w{0,40})\s*=\s*"?([^:"]+)(?::([^"]+))?"?', entry, re.ASCII)
        if not match:
            raise InputError(
                f"--score takes NAME=MODEL or NAME=MODEL:LABEL, not {entry!r}. NAME is a word, "
                "such as edu."
            )
        asked.append(AskedScore(match[1].lower(), match[2], match[3]))
    return asked


def _chosen_label(asked: AskedScore, model: Model) -> str | None:
    if asked.label is None:
        if model.is_fasttext or len(model.labels) > 1:
            raise InputError(
                f"{model.name} has the labels {', '.join(model.labels[:20])}. Name the one to "
                f"score by, as --score {asked.name}={model.name}:{model.labels[-1]}."
            )
        return None
    written = asked.label.removeprefix(LABEL_PREFIX)
    alike = [label for label in model.labels if label.casefold() == written.casefold()]
    if written not in model.labels and len(alike) != 1:
        raise unknown(f"label of {model.name}:", written, model.labels)
    return written if written in model.labels else alike[0]


class Score(Measure, frozen=True, kw_only=True, tag="score"):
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
    model: Model
    label: str | None

    @classmethod
    def check(cls, options: Options) -> None:
        scores_in(options)

    @classmethod
    def plan_all(cls, options: Options, context: StepContext) -> list[Self]:
        steps = []
        for asked in scores_in(options):
            context.require_text("score")
            for name in (asked.name, asked.name + RANK_SUFFIX):
                if any(has_column(fields, name) for fields in context.sample):
                    raise InputError(f"The data has a column {name!r}. Give --score another NAME.")
            model = pin_model(asked.model, "--score", context)
            steps.append(cls(name=asked.name, model=model, label=_chosen_label(asked, model)))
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
    def columns(self) -> np.dtype[Any]:
        return np.dtype([(self.name, "<f4"), (f"{self.name} is of a start", "?")])

    def measure(self, batch: Batch) -> Array:
        columns = np.zeros(len(batch), self.columns)
        if self.model.is_fasttext:
            assert self.label
            columns[self.name] = load_fasttext(self.model).probabilities(batch.texts, self.label)
            return columns
        classifier = load_classifier(self.model)
        label = None if self.label is None else self.model.labels.index(self.label)
        scores = classifier.scores(batch.texts, label)
        columns[self.name], columns[f"{self.name} is of a start"] = scores
        batch.notes.update(device=classifier.device, max_tokens=classifier.max_tokens)
        return columns

    def findings(self, columns: Array, notes: Notes, reached: Array) -> dict[str, Any]:
        long = np.count_nonzero(columns[f"{self.name} is of a start"] & reached)
        scores = np.nan_to_num(columns[self.name][reached].astype(float))
        bins = np.floor(scores.clip(-_MAX_SCORE, _MAX_SCORE) / SCORE_BIN + 1e-6)
        edges, counts = np.unique(bins * SCORE_BIN, return_counts=True)
        histogram = {f"{edge:.2f}": int(n) for edge, n in zip(edges, counts, strict=True)}
        return notes | {"scored": len(scores), "long": int(long), "histogram": histogram}

    def report(self, findings: list[dict[str, Any]], splits: dict[str, SplitInfo]) -> Report:
        scored, long = (sum(of_part[name] for of_part in findings) for name in ("scored", "long"))
        notice = f"{self.name}: scored {scored:,} record(s)"
        if devices := sorted({of_part["device"] for of_part in findings if "device" in of_part}):
            notice += f" on {' and '.join(devices)}"
        if long:
            limit = max(of_part.get("max_tokens", 0) for of_part in findings)
            notice += f", {long:,} of them by the first {limit:,} tokens, which the model takes"
        histogram = added_up(of_part.get("histogram", {}) for of_part in findings)
        ordered = {edge: histogram[edge] for edge in sorted(histogram, key=float)}
        return Report(notices=(notice,), scores=((self.name, ordered),))
