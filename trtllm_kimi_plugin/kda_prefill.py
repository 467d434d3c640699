"""Our KDA prefill behind the host's dispatch and, where its mixer has the hooks, its two stages."""

import inspect
from typing import Any, NamedTuple

import torch

from trtllm_kimi.hosts import warmup
from trtllm_kimi.hosts.interface import HostMismatchError, require_attributes, require_parameters
from trtllm_kimi.ops import kda_prefill
from trtllm_kimi.ops.delta_rule.inputs import STATE_DTYPES
from trtllm_kimi.ops.runtime.checks import is_dense_from
from trtllm_kimi_plugin.host import TENSORRT_LLM, mix_in
from trtllm_kimi_plugin.kda import batch_rows, dispatch_method, mixer_class, mixers
from trtllm_kimi_plugin.metadata import plan_for

_ARGUMENTS = (
    "q", "k", "v", "g", "beta", "A_log", "dt_bias", "scale", "lower_bound", "cu_seqlens",
    "initial_state", "state_pool", "state_indices",
)  # fmt: skip
_OPTIONAL_ARGUMENTS = ("single_sequence_length", "snapshot_rows", "snapshot_chunks")
# These only schedule the host's own kernels, or spare them work.
_HINTS = (
    "safe_gate", "chunk_indices", "chunk_size", "varlen_is_aligned", "cu_seqlens_cpu", "max_seqlen",
    "seq_order", "cu_chunks", "sm_reserve", "qk_normalized",
)  # fmt: skip
_INDEXING_HINTS = (
    "state_indices", "has_initial_states", "cu_seqlens", "num_sequences", "num_tokens",
    "chunk_indices", "chunk_size",
)  # fmt: skip
_CONV_ARGUMENTS = (
    "packed_conv", "cu_seqlens", "slot_indices", "has_init", "conv_pool", "mamba_metadata",
    "num_prefills",
)  # fmt: skip
_SNAPSHOT_CHUNK = 64


class _Deferred(NamedTuple):
    """Work that the mixer believes done, for the dispatch's next call to do."""

    q: torch.Tensor
    arguments: dict[str, Any]


