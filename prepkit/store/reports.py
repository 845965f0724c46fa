"""Records of an output that lie outside it: a loader check's report, and an export's note."""

from msgspec import Struct

from prepkit.store.manifest import TokenizerInfo


class SplitReport(Struct, frozen=True):
    """What the loader check saw of one split, in one format."""

    split: str
    format: str
    rows: int
    tensors: dict[str, str]  # the shape and dtype of each, in the first batch
    batches_per_second: float
    tokens_per_second: float


class OutputReport(Struct, frozen=True):
    """What the loader check saw of one output."""

    path: str
    synthetic: bool = False
    splits: list[SplitReport] = []
    problem: str | None = None
    proofs: list[str] = []  # what was shown on a model


class CheckReport(Struct, frozen=True):
    """The result of a loader check."""

    device: str
    gpu_not_checked: str | None  # the reason
    outputs: list[OutputReport]

    @property
    def passed(self) -> bool:
        return not any(output.problem for output in self.outputs)


EXPORT_KEY = b"prepkit"


class ExportNote(Struct, frozen=True):
    """What a Parquet export says of itself, under EXPORT_KEY in its schema's metadata."""

    tokenizer: TokenizerInfo
    layout: str
    seq_len: int
    synthetic: bool
