"""The pools of recurrent states, convolution windows and draft records."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple

import torch

from trtllm_kimi.free_list import FreeList
from trtllm_kimi.ops.delta_rule.inputs import STATE_DTYPES
from trtllm_kimi.ops.delta_rule.reset import reset_recurrent_state_rows
from trtllm_kimi.ops.delta_rule.step import DraftRecords, kda_commit


class MambaLayerCache(NamedTuple):
    """One layer's pools, under TensorRT-LLM's names."""

    conv: torch.Tensor  # [slots, C, W - 1]: raw q, k and v inputs, oldest first
    temporal: torch.Tensor  # [slots, H, V, K]
    records: DraftRecords | None  # None in a cache that cannot verify

    def rows(self, start: int, stop: int) -> "MambaLayerCache":
        """Return a view of some slots."""
        span, records = slice(start, stop), self.records
        if records is not None:
            records = DraftRecords._make(None if x is None else x[span] for x in records)
        return MambaLayerCache(self.conv[span], self.temporal[span], records)


@dataclass(frozen=True)
class StateShape:
    """The size of one request's state in one layer, on one rank."""

    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    def __post_init__(self) -> None:
        if min(astuple(self)) < 1 or self.conv_width < 2:
            raise ValueError(f"sizes must be positive, and conv_width at least 2; got {self}")

    @property
    def conv_sections(self) -> tuple[int, int, int]:
        """The convolution's q, k and v channels."""
        keys = self.num_key_heads * self.key_dim
        return keys, keys, self.num_heads * self.value_dim

    def allocate(
        self,
        slots: int,
        dtype: torch.dtype,
        state_dtype: torch.dtype,
        max_verify_tokens: int,
        device: torch.device | str,
    ) -> MambaLayerCache:
        """Return zeroed pools. They hold records only if `max_verify_tokens` is not 0."""
        if state_dtype not in STATE_DTYPES:
            raise ValueError(f"the state dtype must be in {STATE_DTYPES}, got {state_dtype}")
        windows = (slots, sum(self.conv_sections), self.conv_width - 1)
        states = (slots, self.num_heads, self.value_dim, self.key_dim)
        conv = torch.zeros(windows, dtype=dtype, device=device)
        temporal = torch.zeros(states, dtype=state_dtype, device=device)
        if max_verify_tokens == 0:
            return MambaLayerCache(conv, temporal, None)
        records = DraftRecords.allocate(max_verify_tokens, temporal, conv)
        return MambaLayerCache(conv, temporal, records)

    def bytes_per_slot(
        self,
        dtype: torch.dtype,
        state_dtype: torch.dtype = torch.float32,
        max_verify_tokens: int = 0,
    ) -> int:
        """Return the device memory that one slot takes in one layer."""
        conv, temporal, records = self.allocate(1, dtype, state_dtype, max_verify_tokens, "meta")
        return sum(pool.nbytes for pool in (conv, temporal, *(records or ())) if pool is not None)


class RecurrentStateCache(FreeList):
    """Pools for each recurrent layer, and the ownership of their slots. A slot spans all layers.

    Attributes:
        dummy_slot: One slot beyond `capacity`, never handed out, for rows that pad a graph.
        max_verify_tokens: The most tokens a request may verify in one step; 0 if it may not.
    """

    def __init__(
        self,
        state_shape: StateShape,
        layer_indices: Sequence[int],
        capacity: int,
        *,
        dtype: torch.dtype,
        state_dtype: torch.dtype = torch.float32,
        max_verify_tokens: int = 0,
        device: torch.device | str,
    ) -> None:
        super().__init__(capacity, "slots")
        self.dummy_slot = capacity
        self.max_verify_tokens = max_verify_tokens
        # The layers lie end to end, so that one launch can reset or commit a slot in all of them.
        slots = capacity + 1
        total = slots * len(layer_indices)
        self._pools = state_shape.allocate(total, dtype, state_dtype, max_verify_tokens, device)
        self._starts = range(0, total, slots)
        self._layers = {
            layer: self._pools.rows(start, start + slots)
            for layer, start in zip(layer_indices, self._starts, strict=True)
        }

    def mamba_layer_cache(self, layer_idx: int) -> MambaLayerCache:
        """Return a layer's pools."""
        if layer_idx not in self._layers:
            raise ValueError(f"layer {layer_idx} has no state pool; layers {list(self._layers)} do")
        return self._layers[layer_idx]

    def reset(self, slots: Sequence[int]) -> None:
        """Zero the slots' states and windows in every layer."""
        rows = self._rows_in_all_layers(slots)
        resumed = torch.zeros_like(rows, dtype=torch.bool)
        reset_recurrent_state_rows(self._pools.temporal, rows, resumed, self._pools.conv)

    def commit(self, slots: Sequence[int], counts: Sequence[int]) -> None:
        """Flush the tokens kept from each slot's last verify step into every layer's pools.

        This must come between a verify step and any decode, prefill or snapshot of the slot. The
        next verify step of the slot, if any, then has 0 accepted tokens.
        """
        conv, temporal, records = self._pools
        if records is None:
            raise ValueError("there is nothing to commit in a cache with max_verify_tokens=0")
        self.check_accepted(counts, len(slots))
        rows = self._rows_in_all_layers(slots)
        kda_commit(
            state_pool=temporal,
            conv_pool=conv,
            records=records,
            state_indices=rows,
            num_accepted=rows.new_tensor(list(counts) * len(self._starts)),
        )

    def check_accepted(self, counts: Sequence[int], rows: int) -> None:
        """Raise unless `counts` could be what `rows` requests kept of a verify step."""
        if len(counts) != rows or not all(0 <= n <= self.max_verify_tokens for n in counts):
            raise ValueError(
                f"expected {rows} accepted counts from 0 to {self.max_verify_tokens}, "
                f"got {list(counts)}"
            )

    def check_slots(self, slots: Sequence[int]) -> None:
        """Raise unless the slots exist, and none but the dummy is listed twice."""
        real = [slot for slot in slots if slot != self.dummy_slot]
        if real and not 0 <= min(real) <= max(real) < self.capacity:
            raise ValueError(f"slots must be in [0, {self.capacity}], got {list(slots)}")
        if len(set(real)) != len(real):
            raise ValueError(f"a step may write each slot once, got {list(slots)}")

    def _rows_in_all_layers(self, slots: Sequence[int]) -> torch.Tensor:
        self.check_slots(slots)
        rows = [start + slot for start in self._starts for slot in slots]
        return torch.tensor(rows, dtype=torch.int32, device=self._pools.conv.device)
