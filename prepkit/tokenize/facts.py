"""What prepkit reads from a loaded tokenizer: its special tokens, limits and digest."""

import json
import re
from importlib.metadata import version
from itertools import count, product, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from prepkit.errors import InputError
from prepkit.kernels.columns import Array
from prepkit.store.digest import checksum, digest, vocabulary_digest
from prepkit.store.manifest import MAX_SEQ_LEN, Family, TokenizerInfo
from prepkit.tokenize.changes import as_target, fim_ids, languages_of
from prepkit.tokenize.framing import FIRST, SECOND, SpecialTokenTemplate, TemplateFiller, Truncation
from prepkit.tokenize.staged import SAVED_FOLDER, WORDS_FILE, StagedTokenizer
from prepkit.tokenize.trial import TrialCases

ModelConfig = dict[str, Any]  # the content of a model's config.json

_TEXTS = ("one", "two three four five six", "seven eight nine ten and more words", "x y z a b")
_FOREIGN_TEXT = "Les élèves étudient. Смотритель спит. 灯台"
_CAUSAL_ARCHITECTURE = re.compile(r"ForCausalLM$|^(GPT2|OpenAIGPT|CTRL)LMHeadModel$")
_BYTE_LEVEL_SPACE = "\u0120"
_SENTENCEPIECE_SPACE = "\u2581"
_BYTE_LEVEL_CONTROLS = set(map(chr, range(0x100, 0x120)))  # line breaks and tabs among them


def _first_id(*ids: int | None) -> int | None:
    return next((token for token in ids if token is not None), None)


def _family(tokenizer: Any, config: ModelConfig, *, has_targets: bool) -> Family:
    if config.get("is_encoder_decoder") or has_targets:
        return "seq2seq"
    # Causal models borrow other families' tokenizers, as the Chinese GPT-2s do BERT's.
    if any(map(_CAUSAL_ARCHITECTURE.search, config.get("architectures") or [])):
        return "causal"
    if "<extra_id_0>" in tokenizer.get_added_vocab():
        return "seq2seq"
    if tokenizer.mask_token_id is not None and tokenizer.cls_token_id in tokenizer("a").input_ids:
        return "encoder"
    return "causal"


def _max_length(tokenizer: Any, config: ModelConfig) -> int | None:
    """Return the most tokens that the model takes, if its files say."""
    limits = (
        tokenizer.model_max_length,  # transformers gives 1e30 where it does not know
        config.get("max_position_embeddings"),
        config.get("n_positions"),
    )
    known = [limit for limit in limits if isinstance(limit, int) and 0 < limit <= MAX_SEQ_LEN]
    return min(known, default=None)


def _truncation(tokenizer: Any) -> Truncation:
    return Truncation(tokenizer.truncation_side, "longer" if tokenizer.is_fast else "first")


def _bare_ids(tokenizer: Any, texts: tuple[str, ...]) -> list[list[int]]:
    return [tokenizer(text, add_special_tokens=False).input_ids for text in texts]


def _find_sequence(sequence: list[int], ids: list[int], start: int) -> int | None:
    """Return where a sequence first occurs in some ids, from `start` on."""
    for index in range(start, len(ids)):
        if ids[index : index + len(sequence)] == sequence:
            return index
    return None


def _guess_template(tokenizer: Any, texts: tuple[str, ...]) -> SpecialTokenTemplate | None:
    """Encode one text or a pair, and put a placeholder where each text's own ids lie."""
    encoded = tokenizer(*texts)
    ids = list(encoded.input_ids)
    types = list(encoded.get("token_type_ids") or [0] * len(ids))
    search_from = 0
    for placeholder, text_ids in zip((FIRST, SECOND), _bare_ids(tokenizer, texts), strict=False):
        start = _find_sequence(text_ids, ids, search_from)
        if start is None:
            return None
        ids[start : start + len(text_ids)] = [placeholder]
        del types[start + 1 : start + len(text_ids)]
        search_from = start + 1
    return SpecialTokenTemplate(tuple(ids), tuple(types))


def _template(tokenizer: Any, text_count: int) -> SpecialTokenTemplate | None:
    """Return the template for one or two texts, if it matches the tokenizer at several lengths."""
    template = _guess_template(tokenizer, _TEXTS[:text_count])
    if template is None:
        return None
    filler = TemplateFiller(template)
    truncation = _truncation(tokenizer)
    for texts, room in product(product(_TEXTS, repeat=text_count), (4, 5, 9, 200)):
        expected = tokenizer(*texts, truncation=True, max_length=room + template.overhead)
        text_ids = tuple(map(np.array, _bare_ids(tokenizer, texts)))
        row = filler.fill(*truncation.fit(text_ids, room))
        types = filler.types(row)[0].tolist()
        if np.concatenate(row).tolist() != expected.input_ids:
            return None
        if types != expected.get("token_type_ids", types):
            return None
    return template


def _word_marker(vocabulary: dict[str, int]) -> str:
    """Return how a vocabulary marks where words start or go on: by the commonest known marker."""
    counts = {
        "##": sum(token.startswith("##") for token in vocabulary),
        "@@": sum(token.endswith("@@") for token in vocabulary),
    }
    for space in (_BYTE_LEVEL_SPACE, _SENTENCEPIECE_SPACE):
        counts[space] = sum(token.startswith(space) for token in vocabulary)
    return max(counts, key=counts.__getitem__)


