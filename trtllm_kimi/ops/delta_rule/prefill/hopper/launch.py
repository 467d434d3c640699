"""Which calls the Hopper kernels take, and their launch."""

import enum
import functools
from pathlib import Path

import torch

from trtllm_kimi.ops.delta_rule.inputs import KdaInputs
from trtllm_kimi.ops.delta_rule.prefill.call import PrefillCall
from trtllm_kimi.ops.delta_rule.prefill.hopper.schedule import CUT, SCAN_BLOCKS, Cut
from trtllm_kimi.ops.runtime.cuda import (
    F32,
    I32,
    I64,
    POINTER,
    SM90,
    TENSOR_MAP,
    Array,
    Kernel,
    Launch,
    Scratch,
    Source,
    Struct,
    tensor_map,
)
from trtllm_kimi.ops.runtime.cuda.pointers import TensorMap
from trtllm_kimi.ops.runtime.tiers import multiprocessor_count

HEAD_SIZE = 128
# The lowest log decay for which a chunk's growing and shrinking factors both fit in bf16.
_SPLIT_BOUND = -5.0
_ALIGNMENT = 16
_SHARED_BYTES = 227 * 1024
_REAL_DTYPES = (torch.bfloat16, torch.float32)

# The structs of params.cuh.
_PIECE_BYTES = HEAD_SIZE * (6 * HEAD_SIZE + 4)
_TYPED = Struct({"data": POINTER, "element_bytes": I64})
_PARAMS = Struct(
    {
        "inputs": Array(TENSOR_MAP, 4),
        "outputs": TENSOR_MAP,
        "pieces progress": POINTER,
        "second_pass": I32,
        "g out pool beta a_log dt_bias": _TYPED,
        "state_indices cu_seqlens resumed source_indices": _TYPED,
        "snapshot_positions snapshot_indices": _TYPED,
        "g_pitch out_pitch pool_pitch beta_pitch": I64,
        "piece_tokens least_pieces places tokens heads rows slots snapshots": I32,
        "normalize beta_is_raw": I32,
        "scale lower_bound": F32,
        "group": I32,
    }
)
_SOURCE = Source(Path(__file__).with_name("prefill.cu"), SM90, {"kda_prefill_chunks": _PARAMS})


class Gate(enum.IntEnum):
    """What `g` holds, numbered as in params.cuh."""

    RAW_BOUNDED = 0
    RAW_SOFTPLUS = 1
    LOG_DECAY = 2
    LOG_DECAY_FP32 = 3


@functools.cache
def chunks_kernel(gate: Gate, any_decay: bool, per_head: bool) -> Kernel:
    """Return the kernel's variant for a gate, which is GDN's if there is one `per_head`."""
    return Kernel(
        _SOURCE,
        "kda_prefill_chunks",
        threads=512,
        shared_bytes=_SHARED_BYTES,
        defines={
            "GATE": gate,
            "ANY_DECAY": any_decay,
            "GATE_PER_HEAD": per_head,
            "SHARED_BYTES": _SHARED_BYTES,
        },
        overlap=True,
    )


def refusal(call: PrefillCall) -> str | None:
    """Say why the kernels cannot take this call, or return None. This builds them on first use."""
    x, out, pool = call.inputs, call.out, call.state_pool
    per_head = _has_gate_per_head(x)
    if not x.q.shape[2] == x.v.shape[2] == HEAD_SIZE:
        return f"it needs heads of size {HEAD_SIZE}"
    if not per_head and x.q.shape != x.v.shape:
        return "it needs as many heads in q and k as in v, unless there is one gate a head"
    if x.q.dtype != torch.bfloat16:
        return f"it needs q, k and v in bfloat16, got {x.q.dtype}"
    if not per_head and x.A_log is not None and x.g.dtype != torch.bfloat16:
        return f"it needs a raw g for each channel in bfloat16, got {x.g.dtype}"
    for tensor in (x.g, x.beta, x.A_log, x.dt_bias, pool):
        if tensor is not None and tensor.dtype not in _REAL_DTYPES:
            return f"it needs gates, beta and the pool in bfloat16 or float32, got {tensor.dtype}"
    for tensor in (*_tiled(x, out), pool):
        if (tensor.data_ptr() | tensor.stride(0) * tensor.itemsize) % _ALIGNMENT:
            return f"it needs the rows of q, k, v, g, out and the pool on {_ALIGNMENT}-byte bounds"
    return _kernel_for(x).refusal(out.device)


