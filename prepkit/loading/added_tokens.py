"""Giving a model embeddings for an output's added tokens, and seeing that they are trained."""

import logging
from collections.abc import Collection
from typing import Any

import torch

from prepkit.errors import InputError

log = logging.getLogger("prepkit")


def grow_embeddings(model: Any, size: int) -> None:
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
    listed = [names] if isinstance(names, str) else names or []
    return any(layer == name or layer.endswith(f".{name}") for name in listed)


def train_with_adapters(peft_config: Any, model: Any, ids: set[int]) -> None:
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
        peft_config.modules_to_save = [*saved, *(n for n in layers if not _is_named(n, saved))]
        if is_tied and hasattr(peft_config, "ensure_weight_tying"):
            peft_config.ensure_weight_tying = True
        return
    given = peft_config.trainable_token_indices or {}
    if not isinstance(given, dict):
        given = {next(iter(layers)): given}
    indices = {
        name: rows for name, rows in given.items() if not any(_is_named(n, name) for n in layers)
    }
    rows = sorted(ids.union(*(given[name] for name in given if name not in indices)))
    # PEFT itself follows a tied output layer.
    indices |= dict.fromkeys(list(layers)[: 1 if is_tied else None], rows)
    peft_config.trainable_token_indices = indices


def expose_output_bias(model: Any) -> None:
    """TRL reads the output layer's bias, which PEFT's wrapper for trainable tokens hides."""
    layer = model.get_output_embeddings()
    if hasattr(layer, "token_adapter") and not hasattr(layer, "bias"):
        vars(layer)["bias"] = layer.original_module.bias  # and not as a second parameter


def require_trainable(model: Any) -> None:
    """Refuse a model whose adapters were added with the embeddings frozen."""
    if not any(parameter.requires_grad for parameter in model.get_input_embeddings().parameters()):
        raise InputError(
            "The model's embeddings are frozen, so it would never learn the output's added tokens. "
            "Give trainer() the base model and peft_config=, or add the adapters with "
            "trainable_token_indices or modules_to_save."
        )
