"""A call's launches: the sort, gate and up, then down and the sum for each slab of columns."""

import functools
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trtllm_kimi.ops.experts import tuning
from trtllm_kimi.ops.experts.call import ExpertsCall
from trtllm_kimi.ops.experts.layout import CHUNK_BYTES, CHUNK_COLUMNS, PANEL_ROWS
from trtllm_kimi.ops.runtime.cuda import (
    F32,
    I32,
    I64,
    POINTER,
    SM90,
    Address,
    Kernel,
    Launch,
    Scratch,
    Source,
    Struct,
)
from trtllm_kimi.ops.runtime.tiers import multiprocessor_count

_SORT_PARAMS = Struct(
    {
        "ids weights expert_map token_scales row_scales": POINTER,
        "counts row_tokens pair_rows tiles counters": POINTER,
        "id_pitch id_step weight_pitch weight_step": I64,
        "pairs pairs_per_block top_k experts mapped_ids tile_rows counter_count": I32,
        "wide_ids weight_type": I32,
    }
)
_PRODUCT_PARAMS = Struct(
    {
        "weights row_exponents input output row_tokens row_scales": POINTER,
        "tiles tile_count next_item": POINTER,
        "input_pitch output_pitch input_pieces chunks panels first_panel end_panel": I32,
        "item_panels items_per_tile prefetched_chunks": I32,
        "gate_factor up_factor gain": F32,
    }
)
_SUM_PARAMS = Struct(
    {
        "rows pair_rows out": POINTER,
        "out_pitch": I64,
        "tokens top_k pieces row_pieces first_piece": I32,
    }
)
_QUANTIZE_PARAMS = Struct({"x out scales": POINTER, "pitch": I64, "tokens pieces": I32})
_HERE = Path(__file__).parent
_SORT = Source(
    _HERE / "sort.cu", SM90, dict.fromkeys(["experts_count", "experts_sort"], _SORT_PARAMS)
)
_PRODUCT = Source(_HERE / "product.cu", SM90, {"experts_product": _PRODUCT_PARAMS})
_SUM = Source(_HERE / "sum.cu", SM90, {"experts_sum": _SUM_PARAMS})
_QUANTIZE = Source(_HERE / "quantize.cu", SM90, {"experts_quantize": _QUANTIZE_PARAMS})

_MOST_EXPERTS = 4096
_SORT_THREADS, _SUM_THREADS, _QUANTIZED_TOKENS = 1024, 128, 4
_WEIGHT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_EPILOGUES = ("down", "situ", "silu")

COUNT_KERNEL, SORT_KERNEL = (
    Kernel(_SORT, name, _SORT_THREADS, 264 + 4 * _MOST_EXPERTS, overlap=True)
    for name in _SORT.functions
)
SUM_KERNEL = Kernel(_SUM, "experts_sum", _SUM_THREADS, overlap=True)
QUANTIZE_KERNEL = Kernel(_QUANTIZE, "experts_quantize", 32 * _QUANTIZED_TOKENS, overlap=True)


@functools.cache
def product_kernel(variant: tuning.Variant, epilogue: str) -> Kernel:
    defines = {name.upper(): value for name, value in variant._asdict().items()}
    defines["EPILOGUE"] = _EPILOGUES.index(epilogue)
    rows = _round_up(
        CHUNK_COLUMNS * variant.tile_rows * (1 if variant.fp8 else 2), 16 * variant.loaders
    )
    ring = _round_up(variant.stages * (rows + CHUNK_BYTES * variant.groups + 32) + 8, 1024)
    shared = variant.slices * ring + (variant.slices - 1) * variant.tile_rows * 4 * PANEL_ROWS
    threads = variant.slices * (128 * variant.groups + variant.loaders)
    return Kernel(_PRODUCT, "experts_product", threads, shared, defines, overlap=True)


def refusal(call: ExpertsCall) -> str | None:
    x, out = call.x, call.out
    if x.dtype != torch.bfloat16 or call.expert_weights.dtype not in _WEIGHT_TYPES:
        got = f"{x.dtype} and {call.expert_weights.dtype}"
        return f"it needs bf16 x and weights of 32 bits at most, got {got}"
    if any(tensor.data_ptr() % 16 for tensor in (x, out, *call.experts[:4])) or (
        len(x) > 1 and (x.stride(0) % 8 or out.stride(0) % 8)
    ):
        return "the rows of x and out must start on 16-byte bounds"
    if call.experts.num_experts > _MOST_EXPERTS:
        return f"it takes up to {_MOST_EXPERTS} experts, got {call.experts.num_experts}"
    inner = call.expert_ids.numel() * call.experts.down.shape[2] * CHUNK_COLUMNS
    if max((len(x) - 1) * x.stride(0), x.numel(), inner) >= 2**34:
        return "x, and the activations of its pairs, must each lie within 32 GiB"
    gate_up, down = _variants(call)
    kernels = [COUNT_KERNEL, SORT_KERNEL, SUM_KERNEL, *[QUANTIZE_KERNEL] * gate_up.fp8]
    kernels += [product_kernel(gate_up, call.activation), product_kernel(down, "down")]
    return next(filter(None, (kernel.refusal(x.device) for kernel in kernels)), None)