class Prefill:
    """Mixed in ahead of the host's dispatch. Per-token tensors are `[1, T, H, ...]`."""

    deferred: _Deferred | None = None
    normed_output: torch.Tensor | None = None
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
        single_sequence_length: int | None = None,
        snapshot_rows: torch.Tensor | None = None,
        snapshot_chunks: torch.Tensor | None = None,
        **hints: object,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return the output and, where there is no pool to update, the final states."""
        deferred, self.deferred = self.deferred, None
        if deferred is not None and (deferred.q is not q or state_pool is None):
            raise HostMismatchError(
                "the host's mixer changes q after its convolution, or keeps its state pool back; "
                "set TRTLLM_KIMI_KDA_PREFILL=off"
            )
        rows, final_state = len(cu_seqlens) - 1, None
        if state_pool is None or state_indices is None:
            if snapshot_rows is not None:
                raise ValueError("KDA prefill snapshots need the state pool")
            shape = (rows, *v.shape[2:], k.shape[3])
            state_pool = final_state = v.new_zeros(shape, dtype=torch.float32)
            if initial_state is not None:
                final_state.copy_(initial_state)
            state_indices = batch_rows(rows, q.device)
        # A lone sequence may come padded to whole chunks, in some of the five or in all.
        inputs = [tensor[0, :single_sequence_length] for tensor in (q, k, v, g, beta)]
        arguments: dict[str, Any] = {
            "state_pool": state_pool,
            "state_indices": state_indices,
            "cu_seqlens": cu_seqlens,
            "A_log": A_log.detach(),
            "dt_bias": dt_bias.detach(),
            "lower_bound": lower_bound,
            "scale": scale,
            # Some revisions pass q and k raw and some normalised. A second norm changes only a
            # vector that was so short, under 0.01, that the first one's epsilon kept it below 1.
            "use_qk_l2norm_in_kernel": True,
            "plan": plan_for(cu_seqlens, len(inputs[0])),
        }
        if deferred is None:
            # The host passes no flags here: it has zeroed the fresh rows, so every row is read.
            arguments["has_initial_states"] = torch.ones(rows, dtype=torch.bool, device=q.device)
        else:
            arguments |= deferred.arguments
        if not self._prefill_is_warm:
            self._prefill_is_warm = self._warm(inputs, arguments)
        if snapshot_rows is not None and snapshot_chunks is not None:
            arguments |= _snapshots(snapshot_rows, snapshot_chunks)
        out = kda_prefill(*inputs, **arguments)[None]
        self.normed_output = out if "output_gate" in arguments else None
        return out, final_state

    def _warm(self, inputs: list[torch.Tensor], arguments: dict[str, Any]) -> bool:
        if not warmup.warm_prefill(TENSORRT_LLM, inputs, arguments):
            return False
        # The host's warm-up may ask for no snapshot, though its requests will.
        if "snapshot_rows" in inspect.signature(dispatch_method("prefill_chunk_kda")).parameters:
            rows = batch_rows(1, inputs[0].device)
            warmup.warm_prefill(TENSORRT_LLM, inputs, arguments | _snapshots(rows, rows))
        return True


def _snapshots(rows: torch.Tensor, chunks: torch.Tensor) -> dict[str, torch.Tensor]:
    """A row of -1, which asks for no snapshot, is out of range for us too."""
    positions = chunks * _SNAPSHOT_CHUNK
    return {"snapshot_indices": rows[:, None], "snapshot_positions": positions[:, None]}


class FusedStages:
    """Mixed in ahead of the host's mixer, whose convolution and norm move into our one call.

    That call comes between the two, so the windows are current by the time the host copies them
    for its speculative verify.
    """

    _dispatch: Prefill
    _packed_conv_weight: torch.Tensor
    num_heads: int
    head_dim: int
    o_norm: Any

    def _convolve_prefill(
        self,
        packed_conv: torch.Tensor,
        cu_seqlens: torch.Tensor,
        slot_indices: torch.Tensor,
        has_init: torch.Tensor,
        conv_pool: torch.Tensor,
        mamba_metadata: object,
        num_prefills: int,
    ) -> tuple[torch.Tensor, ...]:
        """Return raw views of `[T, q | k | v]`, after which a full-rank output gate may follow."""
        sections = packed_conv[None].unflatten(2, (-1, self.num_heads, self.head_dim))
        q, k, v, *gate = sections.unbind(2)
        # The host does not zero the windows of fresh rows.
        arguments: dict[str, Any] = {"has_initial_states": has_init, "conv_pool": conv_pool}
        arguments["conv_weight"] = self._packed_conv_weight
        if gate:
            arguments["output_gate"] = gate[0][0]
            arguments |= {"norm_weight": self.o_norm.weight.detach(), "norm_eps": self.o_norm.eps}
        self._dispatch.deferred = _Deferred(q, arguments)
        return q, k, v

    def _output_gate(
        self, x: torch.Tensor, o: torch.Tensor, onorm_g: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return `[T * H, V]`. Verify, and a low-rank gate, still need the host's norm."""
        normed, self._dispatch.normed_output = self._dispatch.normed_output, None
        if normed is None:
            return super()._output_gate(x, o, onorm_g)  # type: ignore[misc]
        if o is not normed:
            raise HostMismatchError(
                "the host's mixer changes the output before its norm; "
                "set TRTLLM_KIMI_KDA_PREFILL=off"
            )
        return o.flatten(0, 2)


def check() -> None:
    """Raise `HostMismatchError` unless `Prefill` can stand in for the host's."""
    mixer_class()
    require_parameters(dispatch_method("can_use_indexed_prefill"), ("state_pool",), _INDEXING_HINTS)
    known = (*_OPTIONAL_ARGUMENTS, *_HINTS)
    require_parameters(dispatch_method("prefill_chunk_kda"), _ARGUMENTS, known)


def install(model: torch.nn.Module) -> None:
    """Give every mixer our prefill, or none of them. Allocates nothing."""
    check()
    for mixer in mixers(model):
        mix_in(mixer._dispatch, Prefill)
        mixer._dispatch.prefill_kernel_path = "optimized"
        if hasattr(mixer, "_fuse_prefill_conv"):
            # Or "optimized" would also select the conv kernel made for the host's own prefill.
            mixer._fuse_prefill_conv = False


def has_stage_hooks() -> bool:
    """Tell whether this revision's mixer convolves in a method of its own."""
    return hasattr(mixer_class(), "_convolve_prefill")


def install_stages(model: torch.nn.Module) -> None:
    """Move every mixer's convolution and norm into our prefill, which must be installed."""
    layers, host_class = mixers(model), mixer_class()
    require_parameters(getattr(host_class, "_convolve_prefill", None), _CONV_ARGUMENTS)
    require_parameters(getattr(host_class, "_output_gate", None), ("x", "o", "onorm_g"))
    for mixer in layers:
        require_attributes(mixer, ("_fuse_prefill_conv", "_packed_conv_weight", "o_norm"))
    for mixer in layers:
        mix_in(mixer, FusedStages)
        mixer._fuse_prefill_conv = True  # The projection then leaves tokens as rows.
