"""A staged tokenizer: all that a job needs to give AutoTokenizer's ids without the network."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from prepkit.store.manifest import TokenizerInfo
from prepkit.tokenize.framing import Frame, Truncation
from prepkit.tokenize.guard import Guard

FACTS_FILE = "staged.json"
ENGINE_FILE = "engine.json"
BACKEND_FILE = "backend.json"

ReferenceKind = Literal["tokenizers", "transformers", "stand-in"]


class Staged(Struct, frozen=True, kw_only=True):
    info: TokenizerInfo
    single: Frame
    pair: Frame | None
    truncation: Truncation = Truncation()
    cls_id: int | None = None
    unk_id: int | None = None
    control_ids: list[int] = []
    has_offsets: bool = True
    reference: ReferenceKind
    engine: str | None = None
    guard: Guard = Guard()
    cuts_at_spaces: bool = False
    notices: list[str] = []
    folder: str = ""

    def file(self, name: str) -> Path:
        return Path(self.folder, name)
