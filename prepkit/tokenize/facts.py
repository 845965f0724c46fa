"""What prepkit reads from a loaded tokenizer: its frames, special ids and digest."""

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

Facts = dict[str, Any]  # a model's config.json

_TEXTS = ("one", "two three four five six", "seven eight nine ten and more words", "x y z a b")
_CAUSAL_ARCHITECTURE = re.compile(r"ForCausalLM$|^(GPT2|OpenAIGPT|CTRL)LMHeadModel$")


def first_id(*ids: int | None) -> int | None:
    return next((token for token in ids if token is not None), None)


def family_of(tokenizer: Any, config: Facts, *, has_targets: bool) -> Family:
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


def _max_length(tokenizer: Any, config: Facts) -> int | None:
    limits = (
        tokenizer.model_max_length,  # transformers gives 1e30 where it does not know
        config.get("max_position_embeddings"),
        config.get("n_positions"),
    )
    return min((n for n in limits if isinstance(n, int) and 0 < n <= MAX_SEQ_LEN), default=None)


def truncation_of(tokenizer: Any) -> Truncation:
    return Truncation(tokenizer.truncation_side, "longer" if tokenizer.is_fast else "first")


def _plain(tokenizer: Any, texts: tuple[str, ...]) -> list[list[int]]:
    return [tokenizer(text, add_special_tokens=False).input_ids for text in texts]


def _read_frame(tokenizer: Any, texts: tuple[str, ...]) -> SpecialTokenTemplate | None:
    framed = tokenizer(*texts)
    ids = list(framed.input_ids)
    types = list(framed.get("token_type_ids") or [0] * len(ids))
    after = 0
    for slot, text in zip((FIRST, SECOND), _plain(tokenizer, texts), strict=False):
        places = (at for at in range(after, len(ids)) if ids[at : at + len(text)] == text)
        if (start := next(places, None)) is None:
            return None
        ids[start : start + len(text)] = [slot]
        del types[start + 1 : start + len(text)]
        after = start + 1
    return SpecialTokenTemplate(tuple(ids), tuple(types))


def frame_of(tokenizer: Any, text_count: int) -> SpecialTokenTemplate | None:
    """The frame for one or two texts, if it reproduces the tokenizer at several lengths."""
    frame = _read_frame(tokenizer, _TEXTS[:text_count])
    if frame is None:
        return None
    framer, truncation = TemplateFiller(frame), truncation_of(tokenizer)
    for texts, room in product(product(_TEXTS, repeat=text_count), (4, 5, 9, 200)):
        expected = tokenizer(*texts, truncation=True, max_length=room + frame.overhead)
        row = framer.fill(*truncation.fit(tuple(map(np.array, _plain(tokenizer, texts))), room))
        types = framer.types(row)[0].tolist()
        if np.concatenate(row).tolist() != expected.input_ids:
            return None
        if types != expected.get("token_type_ids", types):
            return None
    return frame


_SPACE_MARKS = "\u0120\u2581"  # byte-level BPE's and SentencePiece's
_BYTE_LEVEL_CONTROLS = set(map(chr, range(0x100, 0x120)))  # line breaks and tabs among them


def word_joins(vocabulary: dict[str, int], control_ids: list[int]) -> Array:
    """For each id: whether it can go on a word, and whether a word can go on after it."""
    marked = {
        "##": sum(token.startswith("##") for token in vocabulary),
        "@@": sum(token.endswith("@@") for token in vocabulary),
        **{mark: sum(token.startswith(mark) for token in vocabulary) for mark in _SPACE_MARKS},
    }
    mark = max(marked, key=marked.__getitem__)

    def is_letter(char: str) -> bool:
        if mark == _SPACE_MARKS[0] and not char.isascii():  # a byte of some other script
            return char != mark and char not in _BYTE_LEVEL_CONTROLS
        return char.isalnum()

    def joins(token: str) -> tuple[bool, bool]:
        if mark == "##":
            return token.startswith(mark), True
        if mark == "@@":
            return True, token.endswith(mark)
        return is_letter(token[:1]), token == mark or is_letter(token[-1:])

    table = np.zeros((max(vocabulary.values()) + 1, 2), bool)
    table[list(vocabulary.values())] = list(map(joins, vocabulary))
    table[control_ids] = False
    return table


