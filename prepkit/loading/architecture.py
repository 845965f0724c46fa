"""A model's architecture in miniature, for checks that do not depend on its weights or its size."""

import copy
from typing import Any

import torch

_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads")
_FEED_FORWARD_SIZES = (
    *("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"),
    *("intermediate_size_mlp", "ffn_hidden_size", "ffn_dim", "d_ff"),
)
_FEED_FORWARD_SIZE = 64
_HIDDEN_SIZE = 128
_MIN_LAYERS = 2


def parameter_count(auto_class: Any, config: Any) -> int:
    """Return the size of the model that a config describes, without allocating its weights."""
    with torch.device("meta"):
        model = auto_class.from_config(copy.deepcopy(config), trust_remote_code=False)
    return sum(parameter.numel() for parameter in model.parameters())


def _keep_first_layers(config: Any) -> None:
    """Keep as many layers as it takes to have one of each kind."""
    count = getattr(config, "num_hidden_layers", 0)
    by_layer = {
        name: value
        for name, value in vars(config).items()
        if count > _MIN_LAYERS and isinstance(value, list) and len(value) == count
    }
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or []
    needed = max([_MIN_LAYERS, *(list(kinds).index(kind) + 1 for kind in set(kinds))])
    if needed < count:
        config.num_hidden_layers = needed
        for name, value in by_layer.items():
            setattr(config, name, value[:needed])


def _narrow(config: Any) -> None:
    """Keep two heads of the usual size, and small feed-forward layers."""
    for name in _FEED_FORWARD_SIZES:
        if isinstance(vars(config).get(name), int):
            setattr(config, name, _FEED_FORWARD_SIZE)
    heads = getattr(config, "num_attention_heads", None)
    has_state_layers = any(name.startswith(("mamba", "state_size")) for name in vars(config))
    if isinstance(heads, int) and heads > 2 and not has_state_layers:  # they tie more sizes to it
        has_head_size = isinstance(vars(config).get("head_dim"), int)
        config.hidden_size = _HIDDEN_SIZE if has_head_size else config.hidden_size // heads * 2
        for name in _HEAD_COUNTS:
            if isinstance(getattr(config, name, None), int):
                setattr(config, name, 2)


def miniature(auto_class: Any, config: Any, **options: Any) -> Any:
    """Return a model of this kind in float32, with random weights and few, narrow layers."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            _keep_first_layers(part)
    _narrow(config.get_text_config())
    for name, value in options.items():
        setattr(config, name, value)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
    return model.eval()
