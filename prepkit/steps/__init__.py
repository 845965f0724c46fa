"""All of curation. A new step is a module here and a line in this list, which is their order."""

from functools import reduce
from operator import or_
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from prepkit.steps.base import Step

_LISTED = [
    "extract:Extract",
    "map_function:MapFunction",
    "clean:Clean",
    "holdout:Holdout",
    "block:Block",
    "where:Where",
    "language:Language",
    "quality:Quality",
    "fineweb2:FineWeb2",
    "c4:C4Lines",
    "quality:QualityOfCleaned",
    "contamination:Contamination",
    "token_count:TokenCount",
    "copy_keys:DedupWithin",
    "copy_keys:Prefer",
    "signature:Signature",
    "duplicates:Duplicates",
    "copies:Copies",
    "same_prompts:PromptSignature",
    "same_prompts:SamePrompts",
    "repeated_lines:LineHashes",
    "repeated_lines:RepeatedLines",
    "score:Score",
    "rank:Rank",
    "sample:FractionSample",
    "budget:RecordSample",
    "repeat:Repeat",
    "budget:Budget",
]
STEPS: list[type[Step]] = [resolve_name(f"{__name__}.{name}") for name in _LISTED]
STEP_OPTIONS = {option.name: option for step in STEPS for option in step.options}
# Each reason for which a step drops a document, in order, with the rule that it belongs to.
RULES = {reason: rule for step in STEPS for reason, rule in step.rules.items()}

if TYPE_CHECKING:
    AnyStep = Step
else:  # the union of all steps, from which msgspec picks a stored one by its tag
    AnyStep = reduce(or_, STEPS)