def _targets(tokenizer: Any, single: SpecialTokenTemplate) -> dict[str, Any]:
    """The facts of a translation model's tokenizer, as fields of StagedTokenizer."""
    facts: dict[str, Any] = {"languages": languages_of(tokenizer)}
    if target := as_target(tokenizer):
        frame, texts = frame_of(target, 1), (*_TEXTS, "Les élèves étudient. Смотритель спит. 灯台")
        facts["target"] = None if frame == single else frame
        facts["has_target_vocabulary"] = _plain(target, texts) != _plain(tokenizer, texts)
    return facts


def _python_content(saved: Path) -> list[object]:
    config = saved / "tokenizer_config.json"
    settings = json.loads(config.read_bytes())
    files = {f.name: checksum(f) for f in saved.iterdir() if f.is_file() and f != config}
    # These tell where the tokenizer was loaded from, not what it does.
    volatile = ("is_local", "local_files_only", "name_or_path", "cache_dir")
    return [files, {key: value for key, value in settings.items() if key not in volatile}]


def read_facts(
    name: str, tokenizer: Any, backend: str | None, cases: TrialCases, config: Facts, folder: Path
) -> StagedTokenizer:
    """`folder` must already hold the tokenizer, in SAVED_FOLDER."""
    vocabulary = tokenizer.get_vocab()
    single, pair = frame_of(tokenizer, 1), frame_of(tokenizer, 2)
    if single is None:
        raise InputError(f"The tokenizer {name} frames a text in a way that prepkit cannot copy.")
    targets = _targets(tokenizer, single)
    end_id = first_id(tokenizer.eos_token_id, tokenizer.sep_token_id)
    vocab_size = max(vocabulary.values()) + 1
    info = TokenizerInfo(
        name=name,
        digest="",
        family=family_of(tokenizer, config, has_targets=any(targets.values())),
        vocab_size=vocab_size,
        vocabulary=vocabulary_digest(vocabulary, vocab_size),
        pad_id=first_id(tokenizer.pad_token_id, end_id) or 0,
        end_id=end_id,
        token_types="token_type_ids" in tokenizer("a"),
        model_type=str(config.get("model_type") or ""),
    )
    added = tokenizer.added_tokens_decoder
    control = {token for token in added if added[token].special} | set(tokenizer.all_special_ids)
    # GPT-2's "unknown" token is its end token, and is never a sign of lost text.
    unk_id = None if tokenizer.unk_token_id == end_id else tokenizer.unk_token_id
    sentinels = takewhile(vocabulary.__contains__, map("<extra_id_{}>".format, count()))
    templates, named = tokenizer.chat_template or {}, tokenizer.special_tokens_map.items()
    staged = StagedTokenizer(
        info=info,
        single=single,
        pair=pair,
        truncation=truncation_of(tokenizer),
        cls_id=tokenizer.cls_token_id,
        unk_id=unk_id,
        control_ids=sorted(control - {unk_id}),
        special_tokens_by_text={text: id_ for text, id_ in vocabulary.items() if id_ in control},
        max_length=_max_length(tokenizer, config),
        has_offsets=tokenizer.is_fast,
        reference="transformers",
        mask_id=tokenizer.mask_token_id,
        sentinel_ids=[vocabulary[name] for name in sentinels],
        chat_templates=templates if isinstance(templates, dict) else {"default": templates},
        named_tokens={name: token for name, token in named if isinstance(token, str)},
        fim_ids=fim_ids(vocabulary),
        **targets,
    )
    if staged.mask_id is not None:
        np.save(folder / WORDS_FILE, word_joins(vocabulary, staged.control_ids))
    content = digest(
        staged.identity(),
        backend or _python_content(folder / SAVED_FOLDER),
        tokenizer.chat_template,
        [ids.tolist() for ids in cases.expected_ids],
    )
    versions = {package: version(package) for package in ("transformers", "tokenizers")}
    info = replace(info, digest=content, versions=versions)
    return replace(staged, info=info, folder=str(folder))
