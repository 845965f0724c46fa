"""Special tokens that are typed in users' texts: which stay tokens, and when prepkit must ask.

By default they stay ordinary text, or a web page could end a document and a message could forge a
turn. Data that has been rendered already means them, and only its owner can say so.
"""

from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from prepkit.errors import InputError, RecordError
from prepkit.recipes.base import Recipe
from prepkit.sources.records import Fields
from prepkit.tokenize.literals import any_of
from prepkit.tokenize.staged import StagedTokenizer

R = TypeVar("R", bound=Recipe)

_CATALOGUE_TOKEN = "<unk>"  # the Penn Treebank's rare words
_MIN_RECORDS = 3
_MIN_FRACTION = 0.2


def with_live_tokens(
    recipe: R, staged: StagedTokenizer, added: tuple[str, ...], *, is_task: bool
) -> R:
    """Return the recipe with the special tokens that still act as such where they are typed."""
    if recipe.control_tokens:
        return recipe
    # A token that was added for the text is meant there. One that frames the text is not.
    framing = {*staged.named_tokens.values(), *recipe.framing_tokens(staged)}
    meant = {token for token in added if token not in framing} | set(recipe.live_tokens or ())
    if is_task:
        meant.add(_CATALOGUE_TOKEN)
    live = tuple(sorted(meant & staged.special_tokens_by_text.keys()))
    return replace(recipe, live_tokens=live) if live else recipe


def refuse_rendered_text(
    recipe: Recipe, staged: StagedTokenizer, name: str, sample: list[Fields]
) -> None:
    """Ask what special tokens mean, if many of a dataset's first records have them typed in."""
    if recipe.control_tokens or not recipe.has_text:
        return
    pattern = any_of(staged.special_tokens_by_text.keys() - set(recipe.live_tokens or ()))
    typed = list[str]()  # one for each record that has any
    separators = 0
    for fields in sample:
        with suppress(RecordError):
            text = "\n".join(recipe.typed_texts(fields, staged))
            if match := pattern.search(text):
                typed.append(match[0])
                if match[0] == text.strip():
                    separators += 1
    is_common = len(typed) >= max(_MIN_RECORDS, _MIN_FRACTION * len(sample))
    if is_common or separators >= _MIN_RECORDS:
        raise InputError(
            f"{name}: {len(typed)} of the first {len(sample)} records hold special tokens of "
            f"{staged.info.name}, such as {typed[0]}, so the text may have been rendered already. "
            "Give --control-tokens keep if they are meant as tokens, or --control-tokens text if "
            "they are ordinary text."
        )
