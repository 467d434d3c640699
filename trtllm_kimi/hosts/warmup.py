"""Compile an op's variants in the host's warm-up, from one call such as it will make.

The cases copy that call's options, dtypes and strides, which kernels are specialised on, but work
on random scratch tensors. Where the settings ask, each also runs on the reference and is compared.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F

from trtllm_kimi.hosts.activation import Host
from trtllm_kimi.hosts.settings import variable
from trtllm_kimi.hosts.usage import uncounted
from trtllm_kimi.ops import Mxfp4Experts, routed_experts
from trtllm_kimi.ops.delta_rule.prefill import KdaPrefillPlan, kda_prefill
from trtllm_kimi.ops.delta_rule.step import DraftRecords, kda_commit, kda_decode, kda_verify
from trtllm_kimi.ops.mla.decode import mla_decode
from trtllm_kimi.ops.mla.latent import FP8
from trtllm_kimi.ops.runtime.tiers import Tier, force_tier

PREFILL_LENGTHS = ((1,), (65, 3, 200), (2048,))
DECODE_BATCHES = (1, 3, 16, 64)
MLA_BATCHES_AND_TOKENS = ((1, 4096), (3, 320), (65, 256))
# Relative L2 error. Right kernels stay below 0.01 in bf16 and 0.03 in FP8; faults give 0.1 and up.
_LIMIT, _FP8_LIMIT = 0.02, 0.05
_POOLS = ("state_pool", "conv_pool")

Case = Callable[[], Sequence[torch.Tensor]]  # Runs an op on fresh inputs; returns all it wrote.

_warmed: set[tuple[object, ...]] = set()


def is_recording(device: torch.device) -> bool:
    """Tell whether calls are being traced or captured rather than run."""
    if torch.compiler.is_compiling():
        return True
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def warm_prefill(host: Host, inputs: Sequence[torch.Tensor], arguments: Mapping[str, Any]) -> bool:
    """Warm `kda_prefill(*inputs, **arguments)`. Returns False if that has to wait."""
    device = inputs[0].device

    def case(lengths: tuple[int, ...]) -> Sequence[torch.Tensor]:
        rows, snapshots = len(lengths), arguments.get("snapshot_indices")
        columns = 0 if snapshots is None else snapshots.shape[1]
        tokens, scratch = _kda_scratch(inputs, arguments, sum(lengths), rows, rows * (1 + columns))
        scratch["cu_seqlens"] = arguments["cu_seqlens"].new_tensor([0, *accumulate(lengths)])
        if arguments.get("has_initial_states") is not None:
            scratch["has_initial_states"] = torch.arange(rows, device=device) != 1
        if (sources := arguments.get("initial_state_indices")) is not None:
            scratch["initial_state_indices"] = scratch["state_indices"].to(sources.dtype)
        if snapshots is not None:
            positions = [[length >> i for i in range(1, columns + 1)] for length in lengths]
            scratch["snapshot_positions"] = arguments["snapshot_positions"].new_tensor(positions)
            slots = snapshots.new_tensor(range(rows, rows * (1 + columns)))
            scratch["snapshot_indices"] = slots.view(rows, columns)
        if "plan" in arguments:
            scratch["plan"] = KdaPrefillPlan.build(lengths, device)
        return kda_prefill(*tokens, **scratch), *_pools(scratch)

    cases = [functools.partial(case, lengths) for lengths in PREFILL_LENGTHS]
    return warm(host, "kda_prefill", (*inputs, *_pools(arguments)), cases, _given(arguments))


def warm_decode(host: Host, inputs: Sequence[torch.Tensor], arguments: Mapping[str, Any]) -> bool:
    """Warm `kda_decode(*inputs, **arguments)`. Returns False if that has to wait."""

    def case(batch: int) -> Sequence[torch.Tensor]:
        tokens, scratch = _kda_scratch(inputs, arguments, batch, batch, batch)
        return kda_decode(*tokens, **scratch), *_pools(scratch)

    cases = [functools.partial(case, batch) for batch in DECODE_BATCHES]
    return warm(host, "kda_decode", (*inputs, *_pools(arguments)), cases, _given(arguments))


def warm_verify(host: Host, inputs: Sequence[torch.Tensor], arguments: Mapping[str, Any]) -> bool:
    """Warm a ragged `kda_verify` that commits nothing. Returns False if that has to wait."""
    capacity = arguments["records"].capacity

    def case(batch: int) -> Sequence[torch.Tensor]:
        counts = [capacity - row % capacity for row in range(batch)]
        tokens, scratch = _kda_scratch(inputs, arguments, sum(counts), batch, batch)
        slots, pools = scratch["state_indices"], _pools(scratch)
        scratch["records"] = DraftRecords.allocate(capacity, *pools)
        out = kda_verify(*tokens, **scratch, cu_seqlens=slots.new_tensor([0, *accumulate(counts)]))
        # Kernels split a key's norm differently within the records, so compare what these replay.
        given = {
            name: scratch[name] for name in scratch.keys() & {*_POOLS, "state_indices", "records"}
        }
        kda_commit(**given, num_accepted=slots.new_tensor(counts))
        return out, *pools

    cases = [functools.partial(case, batch) for batch in DECODE_BATCHES]
    variant = (_given(arguments), capacity)
    return warm(host, "kda_verify", (*inputs, *_pools(arguments)), cases, variant)


def warm_mla(
    host: Host, q: torch.Tensor, kv_cache: torch.Tensor, ragged: bool = False, lse: bool = False
) -> bool:
    """Warm `mla_decode` for such queries, or chains, and pages. Returns False if that must wait.

    With `ragged`, the chains of `q` are the longest.
    """
    page = kv_cache.shape[1]

    def case(batch: int, tokens: int) -> Sequence[torch.Tensor]:
        random, pages = Scratch(q.device), -(-tokens // page)
        ids = torch.arange(batch * pages, dtype=torch.int32, device=q.device).flip(0)
        table = ids.view(batch, 1, pages).repeat(1, 2, 1)[:, 0]  # Hosts' rows are not dense.
        lengths = table.new_tensor([tokens - 7 * row % 100 for row in range(batch)])
        scale = torch.full((1,), 0.07, dtype=torch.float32, device=q.device)
        options: dict[str, Any] = {"bmm1_scale": 0.07}
        if q.dtype == FP8:
            options = {"bmm1_scale": scale, "bmm2_scale": scale}
        if ragged:
            longest = q.shape[1]
            counts = [longest, *(min(row % 4, longest) for row in range(1, batch))]
            options["cu_seqlens"] = table.new_tensor([0, *accumulate(counts)])
            options["max_query_len"] = longest
            queries = random.rows(q.flatten(0, 1), sum(counts))
        else:
            queries = random.rows(q, batch)
        if lse:
            options["lse"] = scale.new_empty(queries.shape[:-1])
        out = mla_decode(queries, random.rows(kv_cache, batch * pages), table, lengths, **options)
        return (out, options["lse"]) if lse else (out,)

    cases = [functools.partial(case, *size) for size in MLA_BATCHES_AND_TOKENS]
    return warm(host, "mla_decode", (q, kv_cache), cases, (ragged, lse))


def warm_experts(
    host: Host,
    x: torch.Tensor,
    experts: Mxfp4Experts,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    max_tokens: int,
    **options: Any,
) -> bool:
    """Warm `routed_experts` for such calls of up to `max_tokens`. Returns False if that must wait.

    The cases read these `experts` themselves, since a scratch layer would take gigabytes.
    """
    top_k, expert_map = expert_ids.shape[1], options.get("expert_map")
    exact: dict[str, Any] = options | {"fp8_activations": False}

    def case(tokens: int) -> Sequence[torch.Tensor]:
        random, held = Scratch(x.device), torch.arange(experts.num_experts, device=x.device)
        if expert_map is not None:
            held = (expert_map >= 0).nonzero()[:, 0]
        # Few experts, from first to last, because the reference expands each one that is chosen.
        # In integers: a host loads with a default dtype of bf16, in which 895 is 896.
        count = min(len(held), top_k + 3)
        spread = torch.arange(count) * (len(held) - 1) // max(count - 1, 1)
        choices = F.pad(held[spread], (0, max(1, top_k - len(spread))), value=-1)
        order = random.rows(x.new_empty(1, len(choices)), tokens).topk(top_k).indices
        ids, weights = choices[order].to(expert_ids.dtype), random.rows(expert_weights, tokens)
        call = (random.rows(x, tokens), experts, ids, weights)
        if options.get("fp8_activations"):  # Built, but too coarse for the self-check's limit.
            routed_experts(*call, **options)
        return (routed_experts(*call, **exact),)

    sizes = {min(1 << i, max_tokens) for i in range(max_tokens.bit_length() + 1)}
    cases = [functools.partial(case, tokens) for tokens in sorted(sizes)]
    form = (_given(options), options.get("fp8_activations"))
    variant = (experts.num_experts, experts.intermediate_size, max_tokens, form)
    return warm(host, "experts", (x, expert_ids, expert_weights), cases, variant)


def warm(
    host: Host,
    op: str,
    layout: Sequence[torch.Tensor],
    cases: Sequence[Case],
    variant: Hashable = None,
) -> bool:
    """Run `cases` once in this process for each `op`, `layout` and `variant`.

    Args:
        host: Decides the default of the self-check.
        op: The setting that turns the op off.
        layout: Tensors of a call. All but their first axis counts, and an FP8 one widens the limit.
        cases: Each gives the same results whenever it is called.
        variant: Whatever else tells this form of the call from others.

    Returns:
        False, with nothing run, while a graph is being recorded.

    Raises:
        RuntimeError: The self-check failed.
    """
    device = layout[0].device
    if is_recording(device):
        return False
    key = (op, device, variant, *((t.shape[1:], t.stride()[1:], t.dtype) for t in layout))
    if key in _warmed:
        return True
    check = host.checks_kernels(device)
    if check or device.type == "cuda":
        limit = _FP8_LIMIT if any(tensor.dtype == FP8 for tensor in layout) else _LIMIT
        with uncounted():
            for case in cases:
                results = case()
                if check:
                    _compare(op, results, case, limit)
        _warmed.add(key)
    return True


def _compare(op: str, results: Sequence[torch.Tensor], case: Case, limit: float) -> None:
    with force_tier(Tier.REFERENCE):
        references = case()
    for result, reference in zip(results, references, strict=True):
        size = reference.float().norm().clamp_min(1e-30)  # Dummy weights may give all zeros.
        error = float((result.float() - reference.float()).norm() / size)
        if not error <= limit:
            raise RuntimeError(
                f"{op} failed its self-check on this GPU: it differs from its reference by "
                f"{error:.3g}, over the limit of {limit}. Set {variable(op)}=off to use the "
                "host's kernel, if it has one for this model on this GPU."
            )


class Scratch:
    """Seeded random tensors, which leave the host's random state alone."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def rows(self, like: torch.Tensor, rows: int, keep_pitch: bool = False) -> torch.Tensor:
        """Return `rows` rows with the shape, dtype and inner strides of those of `like`."""
        shape, inner = (rows, *like.shape[1:]), like.stride()[1:]
        values = torch.randn(shape, generator=self._generator, device=like.device)
        # The stride of an axis of one element is arbitrary.
        span = max((n * s for n, s in zip(shape[1:], inner, strict=True) if n > 1), default=1)
        pitch = max(span, like.stride(0)) if keep_pitch else span
        return like.new_empty_strided(shape, (pitch, *inner)).copy_(values)


