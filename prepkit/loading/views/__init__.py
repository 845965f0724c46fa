"""Training rows over a stored split. A manifest's layout names the view."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from prepkit.errors import InputError, unknown
from prepkit.loading.views import blocks, noisy_blocks, packed, rows
from prepkit.loading.views.base import View, ViewOptions
from prepkit.store.manifest import DOCUMENT_LAYOUTS, MAX_SEQ_LEN, NOISY_LAYOUTS, Layout, Manifest
from prepkit.store.paths import OutputDir

__all__ = ["View", "open_view"]

_VIEWS: dict[Layout, type[View]] = {
    "rows": rows.RowView,
    "blocks": blocks.BlockView,
    "masked_blocks": noisy_blocks.MaskedBlockView,
    "corrupted_blocks": noisy_blocks.CorruptedBlockView,
    "masked_rows": rows.MaskedRowView,
    "sentence_pairs": rows.SentencePairView,
    "preferences": rows.PreferenceView,
    "prompts": rows.PromptView,
}


def _require_infillable(output: OutputDir, manifest: Manifest, options: ViewOptions) -> None:
    if not 0 <= options.fim_rate <= 1:
        raise InputError(f"fim_rate must be from 0 to 1, not {options.fim_rate}.")
    if manifest.layout != "blocks" or options.pack:
        raise InputError("fim_rate is for the blocks of an lm output, and does not go with pack=.")
    if manifest.recipe.get("fim_rate"):
        raise InputError(f"{output.root} was prepared with --fim-rate. Load it without fim_rate.")
    if not (manifest.special_tokens and manifest.special_tokens.fim_ids):
        raise InputError(
            f"fim_rate needs tokens to mark the middle, and {output.root} names none. Prepare it "
            "with --add-tokens '<fim_prefix>,<fim_middle>,<fim_suffix>', or name the tokenizer's "
            "own there."
        )


def _require_suited(view: View) -> None:
    """Refuse the options that a view would not act on."""
    options = view.options
    layout = view.manifest.layout
    made_by = f"{view.output.root} was made by the recipe {view.manifest.recipe['name']}"
    has_token_labels = layout == "rows" and view.padding.named("token_labels")
    if options.shift and not (layout == "blocks" or has_token_labels):
        raise InputError(f"shift is for next-token labels, as lm and sft give, and {made_by}.")
    if options.positions and not options.pack and (layout != "blocks" or options.fim_rate):
        raise InputError(
            f"positions is for an lm output's blocks, without fim_rate, and {made_by}."
        )
    if options.shuffle_documents and (layout not in DOCUMENT_LAYOUTS or options.pack):
        raise InputError(
            "shuffle_documents is for the blocks of lm, mlm and span. Other rows, and packed "
            "ones, hold whole documents, and the loader shuffles them."
        )
    if options.columns and (view.joins_rows or options.shift or layout in NOISY_LAYOUTS):
        raise InputError("columns goes with rows that are loaded as they are stored, one a record.")
    for name in options.columns:
        _require_numbers(view, name)


def _require_numbers(view: View, name: str) -> None:
    """Refuse a column that was not kept, or that does not have numbers in every row."""
    kept = view.stored_columns_meaning("kept")
    if name not in kept:
        raise unknown("kept column", name, kept)
    for batch in view.stored.record_batches():
        values = batch[name]
        while pa.types.is_large_list(values.type) and not values.null_count:
            values = values.flatten()
        if values.null_count or pa.types.is_large_string(values.type):
            raise InputError(
                f"The column {name!r} of {view.output.root} holds text, or lacks some values, so "
                "it cannot join a batch. Give every record numbers there, with --map if need be."
            )


def open_view(output: OutputDir, manifest: Manifest, split: str, **arguments: Any) -> View:
    """Return a split's training rows. `arguments` are ViewOptions' fields; None is the default."""
    if manifest.layout == "text":
        raise InputError(
            f"{output.root} holds text and no ids. Give it to --data with --recipe lm to tokenize "
            "it, or open it with datasets.load_from_disk."
        )
    arguments = {name: value for name, value in arguments.items() if value is not None}
    options = replace(ViewOptions(manifest.seq_len), **arguments)
    if not 2 <= options.seq_len <= MAX_SEQ_LEN:
        raise InputError(
            f"seq_len must be at least 2, and at most {MAX_SEQ_LEN:,}; not {options.seq_len}."
        )
    asks_for_masks = "mask_rate" in arguments or options.whole_words
    if asks_for_masks and manifest.layout not in NOISY_LAYOUTS:
        raise InputError(
            f"mask_rate and whole_words are for masked outputs, and {output.root} was made by "
            f"the recipe {manifest.recipe['name']}."
        )
    if not 0 <= options.mask_rate < 1:
        raise InputError(f"mask_rate must be from 0 to below 1, not {options.mask_rate}.")
    view_class = _VIEWS[manifest.layout] if options.pack is None else packed.PackedView
    if options.fim_rate:
        _require_infillable(output, manifest, options)
        view_class = noisy_blocks.InfillBlockView
    view = view_class(output, manifest, split, options)
    _require_suited(view)
    return view
