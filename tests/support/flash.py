"""Stand-ins on the CPU for flash attention's two kernels, behind transformers' own code."""

from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import modeling_flash_attention_utils


def _whole_rows(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    heads_first = (tensor.transpose(-3, -2) for tensor in (q, k, v))
    attended = scaled_dot_product_attention(*heads_first, is_causal=causal, scale=softmax_scale)
    return attended.transpose(-3, -2)


def _by_lengths(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale=None,
    causal=False,
):
    assert cu_seqlens_q.dtype == torch.int32 and torch.equal(cu_seqlens_q, cu_seqlens_k)
    assert cu_seqlens_q[-1] == len(q) and max_seqlen_q == max_seqlen_k >= cu_seqlens_q.diff().max()
    pieces = (slice(*ends) for ends in pairwise(cu_seqlens_q.tolist()))
    return torch.cat([_whole_rows(q[at], k[at], v[at], 0, softmax_scale, causal) for at in pieces])


def use_flash_attention(model, monkeypatch):
    module = modeling_flash_attention_utils
    kernels = (_whole_rows, _by_lengths, None, module._pad_input, module._unpad_input)
    arguments = (module._lazy_define_process_function(_by_lengths), dict)
    monkeypatch.setattr(module, "lazy_import_flash_attention", lambda *_: (kernels, arguments))
    model.config._attn_implementation = "flash_attention_2"
    return model
