"""The portable tier of `kda_prefill`: prepare all chunks at once, then run each row."""

import torch
import triton

from trtllm_kimi.ops.delta_rule.conv import causal_conv_prefill
from trtllm_kimi.ops.delta_rule.norm import gated_rms_norm
from trtllm_kimi.ops.delta_rule.prefill import tuning
from trtllm_kimi.ops.delta_rule.prefill.call import PrefillCall
from trtllm_kimi.ops.delta_rule.prefill.plan import CHUNK_SIZE
from trtllm_kimi.ops.delta_rule.prefill.triton.pieces import cut_at_snapshots
from trtllm_kimi.ops.delta_rule.prefill.triton.prepare import prepare_chunks
from trtllm_kimi.ops.delta_rule.prefill.triton.recurrence import run_chunks
from trtllm_kimi.ops.delta_rule.stages import pack_channels, with_channels
from trtllm_kimi.ops.runtime.tiers import capability


def run(call: PrefillCall) -> None:
    """Launch the kernels, with a pass of its own for each stage. Grids depend on shapes alone."""
    if call.state_indices.shape[0] == 0:
        call.out.zero_()
        return
    inputs, gate, out = call.inputs, call.output_gate, call.out
    if call.conv_weight is not None and call.conv_pool is not None:
        convolved = causal_conv_prefill(
            pack_channels(inputs),
            call.conv_weight,
            conv_pool=call.conv_pool,
            state_indices=call.state_indices,
            cu_seqlens=call.cu_seqlens,
            has_initial_states=call.has_initial_states,
            initial_state_indices=call.initial_state_indices,
            snapshot_positions=call.snapshot_positions,
            snapshot_indices=call.snapshot_indices,
        )
        inputs = with_channels(inputs, convolved)
    if gate is not None and gate.data_ptr() == out.data_ptr():
        out = out.new_empty(out.shape)
    _run_recurrence(call._replace(inputs=inputs, out=out))
    if gate is not None and call.norm_weight is not None:
        eps, activation = call.norm_eps, call.gate_activation
        gated_rms_norm(out, gate, call.norm_weight, eps=eps, activation=activation, out=call.out)


def _run_recurrence(call: PrefillCall) -> None:
    inputs, out, pool, rows = call.inputs, call.out, call.state_pool, call.state_indices.shape[0]
    q, k, v, g, beta = inputs[:5]
    tokens, heads, value_size = v.shape
    _, key_heads, key_size = q.shape
    config = tuning.PORTABLE.choose(
        key_size=key_size,
        value_size=value_size,
        dtype=v.dtype,
        generation=capability(v.device)[0],
        interpreted=triton.knobs.runtime.interpret,
    )
    bounds, piece_slots, row_pieces = _pieces(call)
    chunks = tokens // config.chunk + rows * row_pieces
    # A token's row: q_in, k_in, k_out [K each], then qk and solve [chunk each].
    scratch = v.new_empty((heads, tokens, 3 * key_size + 2 * config.chunk))
    decay = v.new_empty((chunks, heads, key_size), dtype=torch.float32)

    # Absent tensors get stand-ins that are never read, so that one compiled kernel serves all.
    if call.plan is not None and row_pieces == 1:
        table, planned_chunks = call.plan.chunk_indices, call.plan.chunk_indices.shape[0]
    else:
        table, planned_chunks = decay.view(torch.int32), -1
    resumed, sources = call.has_initial_states, call.initial_state_indices

    programs = max(chunks, planned_chunks * (CHUNK_SIZE // config.chunk)) * heads
    prepare_chunks[(programs,)](
        q, k, g, beta, inputs.A_log, inputs.dt_bias, bounds, table, scratch, decay, out,
        q.stride(0), k.stride(0), g.stride(0), beta.stride(0), out.stride(0),
        tokens, rows * row_pieces, planned_chunks, heads, heads // key_heads,
        inputs.lower_bound or 0.0,
        K=key_size,
        V=value_size,
        LEVELS=config.chunk.bit_length() - 1,
        BLOCK_K=config.block_k,
        GATE_PER_HEAD=g.dim() == 2,
        BOUNDED=inputs.lower_bound is not None,
        L2_NORM=inputs.use_qk_l2norm,
        BETA_SIGMOID=inputs.use_beta_sigmoid,
        num_warps=config.prepare_warps,
        num_stages=1,
    )  # fmt: skip
    run_chunks[(rows * heads * (value_size // config.block_v),)](
        v, scratch, decay, out, pool, bounds, call.state_indices,
        call.state_indices if sources is None else sources,
        decay.view(torch.bool) if resumed is None else resumed,
        decay.view(torch.int64) if piece_slots is None else piece_slots,
        v.stride(0), out.stride(0), pool.stride(0),
        tokens, pool.shape[0], row_pieces, heads, int(resumed is not None), inputs.scale,
        K=key_size,
        V=value_size,
        CHUNK=config.chunk,
        BLOCK_V=config.block_v,
        num_warps=config.recurrence_warps,
        STAGES=config.recurrence_stages,
    )  # fmt: skip


def _pieces(call: PrefillCall) -> tuple[torch.Tensor, torch.Tensor | None, int]:
    """Return the pieces' bounds, the snapshot slot that ends each, and how many a row has."""
    if call.snapshot_positions is None or call.snapshot_positions.numel() == 0:
        return call.cu_seqlens, None, 1
    rows, snapshots = call.snapshot_positions.shape
    pieces = rows * (snapshots + 1)
    bounds = call.cu_seqlens.new_empty(pieces + 1)
    slots = call.cu_seqlens.new_empty(pieces, dtype=torch.int64)
    cut_at_snapshots[(pieces,)](
        call.cu_seqlens, call.snapshot_positions, call.snapshot_indices, bounds, slots, snapshots
    )
    return bounds, slots, snapshots + 1
