"""Our fused KDA decode behind the host's dispatch."""

from typing import Any

import torch

from trtllm_kimi.hosts import warmup
from trtllm_kimi.hosts.interface import require_attributes, require_parameters
from trtllm_kimi.ops import kda_decode
from trtllm_kimi.ops.delta_rule.conv import causal_conv_decode
from trtllm_kimi.ops.runtime.checks import is_dense_from
from trtllm_kimi_plugin.host import TENSORRT_LLM, find, mix_in
from trtllm_kimi_plugin.kda import PACKAGE, batch_rows, dispatch_method, mixer_class, mixers

_ARGUMENTS = (
    "x_q", "x_k", "x_v", "w_q_t", "w_k_t", "w_v_t", "bias_q", "bias_k", "bias_v",
    "cs_q", "cs_k", "cs_v", "A_log", "g", "dt_bias", "beta", "state", "onorm_g", "onorm_weight",
    "out", "ssm_state_indices", "scale", "onorm_eps", "lower_bound", "use_beta_sigmoid_in_kernel",
    "update_conv_cache",
)  # fmt: skip
_HINTS = ("cu_seqlens", "verbose", "enable_pdl")  # None of these changes the result.

Sections = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # For q, k and v.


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
            slots = batch_rows(len(q), q.device)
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
    rows = batch_rows(batch, x.device)
    y = causal_conv_decode(x.flatten(1), weight, conv_pool=dense, state_indices=rows)
    if slots is not None:
        for window, shifted in zip(windows, dense.chunk(3, dim=1), strict=True):
            window[slots] = shifted
    return y.view_as(x).chunk(3, dim=1)


def check() -> None:
    """Raise `HostMismatchError` unless `Decode` can stand in for the host's."""
    require_attributes(mixer_class(), ("finalize_decode_weights",))
    # The dispatch forwards its keywords unnamed; the launcher behind it spells them out.
    require_parameters(dispatch_method("decode_kda"), ("kwargs",))
    launcher = find(f"{PACKAGE}._kda_decode", "run_kda_decode_fusion_cuda")
    require_parameters(launcher, _ARGUMENTS, _HINTS)


def install(model: torch.nn.Module) -> None:
    """Give every mixer our decode, before loading weights builds its fused projections."""
    check()
    for mixer in mixers(model):
        mix_in(mixer._dispatch, Decode)
        mixer._dispatch.decode_kernel_path = "optimized"
