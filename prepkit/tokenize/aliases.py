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
    """A tokenizer with a short name. In its templates, A and B stand for the texts."""

    repo: str
    family: Family
    vocab_size: int
    pad_id: int
    end_id: int
    single: tuple[int, ...]
    pair: tuple[int, ...]
    pair_types: tuple[int, ...] | None = None


_BERT = Alias(
    "google-bert/bert-base-uncased",
    family="encoder",
    vocab_size=30522,
    pad_id=0,
    end_id=102,
    single=(101, A, 102),
    pair=(101, A, 102, B, 102),
    pair_types=(0, 0, 0, 1, 1),
)
ALIASES = {
    "bert": _BERT,
    "distilbert": _BERT._replace(repo="distilbert/distilbert-base-uncased"),
    "roberta": Alias(
        "FacebookAI/roberta-base",
        family="encoder",
        vocab_size=50265,
        pad_id=1,
        end_id=2,
        single=(0, A, 2),
        pair=(0, A, 2, 2, B, 2),
    ),
    "t5": Alias(
        "google-t5/t5-small",
        family="seq2seq",
        vocab_size=32100,
        pad_id=0,
        end_id=1,
        single=(A, 1),
        pair=(A, 1, B, 1),
    ),
    "gpt2": Alias(
        "openai-community/gpt2",
        family="causal",
        vocab_size=50257,
        pad_id=50256,
        end_id=50256,
        single=(A,),
        pair=(A, B),
    ),
    "llama": Alias(
        "TinyLlama/TinyLlama-1.1B-Chat-v1.0",
        family="causal",
        vocab_size=32000,
        pad_id=2,
        end_id=2,
        single=(1, A),
        pair=(1, A, 1, B),
    ),
}
# These are not fields of Alias, whose values make a stand-in's digest.
_MASK_ID_BY_VOCAB_SIZE = {30522: 103, 50265: 50264}
_T5_SENTINEL_IDS = range(32099, 31999, -1)

DEFAULT_FOR_ALL = ("bert", "roberta", "t5", "gpt2")

# The Hub also serves these repositories without their organisation, as in "bert-base-uncased".
_REPOS = {alias.repo.split("/")[1]: alias.repo for alias in ALIASES.values()}
_REPOS |= {name: alias.repo for name, alias in ALIASES.items()}


class TokenizerChanges(Struct, frozen=True, omit_defaults=True):
    """What flags do to a tokenizer before it is staged."""

    add_tokens: tuple[str, ...] = ()
    eos_token: str | None = None
    pad_token: str | None = None
    source_lang: str | None = None
    target_lang: str | None = None

    @property
    def alters_tokens(self) -> bool:
        return bool(self.add_tokens or self.eos_token or self.pad_token)


class TokenizerChoice(Struct, frozen=True):
    """A tokenizer that the user has chosen."""

    label: str  # the folder of its outputs, under the save folder
    name: str  # a Hub name, or the absolute path of a folder
    changes: TokenizerChanges = TokenizerChanges()

    @property
    def key(self) -> str:
        """What tells it from the other tokenizers of a job, whatever their labels."""
        return self.name if self.changes == TokenizerChanges() else digest(self.name, self.changes)

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_absolute()


def parse_model(choice: str) -> TokenizerChoice:
    """Read `alias`, `org/name`, `PATH` or `label=` before any of them."""
    label, equals, name = choice.partition("=")
    if not equals or "/" in label:
        label = ""
        name = choice
    path = Path(name).expanduser()
    if not label:
        label = path.resolve().name if path.name in ("", "..") else path.name
    # An alias beats a folder of its name, which may well be an earlier output; "./bert" is one.
    if name not in ALIASES and name and path.is_dir():
        name = str(path.resolve())
    elif path.is_file():
        raise InputError(f"The tokenizer {name!r} is a file. Name the folder that holds it.")
    elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(f"The tokenizer folder {name!r} does not exist.")
    elif not name:
        raise unknown("tokenizer", choice, ALIASES)
    return TokenizerChoice(folder_name("model name", label), _REPOS.get(name, name))


def stand_in(model: TokenizerChoice) -> StagedTokenizer | None:
    """Return a made-up tokenizer with an alias's special tokens and size, or None for no alias."""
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
    mask_id = _MASK_ID_BY_VOCAB_SIZE.get(alias.vocab_size)
    sentinels = list(_T5_SENTINEL_IDS) if alias.family == "seq2seq" else []
    control_ids = {*alias.pair, alias.pad_id, *sentinels} - {A, B}
    if mask_id is not None:
        control_ids.add(mask_id)
    return StagedTokenizer(
        info=info,
        single=SpecialTokenTemplate(alias.single, (0,) * len(alias.single)),
        pair=SpecialTokenTemplate(alias.pair, alias.pair_types or (0,) * len(alias.pair)),
        cls_id=alias.single[0] if alias.family == "encoder" else None,
        control_ids=sorted(control_ids),
        reference="stand-in",
        mask_id=mask_id,
        sentinel_ids=sentinels,
    )
