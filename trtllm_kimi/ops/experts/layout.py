"""The packed form of MXFP4 matrices, which every tier reads. It is never stored on disk.

A matrix is cut into panels of 128 rows, and a panel into chunks of 64 columns. A chunk is the A
operands of eight wgmmas, in the order in which a warpgroup's threads hold them:

    4,096 bytes   int32 [half 2, lane group 32, lane 4, step 4]
      256 bytes   uint8 [lane group 32, half 2, h 2, scale group 2]

A word is four registers (j, h) of two values e each. They are row (half, lane group, h) of the
panel, at column 16 step + 8j + 2 lane + e of the chunk.

A register is a pair of bf16 in which only the sign, the last two bits of the exponent and the
first of the fraction are set. That reads as the E2M1 value times 2^-126, subnormals included, so
one product with 2^126 times the scale finishes it. The four registers are shifted to share a word.

bf16 has no 2^126 times a scale above 2. Each row is therefore stored with its largest scale moved
to 2, and its row exponent moves its results back.
"""

import functools

import torch

GROUP = 32  # the columns that share a scale
PANEL_ROWS, CHUNK_COLUMNS = 128, 64
WORD_BYTES, CHUNK_BYTES = 4096, 4352


def pack_panels(values: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return chunks `[E, panels, chunks, 4352]` and row exponents `[E, panels, 128]`.

    Args:
        values: uint8 `[E, panels, half 2, lane group 32, h 2, columns / 2]`, in whole chunks.
        scales: The same rows' scales, `[..., columns / 32]`.
    """
    experts, panels = values.shape[:2]
    # [E, panels, chunks, half, lane group, lane, step, j, h]
    pairs = values.unflatten(5, (-1, 4, 2, 4)).permute(0, 1, 5, 2, 3, 8, 6, 7, 4)
    words = functools.reduce(
        torch.Tensor.bitwise_or_,
        (
            table.index_select(0, pairs[..., register // 2, register % 2].flatten().int())
            for register, table in enumerate(_bits_of_pairs(values.device))
        ),
    )
    largest = scales.amax(-1, keepdim=True).clamp_min(2)
    factors = (scales + (254 - largest)).unflatten(5, (-1, 2)).permute(0, 1, 5, 3, 2, 4, 6)
    words = words.view(torch.uint8).view(experts, panels, -1, WORD_BYTES)
    chunks = torch.cat([words, factors.flatten(3)], dim=3)
    return chunks, (largest - 1).transpose(2, 3).reshape(experts, panels, PANEL_ROWS)


def unpack_panels(chunks: torch.Tensor, row_exponents: torch.Tensor) -> torch.Tensor:
    """Return one expert's matrix, exactly, as float64 `[panels, half, lane group, h, columns]`."""
    panels, count, _ = chunks.shape
    words = chunks[..., :WORD_BYTES].contiguous().view(torch.int32).view(panels, count, 2, 32, 4, 4)
    registers = (
        words,
        words << 4,
        words << 10 | words >> 22 & 0x3FF,
        words << 6 & ~0x01000100 | words >> 2 & 0x01000100,
    )
    bits = torch.stack(registers, dim=-1).view(torch.int16).unflatten(-1, (2, 2, 2))
    magnitudes = bits.new_tensor([0, 1, 2, 3, 4, 6, 8, 12])[(bits >> 6 & 7).int()] / 2
    values = torch.where(bits < 0, -magnitudes, magnitudes).permute(0, 2, 3, 7, 1, 5, 6, 4, 8)
    factors = chunks[..., WORD_BYTES:].view(panels, count, 32, 2, 2, 2).permute(0, 3, 2, 4, 1, 5)
    rows = row_exponents.view(panels, 32, 2, 2, 1).transpose(1, 2)
    scales = torch.exp2(factors.flatten(4).double() + rows - 380)
    return (values.reshape(*scales.shape, GROUP) * scales[..., None]).flatten(4)


def _bits_of_pairs(device: torch.device) -> torch.Tensor:
    """Return int32 `[4, 256]`: a checkpoint's byte as each of a word's four registers."""
    byte = torch.arange(256, device=device)
    low, high = byte & 15, byte >> 4
    pair = (low & 8) << 12 | (low & 7) << 6 | (high & 8) << 28 | (high & 7) << 22
    placed = (
        pair,
        pair >> 4,
        pair >> 10 | pair << 22,
        (pair & ~0x01000100) >> 6 | (pair & 0x01000100) << 2,
    )
    return torch.stack(placed).int()
