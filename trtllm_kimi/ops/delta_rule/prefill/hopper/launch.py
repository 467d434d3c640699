"""Which calls the Hopper kernels take, and their launch."""

import enum
import functools
from pathlib import Path

import torch

from trtllm_kimi.ops.delta_rule.inputs import KdaInputs
from trtllm_kimi.ops.delta_rule.prefill.call import PrefillCall
from trtllm_kimi.ops.delta_rule.prefill.hopper import params, staging
from trtllm_kimi.ops.delta_rule.prefill.hopper.params import HEAD_SIZE, Rows, typed
from trtllm_kimi.ops.delta_rule.prefill.hopper.schedule import CUT, Cut
from trtllm_kimi.ops.runtime.cuda import SM90, Kernel, Launch, Scratch, Source, tensor_map
from trtllm_kimi.ops.runtime.cuda.pointers import TensorMap
from trtllm_kimi.ops.runtime.tiers import multiprocessor_count

# The lowest log decay for which a chunk's growing and shrinking factors both fit in bf16.
_SPLIT_BOUND = -5.0
_SHARED_BYTES = 227 * 1024
_REAL_DTYPES = (torch.bfloat16, torch.float32)
# `Norm` in norm.cuh.
_NORMS = (None, "sigmoid", "silu")
_SOURCE = Source(
    Path(__file__).with_name("prefill.cu"), SM90, {"kda_prefill_chunks": params.PARAMS}
)
_FINISH_SOURCE = Source(
    Path(__file__).with_name("finish.cu"), SM90, {"kda_prefill_finish": params.PARAMS}
)


class Gate(enum.IntEnum):
    """What `g` holds, numbered as in stage.cuh."""

    RAW_BOUNDED = 0
    RAW_SOFTPLUS = 1
    LOG_DECAY = 2
    LOG_DECAY_FP32 = 3


@functools.cache
def chunks_kernel(
    gate: Gate, any_decay: bool, per_head: bool, conv: bool, norm: str | None
) -> Kernel:
    """Return one variant. It is GDN's with a gate `per_head`; `norm` names an activation."""
    return Kernel(
        _SOURCE,
        "kda_prefill_chunks",
        threads=512,
        shared_bytes=_SHARED_BYTES,
        defines={
            "GATE": gate,
            "ANY_DECAY": any_decay,
            "GATE_PER_HEAD": per_head,
            "CONV": conv,
            "NORM": _NORMS.index(norm),
            "SHARED_BYTES": _SHARED_BYTES,
        },
        overlap=True,
    )


@functools.cache
def finish_kernel(norm: str | None) -> Kernel:
    """Return the second launch for cut sequences."""
    defines = {"NORM": _NORMS.index(norm), "SHARED_BYTES": _SHARED_BYTES}
    return Kernel(_FINISH_SOURCE, "kda_prefill_finish", 256, _SHARED_BYTES, defines, overlap=True)


def refusal(call: PrefillCall) -> str | None:
    """Say why the kernels cannot take this call, or return None. This builds them on first use."""
    x, pool, gate = call.inputs, call.state_pool, call.output_gate
    per_head = _has_gate_per_head(x)
    if not x.q.shape[2] == x.v.shape[2] == HEAD_SIZE:
        return f"it needs heads of size {HEAD_SIZE}"
    if not per_head and x.q.shape != x.v.shape:
        return "it needs as many heads in q and k as in v, unless there is one gate a head"
    if x.q.dtype != torch.bfloat16:
        return f"it needs q, k and v in bfloat16, got {x.q.dtype}"
    if not per_head and x.A_log is not None and x.g.dtype != torch.bfloat16:
        return f"it needs a raw g for each channel in bfloat16, got {x.g.dtype}"
    if gate is not None and gate.dtype != torch.bfloat16:
        return f"it needs the output gate in bfloat16, got {gate.dtype}"
    for tensor in (x.g, x.beta, x.A_log, x.dt_bias, call.conv_weight, call.norm_weight, pool):
        if tensor is not None and tensor.dtype not in _REAL_DTYPES:
            return f"it needs gates, weights and states in bfloat16 or float32, got {tensor.dtype}"
    if call.conv_weight is not None and (taps := call.conv_weight.shape[1]) > params.HISTORY + 1:
        return f"it needs a convolution of at most {params.HISTORY + 1} taps, got {taps}"
    if not staging.is_aligned(pool):
        return f"it needs the slots of the state pool on {staging.ALIGNMENT}-byte bounds"
    # All are loaded with a first call, so that a later one finds nothing left to build.
    kernels = (_kernel_for(call), finish_kernel(_norm_of(call)), *staging.KERNELS)
    return next(filter(None, (kernel.refusal(pool.device) for kernel in kernels)), None)


