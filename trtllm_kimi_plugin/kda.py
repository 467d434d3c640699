"""Our KDA prefill and fused decode, behind each host mixer's `KDAKernelDispatch`."""

import functools
from typing import Any

import torch

from trtllm_kimi.hosts import warmup
from trtllm_kimi.hosts.interface import HostMismatchError, require_attributes, require_parameters
from trtllm_kimi.ops.delta_rule.conv import causal_conv_decode
from trtllm_kimi.ops.delta_rule.inputs import STATE_DTYPES
from trtllm_kimi.ops.delta_rule.prefill import kda_prefill
from trtllm_kimi.ops.delta_rule.step import kda_decode
from trtllm_kimi.ops.runtime.checks import is_dense_from
from trtllm_kimi_plugin.host import TENSORRT_LLM, find
from trtllm_kimi_plugin.metadata import plan_for

_PACKAGE = "_torch.modules.kimi_kda"
_HEAD_SIZE, _CONV_WIDTH = 128, 4

_PREFILL_ARGUMENTS = (
    "q", "k", "v", "g", "beta", "A_log", "dt_bias", "scale", "lower_bound", "cu_seqlens",
    "initial_state", "state_pool", "state_indices",
)  # fmt: skip
# These only schedule the host's own kernels.
_PREFILL_HINTS = (
    "safe_gate", "chunk_indices", "chunk_size", "varlen_is_aligned", "single_sequence_length",
    "cu_seqlens_cpu", "max_seqlen", "seq_order", "cu_chunks", "sm_reserve",
)  # fmt: skip
_INDEXING_HINTS = (
    "state_indices", "has_initial_states", "cu_seqlens", "num_sequences", "num_tokens",
    "chunk_indices",
)  # fmt: skip
_DECODE_ARGUMENTS = (
    "x_q", "x_k", "x_v", "w_q_t", "w_k_t", "w_v_t", "bias_q", "bias_k", "bias_v",
    "cs_q", "cs_k", "cs_v", "A_log", "g", "dt_bias", "beta", "state", "onorm_g", "onorm_weight",
    "out", "ssm_state_indices", "scale", "onorm_eps", "lower_bound", "use_beta_sigmoid_in_kernel",
    "update_conv_cache",
)  # fmt: skip
_DECODE_HINTS = ("cu_seqlens", "verbose")

Sections = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # For q, k and v.