def _word_joins(vocabulary: dict[str, int], control_ids: list[int]) -> Array:
    """Return two flags for each id: it can continue a word, and a word can continue after it."""
    marker = _word_marker(vocabulary)

    def is_letter(char: str) -> bool:
        if marker == _BYTE_LEVEL_SPACE and not char.isascii():  # a byte of some other script
            return char != marker and char not in _BYTE_LEVEL_CONTROLS
        return char.isalnum()

    def joins(token: str) -> tuple[bool, bool]:
        if marker == "##":
            return token.startswith(marker), True
        if marker == "@@":
            return True, token.endswith(marker)
        return is_letter(token[:1]), token == marker or is_letter(token[-1:])

    table = np.zeros((max(vocabulary.values()) + 1, 2), bool)
    table[list(vocabulary.values())] = list(map(joins, vocabulary))
    table[control_ids] = False
    return table


def _translation_facts(tokenizer: Any, source_template: SpecialTokenTemplate) -> dict[str, Any]:
    """Return how a tokenizer treats languages and targets, as fields of StagedTokenizer."""
    facts: dict[str, Any] = {"languages": languages_of(tokenizer)}
    if target := as_target(tokenizer):
        template = _template(target, text_count=1)
        facts["target"] = None if template == source_template else template
        texts = (*_TEXTS, _FOREIGN_TEXT)
        facts["has_target_vocabulary"] = _bare_ids(target, texts) != _bare_ids(tokenizer, texts)
    return facts


def _saved_content(folder: Path) -> list[object]:
    """Return the checksums and settings that identify a Python tokenizer, for its digest."""
    config = folder / "tokenizer_config.json"
    files = [path for path in folder.iterdir() if path.is_file() and path != config]
    checksums = {file.name: checksum(file) for file in files}
    # These tell where the tokenizer was loaded from, not what it does.
    volatile = ("is_local", "local_files_only", "name_or_path", "cache_dir")
    settings = json.loads(config.read_bytes())
    return [checksums, {key: value for key, value in settings.items() if key not in volatile}]


def _chat_templates(tokenizer: Any) -> dict[str, str]:
    templates = tokenizer.chat_template or {}
    return templates if isinstance(templates, dict) else {"default": templates}


def read_facts(
    name: str,
    tokenizer: Any,
    backend: str | None,
    cases: TrialCases,
    config: ModelConfig,
    folder: Path,
) -> StagedTokenizer:
    """Return a loaded tokenizer's facts, with transformers as its reference and no engine.

    Args:
        backend: The JSON of its Rust pipeline, or None if it is written in Python.
        cases: Their ids go into its digest.
        folder: Where it is being staged. SAVED_FOLDER there must already hold it.
    """
    vocabulary = tokenizer.get_vocab()
    single = _template(tokenizer, text_count=1)
    pair = _template(tokenizer, text_count=2)
    if single is None:
        raise InputError(
            f"The tokenizer {name} adds special tokens to a text in a way that prepkit cannot copy."
        )
    translation_facts = _translation_facts(tokenizer, single)
    end_id = _first_id(tokenizer.eos_token_id, tokenizer.sep_token_id)
    vocab_size = max(vocabulary.values()) + 1
    info = TokenizerInfo(
        name=name,
        digest="",
        family=_family(tokenizer, config, has_targets=any(translation_facts.values())),
        vocab_size=vocab_size,
        vocabulary=vocabulary_digest(vocabulary, vocab_size),
        pad_id=_first_id(tokenizer.pad_token_id, end_id) or 0,
        end_id=end_id,
        token_types="token_type_ids" in tokenizer("a"),
        model_type=str(config.get("model_type") or ""),
    )
    special_ids = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
    special_ids |= set(tokenizer.all_special_ids)
    # GPT-2's "unknown" token is its end token, and is never a sign of lost text.
    unk_id = None if tokenizer.unk_token_id == end_id else tokenizer.unk_token_id
    sentinels = takewhile(vocabulary.__contains__, (f"<extra_id_{index}>" for index in count()))
    tokens_by_role = tokenizer.special_tokens_map
    staged = StagedTokenizer(
        info=info,
        single=single,
        pair=pair,
        truncation=_truncation(tokenizer),
        cls_id=tokenizer.cls_token_id,
        unk_id=unk_id,
        control_ids=sorted(special_ids - {unk_id}),
        special_tokens_by_text={
            text: id_ for text, id_ in vocabulary.items() if id_ in special_ids
        },
        max_length=_max_length(tokenizer, config),
        has_offsets=tokenizer.is_fast,
        reference="transformers",
        mask_id=tokenizer.mask_token_id,
        sentinel_ids=[vocabulary[sentinel] for sentinel in sentinels],
        chat_templates=_chat_templates(tokenizer),
        named_tokens={role: text for role, text in tokens_by_role.items() if isinstance(text, str)},
        fim_ids=fim_ids(vocabulary),
        **translation_facts,
    )
    if staged.mask_id is not None:  # for masking whole words
        np.save(folder / WORDS_FILE, _word_joins(vocabulary, staged.control_ids))
    content_digest = digest(
        staged.identity(),
        backend or _saved_content(folder / SAVED_FOLDER),
        tokenizer.chat_template,
        [ids.tolist() for ids in cases.expected_ids],
    )
    versions = {package: version(package) for package in ("transformers", "tokenizers")}
    info = replace(info, digest=content_digest, versions=versions)
    return replace(staged, info=info, folder=str(folder))
