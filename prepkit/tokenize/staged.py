"""A staged tokenizer: all that a job needs to give AutoTokenizer's ids without the network."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from prepkit.errors import DamagedError
from prepkit.store import older
from prepkit.store.commit import commit_folder, discard, read_json
from prepkit.store.digest import has_size
from prepkit.store.manifest import SpecialTokens, TokenizerInfo
from prepkit.tokenize.framing import FIRST, SpecialTokenTemplate, Truncation
from prepkit.tokenize.guard import Guard
from prepkit.tokenize.spelling import OffsetRules

FACTS_FILE = "staged.json"
BACKEND_FILE = "backend.json"
WORDS_FILE = "words.npy"
SAVED_FOLDER = "saved"  # by save_pretrained
# These three are in the folder of an engine's trial.
TRIAL_FILE = "trial.json"
ENGINE_FILE = "engine.json"
SPELLING_FILE = "spelling.npy"
_IN_DIGEST = ("single", "pair", "truncation", "cls_id", "unk_id", "control_ids", "has_offsets")
_IN_DIGEST_IF_SET = ("target", "has_target_vocabulary")

ReferenceKind = Literal["tokenizers", "transformers", "stand-in"]


class TrialResult(Struct, frozen=True, kw_only=True):
    """The engine that passed a tokenizer's trial, or why none did."""

    why: str
    engine: str | None = None
    guard: Guard = Guard()
    offset_rules: OffsetRules | None = None
    sizes: dict[str, int] = {}  # of the files in its folder


class StagedTokenizer(Struct, frozen=True, kw_only=True):
    """The facts of a tokenizer, and the folders that hold its files."""

    info: TokenizerInfo
    single: SpecialTokenTemplate  # for one text
    pair: SpecialTokenTemplate | None  # for two, if prepkit can copy what the tokenizer does
    truncation: Truncation = Truncation()
    cls_id: int | None = None
    unk_id: int | None = None
    control_ids: list[int] = []
    has_offsets: bool = True
    reference: ReferenceKind
    engine: str | None = None
    guard: Guard = Guard()
    special_tokens_by_text: dict[str, int] = {}  # the control tokens and the unknown one
    max_length: int | None = None  # the most tokens that its model takes, if that is known
    folder: str = ""
    mask_id: int | None = None
    sentinel_ids: list[int] = []
    chat_templates: dict[str, str] = {}  # by name; a lone one is "default"
    named_tokens: dict[str, str] = {}  # what a template sees as bos_token, eos_token and so on
    fim_ids: list[int] = []  # the marks of a prefix, a suffix and a middle
    languages: tuple[str | None, str | None] | None = None  # if it tags sources and targets
    has_default_source_language: bool = False  # neither a flag nor its own files chose one
    target: SpecialTokenTemplate | None = None  # if a target is framed otherwise than a source
    has_target_vocabulary: bool = False
    cuts: list[str] = []  # patterns for where a text may be split with no change to its ids
    spelling: OffsetRules | None = None  # if offsets can be calculated from an engine's ids
    why_engine: str = ""  # why it has this engine, or none; empty until that is known
    engine_folder: str = ""
    revision: str | None = None  # the commit of a Hub tokenizer
    sizes: dict[str, int] = {}  # of its files

    @property
    def awaits_trial(self) -> bool:
        """Whether an engine may suit it, and none has been tried."""
        return self.reference != "stand-in" and not self.why_engine

    def after_trial(self, result: TrialResult, folder: Path) -> "StagedTokenizer":
        return replace(
            self,
            engine=result.engine,
            guard=result.guard,
            spelling=result.offset_rules,
            why_engine=result.why,
            engine_folder=str(folder),
            sizes=self.sizes | result.sizes,
        )

    def identity(self) -> dict[str, Any]:
        """Return the facts in the tokenizer's digest, which outputs store and compare."""
        facts = msgspec.to_builtins(self)
        info = facts["info"] | {"name": ""}
        del info["vocabulary"], info["model_type"], info["added_ids"]
        names = [*_IN_DIGEST, *(name for name in _IN_DIGEST_IF_SET if facts[name])]
        identity = {name: facts[name] for name in names}
        return identity | {"info": info} | older.TOKENIZER_DIGEST_CONSTANTS

    def special_tokens(self) -> SpecialTokens:
        """Return the ids that an output records, so that it can be loaded with no tokenizer."""
        ids = list(self.single.ids)
        text_position = ids.index(FIRST)
        return SpecialTokens(
            mask_id=self.mask_id,
            sentinel_ids=self.sentinel_ids,
            control_ids=self.control_ids,
            prefix=ids[:text_position],
            suffix=ids[text_position + 1 :],
            fim_ids=self.fim_ids,
        )

    def file(self, name: str) -> Path:
        if self.engine_folder and name in (ENGINE_FILE, SPELLING_FILE):
            return Path(self.engine_folder, name)
        return Path(self.folder, name)

    def is_whole(self) -> bool:
        """Return whether each file has its size. One cut short may load, and give other ids."""
        if self.folder and not self.sizes:
            return False
        return all(has_size(self.file(name), size) for name, size in self.sizes.items())

    def require_whole(self) -> None:
        if not self.is_whole():
            raise DamagedError(
                f"A file of the tokenizer {self.info.name} in {self.folder} is lost or cut short. "
                "Run the same command again: it stages the tokenizer again."
            )


def read_staged(folder: Path) -> StagedTokenizer | None:
    """Return the tokenizer in a folder, if all of it is there."""
    facts = read_json(folder / FACTS_FILE, StagedTokenizer)
    if facts is None:
        return None
    staged = replace(facts, folder=str(folder))
    return staged if staged.is_whole() else None


def read_trial(folder: Path) -> TrialResult | None:
    """Return the result of the trial in a folder, if all of its files are there."""
    result = read_json(folder / TRIAL_FILE, TrialResult)
    if result and all(has_size(folder / name, size) for name, size in result.sizes.items()):
        return result
    return None


def commit_complete(folder: Path, target: Path, read: Callable[[Path], object]) -> None:
    """Copy a folder to `target`, unless `read` finds a complete one there. The first one wins."""
    if target.exists() and read(target) is None:
        discard(target)
    commit_folder(folder, target, lambda: read(target) is not None)
