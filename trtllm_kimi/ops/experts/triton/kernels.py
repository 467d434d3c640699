"""The experts' Triton kernels. `layout.py` describes the weights."""

import triton
import triton.language as tl


@triton.jit
def _half_panel(chunk_ptr: tl.tensor, half: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return a chunk's rows (lane group, h) of one half, as [64, 64]."""
    groups, lanes = tl.arange(0, 32)[:, None, None], tl.arange(0, 4)[None, None, :]
    steps = tl.arange(0, 4)[None, :, None]
    words_ptr = chunk_ptr.to(tl.pointer_type(tl.uint32))
    word = tl.load(words_ptr + half * 512 + groups * 16 + lanes * 4 + steps)
    last = (word << 6) & 0x80C080C0 | (word >> 2) & 0x01000100
    # Each join adds an axis: [lane group, step, lane, j, h, e].
    pairs = tl.join(tl.join(word, (word << 10) | (word >> 22)), tl.join(word << 4, last))
    bits = tl.join(pairs << 16, pairs) & 0x81C00000
    tiny = tl.reshape(tl.permute(bits, (0, 4, 1, 3, 2, 5)), (64, 2, 32)).to(
        tl.float32, bitcast=True
    )
    rows, scale_groups = tl.arange(0, 64)[:, None, None], tl.arange(0, 2)[None, :, None]
    exponents = tl.load(chunk_ptr + 4096 + rows // 2 * 8 + half * 4 + rows % 2 * 2 + scale_groups)
    return tl.reshape(tiny * _power_of_two(exponents), (64, 64)).to(DTYPE)


@triton.jit
def _power_of_two(exponents: tl.tensor) -> tl.tensor:
    return (exponents.to(tl.uint32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """The quotient cancels near zero, where the series takes over."""
    series = x * (1 + x * x * (x * x * (2 / 15) - 1 / 3))
    return tl.where(tl.abs(x) < 0.1, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit(do_not_specialize=["experts"])
def product_kernel(
    input_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    exponents_ptr: tl.tensor,
    output_ptr: tl.tensor,
    order_ptr: tl.tensor,
    tile_experts_ptr: tl.tensor,
    tile_ends_ptr: tl.tensor,
    row_starts_ptr: tl.tensor,
    input_stride: tl.tensor,
    experts: tl.tensor,
    beta: tl.tensor,
    linear_beta: tl.tensor,
    PAIRS_PER_INPUT: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PANELS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Multiply one tile of an expert's pairs by one panel. Output rows are in the pairs' order."""
    tile, panel = tl.program_id(0) // PANELS, tl.program_id(0) % PANELS
    expert = tl.load(tile_experts_ptr + tile)
    if expert == experts:
        return
    start, end = tl.load(row_starts_ptr + expert), tl.load(row_starts_ptr + expert + 1)
    first_tile = tl.load(tile_ends_ptr + expert) - tl.cdiv(end - start, ROWS)
    rows = start + (tile - first_tile) * ROWS + tl.arange(0, ROWS)[None, :]
    pairs = tl.load(order_ptr + rows, rows < end, other=0)

    CHUNKS: tl.constexpr = (INPUTS + 63) // 64
    # fp16 lacks the weights' range.
    DTYPE: tl.constexpr = tl.bfloat16 if input_ptr.dtype.element_ty == tl.bfloat16 else tl.float32
    panel_index = expert * PANELS + panel
    lines = tl.arange(0, 64)[:, None]
    first, second = tl.zeros((64, ROWS), tl.float32), tl.zeros((64, ROWS), tl.float32)
    for chunk in range(CHUNKS):
        columns = chunk * 64 + lines
        source = input_ptr + pairs // PAIRS_PER_INPUT * input_stride + columns
        x = tl.load(source, (rows < end) & (columns < INPUTS), other=0.0).to(DTYPE)
        chunk_ptr = weights_ptr + (panel_index * CHUNKS + chunk) * 4352
        first = tl.dot(_half_panel(chunk_ptr, 0, DTYPE), x, first, input_precision="ieee")
        second = tl.dot(_half_panel(chunk_ptr, 1, DTYPE), x, second, input_precision="ieee")

    places = lines // 2 * 4 + lines % 2
    first *= _power_of_two(tl.load(exponents_ptr + panel_index * 128 + places))
    second *= _power_of_two(tl.load(exponents_ptr + panel_index * 128 + places + 2))
    target = output_ptr + pairs * OUTPUTS
    if EPILOGUE == "down":
        columns = panel * 128 + places
        tl.store(target + columns, first, (rows < end) & (columns < OUTPUTS))
        tl.store(target + columns + 2, second, (rows < end) & (columns < OUTPUTS))
    else:
        sigmoid = tl.sigmoid(first)
        if EPILOGUE == "situ":
            first, second = beta * _tanh(first / beta), linear_beta * _tanh(second / linear_beta)
        columns = panel * 64 + lines
        tl.store(target + columns, first * sigmoid * second, (rows < end) & (columns < OUTPUTS))


@triton.jit(do_not_specialize=["experts", "weight_pitch", "weight_step"])
def sum_kernel(
    rows_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    weight_pitch: tl.tensor,
    weight_step: tl.tensor,
    out_stride: tl.tensor,
    experts: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for slot in range(TOP_K):
        pair = token * TOP_K + slot
        ours = tl.load(ids_ptr + pair) < experts
        weight = tl.load(weights_ptr + token * weight_pitch + slot * weight_step, ours, other=0.0)
        row = tl.load(rows_ptr + pair * WIDTH + columns, ours & (columns < WIDTH), other=0.0)
        total += weight.to(tl.float32) * row.to(tl.float32)
    tl.store(out_ptr + token * out_stride + columns, total, columns < WIDTH)