class Prefill:
    """Mixed in ahead of the host's dispatch. Per-token tensors are `[1, T, H, ...]`."""

    _prefill_is_warm = False

    def can_use_indexed_prefill(self, *, state_pool: torch.Tensor, **hints: object) -> bool:
        """On True the mixer zeroes fresh rows and passes its pool; on False, dense states."""
        dense_rows = state_pool.dim() == 4 and is_dense_from(state_pool, 1)
        return dense_rows and state_pool.dtype in STATE_DTYPES

    def prefill_chunk_kda(
        self,
        *,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        g: torch.Tensor,
        beta: torch.Tensor,
        A_log: torch.Tensor,
        dt_bias: torch.Tensor,
        scale: float,
        lower_bound: float | None,
        cu_seqlens: torch.Tensor,
        initial_state: torch.Tensor | None,
        state_pool: torch.Tensor | None = None,
        state_indices: torch.Tensor | None = None,
        **hints: object,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return the output and, where there is no pool to update, the final states."""
        rows, final_state = len(cu_seqlens) - 1, None
        if state_pool is None or state_indices is None:
            shape = (rows, *v.shape[2:], k.shape[3])
            state_pool = final_state = v.new_zeros(shape, dtype=torch.float32)
            if initial_state is not None:
                final_state.copy_(initial_state)
            state_indices = _batch_rows(rows, q.device)
        inputs = (q[0], k[0], v[0], g[0], beta[0])
        arguments: dict[str, Any] = {
            "state_pool": state_pool,
            "state_indices": state_indices,
            "cu_seqlens": cu_seqlens,
            # The host passes no flags: it has zeroed the fresh rows, so every row is read.
            "has_initial_states": torch.ones(rows, dtype=torch.bool, device=q.device),
            "A_log": A_log.detach(),
            "dt_bias": dt_bias.detach(),
            "lower_bound": lower_bound,
            "scale": scale,
            # Some revisions pass q and k raw and some normalised. A second norm changes only a
            # vector that was so short, under 0.01, that the first one's epsilon kept it below 1.
            "use_qk_l2norm_in_kernel": True,
            "plan": plan_for(cu_seqlens, q.shape[1]),
        }
        if not self._prefill_is_warm:
            self._prefill_is_warm = warmup.warm_prefill(TENSORRT_LLM, inputs, arguments)
        out = kda_prefill(*inputs, **arguments)
        return out[None], final_state


class Decode:
    """Mixed in ahead of the host's dispatch. Per-token tensors are `[1, B, H, ...]`."""

    _decode_is_warm = False
    _conv_weights: tuple[Sections, torch.Tensor] | None = None

    def decode_kda(self, **call: Any) -> torch.Tensor:
        """Run the conv, the recurrence and the gated norm; return `[B, 1, H, 128]`."""
        if any(call[name] is not None for name in ("bias_q", "bias_k", "bias_v")):
            raise ValueError("our KDA decode takes no conv bias; set TRTLLM_KIMI_KDA_DECODE=off")
        q, k, v, g, beta = (call[name][0] for name in ("x_q", "x_k", "x_v", "g", "beta"))
        windows: Sections = (call["cs_q"], call["cs_k"], call["cs_v"])
        weights: Sections = (call["w_q_t"], call["w_k_t"], call["w_v_t"])
        slots, update = call["ssm_state_indices"], call["update_conv_cache"]
        if slots is None:
            slots = _batch_rows(len(q), q.device)
        arguments = {name: call[name] for name in ("A_log", "dt_bias", "lower_bound", "scale")}
        arguments |= {
            "state_pool": call["state"],
            "state_indices": slots,
            "use_beta_sigmoid_in_kernel": call["use_beta_sigmoid_in_kernel"],
            "output_gate": call["onorm_g"][0],
            "norm_weight": call["onorm_weight"],
            "norm_eps": call["onorm_eps"],
        }
        if update and (conv_pool := _joined(windows)) is not None:
            arguments |= {"conv_pool": conv_pool, "conv_weight": self._cached_weight(weights)}
        else:
            q, k, v = _convolve((q, k, v), _packed(weights), windows, slots if update else None)
        if not self._decode_is_warm:
            self._decode_is_warm = warmup.warm_decode(TENSORRT_LLM, (q, k, v, g, beta), arguments)
        out = None if call["out"] is None else call["out"][:, 0]
        return kda_decode(q, k, v, g, beta, **arguments, out=out)[:, None]

    def _cached_weight(self, weights: Sections) -> torch.Tensor:
        """Pack once for each set of constants: the host replaces them when it reloads weights."""
        if self._conv_weights is not None:
            sources, packed = self._conv_weights
            if all(old is new for old, new in zip(sources, weights, strict=True)):
                return packed
        packed = _packed(weights)
        if not warmup.is_recording(packed.device):  # A captured copy has not run yet.
            self._conv_weights = (weights, packed)
        return packed


def _batch_rows(rows: int, device: torch.device) -> torch.Tensor:
    return torch.arange(rows, dtype=torch.int32, device=device)


def _packed(weights: Sections) -> torch.Tensor:
    """Three `[W, D]` into one `[3D, W]`, in the float32 that the tuned kernel reads."""
    return torch.cat(weights, dim=1).float().t().contiguous()


def _joined(windows: Sections) -> torch.Tensor | None:
    """Return the `[slots, 3D, W - 1]` pool of which these are the sections, if there is one."""
    first = windows[0]
    slots, channels, taps = first.shape
    section_bytes = channels * taps * first.element_size()
    for i, section in enumerate(windows):
        adjacent = section.data_ptr() == first.data_ptr() + i * section_bytes
        # Separate allocations may be neighbours too, but their rows are not three sections apart.
        if not adjacent or section.stride() != first.stride() or not is_dense_from(section, 1):
            return None
    if first.stride(0) < 3 * channels * taps:
        return None
    return first.as_strided((slots, 3 * channels, taps), (first.stride(0), taps, 1))


def _convolve(
    inputs: Sections, weight: torch.Tensor, windows: Sections, slots: torch.Tensor | None
) -> tuple[torch.Tensor, ...]:
    """Convolve a copy of windows of any layout. Without `slots` they are read-only batch rows."""
    batch = len(inputs[0])
    dense = torch.cat([w[:batch] if slots is None else w[slots] for w in windows], dim=1)
    dense = dense.contiguous()
    x = torch.cat(inputs, dim=1)
    rows = _batch_rows(batch, x.device)
    y = causal_conv_decode(x.flatten(1), weight, conv_pool=dense, state_indices=rows)
    if slots is not None:
        for window, shifted in zip(windows, dense.chunk(3, dim=1), strict=True):
            window[slots] = shifted
    return y.view_as(x).chunk(3, dim=1)


def check_prefill() -> None:
    """Raise `HostMismatchError` unless `Prefill` can stand in for the host's."""
    _mixer_class()
    indexing = find(f"{_PACKAGE}._kda_kernels", "KDAKernelDispatch.can_use_indexed_prefill")
    require_parameters(indexing, ("state_pool",), _INDEXING_HINTS)
    prefill = find(f"{_PACKAGE}._kda_kernels", "KDAKernelDispatch.prefill_chunk_kda")
    require_parameters(prefill, _PREFILL_ARGUMENTS, _PREFILL_HINTS)


def check_decode() -> None:
    """Raise `HostMismatchError` unless `Decode` can stand in for the host's."""
    require_attributes(_mixer_class(), ("finalize_decode_weights",))
    # The dispatch forwards its keywords unnamed; the launcher behind it spells them out.
    decode = find(f"{_PACKAGE}._kda_kernels", "KDAKernelDispatch.decode_kda")
    require_parameters(decode, ("kwargs",))
    launcher = find(f"{_PACKAGE}._kda_decode", "run_kda_decode_fusion_cuda")
    require_parameters(launcher, _DECODE_ARGUMENTS, _DECODE_HINTS)


def install_prefill(model: torch.nn.Module) -> None:
    """Give every mixer our prefill, or none of them. Allocates nothing."""
    check_prefill()
    for mixer in _mixers(model):
        _mix_in(mixer._dispatch, Prefill)
        mixer._dispatch.prefill_kernel_path = "optimized"
        if hasattr(mixer, "_fuse_prefill_conv"):
            # Or "optimized" would also select the conv kernel made for the host's own prefill.
            mixer._fuse_prefill_conv = False


def install_decode(model: torch.nn.Module) -> None:
    """Give every mixer our decode, before loading weights builds its fused projections."""
    check_decode()
    for mixer in _mixers(model):
        _mix_in(mixer._dispatch, Decode)
        mixer._dispatch.decode_kernel_path = "optimized"


def _mixer_class() -> type:
    return find(f"{_PACKAGE}.kimi_kda_mixer", "KimiKDALinearAttention")


def _mixers(model: torch.nn.Module) -> list[Any]:
    mixer_class = _mixer_class()
    dispatch_class = find(f"{_PACKAGE}._kda_kernels", "KDAKernelDispatch")
    mixers: list[Any] = [module for module in model.modules() if isinstance(module, mixer_class)]
    if not mixers:
        raise HostMismatchError(f"the model has no {mixer_class.__name__}")
    for mixer in mixers:
        require_attributes(mixer, ("_dispatch", "head_dim", "head_k_dim", "conv_size"))
        require_attributes(mixer._dispatch, ("prefill_kernel_path", "decode_kernel_path"))
        if not isinstance(mixer._dispatch, dispatch_class):
            raise HostMismatchError(f"a mixer's dispatch is a {type(mixer._dispatch).__name__}")
        sizes = (mixer.head_k_dim, mixer.head_dim, mixer.conv_size)
        if sizes != (_HEAD_SIZE, _HEAD_SIZE, _CONV_WIDTH):
            raise HostMismatchError(f"key size, value size and conv width are {sizes}, not K3's")
    return mixers


def _mix_in(dispatch: Any, mixin: type) -> None:
    """Keep the host's instance, and with it the choices for verify and for the other op."""
    if not isinstance(dispatch, mixin):
        dispatch.__class__ = _combined(mixin, dispatch.__class__)


@functools.cache
def _combined(mixin: type, base: type) -> type:
    return type(f"Kimi{mixin.__name__}{base.__name__}", (mixin, base), {})
