"""Which calls the Hopper kernels take, and their launch."""

import enum
import functools
import struct
from collections.abc import Sequence
from pathlib import Path

import torch

from trtllm_kimi.ops.delta_rule.inputs import KdaInputs
from trtllm_kimi.ops.delta_rule.prefill.call import PrefillCall
from trtllm_kimi.ops.delta_rule.prefill.hopper.schedule import SCAN_BLOCKS, Cut, choose_cut
from trtllm_kimi.ops.runtime.cuda import Kernel, driver
from trtllm_kimi.ops.runtime.tiers import multiprocessor_count

HEAD_SIZE = 128
# The lowest log decay for which a chunk's growing and shrinking factors both fit in bf16.
_SPLIT_BOUND = -5.0
_ALIGNMENT = 16
_SHARED_BYTES = 227 * 1024
_REAL_DTYPES = (torch.bfloat16, torch.float32)

# The structs of params.cuh.
_PIECE_BYTES = HEAD_SIZE * (6 * HEAD_SIZE + 4)
_ARGUMENTS = struct.Struct("Pq" * 12 + "4q10i2fi")  # `Params` from `g` on
_PARAMS = f"640s2Pi4x{_ARGUMENTS.size}s"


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
        Path(__file__).with_name("prefill.cu"),
        "kda_prefill_chunks",
        _PARAMS,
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


class Launcher:
    """Launches a call that `refusal` accepts, and any other that differs in addresses alone.

    It keeps no tensor. There is one kernel, or two if a sequence may be cut.
    """

    def __init__(self, call: PrefillCall) -> None:
        x, out, pool = call.inputs, call.out, call.state_pool
        tokens, heads, _ = out.shape
        rows = call.state_indices.shape[0]
        cut = _cut_for(call)
        places = cut.places(tokens, rows) if cut else 0
        self.device = out.device
        self._kernel = _kernel_for(x)
        # find_task in task.cuh has the blocks' order.
        self._grids = [((max(places - 1, 0) + rows + 1) * heads, 1, 1)]
        if cut:
            self._grids.append(((SCAN_BLOCKS + places - 1) * heads, 1, 1))
        self._pieces_bytes = places * heads * _PIECE_BYTES
        self._scratch_bytes = self._pieces_bytes + 4 * (heads + places)
        self._per_head = _has_gate_per_head(x)
        self._tokens = tokens
        self._map_rows = tuple((t.shape[1], t.stride(0) * t.itemsize) for t in _tiled(x, out))
        snapshots = 0 if call.snapshot_positions is None else call.snapshot_positions.shape[1]
        self._arguments: list[float] = [
            *(size for t in call.tensors()[3:] for size in (0, 0 if t is None else t.itemsize)),
            *(tensor.stride(0) for tensor in (x.g, out, pool, x.beta)),
            *(cut or (1, 1)), places, tokens, heads, rows, pool.shape[0], snapshots,
            x.use_qk_l2norm, x.use_beta_sigmoid, x.scale, x.lower_bound or 0.0,
            heads // x.q.shape[1],
        ]  # fmt: skip

    def __call__(self, tensors: Sequence[torch.Tensor | None]) -> bool:
        """Take `PrefillCall.tensors()`. Return False, with nothing done, if one is misaligned."""
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        q, k, v, g, out, pool = addresses[:6]
        if self._per_head:
            g = v  # as in `_tiled`
        if (q | k | v | g | out | pool) % _ALIGNMENT:
            return False
        device = self.device
        maps = _tensor_maps(device, (q, k, v, g, out), self._tokens, self._map_rows)
        fields = self._arguments.copy()
        fields[:24:2] = addresses[3:]
        arguments = _ARGUMENTS.pack(*fields)
        pieces = progress = 0
        if self._pieces_bytes:
            scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=device)
            pieces = scratch.data_ptr()
            progress = pieces + self._pieces_bytes
        for second_pass, grid in enumerate(self._grids):
            self._kernel.launch(device, grid, maps, pieces, progress, second_pass, arguments)
        return True


def _cut_for(call: PrefillCall) -> Cut | None:
    tokens, heads, _ = call.out.shape
    rows = call.state_indices.shape[0]
    cut = choose_cut(tokens, rows, heads, multiprocessor_count(call.out.device)) if rows else None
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


# A step's layers mostly get the same few addresses from the allocator.
@functools.lru_cache(maxsize=256)
def _tensor_maps(
    device: torch.device, addresses: tuple[int, ...], tokens: int, rows: tuple[tuple[int, int], ...]
) -> bytes:
    """Describe q, k, v, g and out in the order of `Params`. An fp32 g's map goes unused.

    `rows` holds each one's heads, and its pitch in bytes.
    """
    if not tokens:
        return b""
    q, k, v, g, out = (
        driver.encode_tensor_map(
            device, address, 2, (heads * HEAD_SIZE, tokens), (pitch,), (64, 16), 128, 128
        )
        for address, (heads, pitch) in zip(addresses, rows, strict=True)
    )
    return k + q + g + v + out
