"""The architectures that do not keep packed documents apart, by transformers' `model_type`."""

from prepkit.errors import InputError

NO_MODEL = "none"  # for rows that are only looked at
# Their attention, convolution or recurrent state takes no notice of where a document starts.
LEAKING = frozenset(
    (
        *("bloom", "mpt", "openai-gpt", "xlm", "xlnet", "cpmant", "deepseek_v4", "inkling_text"),
        *("mamba", "falcon_mamba", "jamba", "zamba", "recurrent_gemma", "rwkv", "xlstm"),
        *("minimax", "zaya", "lfm2", "lfm2_moe"),
    )
)
# Their kernels find the documents only in a batch of one flat row.
NEEDING_FLAT_ROWS = frozenset(
    (
        *("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
        *("qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text", "kimi_linear", "olmo_hybrid"),
        *("mamba2", "bamba", "falcon_h1", "granitemoehybrid", "nemotron_h", "zamba2"),
        *("bailing_hybrid", "lfm3", "deepseek_v32", "glm_moe_dsa"),
    )
)


def require_packable(model_type: str, *, is_flat: bool) -> None:
    """Refuse packed rows for a kind of model that would let their documents see each other."""
    other_model = 'If another kind of model trains on them, name it, as model_type="llama".'
    if model_type in LEAKING:
        raise InputError(
            f"These rows are for a {model_type} model, which lets packed documents see each "
            f"other. Leave pack= out. {other_model}"
        )
    if model_type in NEEDING_FLAT_ROWS and not is_flat:
        raise InputError(
            f"These rows are for a {model_type} model, whose kernels keep packed documents apart "
            f"only in one flat row. Add cu_seq_lens=True, or leave pack= out. {other_model}"
        )
