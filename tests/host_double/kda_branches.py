"""Two other forms of the host's KDA prefill. A `#` number is a file version of unknown commit."""

import torch.nn.functional as F

from tests.host_double.kda import SIZE, KDAKernelDispatch, Mixer, reset_recurrent_state_rows


class SnapshotDispatch(KDAKernelDispatch):
    """Takes a padded lone sequence, and snapshots [#79773457323]."""

    def can_use_indexed_prefill(
        self, *, state_pool, state_indices, has_initial_states, cu_seqlens, num_sequences,
        num_tokens,
    ):  # fmt: skip
        return True

    def prefill_chunk_kda(
        self, *, q, k, v, g, beta, A_log, dt_bias, scale, initial_state, safe_gate, lower_bound,
        cu_seqlens, chunk_indices=None, chunk_size=64, state_pool=None, state_indices=None,
        varlen_is_aligned=None, single_sequence_length=None, snapshot_rows=None,
        snapshot_chunks=None, max_seqlen=0, seq_order=None, cu_chunks=None, qk_normalized=False,
    ):  # fmt: skip
        def run(offsets, states):
            return KDAKernelDispatch.prefill_chunk_kda(
                self, q=q, k=k, v=v, g=g, beta=beta, A_log=A_log, dt_bias=dt_bias, scale=scale,
                initial_state=states, safe_gate=safe_gate, lower_bound=lower_bound,
                cu_seqlens=offsets,
            )  # fmt: skip

        states = state_pool[state_indices]
        out, state_pool[state_indices] = run(cu_seqlens, states)
        for b, row in enumerate([] if snapshot_rows is None else snapshot_rows.tolist()):
            if row >= 0:
                offsets = cu_seqlens[b] + cu_seqlens.new_tensor([0, 64 * snapshot_chunks[b]])
                state_pool[row] = run(offsets, states[b, None])[1][0]
        return out, None


class SnapshotMixer(Mixer):
    """Pads all but `g`, as under `TLLM_KDA_PREPAD_PREFILL` [#79883559669]."""

    dispatch_class = SnapshotDispatch
    snapshots = None  # The rows and the chunks of the next prefill.

    def _run_prefill(self, **call):
        if (length := call["single_sequence_length"]) is not None:
            for name in ("q", "k", "v", "beta"):
                call[name] = F.pad(call[name].movedim(1, -1), (0, -length % 64))
                call[name] = call[name].movedim(-1, 1).contiguous()
        if self.snapshots is not None:
            call["snapshot_rows"], call["snapshot_chunks"] = self.snapshots
        return super()._run_prefill(**call, qk_normalized=True)


class ConvHookMixer(Mixer):
    """Convolves and norms in methods of their own, and leaves fresh windows unzeroed [0028cf1a]."""

    def __init__(self, cfg, layer_idx):
        super().__init__(cfg, layer_idx)
        self.use_full_rank_gate = cfg.full_rank_gate
        self._packed_conv_weight = None

    def finalize_decode_weights(self):
        super().finalize_decode_weights()
        self._packed_conv_weight = self.conv_weight.detach()

    def _prefill(self, x, step, cache, slots):
        dispatch, resumed = self._dispatch, step.has_initial_states
        if dispatch.prefill_kernel_path != "optimized" or not self._fuse_prefill_conv:
            return super()._prefill(x, step, cache, slots)
        cu_seqlens = step.query_start_loc_long[: len(slots) + 1]
        assert dispatch.can_use_indexed_prefill(
            state_pool=cache.temporal, state_indices=slots, has_initial_states=resumed,
            cu_seqlens=cu_seqlens, num_sequences=len(slots), num_tokens=len(x),
        )  # fmt: skip
        reset_recurrent_state_rows(cache.temporal, slots, resumed)
        packed = x[:, : (3 + self.use_full_rank_gate) * self.proj_size].contiguous()
        q, k, v = self._convolve_prefill(
            packed, cu_seqlens, slots, resumed, cache.conv, step, len(slots)
        )
        *_, gate, g, beta = self._split(x)
        o, final_state = dispatch.prefill_chunk_kda(
            q=q, k=k, v=v, g=g.contiguous(), beta=beta, A_log=self.A_log.float(),
            dt_bias=self.dt_bias.float(), scale=SIZE**-0.5, initial_state=None,
            safe_gate=self.gate_lower_bound is not None, lower_bound=self.gate_lower_bound,
            cu_seqlens=cu_seqlens, cu_seqlens_cpu=None, state_pool=cache.temporal,
            state_indices=slots, max_seqlen=len(x), seq_order=None, cu_chunks=None, sm_reserve=0,
        )  # fmt: skip
        assert final_state is None
        self.windows_for_verify = cache.conv[slots]  # `_sync_kda_replay_conv_window` comes here.
        return self._output_gate(x[None], o, gate).reshape(-1, self.num_heads, SIZE)

    def _convolve_prefill(
        self, packed_conv, cu_seqlens, slot_indices, has_init, conv_pool, mamba_metadata,
        num_prefills,
    ):  # fmt: skip
        raise RuntimeError("the host's fused prefill conv needs Blackwell")

    def _output_gate(self, x, o, onorm_g=None):
        return self._gated_norm(o.reshape(-1, SIZE), onorm_g.reshape(-1, SIZE))
