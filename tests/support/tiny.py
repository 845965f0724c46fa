"""Real architectures, small enough to run in milliseconds."""

import torch
import transformers

from support import auto_tokenizer

_SIZES = {
    "llama": {"intermediate_size": 16, "num_key_value_heads": 2},
    "gpt2": {"n_positions": 2048, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "bloom": {},
    "mamba": {},
    "lfm2": {"num_hidden_layers": 2, "num_key_value_heads": 2, "full_attn_idxs": [1]},
    "bert": {"intermediate_size": 16},
    "distilbert": {"hidden_dim": 16},
    "roberta": {"intermediate_size": 16, "max_position_embeddings": 514, "type_vocab_size": 1},
    "t5": {"d_kv": 4, "d_ff": 8, "num_decoder_layers": 1, "decoder_start_token_id": 0},
}


def tiny_model(kind, head="CausalLM", tokenizer=None, attention=None, **settings):
    words = auto_tokenizer(tokenizer or kind)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(words),
        bos_token_id=words.bos_token_id,
        eos_token_id=words.eos_token_id,
        pad_token_id=words.eos_token_id if words.pad_token_id is None else words.pad_token_id,
        **{"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        | _SIZES[kind]
        | settings,
    )
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModelFor{head}")
    return auto.from_config(config, attn_implementation=attention).eval()


def saved_model(folder, kind, head="CausalLM", tokenizer=None, **settings):
    tiny_model(kind, head, tokenizer, **settings).save_pretrained(folder)
    auto_tokenizer(tokenizer or kind).save_pretrained(folder)
    return folder
