"""In the staging process: applying flags to a tokenizer, and finding how it treats targets."""

import re
from typing import Any

from prepkit.errors import InputError, suggest
from prepkit.tokenize.aliases import TokenizerChanges

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
# Such as NLLB's fra_Latn, mBART's fr_XX and M2M100's __fr__, whose code is the part inside.
_LANGUAGE = re.compile(r"[a-z]{2,3}_[A-Z][A-Za-z]{1,3}|__([a-z]{2,3})__")
_FIM_MARKS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),
    tuple(f"<\uff5cfim\u2581{name}\uff5c>" for name in ("begin", "hole", "end")),
)


def fim_ids(vocabulary: dict[str, int]) -> list[int]:
    """Return the ids of fill-in-the-middle's prefix, suffix and middle marks, if it has them."""
    for marks in _FIM_MARKS:
        if all(mark in vocabulary for mark in marks):
            return [vocabulary[mark] for mark in marks]
    return []


def languages_of(tokenizer: Any) -> tuple[str | None, str | None] | None:
    """Return a tokenizer's source and target language, or None if it does not tag languages."""
    if "tgt_lang" not in vars(tokenizer) and "_tgt_lang" not in vars(tokenizer):
        return None
    return tokenizer.src_lang, tokenizer.tgt_lang


def lacks_target_language(tokenizer: Any) -> bool:
    """Return whether a tokenizer tags languages, and has not been told the target's."""
    return languages_of(tokenizer) is not None and not tokenizer.tgt_lang


def _language_code(tokenizer: Any, name: str, flag: str, code: str) -> str:
    """Return the tokenizer's code for what a flag gives. `fr` will do if only one starts so."""
    matches = filter(None, map(_LANGUAGE.fullmatch, tokenizer.get_vocab()))
    in_vocabulary = {match[1] or match[0] for match in matches}
    known_codes = sorted({*in_vocabulary, *getattr(tokenizer, "lang_code_to_id", ())})
    if code in known_codes or code in tokenizer.get_added_vocab():
        return code
    completions = [known for known in known_codes if known.startswith(f"{code}_")]
    if len(completions) == 1:
        return str(completions[0])
    raise InputError(f"{name} has no language {code!r} for {flag}. {suggest(code, known_codes)}")


def apply_changes(tokenizer: Any, name: str, changes: TokenizerChanges) -> None:
    """Change a loaded tokenizer as the flags ask.

    An added token that is shaped like a tag becomes a special one, and any other a word.
    """
    for token in changes.add_tokens:
        if _TAG.fullmatch(token):
            special = {"extra_special_tokens": [token]}
            tokenizer.add_special_tokens(special, replace_extra_special_tokens=False)
        else:
            tokenizer.add_tokens([token])
    roles = {"eos_token": changes.eos_token, "pad_token": changes.pad_token}
    tokens_by_role = {role: token for role, token in roles.items() if token}
    if tokens_by_role:
        tokenizer.add_special_tokens(tokens_by_role)
    if languages_of(tokenizer) is not None:
        if code := changes.target_lang:
            tokenizer.tgt_lang = _language_code(tokenizer, name, "--target-lang", code)
        if code := changes.source_lang:
            tokenizer.src_lang = _language_code(tokenizer, name, "--source-lang", code)


class TargetTokenizer:
    """Wraps a tokenizer, so that it takes every text as a target."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.truncation_side = tokenizer.truncation_side
        self.is_fast = tokenizer.is_fast

    def __call__(self, text: str, **options: Any) -> Any:
        return self._tokenizer(text_target=text, **options)


def as_target(tokenizer: Any) -> TargetTokenizer | None:
    """Return the tokenizer of targets, or None if it cannot tag one for lack of a language."""
    if lacks_target_language(tokenizer):
        return None
    target = TargetTokenizer(tokenizer)
    try:
        target("a")
    except (KeyError, TypeError, ValueError):
        return None
    return target
