"""The builds of the experts' .cu files, with their parameter structs and shared memory."""

import functools
from pathlib import Path

import torch

from trtllm_kimi.ops.experts import tuning
from trtllm_kimi.ops.experts.layout import CHUNK_BYTES, CHUNK_COLUMNS, PANEL_ROWS
from trtllm_kimi.ops.runtime.cuda import F32, I32, I64, POINTER, SM90, Kernel, Source, Struct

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
        "item_panels items_per_tile": I32,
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

MOST_EXPERTS = 4096
_SORT_THREADS, SUM_THREADS = 1024, 128
QUANTIZED_TOKENS = 4  # by one block
WEIGHT_TYPES = (torch.float32, torch.bfloat16, torch.float16)  # as sort.cu numbers them
_EPILOGUES = ("down", "situ", "silu")

COUNT, SORT = (
    Kernel(_SORT, name, _SORT_THREADS, 264 + 4 * MOST_EXPERTS, overlap=True)
    for name in _SORT.functions
)
SUM = Kernel(_SUM, "experts_sum", SUM_THREADS, overlap=True)
QUANTIZE = Kernel(_QUANTIZE, "experts_quantize", 32 * QUANTIZED_TOKENS, overlap=True)


@functools.cache
def product(variant: tuning.Variant, epilogue: str) -> Kernel:
    defines = {name.upper(): value for name, value in variant._asdict().items()}
    defines["EPILOGUE"] = _EPILOGUES.index(epilogue)
    rows = round_up(
        CHUNK_COLUMNS * variant.tile_rows * (1 if variant.fp8 else 2), 16 * variant.loaders
    )
    ring = round_up(variant.stages * (rows + CHUNK_BYTES * variant.groups + 32) + 8, 1024)
    shared = variant.slices * ring + (variant.slices - 1) * variant.tile_rows * 4 * PANEL_ROWS
    threads = variant.slices * (128 * variant.groups + variant.loaders)
    return Kernel(_PRODUCT, "experts_product", threads, shared, defines, overlap=True)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
