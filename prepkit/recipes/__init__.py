"""How records become token columns. A new recipe is a module here and a line in this list."""

from functools import reduce
from operator import or_
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from prepkit.recipes.base import Recipe

_RECIPE_CLASSES = [
    "lm:LanguageModel",
    "lm:CausalLanguageModel",
    "lm:MaskedLanguageModel",
    "lm:SpanCorruption",
    "text:Text",
    "next_sentence:NextSentence",
    "classify:Classify",
    "multi_label:MultiLabel",
    "tagging:Tagging",
    "embedding:Embedding",
    "seq2seq:TextToText",
    "extractive:ExtractiveQa",
    "choice:MultipleChoice",
    "chat.sft:Sft",
    "chat.dpo:Dpo",
    "chat.kto:Kto",
    "chat.reward:Reward",
    "chat.grpo:Grpo",
    "prompted:Solution",
    "prompted:MaskedSolution",
    "pretokenized:Pretokenized",
    "pretokenized:MaskedPretokenized",
    "pretokenized:CorruptedPretokenized",
    "pretokenized:PretokenizedRows",
]

RECIPES: list[type[Recipe]] = [resolve_name(f"{__name__}.{name}") for name in _RECIPE_CLASSES]
# The recipes that --recipe takes, by name. The others are chosen by an option or by the catalogue.
OFFERED = {str(kind.__struct_config__.tag): kind for kind in RECIPES if kind.summary}
OPTIONS = {option.name: option for kind in OFFERED.values() for option in kind.options}

if TYPE_CHECKING:
    AnyRecipe = Recipe
else:  # msgspec tells a stored recipe by its tag
    AnyRecipe = reduce(or_, RECIPES)


def recipe_named(name: str, options: dict[str, Any]) -> Recipe:
    """Return an offered recipe with its options, or the subclass that one of them chooses."""
    for kind in RECIPES:
        if issubclass(kind, OFFERED[name]) and options.get(kind.chosen_by):
            return kind.of(options)
    return OFFERED[name].of(options)


def recipes_with_option(option: str) -> list[str]:
    """Return the names of the recipes that take an option."""
    return [name for name, kind in OFFERED.items() if OPTIONS[option] in kind.options]
