"""Curated text, with no tokenizer: one row a document."""

from typing import Any, ClassVar

from prepkit.recipes.encoded import Encoded
from prepkit.recipes.lm import CausalLanguageModel, LanguageModel
from prepkit.recipes.options import TEXT_COLUMN
from prepkit.store.column_info import TEXT, Columns
from prepkit.store.manifest import Layout, TokenizerInfo
from prepkit.tokenize.staged import StagedTokenizer


class Text(LanguageModel, frozen=True, kw_only=True, tag="text"):
    layout: ClassVar[Layout] = "text"
    summary: ClassVar = "Documents as text, to export or to tokenize later"
    options: ClassVar = (TEXT_COLUMN,)
    needs_tokenizer: ClassVar = False

    def for_family(self, staged: StagedTokenizer) -> LanguageModel:
        """Return the recipe by which a step counts its tokens."""
        return CausalLanguageModel(text_column=self.text_column, control_tokens="text")

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        return {"text": TEXT}

    def encode(self, examples: list[str], encoder: Any) -> Encoded:
        encoder.tally.counts["characters"] += sum(map(len, examples))
        result = Encoded()
        result.origins = list(range(len(examples)))
        result.cells["text"] = examples
        return result
