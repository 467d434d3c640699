"""One small valid call of every op, as keywords, with its optional arguments given."""

import torch

from trtllm_kimi.ops import (
    DraftRecords,
    Mxfp4Experts,
    attention_residual,
    kda_commit,
    kda_decode,
    kda_prefill,
    kda_verify,
    mla_decode,
    routed_experts,
)
from trtllm_kimi.ops.delta_rule.conv import causal_conv_decode, causal_conv_prefill
from trtllm_kimi.ops.delta_rule.norm import gated_rms_norm
from trtllm_kimi.ops.delta_rule.reset import reset_recurrent_state_rows
from trtllm_kimi.ops.fp8_linear import fp8_linear, quantize_rows
from trtllm_kimi.ops.mla.append import mla_append
from trtllm_kimi.ops.mla.context import mla_context
from trtllm_kimi.ops.mla.decode.call import workspace_size
from trtllm_kimi.ops.mla.latent import FP8

HEADS, SLOTS = 2, 5


def valid_calls(device="cpu", dtype=torch.float32, size=128, snapshots=False):
    """Return `{op: keywords}`, the same values each time. The calls share their pools."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).to(dtype).to(device)

    def fp32(*shape):
        return normal(*shape, dtype=torch.float32)

    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    def tokens(count, *names):
        vectors = {name: normal(count, HEADS, size) for name in ("q", "k", "v", "g", "out", *names)}
        return vectors | {"beta": normal(count, HEADS)}

    channels, slots = 3 * HEADS * size, {"state_indices": ints(3, 0)}
    states, windows = 0.3 * fp32(SLOTS, HEADS, size, size), normal(SLOTS, channels, 3)
    taps, resumed = fp32(channels, 4), ints(1, 0).bool()
    pools = slots | {"state_pool": states, "conv_pool": windows}
    drafts = {"records": DraftRecords.allocate(2, states, windows), "num_accepted": ints(1, 2)}
    drafts["record_indices"] = ints(1, 4)
    chains = {"cu_seqlens": ints(0, 2, 3), "max_query_len": 2}
    layer = {
        "A_log": fp32(HEADS), "dt_bias": fp32(HEADS * size), "lower_bound": -5.0, "scale": 0.1,
        "use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
    }  # fmt: skip
    stages = {
        "conv_weight": taps, "norm_weight": fp32(size), "norm_eps": 1e-5, "gate_activation": "silu",
    }  # fmt: skip
    sequences = slots | {
        "cu_seqlens": ints(0, 3, 7), "has_initial_states": resumed,
        "initial_state_indices": ints(4, 0),
    }  # fmt: skip
    if snapshots:  # which triple the interpreter's time
        sequences["snapshot_positions"] = ints([1, 2], [0, 9])
        sequences["snapshot_indices"] = ints([1, 2], [-1, -1])
    conv = {"weight": taps, "conv_pool": windows}
    pages = {"kv_cache": normal(4, 16, 576), "block_table": ints([2, 0], [1, -1])}
    workspace = torch.zeros(workspace_size(torch.device(device)), dtype=torch.uint8, device=device)
    codes = torch.randint(256, (3, 32, 16), generator=generator, dtype=torch.uint8).to(device)
    experts = Mxfp4Experts.pack(*[codes, torch.full_like(codes[..., :1], 124)] * 3)
    return {
        routed_experts: {
            "x": normal(2, 32), "experts": experts, "expert_ids": ints([0, 3], [2, 1]),
            "expert_weights": fp32(2, 2), "activation": "situ", "situ_beta": 4.0,
            "situ_linear_beta": 25.0, "expert_map": ints(2, 1, -1, 0), "fp8_activations": False,
            "out": normal(2, 32),
        },
        kda_prefill: tokens(7, "output_gate") | layer | sequences | pools | stages,
        kda_decode: tokens(2, "output_gate") | layer | pools | stages,
        kda_verify: tokens(4, "output_gate") | layer | pools | stages | drafts | chains,
        kda_commit: pools | drafts,
        causal_conv_prefill: conv | sequences | {n: normal(7, channels) for n in ("x", "out")},
        causal_conv_decode: conv | slots | {n: normal(2, channels) for n in ("x", "out")},
        gated_rms_norm: {
            **{name: normal(3, HEADS, size) for name in ("x", "gate", "out")},
            "weight": fp32(size), "eps": 1e-5, "activation": "silu",
        },
        reset_recurrent_state_rows: slots | {
            "recurrent_states": states, "conv_states": windows, "has_initial_states": resumed,
        },
        attention_residual: {
            "hidden": normal(3, 32), "blocks": normal(2, 3, 32), "proj_weight": fp32(32),
            "norm_weight": fp32(32), "eps": 1e-5, "output_norm_weight": fp32(32),
            "output_norm_eps": 1e-5, "out": normal(3, 32),
        },
        quantize_rows: {"x": normal(3, 32)},
        fp8_linear: {
            "x": normal(3, 32), "weight": normal(16, 32, dtype=FP8), "weight_scales": fp32(16),
        },
        mla_append: {
            "latent": normal(3, 576), "norm_weight": normal(512), "kv_cache": pages["kv_cache"],
            "cache_rows": ints(5, 6, 40), "eps": 1e-6, "scale": 0.5, "q": normal(2, HEADS, 576),
            "q_rope": normal(2, HEADS, 64), "quant_q": normal(2, HEADS, 576, dtype=FP8),
        },
        mla_context: pages | {
            "q": normal(7, HEADS, 96), "kv_b_weight": normal(HEADS, 48, 512),
            "kv_cache": normal(4, 16, 576, dtype=FP8), "cu_seqlens": ints(0, 3, 7),
            "cu_kv_lens": ints(0, 9, 24), "total_kv_len": 24, "softmax_scale": 0.1,
            "kv_scale": 0.5, "out": normal(7, HEADS, 16),
        },
        mla_decode: pages | chains | {
            "q": normal(3, HEADS, 576), "seq_lens": ints(20, 4), "bmm1_scale": 0.05,
            "bmm2_scale": fp32(1), "out": normal(3, HEADS, 512), "workspace": workspace,
            "value_width": 512, "lse": fp32(3, HEADS),
        },
    }  # fmt: skip


def tensors_of(call):
    """Return a call's tensors by name, those of its records included."""
    records = call["records"]._asdict() if "records" in call else {}
    named = call | {f"records.{name}": x for name, x in records.items()}
    return {name: x for name, x in named.items() if isinstance(x, torch.Tensor)}