def launches(call: ExpertsCall) -> list[Launch]:
    plan = _Plan(call)
    result = [*plan.quantize(), *plan.sort(), plan.gate_up()]
    for index, panels in enumerate(plan.slabs):
        result += [plan.down(panels, counter=2 + index), plan.sum(panels)]
    return result


def _variants(call: ExpertsCall) -> tuple[tuning.Variant, tuning.Variant]:
    """Return the builds for gate and up, and for down."""
    pairs, count = call.expected_pairs(), call.experts.num_experts
    gate_up, down = (
        tuning.VARIANT.choose(
            rows_per_expert=pairs / count,
            panels_per_sm=min(pairs, count)
            * weights.shape[1]
            / multiprocessor_count(call.x.device),
            chunks=weights.shape[2],
            fp8=fp8,
        )
        for weights, fp8 in (
            (call.experts.gate_up, call.fp8_activations),
            (call.experts.down, False),
        )
    )
    return gate_up, down


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class _Buffers(NamedTuple):
    """The scratch of a call. Any of the pairs may be this rank's, so all have room."""

    counters: Address
    counts: Address
    tiles: Address
    row_tokens: Address
    pair_rows: Address
    quantized: Address
    token_scales: Address
    row_scales: Address
    inner: Address  # bf16 [sorted rows, I in whole chunks]
    outer: Address  # bf16 [sorted rows, a slab's columns]


