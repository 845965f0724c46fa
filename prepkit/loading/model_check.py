"""Checking an output on a model: the ids mean the same to it, and the labels give a sound loss."""

from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
import transformers
from msgspec.structs import replace

from prepkit.errors import InputError, PrepkitError, counted
from prepkit.kernels.columns import IGNORE
from prepkit.loading.architecture import miniature, parameter_count
from prepkit.loading.devices import DeviceTransfer, Tensors, as_tensors
from prepkit.loading.leaks import TOLERANCE, full_precision, leaks
from prepkit.loading.model_types import NEEDING_FLAT_ROWS
from prepkit.loading.padding import Batch, keep_documents_apart
from prepkit.loading.views import View, open_view
from prepkit.loading.views.base import highest_id
from prepkit.store.column_info import LABEL_MEANINGS
from prepkit.store.digest import vocabulary_digest
from prepkit.store.manifest import DOCUMENT_LAYOUTS, NOISY_LAYOUTS, Manifest
from prepkit.store.paths import OutputDir

_INPUTS = (
    *("input_ids", "attention_mask", "token_type_ids", "position_ids", "use_cache", "seq_idx"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
)
_BLOCK_LEN = 256  # enough to show something, and cheap
_ROWS_FOR_ENDS = 256
_DOCUMENTS_COMPARED = 3
_MAX_LOADED_PARAMETERS = 2e9  # 8 GB in float32


def _head(view: View) -> str:
    """Return the model head that rows train, as it follows "AutoModelFor" in transformers."""
    manifest = view.manifest
    named = view.padding.named
    if manifest.head is not None:
        return manifest.head
    if named("token_classes"):
        return "TokenClassification"
    if named("class_flags"):
        return "SequenceClassification"
    if manifest.tokenizer.family == "seq2seq":
        return "Seq2SeqLM"
    if manifest.layout in NOISY_LAYOUTS:
        return "PreTraining" if named("class") else "MaskedLM"
    if named("position"):
        return "QuestionAnswering"
    if view.stored_columns["input_ids"].choices:
        return "MultipleChoice"
    return "SequenceClassification" if named("class", "score") else "CausalLM"


@cache
def _pretrained(kind: str, name: str, **options: Any) -> Any:
    """Load a model's config, tokenizer or weights. `kind` names a class of transformers."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise PrepkitError(f"Cannot load {name} as {kind}: {reason}") from error


def require_model(name: str) -> None:
    try:
        _pretrained("AutoConfig", name)
    except PrepkitError as error:
        raise InputError(f"{error} --model takes a Hub name or a folder.") from None


def _tokenizer_of(name: str) -> Any:
    """Return a model's tokenizer, or None if it has none."""
    try:
        tokenizer = _pretrained("AutoTokenizer", name)
    except (PrepkitError, TypeError):
        return None
    # A folder with only a config gives a tokenizer with no vocabulary.
    return tokenizer if len(tokenizer) > len(tokenizer.get_added_vocab()) + 1 else None


class ModelCheck:
    """The checks of one output on one model.

    Each public method returns what it has shown, in words, or None if it does not apply. It raises
    PrepkitError if something is wrong.
    """

    def __init__(self, output: OutputDir, manifest: Manifest, name: str, device: Any) -> None:
        splits = [split for split, info in manifest.splits.items() if info.rows]
        labelled_splits = [split for split in splits if manifest.splits[split].labelled]
        self._split = (labelled_splits or splits)[0]
        self._output = output
        self._manifest = manifest
        self._name = name
        self._device = device
        self._config = _pretrained("AutoConfig", name).get_text_config()
        self._tokenizer = _tokenizer_of(name)
        self._positions: int = getattr(self._config, "max_position_embeddings", None) or 2**31
        self._has_blocks = manifest.layout in DOCUMENT_LAYOUTS
        self._block_len = min(_BLOCK_LEN, self._positions - 2) if self._has_blocks else None
        self._view = open_view(output, manifest, self._split, seq_len=self._block_len)
        self._head = _head(self._view)

    def _stop_ids(self, *configs: Any) -> set[int]:
        """Return the end tokens of some configs or tokenizers, any of which may be None."""
        ends = [getattr(config, "eos_token_id", None) for config in configs]
        return {int(token) for end in ends if end is not None for token in np.ravel(end)}

    def _highest_id(self) -> int:
        if self._manifest.layout in NOISY_LAYOUTS:  # a mask may be any token
            return self._manifest.tokenizer.vocab_size - 1
        views = (open_view(self._output, self._manifest, split) for split in self._manifest.splits)
        return max(self._manifest.tokenizer.pad_id, *map(highest_id, views))

    def vocabulary(self) -> str:
        """Check that the output's ids stand for the same tokens in the model."""
        prepared = self._manifest.tokenizer
        size = self._config.vocab_size
        wrong = f"It was prepared with {prepared.name}, which is not the tokenizer of {self._name}"
        remedy = f"Prepare it with --tokenizer {self._name}."
        lacks_tokens = self._tokenizer and len(self._tokenizer) < prepared.vocab_size
        if self._manifest.tokenizer_files and lacks_tokens:
            raise PrepkitError(
                f"Its tokenizer has tokens that {self._name} lacks. Resize the model's embeddings "
                f"to {prepared.vocab_size:,}, and save it with {self._output.tokenizer}."
            )
        # Some tokenizers have more ids than their own model, which text never gives.
        highest = self._highest_id() if prepared.vocab_size > size else 0
        if highest >= size:
            raise PrepkitError(
                f"{wrong}: its rows have ids up to {highest:,}, and the model has {size:,}. "
                f"{remedy} If tokens were added, resize the model's embeddings."
            )
        if self._tokenizer and prepared.vocabulary:
            if (
                vocabulary_digest(self._tokenizer.get_vocab(), prepared.vocab_size)
                != prepared.vocabulary
            ):
                raise PrepkitError(f"{wrong}: the same ids stand for other tokens. {remedy}")
            return f"the vocabulary is the model's own ({prepared.vocab_size:,} ids of {size:,})"
        stops = self._stop_ids(self._config, self._tokenizer)
        if prepared.vocab_size != size and stops and prepared.end_id not in stops:
            raise PrepkitError(f"{wrong}: they differ in size and in their end token. {remedy}")
        lacking = "the output's manifest" if self._tokenizer else "the model"
        return f"the vocabulary fits; tokens were NOT compared, as {lacking} does not list them"

    @property
    def _auto_class(self) -> str:
        return f"AutoModelFor{self._head}" if self._head else "AutoModel"

    @cached_property
    def _is_too_large(self) -> bool:
        config = _pretrained("AutoConfig", self._name)
        with suppress(ValueError):  # it has no such head, which loading it will say
            count = parameter_count(getattr(transformers, self._auto_class), config)
            return count > _MAX_LOADED_PARAMETERS
        return False

    @cached_property
    def _model(self) -> Any:
        options: dict[str, Any] = {}
        if self._head.endswith("Classification"):  # the model may have a head for other classes
            options |= {"num_labels": len(self._manifest.label_names) or 1}
            options |= {"pad_token_id": self._manifest.tokenizer.pad_id}
        if self._view.padding.named("class_flags"):
            options |= {"problem_type": "multi_label_classification"}
        if self._is_too_large:
            config = _pretrained("AutoConfig", self._name)
            try:
                model = miniature(getattr(transformers, self._auto_class), config, **options)
            except Exception as error:  # each architecture checks its sizes in its own way
                raise PrepkitError(
                    f"{self._name} is too large to load, and no small copy could be made: "
                    f"{error}. Give --model a smaller model of its family."
                ) from error
            with suppress(PrepkitError):
                model.generation_config = _pretrained("GenerationConfig", self._name)
        else:
            options |= {"ignore_mismatched_sizes": self._head.endswith("Classification")}
            model = _pretrained(self._auto_class, self._name, dtype=torch.float32, **options)
        return model.to(self._device)

    def _run(self, batch: Batch) -> Any:
        """Return the model's output for those of a batch's columns that it takes."""
        tensors = DeviceTransfer(self._device).move(batch)
        padding = self._view.padding
        labels = padding.named(*LABEL_MEANINGS, "position") if self._head else []
        taken = [*_INPUTS, *(name for name in labels if not name.startswith("rejected_"))]
        model = self._model
        if not self._head and model.config.is_encoder_decoder:  # only its encoder embeds
            model = model.get_encoder()
        with torch.no_grad():
            return model(**{name: tensors[name] for name in taken if name in tensors})

    def length(self) -> str:
        """Check that the model has positions for the longest row."""
        splits = self._manifest.splits.values()
        longest = self._manifest.seq_len if self._has_blocks else self._view.stored.lengths.max()
        longest = max(int(longest), *(info.longest_row for info in splits))
        if longest > self._positions:
            raise PrepkitError(
                f"Its rows have up to {longest:,} tokens, and the model has {self._positions:,} "
                f"positions. Prepare it with --seq-len {self._positions}."
            )
        return f"rows of up to {longest:,} tokens fit"

    def loss(self) -> str:
        """Check that the first and last rows give a finite loss, or else a finite output."""
        result = self._run(self._view.rows(sorted({0, len(self._view) - 1})))
        loss = result.get("loss")
        value = result[0].sum() if loss is None else loss
        if not value.isfinite():
            raise PrepkitError(f"The model's output on the {self._split} split is {value}.")
        if loss is None:
            outputs = "logits" if self._head else "embeddings"
            return f"the {outputs} are finite; these rows have no labels for the model itself"
        if self._is_too_large:
            return f"the loss is finite, as {self._head} on a small copy with random weights"
        return f"the loss is finite ({value:.3f}, as {self._head})"

    def _teaches_writing(self) -> bool:
        return self._head in ("CausalLM", "Seq2SeqLM") and "labels" in self._view.rows([0])

    def end_token(self) -> str | None:
        """Check that the labels teach the model a token at which it stops generating."""
        if not self._teaches_writing():
            return None
        count = len(self._view)
        generation = getattr(self._model, "generation_config", None)
        indices = [count - 1] if self._has_blocks else range(min(count, _ROWS_FOR_ENDS))
        labels = self._view.rows(indices)["labels"]
        ends = [row[row != IGNORE][-2:].tolist() for row in labels]  # a line break may follow it
        stops = self._stop_ids(self._config, generation, self._tokenizer)
        # A model with no tokenizer beside it often has a placeholder in its config.
        if not self._tokenizer:
            stops.add(self._manifest.tokenizer.end_id or 0)
        ended = sum(not stops.isdisjoint(end) for end in ends)
        if not ended:
            raise PrepkitError(
                f"The model would never learn to stop: the labels end with {ends[0]}, and it "
                f"stops at {sorted(stops)}. Add the last id to eos_token_id in its generation "
                "config, or use a chat template that ends a turn with its EOS."
            )
        if self._has_blocks:
            return "the end token is trained"
        return f"the end token is trained in {ended} of the first {counted(len(ends), 'row')}"

    def _packed_row(self, seq_len: int | None) -> Batch | None:
        """Return the first documents of a row that holds several, or None if no row does."""
        info = self._manifest.splits[self._split]
        first_part = next(part for part in info.parts if part.chunks)
        manifest = replace(self._manifest, splits={self._split: replace(info, parts=[first_part])})
        view = open_view(
            self._output, manifest, self._split, seq_len=seq_len, pack="best_fit", segment_ids=True
        )
        batch = view.rows(range(max(len(view) - 64, 0), len(view)))  # the short ones come last
        row = int(batch["segment_ids"].max(axis=1).argmax())
        segments = batch.pop("segment_ids")[row]
        if segments.max() <= 1:
            return None
        width = int(np.count_nonzero((segments > 0) & (segments <= _DOCUMENTS_COMPARED)))
        return {name: values[row : row + 1, :width] for name, values in batch.items()}

    def _collate_packed(self, rows: list[dict[str, Any]]) -> Tensors:
        flatten = self._config.model_type in NEEDING_FLAT_ROWS
        return as_tensors(keep_documents_apart(self._view.collate(rows), flatten=flatten))

    def packing(self) -> str | None:
        """Check that packed documents give the logits and the loss that they give apart."""
        is_packable = self._manifest.layout in ("rows", "blocks") and self._head == "CausalLM"
        if not (is_packable and self._teaches_writing()):
            return None
        if self._manifest.tokenizer.family != "causal" or self._view.padding.named("verdict"):
            return None
        wider = min(2 * self._view.seq_len, self._positions)
        row = self._packed_row(self._block_len) or self._packed_row(wider)
        if row is None:
            return "packing was NOT checked: no row can hold two of its documents"
        try:
            packed = self._run(keep_documents_apart(row, flatten=False))
        except (RuntimeError, ValueError, ImportError, NotImplementedError) as error:
            raise PrepkitError(
                f"This model cannot take packed documents here: {error} Train it without pack=."
            ) from error
        starts = np.flatnonzero(row["position_ids"][0] == 0)[1:]
        alone = [
            self._run({"input_ids": ids}) for ids in np.split(row["input_ids"], starts, axis=1)
        ]
        logits = torch.cat([result.logits for result in alone], dim=1)
        labels = torch.from_numpy(row["labels"]).long().to(logits.device)
        loss = torch.nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:])
        losses = f"{packed.loss:.6f} packed, {loss:.6f} apart"
        differs = (packed.logits - logits).abs().max() > TOLERANCE * logits.std()
        differs |= not torch.isclose(packed.loss, loss, rtol=TOLERANCE)
        vocab_size = min(self._manifest.tokenizer.vocab_size, self._config.vocab_size)
        if differs or leaks(self._model, self._collate_packed, vocab_size):
            raise PrepkitError(
                f"This model leaks across packed documents: its logits depend on the document "
                f"before (loss {losses}). Train it without pack=."
            )
        return f"packed loss equals unpacked loss ({losses})"


def check_on_model(
    output: OutputDir, manifest: Manifest, model: str, device: torch.device
) -> list[str]:
    """Run every check of an output on a model, and return what they have shown, in words."""
    check = ModelCheck(output, manifest, model, device)
    with full_precision(device):
        results = [
            check.vocabulary(),
            check.length(),
            check.loss(),
            check.end_token(),
            check.packing(),
        ]
    return [result for result in results if result]
