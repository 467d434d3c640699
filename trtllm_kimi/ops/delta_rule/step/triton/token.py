"""One token of the recurrence as device code, and the kernel arguments that go with it.

A state tile is `[rows, FOLD, K / FOLD]`: the key axis is folded so that part of each dot product
stays inside a thread, and fewer shuffles finish it. Key-sized vectors are folded to match.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from trtllm_kimi.ops.delta_rule.conv.triton.window import strided
from trtllm_kimi.ops.delta_rule.inputs_triton import inverse_norm, log_decay
from trtllm_kimi.ops.delta_rule.step.call import StepCall

Rows = tuple[torch.Tensor, int]  # A tensor and its stride(0).


class StepArguments(NamedTuple):
    """What a step's kernel reads and writes. The fields of an absent stage are None."""

    q: Rows
    k: Rows
    v: Rows
    out: Rows
    state: Rows
    output_gate: Rows | None
    A_log: torch.Tensor | None
    dt_bias: torch.Tensor | None
    conv_weight: torch.Tensor | None
    norm_weight: torch.Tensor | None
    lower_bound: float | None
    scale: float
    norm_eps: float


def rows_of(tensor: torch.Tensor | None) -> Any:
    """Pair a tensor with its row pitch."""
    return None if tensor is None else (tensor, tensor.stride(0))


def step_arguments(call: StepCall) -> tuple:
    """Return the leading arguments of the decode and verify kernels.

    Those outside `StepArguments` may be aligned differently in each call, and Triton can only be
    told to ignore that for a parameter of its own. The windows have a stride of 1, which Triton 3.6
    cannot take in a nested tuple.
    """
    q, k, v, g, beta, A_log, dt_bias, lower_bound, scale, l2_norm, beta_sigmoid = call.inputs
    pitched = map(rows_of, (q, k, v, call.out, call.state_pool, call.output_gate))
    parameters = (A_log, dt_bias, call.conv_weight, call.norm_weight)
    step = StepArguments._make((*pitched, *parameters, lower_bound, scale, call.norm_eps))
    slots, heads, value_size, key_size = call.state_pool.shape
    return (
        step, strided(call.conv_pool), *rows_of(g), *rows_of(beta), *rows_of(call.state_indices),
        slots, heads, q.shape[1], key_size, value_size,
        g.dim() == 2, l2_norm, beta_sigmoid, call.gate_activation == "silu",
    )  # fmt: skip


UNSPECIALISED = [
    "g_ptr", "g_stride", "beta_ptr", "beta_stride", "slots_ptr", "slots_stride", "num_slots",
]  # fmt: skip


@triton.jit
def row_ptr(rows: tl.tuple, row: tl.tensor) -> tl.tensor:
    """Return the address of a row, computed in 64 bits."""
    return rows[0] + tl.cast(row, tl.int64) * rows[1]


@triton.jit
def tile_offsets(ROWS: tl.constexpr, K: tl.constexpr, FOLD: tl.constexpr) -> tl.tensor:
    """Return a state tile's offsets from its first row."""
    keys = tl.arange(0, FOLD)[None, :, None] * (K // FOLD) + tl.arange(0, K // FOLD)[None, None, :]
    return tl.arange(0, ROWS)[:, None, None] * K + keys


@triton.jit
def fold(vector: tl.tensor, state: tl.tensor) -> tl.tensor:
    """Shape a `[K]` vector to broadcast against a state tile."""
    return tl.reshape(vector, (state.shape[1], state.shape[2]))[None, :, :]


@triton.jit
def gate_channels(head: tl.tensor, K: tl.constexpr, PER_HEAD: tl.constexpr) -> tl.tensor:
    """Return where a head's K gate values lie in `g` and `dt_bias`. GDN's are all one value."""
    return head + tl.zeros((K,), tl.int32) if PER_HEAD else head * K + tl.arange(0, K)


@triton.jit
def load_gate_parameters(step: StepArguments, head: tl.tensor, channels: tl.tensor) -> tl.tuple:
    """Return a head's `A_log` and `dt_bias`; zeros stand in for absent ones."""
    A_log = 0.0 if step.A_log is None else tl.load(step.A_log + head).to(tl.float32)
    bias = 0.0 if step.dt_bias is None else tl.load(step.dt_bias + channels).to(tl.float32)
    return A_log, bias


@triton.jit
def decay_of(step: StepArguments, g: tl.tensor, parameters: tl.tuple) -> tl.tensor:
    """Return the factor that the state is multiplied by, in float32."""
    g = g.to(tl.float32)
    if step.A_log is not None:
        A_log, bias = parameters
        # An infinite rate would make NaN of a gate of zero.
        rate = tl.exp(tl.where(A_log > 88.0, 88.0, A_log))
        g = log_decay(g + bias, rate, step.lower_bound, step.lower_bound is not None)
    # The fast exp errs by an ulp or two, which a slow channel would compound over every token.
    return tl.where(tl.abs(g) < 0.01, 1.0 + g * (1.0 + g * (0.5 + g / 6.0)), tl.exp(g))


@triton.jit
def _add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    return a + c, b + d


@triton.jit
def prepare_keys(q: tl.tensor, k: tl.tensor, scale: tl.tensor, L2_NORM: tl.constexpr) -> tl.tuple:
    """Normalise q and k, and scale q."""
    q, k = q.to(tl.float32), k.to(tl.float32)
    if L2_NORM:
        q_squares, k_squares = tl.reduce((q * q, k * k), 0, _add_pairs)
        q, k = q * inverse_norm(q_squares), k * inverse_norm(k_squares)
    return q * scale, k


@triton.jit
def prepare_beta(beta: tl.tensor, SIGMOID: tl.constexpr) -> tl.tensor:
    """Return the write strength in float32."""
    beta = beta.to(tl.float32)
    return tl.sigmoid(beta) if SIGMOID else beta


@triton.jit
def dot_keys(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Contract the folded key axis, leaving `[rows]`."""
    return tl.sum(tl.sum(a * b, 1), 1)


@triton.jit
def delta_rule(
    state: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, decay: tl.tensor, beta: tl.tensor
) -> tl.tuple:
    """Return the new tile, the output, and the update that was added along `k`."""
    state *= decay
    update = beta * (v - dot_keys(state, k))
    state += update[:, None, None] * k
    return state, dot_keys(state, q), update