def launches(call: PrefillCall) -> list[Launch]:
    """Describe one launch, or two if a sequence may be cut."""
    x, out, pool = call.inputs, call.out, call.state_pool
    tokens, heads, _ = out.shape
    rows = call.state_indices.shape[0]
    cut = _cut_for(call)
    places = cut.places(tokens, rows) if cut else 0
    # find_task in task.cuh has the blocks' order.
    blocks = [max(places - 1, 0) + rows + 1, *([SCAN_BLOCKS + places - 1] if cut else [])]
    q, k, v, g, outputs = map(_tensor_map, _tiled(x, out))
    fields = dict(
        inputs=(k, q, g, v),
        outputs=outputs,
        pieces=Scratch(places * heads * _PIECE_BYTES) if places else None,
        progress=Scratch(4 * (heads + places)) if places else None,
        g=_typed(x.g),
        out=_typed(out),
        pool=_typed(pool),
        beta=_typed(x.beta),
        a_log=_typed(x.A_log),
        dt_bias=_typed(x.dt_bias),
        state_indices=_typed(call.state_indices),
        cu_seqlens=_typed(call.cu_seqlens),
        resumed=_typed(call.has_initial_states),
        source_indices=_typed(call.initial_state_indices),
        snapshot_positions=_typed(call.snapshot_positions),
        snapshot_indices=_typed(call.snapshot_indices),
        g_pitch=x.g.stride(0),
        out_pitch=out.stride(0),
        pool_pitch=pool.stride(0),
        beta_pitch=x.beta.stride(0),
        **(cut or Cut(1, 1))._asdict(),
        places=places,
        tokens=tokens,
        heads=heads,
        rows=rows,
        slots=pool.shape[0],
        snapshots=0 if call.snapshot_positions is None else call.snapshot_positions.shape[1],
        normalize=x.use_qk_l2norm,
        beta_is_raw=x.use_beta_sigmoid,
        scale=x.scale,
        lower_bound=x.lower_bound or 0.0,
        group=heads // x.q.shape[1],
    )
    return [
        _kernel_for(x).bind(out.device, (count * heads, 1, 1), second_pass=index, **fields)
        for index, count in enumerate(blocks)
    ]


def _cut_for(call: PrefillCall) -> Cut | None:
    tokens, heads, _ = call.out.shape
    rows = call.state_indices.shape[0]
    cut = CUT.choose(
        tokens=tokens, rows=rows, heads=heads, blocks=multiprocessor_count(call.out.device)
    )
    # A plan only saves launches that would find no work, so results do not depend on it.
    if cut and call.plan and max(call.plan.lengths) < cut.piece_tokens * cut.least_pieces:
        return None
    return cut


def _has_gate_per_head(x: KdaInputs) -> bool:
    return x.g.dim() == 2


def _tiled(x: KdaInputs, out: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return q, k, v, g and out. A gate a head needs no map or alignment, so v stands in for it."""
    return x.q, x.k, x.v, x.v if _has_gate_per_head(x) else x.g, out


def _kernel_for(x: KdaInputs) -> Kernel:
    bound, per_head = x.lower_bound, _has_gate_per_head(x)
    if x.A_log is None:
        gate = Gate.LOG_DECAY if per_head or x.g.dtype == torch.bfloat16 else Gate.LOG_DECAY_FP32
    else:
        gate = Gate.RAW_SOFTPLUS if bound is None else Gate.RAW_BOUNDED
    return chunks_kernel(gate, per_head or bound is None or bound < _SPLIT_BOUND, per_head)


def _typed(tensor: torch.Tensor | None) -> dict[str, object]:
    return dict(data=tensor, element_bytes=0 if tensor is None else tensor.itemsize)


def _tensor_map(tensor: torch.Tensor) -> TensorMap | None:
    """View the tensor as bf16 [T, heads * 128]. An fp32 g's map goes unused."""
    tokens, heads, _ = tensor.shape
    sizes, pitch = (heads * HEAD_SIZE, tokens), tensor.stride(0) * tensor.itemsize // 2
    if not tokens:
        return None
    return tensor_map(tensor, sizes, (pitch,), (64, 16), swizzle=128, element_bytes=2)