def launches(call: PrefillCall) -> list[Launch]:
    """Describe the main launch, a second one if a sequence may be cut, and those around them."""
    x, pool, device = call.inputs, call.state_pool, call.out.device
    tokens, heads, _ = x.v.shape
    rows, key_heads, per_head = call.state_indices.shape[0], x.q.shape[1], _has_gate_per_head(x)
    cut = _cut_for(call)
    places = cut.places(tokens, rows) if cut else 0
    # A gate a head needs no map or alignment.
    read = (x.k, x.q, None if per_head else x.g, x.v, call.output_gate)
    k, q, g, v, output_gate = staged = [staging.aligned(tensor) for tensor in read]
    out = staging.aligned(call.out)
    sort, snapshots = staging.snapshots(call)
    slices = cut.slices(tokens, rows, heads, multiprocessor_count(device)) if cut else 0
    pieces = (places + rows * snapshots["snapshots"]) * heads
    partial_rows = 2 * heads * tokens
    partials = Rows(Scratch(partial_rows * 2 * HEAD_SIZE) if cut else None, HEAD_SIZE, HEAD_SIZE)
    fields = dict(
        inputs=[_tensor_map(each, tokens) for each in (k, q, g, v)],
        outputs=[_tensor_map(out, tokens), _tensor_map(partials, partial_rows)],
        pieces=Scratch(pieces * params.PIECE_BYTES) if cut else None,
        partials=partials.field(),
        g=typed(x.g) if per_head else dict(data=g.data, element_bytes=x.g.itemsize),
        pool=typed(pool),
        beta=typed(x.beta),
        a_log=typed(x.A_log),
        dt_bias=typed(x.dt_bias),
        conv_weight=typed(call.conv_weight),
        norm_weight=typed(call.norm_weight),
        raw=[each.field() for each in (k, q, v)],
        output_gate=output_gate.field(),
        out=out.field(),
        windows=params.windows(call.conv_pool),
        state_indices=typed(call.state_indices),
        cu_seqlens=typed(call.cu_seqlens),
        resumed=typed(call.has_initial_states),
        source_indices=typed(call.initial_state_indices),
        **snapshots,
        g_pitch=x.g.stride(0) if per_head else g.pitch * 2 // x.g.itemsize,
        pool_pitch=pool.stride(0),
        beta_pitch=x.beta.stride(0),
        **(cut or Cut(1, 1))._asdict(),
        places=places,
        slices=slices,
        tokens=tokens,
        heads=heads,
        key_heads=key_heads,
        rows=rows,
        slots=pool.shape[0],
        normalize=x.use_qk_l2norm,
        beta_is_raw=x.use_beta_sigmoid,
        scale=x.scale,
        lower_bound=x.lower_bound or 0.0,
        norm_eps=call.norm_eps,
        group=heads // key_heads,
    )

    def bind(kernel: Kernel, blocks: int) -> Launch:
        return kernel.bind(device, (blocks, 1, 1), **fields)

    launches = sort + staging.copies(
        [*zip(map(Rows.of, read), staged, strict=True)], tokens, device
    )
    # find_task in task.cuh has the blocks' order.
    launches.append(bind(_kernel_for(call), (max(2 * places - 1, 0) + rows + 1) * heads))
    if cut:
        launches.append(bind(finish_kernel(_norm_of(call)), (places - 1) * (slices + 1) * heads))
    if rows and call.conv_pool is not None:
        launches.append(bind(staging.SAVE_WINDOWS, rows * (2 * key_heads + heads)))
    return launches + staging.copies([(out, Rows.of(call.out))], tokens, device)


def _cut_for(call: PrefillCall) -> Cut | None:
    tokens, heads, _ = call.out.shape
    rows = call.state_indices.shape[0]
    cut = CUT.choose(
        tokens=tokens,
        rows=rows,
        heads=heads,
        blocks=multiprocessor_count(call.out.device),
        snapshots=0 if call.snapshot_positions is None else call.snapshot_positions.numel(),
    )
    # A plan only saves launches that would find no work, so results do not depend on it.
    longest = max(call.plan.lengths, default=0) if call.plan else tokens
    return cut if cut and longest >= cut.piece_tokens * cut.least_pieces else None


def _has_gate_per_head(x: KdaInputs) -> bool:
    return x.g.dim() == 2


def _kernel_for(call: PrefillCall) -> Kernel:
    x = call.inputs
    bound, per_head = x.lower_bound, _has_gate_per_head(x)
    if x.A_log is None:
        gate = Gate.LOG_DECAY if per_head or x.g.dtype == torch.bfloat16 else Gate.LOG_DECAY_FP32
    else:
        gate = Gate.RAW_SOFTPLUS if bound is None else Gate.RAW_BOUNDED
    any_decay = per_head or bound is None or bound < _SPLIT_BOUND
    return chunks_kernel(gate, any_decay, per_head, call.conv_weight is not None, _norm_of(call))


def _norm_of(call: PrefillCall) -> str | None:
    return None if call.output_gate is None else call.gate_activation


def _tensor_map(rows: Rows, tokens: int) -> TensorMap | None:
    """View the rows as bf16. An fp32 g's map goes unused."""
    if not tokens or rows.data is None:
        return None
    sizes = (rows.width, tokens)
    return tensor_map(rows.data, sizes, (rows.pitch,), (64, 16), swizzle=128, element_bytes=2)
