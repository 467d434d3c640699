"""A step of vLLM's KDA metadata in our ops' terms. Nothing here imports vLLM.

vLLM's slot 0 is its null block, which padding rows and absent checkpoints name. Our ops get each
pool from slot 1 on, and every slot less one, so that the null block is out of range and unwritten.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from trtllm_kimi.hosts.warmup import is_recording

Selection = slice | torch.Tensor  # Of a step's tokens: a run of them, or their indices.


class Tokens(NamedTuple):
    """A layer's raw projections, and the place for its normed output."""

    qkv: torch.Tensor  # [T, 3 H D]
    g: torch.Tensor  # [T, H, D]
    beta: torch.Tensor  # [T, H]
    gate: torch.Tensor  # [T, H, D]
    out: torch.Tensor  # [T, H, D]

    def inputs(self) -> tuple[torch.Tensor, ...]:
        """Return q, k, v, g and beta."""
        q, k, v = self.qkv.unflatten(1, (3, *self.g.shape[1:])).unbind(1)
        return q, k, v, self.g, self.beta

    def run(self, selection: Selection, work: Callable[["Tokens"], object]) -> None:
        """Call `work` on some of the tokens: on views, or on copies if they are scattered."""
        if not isinstance(selection, slice):
            part = Tokens(*(tensor.index_select(0, selection) for tensor in self))
            work(part)
            self.out.index_copy_(0, selection.long(), part.out)
        elif selection.stop - selection.start == self.out.shape[0]:
            work(self)
        else:
            work(Tokens(*(tensor[selection] for tensor in self)))


def pools(window: torch.Tensor, state: torch.Tensor, channels_first: bool) -> dict[str, Any]:
    """Return the ops' pools. With drafts vLLM's window is wider, and its first three are ours."""
    conv_pool = window[1:, :, :3] if channels_first else window[1:, :3].transpose(1, 2)
    return {"conv_pool": conv_pool, "state_pool": state[1:]}


class KdaStep:
    """Which tokens go to which op, and their slots. The layers of a cache group share one."""

    def __init__(self, metadata: Any) -> None:
        # A copy, since the original will refer to this object.
        self._metadata = m = dataclasses.replace(metadata)
        self.verify: Selection | None = None
        self.decode: Selection | None = None
        self.prefill: Selection | None = None
        if not m.num_spec_decodes:
            # Decodes come first. A graph's padding rows count as decodes.
            if m.num_decodes:
                self.decode = slice(0, m.num_decodes)
            if m.num_prefills:
                self.prefill = slice(m.num_decodes, m.num_decodes + m.num_prefill_tokens)
        elif not m.num_decodes and not m.num_prefills:
            self.verify = slice(0, m.num_actual_tokens)
        elif m.num_prefills:
            self.verify, self.prefill = _split_drafts(m)
        else:
            self.verify, self.decode = _split_drafts(m)

    @classmethod
    def of(cls, metadata: Any, device: torch.device) -> "KdaStep":
        """Return the step, worked out once and kept on its metadata."""
        # A graph must record the arithmetic on slots, even if an eager run has already done it.
        name = "_trtllm_kimi_recorded" if is_recording(device) else "_trtllm_kimi_eager"
        if name not in vars(metadata):
            setattr(metadata, name, cls(metadata))
        return getattr(metadata, name)

    @functools.cached_property
    def decode_slots(self) -> torch.Tensor:
        return self._slots[: self._metadata.num_decodes]

    @functools.cached_property
    def replay_rows(self) -> dict[str, Any]:
        """The index tensors of `kda_verify` under `--use-replayssm`."""
        m = self._metadata
        return {
            "state_indices": m.spec_state_indices_tensor[: m.num_spec_decodes, 0] - 1,
            "cu_seqlens": m.spec_query_start_loc[: m.num_spec_decodes + 1],
            "record_indices": m.recoverssm_context.rows[: m.num_spec_decodes],
        }

    @functools.cached_property
    def prefill_rows(self) -> dict[str, Any]:
        """The index tensors of `kda_prefill`. A prefix-cache checkpoint is a snapshot."""
        m = self._metadata
        first, end = m.num_decodes, m.num_decodes + m.num_prefills
        offsets = m.non_spec_query_start_loc[first : end + 1]
        rows = {
            "state_indices": self._slots[first:end],
            "cu_seqlens": offsets - first if first else offsets,
            "has_initial_states": m.has_initial_state[first:end],
        }
        if m.checkpoint is not None:
            rows["snapshot_positions"] = m.checkpoint.checkpoint_offsets[first:end, None]
            rows["snapshot_indices"] = m.checkpoint.state_indices[first:end, None] - 1
        return rows

    @functools.cached_property
    def drafts_alone(self) -> Any:
        """vLLM's metadata for a step that has these drafts and nothing else."""
        m = self._metadata
        if not m.num_decodes and not m.num_prefills:
            return m
        counts = ("num_decodes", "num_decode_tokens", "num_prefills", "num_prefill_tokens")
        changes: dict[str, Any] = dict.fromkeys(counts, 0)
        if hasattr(m, "spec_token_start"):
            changes |= {"spec_token_start": None, "non_spec_token_start": None}
        return dataclasses.replace(m, num_actual_tokens=m.num_spec_decode_tokens, **changes)

    @functools.cached_property
    def _slots(self) -> torch.Tensor:
        return self._metadata.non_spec_state_indices_tensor - 1


def _split_drafts(m: Any) -> tuple[Selection, Selection]:
    """Return the speculative tokens and the others. The first nearly always lead."""
    if hasattr(m, "spec_token_start"):  # K3's metadata
        leading = m.spec_token_start == 0
    else:
        leading = bool(m.spec_sequence_masks_cpu[: m.num_spec_decodes].all())
    if not leading:
        return m.spec_token_indx, m.non_spec_token_indx
    end = m.num_spec_decode_tokens + m.num_decode_tokens + m.num_prefill_tokens
    return slice(0, m.num_spec_decode_tokens), slice(m.num_spec_decode_tokens, end)
