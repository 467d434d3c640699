"""The optional stages around the recurrence: the convolution before it, and the norm after it."""

from typing import Protocol

import torch

from trtllm_kimi.ops.delta_rule.conv.op import check_conv
from trtllm_kimi.ops.delta_rule.inputs import KdaInputs, check_state_pool
from trtllm_kimi.ops.delta_rule.norm.op import check_norm


class StagedCall(Protocol):
    """What the calls of prefill, decode and verify have in common."""

    @property
    def inputs(self) -> KdaInputs: ...
    @property
    def state_pool(self) -> torch.Tensor: ...
    @property
    def conv_weight(self) -> torch.Tensor | None: ...
    @property
    def conv_pool(self) -> torch.Tensor | None: ...
    @property
    def output_gate(self) -> torch.Tensor | None: ...
    @property
    def norm_weight(self) -> torch.Tensor | None: ...
    @property
    def norm_eps(self) -> float: ...
    @property
    def gate_activation(self) -> str: ...


def check_stages(call: StagedCall) -> None:
    """Check the pools, and the arguments of both stages."""
    check_state_pool(call.state_pool, call.inputs)
    q, _, v = call.inputs[:3]
    if call.conv_weight is not None and call.conv_pool is not None:
        channels = 2 * q.shape[1] * q.shape[2] + v.shape[1] * v.shape[2]
        check_conv(call.conv_weight, call.conv_pool, channels, v)
        if call.conv_pool.shape[0] != call.state_pool.shape[0]:
            raise ValueError(
                f"conv_pool has {len(call.conv_pool)} slots but state_pool {len(call.state_pool)}"
            )
    elif call.conv_weight is not None or call.conv_pool is not None:
        raise ValueError("conv_weight and conv_pool must be given together")
    if call.output_gate is not None and call.norm_weight is not None:
        check_norm(call.output_gate, call.norm_weight, call.norm_eps, call.gate_activation, v)
    elif call.output_gate is not None or call.norm_weight is not None:
        raise ValueError("output_gate and norm_weight must be given together")


def pack_channels(inputs: KdaInputs) -> torch.Tensor:
    """Return `[T, C]`: q, k and v side by side. If they already lie so, it is a view."""
    q, k, v = sections = [x.flatten(1) for x in inputs[:3]]
    if _follows(q, k) and _follows(k, v):
        return q.as_strided((len(q), sum(x.shape[1] for x in sections)), (q.stride(0), 1))
    return torch.cat(sections, dim=1)


def with_channels(inputs: KdaInputs, packed: torch.Tensor) -> KdaInputs:
    """Replace q, k and v by the sections of `packed`."""
    sections = packed.split([x.shape[1] * x.shape[2] for x in inputs[:3]], dim=1)
    q, k, v = (section.reshape(x.shape) for section, x in zip(sections, inputs[:3], strict=True))
    return inputs._replace(q=q, k=k, v=v)


def _follows(left: torch.Tensor, right: torch.Tensor) -> bool:
    return (
        left.untyped_storage().data_ptr() == right.untyped_storage().data_ptr()
        and left.storage_offset() + left.shape[1] == right.storage_offset()
        and left.stride(0) == right.stride(0)
    )