class _Plan:
    def __init__(self, call: ExpertsCall) -> None:
        self._call, self._device = call, call.x.device
        self._gate_up, self._down = _variants(call)
        self._tile_rows = min(self._gate_up.tile_rows, self._down.tile_rows)
        self._pairs = pairs = call.expert_ids.numel()
        count, panels, chunks, _ = call.experts.down.shape
        self._most_tiles = min(count + pairs // self._tile_rows, pairs)
        self._sort_blocks = tuning.SORT_BLOCKS.choose(pairs=pairs)

        groups = self._down.groups
        slabs = tuning.SLABS.choose(row_bytes=pairs * panels * 2 * PANEL_ROWS)
        width = min(-(-panels // (slabs * groups)) * groups, panels)
        self.slabs = [range(at, min(at + width, panels)) for at in range(0, panels, width)]
        self._inner_pitch, self._outer_pitch = 2 * CHUNK_COLUMNS * chunks, 2 * PANEL_ROWS * width

        sizes = {
            "counters": 4 * (2 + len(self.slabs)),
            "counts": 4 * count * self._sort_blocks,
            "tiles": 16 * self._most_tiles,
            "row_tokens": 4 * pairs,
            "pair_rows": 8 * pairs,
            "quantized": call.x.numel() * self._gate_up.fp8,
            "token_scales": 4 * len(call.x) * self._gate_up.fp8,
            "row_scales": 4 * pairs * self._gate_up.fp8,
            "inner": pairs * self._inner_pitch,
            "outer": pairs * self._outer_pitch,
        }
        *starts, end = itertools.accumulate((_round_up(n, 256) for n in sizes.values()), initial=0)
        scratch = Scratch(end)
        self._buffers = _Buffers(**{n: scratch + at for n, at in zip(sizes, starts, strict=True)})

    def quantize(self) -> list[Launch]:
        if not self._gate_up.fp8:
            return []
        x = self._call.x
        return [
            QUANTIZE_KERNEL.bind(
                self._device,
                (-(-len(x) // _QUANTIZED_TOKENS), 1, 1),
                x=x,
                out=self._buffers.quantized,
                scales=self._buffers.token_scales,
                pitch=x.stride(0) // 8,
                tokens=len(x),
                pieces=x.shape[1] // 16,
            )
        ]

    def sort(self) -> list[Launch]:
        call, buffers = self._call, self._buffers
        ids, weights = call.expert_ids, call.expert_weights
        kernels = [COUNT_KERNEL, SORT_KERNEL] if self._sort_blocks > 1 else [SORT_KERNEL]
        return [
            kernel.bind(
                self._device,
                (self._sort_blocks, 1, 1),
                ids=ids,
                weights=weights,
                expert_map=call.expert_map,
                token_scales=buffers.token_scales if self._gate_up.fp8 else None,
                row_scales=buffers.row_scales,
                counts=buffers.counts,
                row_tokens=buffers.row_tokens,
                pair_rows=buffers.pair_rows,
                tiles=buffers.tiles,
                counters=buffers.counters,
                id_pitch=ids.stride(0),
                id_step=ids.stride(1),
                weight_pitch=weights.stride(0),
                weight_step=weights.stride(1),
                pairs=self._pairs,
                pairs_per_block=-(-self._pairs // self._sort_blocks),
                top_k=ids.shape[1],
                experts=call.experts.num_experts,
                mapped_ids=0 if call.expert_map is None else len(call.expert_map),
                tile_rows=self._tile_rows,
                counter_count=2 + len(self.slabs),
                wide_ids=ids.dtype == torch.int64,
                weight_type=_WEIGHT_TYPES.index(weights.dtype),
            )
            for kernel in kernels
        ]

    def gate_up(self) -> Launch:
        x, experts, fp8 = self._call.x, self._call.experts, self._gate_up.fp8
        pieces = experts.hidden_size // (16 if fp8 else 8)
        return self._product(
            self._gate_up,
            self._call.activation,
            experts.gate_up,
            range(experts.gate_up.shape[1]),
            counter=1,
            row_exponents=experts.gate_up_exponents,
            input=self._buffers.quantized if fp8 else x,
            input_pitch=pieces if fp8 or len(x) == 1 else x.stride(0) // 8,
            input_pieces=pieces,
            output=self._buffers.inner,
            output_pitch=self._inner_pitch,
        )

    def down(self, panels: range, counter: int) -> Launch:
        experts = self._call.experts
        return self._product(
            self._down,
            "down",
            experts.down,
            panels,
            counter,
            row_exponents=experts.down_exponents,
            input=self._buffers.inner,
            input_pitch=self._inner_pitch // 16,
            input_pieces=self._inner_pitch // 16,
            output=self._buffers.outer,
            output_pitch=self._outer_pitch,
        )

    def sum(self, panels: range) -> Launch:
        out = self._call.out
        tokens, hidden = out.shape
        first = panels.start * PANEL_ROWS
        pieces = (min(panels.stop * PANEL_ROWS, hidden) - first) // 8
        return SUM_KERNEL.bind(
            self._device,
            (-(-tokens * pieces // _SUM_THREADS), 1, 1),
            rows=self._buffers.outer,
            pair_rows=self._buffers.pair_rows,
            out=out,
            out_pitch=out.stride(0) // 8,
            tokens=tokens,
            top_k=self._pairs // tokens,
            pieces=pieces,
            row_pieces=self._outer_pitch // 16,
            first_piece=first // 8,
        )

    def _product(
        self,
        variant: tuning.Variant,
        epilogue: str,
        weights: torch.Tensor,
        panels: range,
        counter: int,
        **operands: Any,
    ) -> Launch:
        call, buffers = self._call, self._buffers
        count, all_panels, chunks, _ = weights.shape
        blocks = variant.blocks * multiprocessor_count(self._device)
        # Short rows make short items, whose claiming would show: join some, if enough are left.
        passes = -(-len(panels) // variant.groups)
        pairs = call.expected_pairs()
        tiles = max(min(pairs, count), pairs / variant.tile_rows)
        joined = max(
            1, min(-(-tuning.ITEM_CHUNKS.choose() // chunks), int(tiles * passes / blocks / 8))
        )
        items = -(-passes // joined)
        return product_kernel(variant, epilogue).bind(
            self._device,
            (min(blocks, self._most_tiles * items), 1, 1),
            weights=weights,
            row_tokens=buffers.row_tokens,
            row_scales=buffers.row_scales,
            tiles=buffers.tiles,
            tile_count=buffers.counters,
            next_item=buffers.counters._replace(offset=buffers.counters.offset + 4 * counter),
            chunks=chunks,
            panels=all_panels,
            first_panel=panels.start,
            end_panel=panels.stop,
            item_panels=-(-passes // items) * variant.groups,
            items_per_tile=items,
            prefetched_chunks=tuning.PREFETCHED_CHUNKS.choose(),
            gate_factor=1 / call.situ_beta,
            up_factor=1 / call.situ_linear_beta,
            gain=call.situ_beta * call.situ_linear_beta,
            **operands,
        )
