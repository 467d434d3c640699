"""The host's KDA mixer, dispatch and metadata. Its "fla" path is a token loop on dense states."""

from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import nn

SIZE = 128


def _normalised(x):
    x32 = x.float()
    return (x32 * (x32.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def _token_loop(q, k, v, g, beta, A_log, dt_bias, scale, lower_bound, state):
    """One sequence of [T, H, ...]; q and k are normalised. Updates `state` [H, V, K]."""
    rate, raw = A_log.float().exp()[:, None], g.float() + dt_bias.float().view(-1, SIZE)
    log_decay = (
        -rate * F.softplus(raw) if lower_bound is None else lower_bound * (rate * raw).sigmoid()
    )
    outputs = []
    for t in range(len(q)):
        key = k[t].float()[:, None]
        state *= log_decay[t].exp()[:, None]
        residual = v[t].float() - (state * key).sum(-1)
        state += (beta[t].float().sigmoid()[:, None] * residual)[..., None] * key
        outputs.append(scale * (state * q[t].float()[:, None]).sum(-1))
    return torch.stack(outputs).to(v.dtype)


def reset_recurrent_state_rows(
    recurrent_states, state_indices, has_initial_states, conv_states=None
):
    for pool in (recurrent_states, conv_states):
        if pool is not None:
            pool[state_indices[~has_initial_states].long()] = 0


def run_kda_decode_fusion_cuda(
    *, x_q, x_k, x_v, w_q_t, w_k_t, w_v_t, bias_q, bias_k, bias_v, cs_q, cs_k, cs_v, A_log, g,
    dt_bias, beta, state, onorm_g, onorm_weight, out, ssm_state_indices, scale, onorm_eps,
    lower_bound, use_beta_sigmoid_in_kernel, verbose, update_conv_cache,
):  # fmt: skip
    raise RuntimeError("the host's native decode needs Blackwell")


class Mamba2Metadata:
    def __init__(self, max_batch_size, chunk_size, max_num_tokens):
        self.state_indices = None

    def prepare(self, attn_metadata):
        device, contexts = attn_metadata.seq_lens_cuda.device, attn_metadata.num_contexts
        if self.state_indices is None:  # Later steps keep the address, for graphs.
            self.state_indices = torch.zeros(attn_metadata.max_num_requests, device=device).int()
        slots = attn_metadata.state_slots
        self.state_indices[: len(slots)] = torch.tensor(slots)
        cached = torch.tensor(attn_metadata.kv_cache_params.num_cached_tokens_per_seq[:contexts])
        self.has_initial_states = (cached > 0).to(device)
        self.use_initial_states = bool(cached.any())
        offsets = [0, *accumulate(attn_metadata.seq_lens.tolist())]
        self.query_start_loc_long = torch.tensor(offsets, device=device)


class KimiK3MambaMetadata(Mamba2Metadata):
    prefill_chunk_alignment = 64

    def prepare(self, attn_metadata):
        super().prepare(attn_metadata)
        lengths = attn_metadata.seq_lens[: attn_metadata.num_contexts].tolist()
        chunks = [(row, i) for row, n in enumerate(lengths) for i in range(-(-n // 64))]
        device = self.state_indices.device
        self.kda_chunk_indices = torch.tensor(chunks, device=device) if lengths else None
        self.kda_varlen_is_aligned = all(n % 64 == 0 for n in lengths) if lengths else None
        self.kda_single_sequence_length = lengths[0] if len(lengths) == 1 else None


class KDAKernelDispatch:
    def __init__(
        self, use_optimized_prefill=True, use_optimized_decode=True, use_optimized_verify=True
    ):
        self.prefill_kernel_path = self.decode_kernel_path = self.verify_kernel_path = "fla"

    def can_use_indexed_prefill(
        self, *, state_pool, state_indices, has_initial_states, cu_seqlens, num_sequences,
        num_tokens,
    ):  # fmt: skip
        return False

    def prefill_chunk_kda(
        self, *, q, k, v, g, beta, A_log, dt_bias, scale, initial_state, safe_gate, lower_bound,
        cu_seqlens, chunk_indices=None, chunk_size=64, state_pool=None, state_indices=None,
        varlen_is_aligned=None, single_sequence_length=None,
    ):  # fmt: skip
        assert state_pool is None
        states = q.new_zeros((len(cu_seqlens) - 1, q.shape[2], SIZE, SIZE), dtype=torch.float32)
        if initial_state is not None:
            states.copy_(initial_state)
        inputs = _normalised(q), _normalised(k), v, g, beta
        outputs = [
            _token_loop(
                *(x[0, start:end] for x in inputs), A_log, dt_bias, scale, lower_bound, state
            )
            for state, (start, end) in zip(states, pairwise(cu_seqlens.tolist()), strict=True)
        ]
        return torch.cat(outputs)[None], states

    def decode_kda(self, **kwargs):
        return run_kda_decode_fusion_cuda(**kwargs)


class Mixer(nn.Module):
    """Takes projected rows, `[T, q | k | v | output gate | forget gate | beta]`."""

    normalises_qk = True
    dispatch_class = KDAKernelDispatch

    def __init__(
        self, cfg, layer_idx, mapping=None, allreduce_strategy=None, aux_stream=None,
        model_config=None, reduce_output=True,
    ):  # fmt: skip
        super().__init__()
        self.layer_idx, self.num_heads = layer_idx, cfg.kda_heads
        self.head_dim = self.head_k_dim = cfg.head_dim
        self.conv_size, self.gate_lower_bound = 4, cfg.gate_lower_bound
        self.proj_size = size = self.num_heads * SIZE
        self.conv_weight = nn.Parameter(torch.empty(3 * size, 4, dtype=cfg.dtype))
        self.A_log = nn.Parameter(torch.empty(self.num_heads, dtype=cfg.dtype))
        self.dt_bias = nn.Parameter(torch.empty(size, dtype=cfg.dtype))
        self.o_norm = nn.RMSNorm(SIZE, 1e-5, dtype=cfg.dtype)
        self._dispatch = self.dispatch_class()
        self._fuse_prefill_conv = True
        self._use_indexed_ssm_pool = cfg.indexed_decode
        self._constants = None

    def finalize_decode_weights(self):
        if self._dispatch.decode_kernel_path == "optimized":
            self._constants = self._decode_constants()

    def _decode_constants(self):
        w_q_t, w_k_t, w_v_t = (w.t().contiguous() for w in self.conv_weight.detach().chunk(3))
        return {
            "w_q_t": w_q_t, "w_k_t": w_k_t, "w_v_t": w_v_t,
            "A_log": self.A_log.detach().float(), "dt_bias": self.dt_bias.detach().float(),
            "onorm_weight": self.o_norm.weight.detach().float(),
        }  # fmt: skip

    def forward(self, hidden_states, attn_metadata):
        cache = attn_metadata.kv_cache_manager.mamba_layer_cache(self.layer_idx)
        step, split = attn_metadata.mamba_metadata, attn_metadata.num_ctx_tokens
        contexts, slots = attn_metadata.num_contexts, step.state_indices
        outputs = []
        if contexts:
            outputs.append(self._prefill(hidden_states[:split], step, cache, slots[:contexts]))
        if attn_metadata.num_generations:
            rows = slots[contexts : len(attn_metadata.seq_lens)]
            outputs.append(self._decode(hidden_states[split:], cache, rows))
        return torch.cat(outputs).flatten(1)

    def _split(self, x):
        *wide, beta = x[None].split(self.proj_size, dim=-1)
        return *(part.unflatten(-1, (-1, SIZE)) for part in wide), beta

    def _convolve(self, x, window):
        """One sequence; shifts `window` [3D, 3] in place. Returns q, k and v."""
        history = torch.cat([window, x[:, : 3 * self.proj_size].t()], dim=1)
        window.copy_(history[:, -3:])
        y = (history.float().unfold(1, 4, 1) * self.conv_weight.float()[:, None]).sum(-1)
        return F.silu(y).t().to(x.dtype).unflatten(1, (3, -1, SIZE))

    def _gated_norm(self, out, gate):
        normed = F.rms_norm(out.float(), (SIZE,), self.o_norm.weight.float(), 1e-5)
        return (normed * gate.float().sigmoid()).to(out.dtype)

    def _prefill(self, x, step, cache, slots):
        dispatch, resumed = self._dispatch, step.has_initial_states
        if dispatch.prefill_kernel_path == "optimized" and self._fuse_prefill_conv:
            raise RuntimeError("the host's fused prefill conv needs Blackwell")
        cu_seqlens = step.query_start_loc_long[: len(slots) + 1]
        indexed = dispatch.can_use_indexed_prefill(
            state_pool=cache.temporal, state_indices=slots, has_initial_states=resumed,
            cu_seqlens=cu_seqlens, num_sequences=len(slots), num_tokens=len(x),
        )  # fmt: skip
        reset_recurrent_state_rows(cache.temporal, slots, resumed, cache.conv)
        spans = zip(slots.tolist(), pairwise(cu_seqlens.tolist()), strict=True)
        qkv = torch.cat([self._convolve(x[a:b], cache.conv[slot]) for slot, (a, b) in spans])
        q, k, v = (part.contiguous()[None] for part in qkv.unbind(1))
        if self.normalises_qk:
            q, k = _normalised(q), _normalised(k)
        *_, gate, g, beta = self._split(x)
        dense = not indexed and step.use_initial_states
        out, final_state = self._run_prefill(
            q=q, k=k, v=v, g=g.contiguous(), beta=beta.float(), A_log=self.A_log,
            dt_bias=self.dt_bias, scale=SIZE**-0.5,
            initial_state=cache.temporal[slots].float() if dense else None,
            safe_gate=self.gate_lower_bound is not None, lower_bound=self.gate_lower_bound,
            cu_seqlens=cu_seqlens, chunk_indices=step.kda_chunk_indices,
            state_pool=cache.temporal if indexed else None,
            state_indices=slots if indexed else None,
            varlen_is_aligned=step.kda_varlen_is_aligned,
            single_sequence_length=step.kda_single_sequence_length,
        )  # fmt: skip
        assert indexed == (final_state is None)
        if not indexed:
            cache.temporal[slots] = final_state.to(cache.temporal.dtype)
        return self._gated_norm(out[0], gate[0])

    def _run_prefill(self, **call):
        return self._dispatch.prefill_chunk_kda(**call)

    def _decode(self, x, cache, slots):
        if self._dispatch.decode_kernel_path != "optimized":
            return torch.cat(
                [self._decode_row(x[i, None], cache, s) for i, s in enumerate(slots.tolist())]
            )
        assert self._constants is not None, "the path was not 'optimized' when weights were loaded"
        # A bf16 pool is staged through dense fp32 rows. Without indexing, windows are read-only.
        fused = self._use_indexed_ssm_pool
        indexed = fused and cache.temporal.dtype == torch.float32
        state = cache.temporal if indexed else cache.temporal[slots].float()
        conv = cache.conv if indexed else cache.conv[slots]
        cs_q, cs_k, cs_v = (w if fused else w.contiguous() for w in conv.chunk(3, dim=1))
        x_q, x_k, x_v, gate, g, beta = self._split(x)
        out = x.new_full((len(x), 1, self.num_heads, SIZE), torch.nan) if fused else None
        result = self._dispatch.decode_kda(
            x_q=x_q, x_k=x_k, x_v=x_v, bias_q=None, bias_k=None, bias_v=None, cs_q=cs_q, cs_k=cs_k,
            cs_v=cs_v, g=g, beta=beta, state=state, onorm_g=gate, out=out,
            ssm_state_indices=slots if indexed else None, scale=SIZE**-0.5, onorm_eps=1e-5,
            lower_bound=self.gate_lower_bound, use_beta_sigmoid_in_kernel=True, verbose=False,
            update_conv_cache=fused, **(self._constants if fused else self._decode_constants()),
        )  # fmt: skip
        if not fused:
            kept = torch.cat([cs_q, cs_k, cs_v], dim=1)[..., 1:]
            conv = torch.cat([kept, x[:, : 3 * self.proj_size, None]], dim=-1)
        if not indexed:
            cache.conv[slots], cache.temporal[slots] = conv, state.to(cache.temporal.dtype)
        return (out if fused else result).squeeze(1)

    def _decode_row(self, x, cache, slot):
        q, k, v = self._convolve(x, cache.conv[slot]).unbind(1)
        *_, gate, g, beta = self._split(x)
        state = cache.temporal[slot].float()
        out = _token_loop(
            _normalised(q), _normalised(k), v, g[0], beta[0], self.A_log, self.dt_bias,
            SIZE**-0.5, self.gate_lower_bound, state,
        )  # fmt: skip
        cache.temporal[slot] = state
        return self._gated_norm(out, gate[0])


def symbols(revision):
    mixer = revision.mixer
    members = {"normalises_qk": revision.normalises_qk}
    return {
        "_torch.modules.kimi_kda.kimi_kda_mixer": {
            "KimiKDALinearAttention": type("KimiKDALinearAttention", (mixer,), members)
        },
        "_torch.modules.kimi_kda._kda_kernels": {"KDAKernelDispatch": mixer.dispatch_class},
        "_torch.modules.kimi_kda._kda_decode": {
            "run_kda_decode_fusion_cuda": run_kda_decode_fusion_cuda
        },
        "_torch.modules.kimi_kda.kimi_k3_mamba_metadata": {
            "KimiK3MambaMetadata": KimiK3MambaMetadata
        },
        "_torch.modules.mamba.mamba2_metadata": {"Mamba2Metadata": Mamba2Metadata},
        "_torch.modules.mamba.recurrent_state_cache": {
            "reset_recurrent_state_rows": reset_recurrent_state_rows
        },
    }
