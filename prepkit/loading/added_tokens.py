"""Giving a model embeddings for an output's added tokens, and seeing that they are trained."""

import logging
from collections.abc import Collection
from typing import Any

import torch

from prepkit.errors import InputError
from prepkit.loading.views import View
from prepkit.loading.views.base import highest_id
from prepkit.store.manifest import Manifest

log = logging.getLogger("prepkit")


def _grow_embeddings(model: Any, size: int) -> None:
    if hasattr(model, "peft_config"):
        raise InputError(
            f"The model has adapters already, and needs embeddings for {size:,} tokens. Give "
            "trainer() the base model and peft_config=, or resize it before adding the adapters."
        )
    log.info("The model gets embeddings for the added tokens: %d in all.", size)
    # The same on every rank, and in a reference model, whose first loss would else be off.
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model.resize_token_embeddings(size)


def _embedding_layers(model: Any) -> dict[str, Any]:
    """Return the input embeddings by their name, then the output layer if there is one."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    names = {module: name for name, module in model.named_modules()}
    return {names[layer]: layer for layer in layers if layer is not None}


def _is_named(layer: str, names: Collection[str] | str | None) -> bool:
    """Return whether PEFT would take one of these names, or this name, for a layer."""
    listed = [names] if isinstance(names, str) else names or []
    return any(layer == name or layer.endswith(f".{name}") for name in listed)


def _train_with_adapters(peft_config: Any, model: Any, ids: set[int]) -> None:
    """Change a PEFT config so that these tokens' rows train, which it would leave frozen."""
    layers = _embedding_layers(model)
    is_tied = len({id(layer.weight) for layer in layers.values()}) < len(layers)
    if any(_is_named(name, getattr(peft_config, "target_modules", None)) for name in layers):
        return  # the adapters move every row
    saved = getattr(peft_config, "modules_to_save", None) or []
    if not hasattr(peft_config, "modules_to_save"):
        raise InputError(
            f"A {type(peft_config).__name__} cannot train the embeddings of added tokens, so the "
            "model would never learn them. Use LoRA, or prepare the data with no added token."
        )
    trains_rows = hasattr(peft_config, "trainable_token_indices")
    if not trains_rows or any(_is_named(name, saved) for name in layers):
        unsaved = [name for name in layers if not _is_named(name, saved)]
        peft_config.modules_to_save = [*saved, *unsaved]
        if is_tied and hasattr(peft_config, "ensure_weight_tying"):
            peft_config.ensure_weight_tying = True
        return
    input_layer = next(iter(layers))
    requested = peft_config.trainable_token_indices or {}
    if not isinstance(requested, dict):
        requested = {input_layer: requested}
    rows_by_layer = {}
    embedding_rows = set(ids)
    for name, rows in requested.items():
        if any(_is_named(layer, name) for layer in layers):
            embedding_rows.update(rows)
        else:
            rows_by_layer[name] = rows
    # PEFT itself follows a tied output layer.
    trained_layers = [input_layer] if is_tied else list(layers)
    rows_by_layer |= dict.fromkeys(trained_layers, sorted(embedding_rows))
    peft_config.trainable_token_indices = rows_by_layer


def expose_output_bias(model: Any) -> None:
    """Let TRL read the output layer's bias, which PEFT's wrapper for trainable tokens hides."""
    layer = model.get_output_embeddings()
    if hasattr(layer, "token_adapter") and not hasattr(layer, "bias"):
        vars(layer)["bias"] = layer.original_module.bias  # and not as a second parameter


def _require_trainable(model: Any) -> None:
    """Refuse a model whose adapters were added with the embeddings frozen."""
    if not any(parameter.requires_grad for parameter in model.get_input_embeddings().parameters()):
        raise InputError(
            "The model's embeddings are frozen, so it would never learn the output's added tokens. "
            "Give trainer() the base model and peft_config=, or add the adapters with "
            "trainable_token_indices or modules_to_save."
        )


def _tokens_to_learn(manifest: Manifest, tokenizer: Any) -> set[int]:
    """Return the tokens that flags added, and those of a chat template that a flag gave."""
    ids = set(manifest.tokenizer.added_ids)
    if "chat_template.jinja" in manifest.tokenizer_files:
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
        template = str(tokenizer.chat_template)
        ids |= {index for token, index in tokenizer.get_added_vocab().items() if token in template}
    return ids


class EmbeddingFitter:
    """Makes each model ready for some outputs' tokens, before a trainer wraps or runs it."""

    def __init__(self, views: list[View], tokenizer: Any, peft_config: Any) -> None:
        self._views = views
        self._manifest = views[0].manifest
        self._tokenizer = tokenizer
        self._peft_config = peft_config
        self._has_fitted_a_model = False

    def grow(self, model: Any) -> set[int]:
        """Give a model the embeddings that it lacks, and return the tokens that it has to learn."""
        ids = _tokens_to_learn(self._manifest, self._tokenizer)
        size = model.config.get_text_config().vocab_size
        needed_size = self._manifest.tokenizer.vocab_size
        # Some tokenizers have more ids than their own model, which text never gives.
        if size < needed_size and max([*ids, *map(highest_id, self._views)]) >= size:
            ids |= set(range(size, needed_size))
            _grow_embeddings(model, needed_size)
        return ids

    def fit(self, model: Any) -> None:
        """Grow a model. For the first one, which is trained, also see that the new tokens are."""
        ids = self.grow(model)
        if self._has_fitted_a_model:  # so this is the reference model
            return
        self._has_fitted_a_model = True
        if ids and self._peft_config is not None:
            _train_with_adapters(self._peft_config, model, ids)
        elif self._manifest.tokenizer.added_ids and hasattr(model, "peft_config"):
            _require_trainable(model)
