"""A call's launches: the sort, gate and up, then down and the sum for each slab of columns."""

import itertools
from typing import Any, NamedTuple

import torch

from trtllm_kimi.ops.experts import tuning
from trtllm_kimi.ops.experts.call import ExpertsCall
from trtllm_kimi.ops.experts.hopper import kernels
from trtllm_kimi.ops.experts.layout import CHUNK_COLUMNS, PANEL_ROWS
from trtllm_kimi.ops.runtime.cuda import Address, Launch, Scratch
from trtllm_kimi.ops.runtime.tiers import multiprocessor_count


def refusal(call: ExpertsCall) -> str | None:
    x, out = call.x, call.out
    if x.dtype != torch.bfloat16 or call.expert_weights.dtype not in kernels.WEIGHT_TYPES:
        got = f"{x.dtype} and {call.expert_weights.dtype}"
        return f"it needs bf16 x and weights of 32 bits at most, got {got}"
    if any(tensor.data_ptr() % 16 for tensor in (x, out, *call.experts[:4])) or (
        len(x) > 1 and (x.stride(0) % 8 or out.stride(0) % 8)
    ):
        return "the rows of x and out must start on 16-byte bounds"
    if call.experts.num_experts > kernels.MOST_EXPERTS:
        return f"it takes up to {kernels.MOST_EXPERTS} experts, got {call.experts.num_experts}"
    inner = call.expert_ids.numel() * call.experts.down.shape[2] * CHUNK_COLUMNS
    if max((len(x) - 1) * x.stride(0), x.numel(), inner) >= 2**34:
        return "x, and the activations of its pairs, must each lie within 32 GiB"
    gate_up, down = _variants(call)
    needed = [kernels.COUNT, kernels.SORT, kernels.SUM, *[kernels.QUANTIZE] * gate_up.fp8]
    needed += [kernels.product(gate_up, call.activation), kernels.product(down, "down")]
    return next(filter(None, (kernel.refusal(x.device) for kernel in needed)), None)


def launches(call: ExpertsCall) -> list[Launch]:
    plan = _Plan(call)
    result = [*plan.quantize(), *plan.sort(), plan.gate_up()]
    for index, panels in enumerate(plan.slabs):
        result += [plan.down(panels, counter=2 + index), plan.sum(panels)]
    return result


def _variants(call: ExpertsCall) -> tuple[tuning.Variant, tuning.Variant]:
    """Return the builds for gate and up, and for down."""
    pairs, count = call.expected_pairs(), call.experts.num_experts
    experts_per_sm = min(pairs, count) / multiprocessor_count(call.x.device)

    def choose(weights: torch.Tensor, fp8: bool) -> tuning.Variant:
        _, panels, chunks, _ = weights.shape
        variant = tuning.VARIANT.choose(
            rows_per_expert=pairs / count,
            panels_per_sm=experts_per_sm * panels,
            chunks=chunks,
            fp8=fp8,
        )
        if chunks < variant.slices:  # A slice without a chunk would wait for ever.
            raise ValueError(f"{variant} needs {variant.slices} chunks of K, not {chunks}")
        return variant

    return choose(call.experts.gate_up, call.fp8_activations), choose(call.experts.down, False)


class _Buffers(NamedTuple):
    """The scratch of a call. Any of the pairs may be this rank's, so all have room."""

    counters: Address
    tiles: Address
    pair_rows: Address
    inner: Address  # bf16 [sorted rows, I in whole chunks]
    outer: Address  # bf16 [sorted rows, a slab's columns]
    # These lie in `outer`: they are dead once gate and up has ended, which down waits for.
    counts: Address
    row_tokens: Address
    quantized: Address
    token_scales: Address
    row_scales: Address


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
            "tiles": 16 * self._most_tiles,
            "pair_rows": 8 * pairs,
            "inner": pairs * self._inner_pitch,
            "counts": 4 * count * self._sort_blocks,
            "row_tokens": 4 * pairs,
            "quantized": call.x.numel() * self._gate_up.fp8,
            "token_scales": 4 * len(call.x) * self._gate_up.fp8,
            "row_scales": 4 * pairs * self._gate_up.fp8,
        }
        *offsets, end = itertools.accumulate(
            (kernels.round_up(n, 256) for n in sizes.values()), initial=0
        )
        starts = dict(zip(sizes, offsets, strict=True))
        starts["outer"] = starts["counts"]
        scratch = Scratch(max(end, starts["outer"] + pairs * self._outer_pitch))
        self._buffers = _Buffers(**{name: scratch + at for name, at in starts.items()})

    def quantize(self) -> list[Launch]:
        if not self._gate_up.fp8:
            return []
        x = self._call.x
        return [
            kernels.QUANTIZE.bind(
                self._device,
                (-(-len(x) // kernels.QUANTIZED_TOKENS), 1, 1),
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
        needed = [kernels.COUNT, kernels.SORT] if self._sort_blocks > 1 else [kernels.SORT]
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
                weight_type=kernels.WEIGHT_TYPES.index(weights.dtype),
            )
            for kernel in needed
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
        return kernels.SUM.bind(
            self._device,
            (-(-tokens * pieces // kernels.SUM_THREADS), 1, 1),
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
        return kernels.product(variant, epilogue).bind(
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
            gate_factor=1 / call.situ_beta,
            up_factor=1 / call.situ_linear_beta,
            gain=call.situ_beta * call.situ_linear_beta,
            **operands,
        )
