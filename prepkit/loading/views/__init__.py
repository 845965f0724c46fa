"""Training rows over a stored split. A manifest's layout names the view."""

from dataclasses import replace
from typing import Any

from prepkit.errors import InputError
from prepkit.loading.views import blocks, packed, rows
from prepkit.loading.views.base import Options, View
from prepkit.store.manifest import MAX_SEQ_LEN, NOISY_LAYOUTS, Layout, Manifest
from prepkit.store.paths import OutputDir

__all__ = ["View", "open_view"]

_VIEWS: dict[Layout, type[View]] = {
    "rows": rows.RowView,
    "blocks": blocks.BlockView,
    "masked_blocks": blocks.MaskedBlockView,
    "corrupted_blocks": blocks.CorruptedBlockView,
    "masked_rows": rows.MaskedRowView,
    "sentence_pairs": rows.SentencePairView,
    "preferences": rows.PreferenceView,
    "prompts": rows.PromptView,
}


def _require_infillable(output: OutputDir, manifest: Manifest, options: Options) -> None:
    if not 0 <= options.fim_rate <= 1:
        raise InputError(f"fim_rate must be from 0 to 1, not {options.fim_rate}.")
    if manifest.layout != "blocks" or options.pack:
        raise InputError("fim_rate is for the blocks of an lm output, and does not go with pack=.")
    if not (manifest.special_tokens and manifest.special_tokens.fim_ids):
        raise InputError(
            f"fim_rate needs tokens to mark the middle, and {output.root} names none. Prepare it "
            "with --add-tokens '<fim_prefix>,<fim_middle>,<fim_suffix>', or name the tokenizer's "
            "own there."
        )


def open_view(output: OutputDir, manifest: Manifest, split: str, **given: Any) -> View:
    """`given` are fields of Options, where None means the default."""
    if manifest.layout == "text":
        raise InputError(
            f"{output.root} holds text and no ids. Give it to --data with --recipe lm to tokenize "
            "it, or open it with datasets.load_from_disk."
        )
    given = {name: value for name, value in given.items() if value is not None}
    options = replace(Options(manifest.seq_len), **given)
    if not 2 <= options.seq_len <= MAX_SEQ_LEN:
        raise InputError(
            f"seq_len must be at least 2, and at most {MAX_SEQ_LEN:,}; not {options.seq_len}."
        )
    if ("mask_rate" in given or options.whole_words) and manifest.layout not in NOISY_LAYOUTS:
        raise InputError(
            f"mask_rate and whole_words are for masked outputs, and {output.root} was made by "
            f"the recipe {manifest.recipe['name']}."
        )
    if not 0 <= options.mask_rate < 1:
        raise InputError(f"mask_rate must be from 0 to below 1, not {options.mask_rate}.")
    if options.fim_rate:
        _require_infillable(output, manifest, options)
        return blocks.InfillBlockView(output, manifest, split, options)
    kind = _VIEWS[manifest.layout] if options.pack is None else packed.PackedView
    return kind(output, manifest, split, options)
