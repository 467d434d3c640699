"""Which calls the Hopper kernels take, and their launch."""

import enum
import functools
from pathlib import Path

import torch

from trtllm_kimi.ops.cuda import Kernel
from trtllm_kimi.ops.kda_common import KdaInputs
from trtllm_kimi.ops.kda_prefill.call import PrefillCall
from trtllm_kimi.ops.kda_prefill.hopper.schedule import Cut, choose_cut
from trtllm_kimi.ops.tiers import multiprocessor_count

HEAD_SIZE = 128
# The lowest log decay for which a chunk's growing and shrinking factors both fit in bf16.
_SPLIT_BOUND = -5.0
_SHARED_BYTES = 227 * 1024
_REAL_DTYPES = (torch.bfloat16, torch.float32)
_FOLDER = Path(__file__).parent

# The structs of params.cuh.
_PIECES = "3P2i"
_PARAMS = _PIECES + "9i2f" + "Pq" * 9 + "3q" + "Pq" * 5 + "P"


class Gate(enum.IntEnum):
    """What `g` holds, numbered as in params.cuh."""

    RAW_BOUNDED = 0
    RAW_SOFTPLUS = 1
    LOG_DECAY = 2


SCAN_KERNEL = Kernel(
    _FOLDER / "scan.cu",
    "kda_prefill_scan",
    _PIECES,
    threads=256,
    shared_bytes=2 * 16 * (HEAD_SIZE + 4) * 4,
    overlap=True,
)


@functools.cache
def chunks_kernel(gate: Gate, any_decay: bool) -> Kernel:
    """Return the main kernel's variant for a gate."""
    return Kernel(
        _FOLDER / "prefill.cu",
        "kda_prefill_chunks",
        _PARAMS,
        threads=512,
        shared_bytes=_SHARED_BYTES,
        defines={"GATE": gate, "ANY_DECAY": any_decay, "SHARED_BYTES": _SHARED_BYTES},
        overlap=True,
    )


def refusal(call: PrefillCall) -> str | None:
    """Say why the kernels cannot take this call, or return None. This builds them on first use."""
    x, out, pool = call.inputs, call.out, call.state_pool
    q, k, v, g = x.q, x.k, x.v, x.g
    shape = v.shape
    if shape[2] != HEAD_SIZE or q.shape != shape or g.shape != shape:
        return f"it needs q, k, v and g of one shape, with heads of size {HEAD_SIZE}"
    if q.dtype != torch.bfloat16 or (x.A_log is not None and g.dtype != torch.bfloat16):
        return f"it needs q, k, v and a raw g in bfloat16, got {q.dtype} and {g.dtype}"
    for tensor in (g, x.beta, x.A_log, x.dt_bias, pool):
        if tensor is not None and tensor.dtype not in _REAL_DTYPES:
            return f"it needs gates, beta and the pool in bfloat16 or float32, got {tensor.dtype}"
    for tensor in (q, k, v, g, out, pool):
        if (tensor.data_ptr() | tensor.stride(0) * tensor.itemsize) % 16:
            return "it needs the rows of q, k, v, g, out and the pool aligned to 16 bytes"
    device = out.device
    return _kernel_for(x).refusal(device) or SCAN_KERNEL.refusal(device)


def run(call: PrefillCall) -> None:
    """Launch one kernel, or three if a sequence may be cut."""
    device = call.out.device
    tokens, heads, _ = call.out.shape
    rows = call.state_indices.shape[0]
    kernel, fields = _kernel_for(call.inputs), _call_fields(call, tokens, rows)
    cut = choose_cut(tokens, rows, heads, multiprocessor_count(device)) if rows else None
    if cut is None or (call.plan is not None and not _cuts_any(cut, call.plan.lengths)):
        kernel.launch(device, ((rows + 1) * heads, 1, 1), 0, 0, 0, 0, heads, 0, 1, 1, *fields)
        return

    places = -(-tokens // cut.piece_tokens)
    matrix_bytes = places * heads * HEAD_SIZE * HEAD_SIZE * 4
    scratch = torch.empty(2 * matrix_bytes + 4 * places, dtype=torch.uint8, device=device)
    base = scratch.data_ptr()
    pieces = (base, base + matrix_bytes, base + 2 * matrix_bytes, places, heads)
    kernel.launch(device, (2 * places * heads, 1, 1), *pieces, 1, *cut, *fields)
    SCAN_KERNEL.launch(device, (heads, HEAD_SIZE // 16, 1), *pieces)
    kernel.launch(device, ((places + rows + 1) * heads, 1, 1), *pieces, 0, *cut, *fields)


def _cuts_any(cut: Cut, lengths: tuple[int, ...]) -> bool:
    return max(lengths) >= cut.piece_tokens * cut.least_pieces


def _kernel_for(x: KdaInputs) -> Kernel:
    bound = x.lower_bound
    raw_gate = Gate.RAW_SOFTPLUS if bound is None else Gate.RAW_BOUNDED
    gate = Gate.LOG_DECAY if x.A_log is None else raw_gate
    return chunks_kernel(gate, bound is None or bound < _SPLIT_BOUND)


def _call_fields(call: PrefillCall, tokens: int, rows: int) -> tuple[int | float, ...]:
    """Return the fields of `Params` from `tokens` on."""
    x, out, pool, slots = call.inputs, call.out, call.state_pool, call.state_indices
    sources, resumed = call.initial_state_indices, call.has_initial_states
    positions = call.snapshot_positions
    return (
        tokens, rows, pool.shape[0], 0 if positions is None else positions.shape[1],
        x.use_qk_l2norm, x.use_beta_sigmoid, x.scale, x.lower_bound or 0.0,
        x.q.data_ptr(), x.q.stride(0), x.k.data_ptr(), x.k.stride(0),
        x.v.data_ptr(), x.v.stride(0), out.data_ptr(), out.stride(0),
        *_typed(x.g), *_typed(x.beta), *_typed(x.A_log), *_typed(x.dt_bias), *_typed(pool),
        x.g.stride(0), x.beta.stride(0), pool.stride(0),
        *_typed(call.cu_seqlens), *_typed(slots), *_typed(slots if sources is None else sources),
        *_typed(positions), *_typed(call.snapshot_indices),
        0 if resumed is None else resumed.data_ptr(),
    )  # fmt: skip


def _typed(tensor: torch.Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.itemsize)
