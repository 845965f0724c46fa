"""The tokenizer aliases, with the facts that let synthetic rows be made with no network."""

from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from prepkit.errors import InputError, unknown
from prepkit.store.digest import digest
from prepkit.store.manifest import Family, TokenizerInfo
from prepkit.store.paths import folder_name
from prepkit.tokenize.framing import FIRST as A
from prepkit.tokenize.framing import SECOND as B
from prepkit.tokenize.framing import SpecialTokenTemplate
from prepkit.tokenize.staged import StagedTokenizer


class Alias(NamedTuple):
    repo: str
    family: Family
    vocab_size: int
    pad_id: int
    end_id: int
    single: tuple[int, ...]
    pair: tuple[int, ...]
    pair_types: tuple[int, ...] | None = None


_BERT = ("encoder", 30522, 0, 102, (101, A, 102), (101, A, 102, B, 102), (0, 0, 0, 1, 1))
ALIASES = {
    "bert": Alias("google-bert/bert-base-uncased", *_BERT),  # type: ignore[arg-type]
    "distilbert": Alias("distilbert/distilbert-base-uncased", *_BERT),  # type: ignore[arg-type]
    "roberta": Alias(
        "FacebookAI/roberta-base", "encoder", 50265, 1, 2, (0, A, 2), (0, A, 2, 2, B, 2)
    ),
    "t5": Alias("google-t5/t5-small", "seq2seq", 32100, 0, 1, (A, 1), (A, 1, B, 1)),
    "gpt2": Alias("openai-community/gpt2", "causal", 50257, 50256, 50256, (A,), (A, B)),
    "llama": Alias(
        "TinyLlama/TinyLlama-1.1B-Chat-v1.0", "causal", 32000, 2, 2, (1, A), (1, A, 1, B)
    ),
}
_MASK_IDS = {30522: 103, 50265: 50264}  # by vocabulary size
DEFAULT_FOR_ALL = ("bert", "roberta", "t5", "gpt2")

# The Hub also serves these repositories without their organisation, as in "bert-base-uncased".
_REPOS = {alias.repo.split("/")[1]: alias.repo for alias in ALIASES.values()}
_REPOS |= {name: alias.repo for name, alias in ALIASES.items()}


class Changes(Struct, frozen=True, omit_defaults=True):
    """What flags do to a tokenizer before it is staged."""

    add_tokens: tuple[str, ...] = ()
    eos_token: str | None = None
    pad_token: str | None = None
    source_lang: str | None = None
    target_lang: str | None = None

    @property
    def alters_tokens(self) -> bool:
        return bool(self.add_tokens or self.eos_token or self.pad_token)


class Model(Struct, frozen=True):
    """A chosen tokenizer: its folder under the save folder, and a Hub name or absolute path."""

    label: str
    name: str
    changes: Changes = Changes()

    @property
    def key(self) -> str:
        return self.name if self.changes == Changes() else digest(self.name, self.changes)

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_absolute()


def parse_model(choice: str) -> Model:
    """Read `alias`, `org/name`, `PATH` or `label=` before any of them."""
    label, equals, name = choice.partition("=")
    if not equals or "/" in label:
        label, name = "", choice
    path = Path(name).expanduser()
    label = label or (path.name if path.name not in ("", "..") else path.resolve().name)
    # An alias beats a folder of its name, which may well be an earlier output; "./bert" is one.
    if name not in ALIASES and name and path.is_dir():
        name = str(path.resolve())
    elif path.is_file():
        raise InputError(f"The tokenizer {name!r} is a file. Name the folder that holds it.")
    elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(f"The tokenizer folder {name!r} does not exist.")
    elif not name:
        raise unknown("tokenizer", choice, ALIASES)
    return Model(folder_name("model name", label), _REPOS.get(name, name))


def stand_in(model: Model) -> StagedTokenizer | None:
    """An alias's frames and vocabulary size around a made-up vocabulary."""
    alias = next((alias for alias in ALIASES.values() if alias.repo == model.name), None)
    if alias is None or model.changes.alters_tokens:
        return None
    info = TokenizerInfo(
        name=alias.repo,
        digest=digest("stand-in", alias),
        family=alias.family,
        vocab_size=alias.vocab_size,
        pad_id=alias.pad_id,
        end_id=alias.end_id,
        token_types=alias.pair_types is not None,
    )
    mask_id = _MASK_IDS.get(alias.vocab_size)
    sentinels = list(range(32099, 31999, -1)) if alias.family == "seq2seq" else []
    framing = {token for token in (*alias.pair, alias.pad_id, mask_id) if token is not None}
    return StagedTokenizer(
        info=info,
        single=SpecialTokenTemplate(alias.single, (0,) * len(alias.single)),
        pair=SpecialTokenTemplate(alias.pair, alias.pair_types or (0,) * len(alias.pair)),
        cls_id=alias.single[0] if alias.family == "encoder" else None,
        control_ids=sorted((framing - {A, B}) | set(sentinels)),
        reference="stand-in",
        mask_id=mask_id,
        sentinel_ids=sentinels,
    )
