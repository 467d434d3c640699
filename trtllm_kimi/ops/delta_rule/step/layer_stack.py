"""A commit of many layers in one launch, for hosts that commit outside their graphs."""

from collections.abc import Sequence
from typing import Any

import torch

from trtllm_kimi.ops.delta_rule.step.call import CommitCall, commit_refusal
from trtllm_kimi.ops.delta_rule.step.records import DraftRecords, check_pools, check_records
from trtllm_kimi.ops.delta_rule.step.verify_op import COMMIT_KERNELS
from trtllm_kimi.ops.runtime import op

Layer = tuple[torch.Tensor, torch.Tensor, DraftRecords]  # state_pool, conv_pool, records
_ALIGNMENT = 16


@op(*COMMIT_KERNELS, writes=("state_pool", "conv_pool"))
def kda_commit_layers(
    state_pool: torch.Tensor,
    conv_pool: torch.Tensor,
    records: DraftRecords,
    slots: torch.Tensor,
    record_rows: torch.Tensor,
    num_accepted: torch.Tensor,
    routes: torch.Tensor,
    layers: torch.Tensor,
) -> CommitCall:
    """`LayerStack.commit`, given the first layer. No reference could follow `layers`' addresses."""
    call = CommitCall(
        state_pool, conv_pool, records, slots, record_rows, num_accepted, routes, layers
    )
    if reason := commit_refusal(call):
        raise ValueError(f"no commit kernel takes these layers: {reason}")
    return call


class LayerStack:
    """Layers whose pools are alike in all but their addresses."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        state_pool, conv_pool, records = self._first = layers[0]
        check_pools(state_pool, conv_pool)
        check_records(records, state_pool, conv_pool, by_slot=False)
        # Kept, as the kernel knows them by address alone. The order is that of its table.
        self._pools: list[Any] = [
            (states, *records, windows) for states, windows, records in layers
        ]
        distances = [self._distances(index) for index in range(len(layers))]
        self._table = torch.tensor(distances, dtype=torch.int64, device=state_pool.device)

    def commit(
        self,
        slots: torch.Tensor,
        record_rows: torch.Tensor,
        num_accepted: torch.Tensor,
        routes: torch.Tensor,
    ) -> None:
        """Do what `kda_commit` does in every layer, but store the results where `routes` says.

        The arguments are not checked. They are dense, and `routes` is int32.

        Args:
            slots: `[B]`, where each request's state and window were when it was verified.
            record_rows: `[B]`, its `record_indices`.
            num_accepted: `[B]`. A request that keeps nothing writes nothing.
            routes: `[B, 3]`: the slot that receives the result; a slot, or -1, that receives a
                snapshot; and the kept tokens that the snapshot holds. Either may be the request's
                own slot.
        """
        kda_commit_layers(*self._first, slots, record_rows, num_accepted, routes, self._table)

    def _distances(self, index: int) -> list[int]:
        """Return how far each pool of a layer lies from the first layer's."""
        distances = []
        for pool, first in zip(self._pools[index], self._pools[0], strict=True):
            distance, rest = divmod(pool.data_ptr() - first.data_ptr(), _ALIGNMENT)
            if rest or _form(pool) != _form(first):
                raise ValueError(
                    f"a pool of layer {index} differs from layer 0's in its alignment to "
                    f"{_ALIGNMENT} bytes, or in its form: {_form(pool)} and {_form(first)}"
                )
            distances.append(distance)
        return distances


def _form(pool: torch.Tensor) -> tuple:
    return tuple(pool.shape), pool.stride(), pool.dtype, pool.device