def _given(arguments: Mapping[str, Any]) -> frozenset[str]:
    given = frozenset(name for name, value in arguments.items() if value is not None)
    return given - {"plan", "out"}


def _pools(arguments: Mapping[str, Any]) -> list[torch.Tensor]:
    return [arguments[name] for name in _POOLS if arguments.get(name) is not None]


def _kda_scratch(
    inputs: Sequence[torch.Tensor], arguments: Mapping[str, Any], tokens: int, rows: int, slots: int
) -> tuple[list[torch.Tensor], dict[str, Any]]:
    """Return q, k, v, g and beta, and the call's keywords with scratch in place of live tensors."""
    random = Scratch(inputs[0].device)
    scratch = {name: arguments[name] for name in _given(arguments)}
    for name in ("A_log", "dt_bias", "conv_weight", "norm_weight"):
        if name in scratch:
            scratch[name] = random.rows(scratch[name], len(scratch[name]), keep_pitch=True)
    scratch["dt_bias"] -= 4  # Slow decay, so that a fault in the carried state shows.
    for name in _POOLS:
        if name in scratch:
            scratch[name] = random.rows(scratch[name], slots)
    if "output_gate" in scratch:
        scratch["output_gate"] = random.rows(scratch["output_gate"], tokens, keep_pitch=True)
    scratch["state_indices"] = scratch["state_indices"].new_tensor(range(rows - 1, -1, -1))
    return [random.rows(tensor, tokens, keep_pitch=True) for tensor in inputs], scratch
