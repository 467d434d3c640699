"""Call each op on K3's dimensions, in the forms that compile differently.

For `tests.cross_compile`: the tensors hold nothing, and the results are not read.
"""

import torch

from trtllm_kimi.ops import Mxfp4Experts, attention_residual, routed_experts
from trtllm_kimi.ops.delta_rule.conv import causal_conv_decode, causal_conv_prefill
from trtllm_kimi.ops.delta_rule.norm import gated_rms_norm
from trtllm_kimi.ops.delta_rule.prefill import kda_prefill
from trtllm_kimi.ops.delta_rule.reset import reset_recurrent_state_rows
from trtllm_kimi.ops.delta_rule.step import DraftRecords, kda_commit, kda_decode, kda_verify
from trtllm_kimi.ops.delta_rule.step.layer_stack import LayerStack
from trtllm_kimi.ops.fp8_linear import quantize_rows
from trtllm_kimi.ops.mla.append import mla_append
from trtllm_kimi.ops.mla.context import mla_context
from trtllm_kimi.ops.mla.decode import mla_decode
from trtllm_kimi.ops.mla.latent import FP8

HEADS, SIZE, ROWS, SLOTS = 12, 128, 2, 8
CHANNELS = 3 * HEADS * SIZE


def bf16(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def int32(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def kda_tokens(count):
    return *(bf16(count, HEADS, SIZE) for _ in range(4)), bf16(count, HEADS)


def kda_ops():
    slots, resumed = int32(ROWS), torch.ones(ROWS, dtype=torch.bool)
    pool = {"state_pool": torch.empty(SLOTS, HEADS, SIZE, SIZE), "state_indices": slots}
    gate = {"A_log": torch.empty(HEADS), "dt_bias": torch.empty(HEADS * SIZE)}
    rows = {"cu_seqlens": int32(ROWS + 1), "has_initial_states": resumed}
    snapshots = {"snapshot_positions": int32(ROWS, 2), "snapshot_indices": int32(ROWS, 2)}
    kda_prefill(*kda_tokens(256), **pool, **gate, **rows, lower_bound=-5.0)
    kda_prefill(*kda_tokens(256), **pool, **gate, **rows, **snapshots)

    weight, windows, norm = torch.empty(CHANNELS, 4), bf16(SLOTS, CHANNELS, 3), torch.empty(SIZE)
    conv = {"conv_pool": windows, "state_indices": slots}
    causal_conv_prefill(bf16(256, CHANNELS), weight, **conv, **rows, **snapshots)
    causal_conv_decode(bf16(ROWS, CHANNELS), weight, **conv)
    gated_rms_norm(bf16(256, HEADS, SIZE), bf16(256, HEADS, SIZE), norm)
    reset_recurrent_state_rows(pool["state_pool"], slots, resumed, windows)

    fused = {"conv_weight": weight, "conv_pool": windows, "norm_weight": norm, "lower_bound": -5.0}
    kda_decode(*kda_tokens(ROWS), **pool, **gate)
    kda_decode(*kda_tokens(ROWS), **pool, **gate, **fused, output_gate=bf16(ROWS, HEADS, SIZE))

    drafts = {"records": DraftRecords.allocate(4, pool["state_pool"], windows)}
    drafts["num_accepted"] = int32(ROWS)
    output_gate = bf16(4 * ROWS, HEADS, SIZE)
    kda_verify(*kda_tokens(4 * ROWS), **pool, **gate, **fused, **drafts, output_gate=output_gate)
    kda_commit(**pool, **drafts, conv_pool=windows)

    # As vLLM has them: channels innermost, ragged chains, and one commit for all layers.
    fused |= {"conv_pool": bf16(SLOTS, 6, CHANNELS).mT[..., :3], "output_gate": output_gate}
    drafts |= {"num_accepted": None, "cu_seqlens": rows["cu_seqlens"]}
    kda_verify(*kda_tokens(4 * ROWS), **pool, **gate, **fused, **drafts)
    stack = LayerStack([(pool["state_pool"], fused["conv_pool"], drafts["records"])])
    stack.commit(slots, slots, slots, int32(ROWS, 3))


def mla_ops(dtype, decode_heads):
    cache, table = torch.empty(64, 64, 576, dtype=dtype), int32(ROWS, 32)
    for heads in decode_heads:
        q = torch.empty(ROWS, heads, 576, dtype=dtype)
        mla_decode(q, cache, table, int32(ROWS), bmm1_scale=0.1)

    queries = {"q": bf16(ROWS, HEADS, 576), "q_rope": bf16(ROWS, HEADS, 64)}
    if dtype == FP8:
        queries["quant_q"] = torch.empty(ROWS, HEADS, 576, dtype=FP8)
    mla_append(bf16(256, 576), bf16(512), cache, int32(256), eps=1e-6, **queries)

    context = bf16(256, HEADS, 192), bf16(HEADS, 256, 512), cache, table
    bounds = int32(ROWS + 1), int32(ROWS + 1)
    out = bf16(256, HEADS, SIZE)
    mla_context(*context, *bounds, total_kv_len=256, softmax_scale=0.1, out=out)


def expert_ops():
    shapes = (384, 1792), (384, 112), (384, 1792), (384, 112), (3584, 192), (3584, 12)
    experts = Mxfp4Experts.pack(*(torch.zeros(1, *shape, dtype=torch.uint8) for shape in shapes))
    for tokens in (ROWS, 256):
        routing = int32(tokens, 2), torch.empty(tokens, 2)
        routed_experts(bf16(tokens, 3584), experts, *routing, fp8_activations=True)


if __name__ == "__main__":
    kda_ops()
    mla_ops(FP8, decode_heads=(12, 96))
    mla_ops(torch.bfloat16, decode_heads=(12,))
    expert_ops()
    quantize_rows(bf16(ROWS, 7168))
    row = bf16(7168)
    attention_residual(bf16(ROWS, 7168), bf16(8, ROWS, 7168), row, row, output_norm_weight=row)
