"""The PTX wrappers against PyTorch. The same cases on the GPU and the emulator keep them alike."""

from pathlib import Path

import pytest
import torch

from tests.emulator import EmulationError, emulate_hopper
from trtllm_kimi.ops.runtime.cuda import (
    POINTER,
    SM90,
    TENSOR_MAP,
    Kernel,
    Source,
    Struct,
    tensor_map,
)

HERE = Path(__file__).parent
BUFFERS = Struct({"in out": POINTER})
PROBES = Source(
    HERE / "probes.cu",
    SM90,
    dict.fromkeys(["warp_matrices", "conversions", "faulty"], BUFFERS)
    | {"multicast": Struct({"from to": TENSOR_MAP})},
)
PRODUCT = Source(HERE / "product.cu", SM90, {"product": Struct({"a b": TENSOR_MAP, "d": POINTER})})
OPERANDS = [torch.bfloat16, torch.float16, torch.float8_e4m3fn]
ONE_BLOCK = (1, 1, 1)


def small_integers(*shape):
    """Values whose products and sums are exact in every operand type."""
    return torch.randint(-4, 5, shape).float()


def run_probe(name, threads, words, out_words, device):
    words, out = words.to(device), torch.zeros(out_words, dtype=torch.int32, device=device)
    kernel = Kernel(PROBES, name, threads, shared_bytes=2048)
    kernel.launch(device, ONE_BLOCK, **{"in": words, "out": out})
    return out.cpu()


@pytest.mark.parametrize(
    ("dtype", "columns", "width", "b_layout"),
    [
        (torch.bfloat16, 128, 128, "mn"),
        (torch.float16, 48, 128, "k"),
        (torch.float8_e4m3fn, 64, 64, "k"),
        (torch.bfloat16, 32, 32, "mn"),
        (torch.bfloat16, 16, 0, "k"),
        (torch.bfloat16, 16, 0, "mn"),
    ],
)
def test_wgmma_layouts(hopper_device, dtype, columns, width, b_layout):
    device = hopper_device
    depth, panel = 128 // dtype.itemsize, (width or 16) // dtype.itemsize
    a, b = small_integers(64, depth), small_integers(columns, depth)
    stored = [x.contiguous().to(device, dtype) for x in (a, b.T if b_layout == "mn" else b)]
    maps = [
        tensor_map(x, (x.shape[1], len(x)), (x.shape[1],), (panel, len(x)), swizzle=width)
        for x in stored
    ]
    defines = {
        "OPERAND": OPERANDS.index(dtype),
        "COLUMNS": columns,
        "WIDTH_BYTES": width,
        "TRANSPOSE_B": b_layout == "mn",
    }
    d = torch.full((64, columns), torch.nan, device=device)
    kernel = Kernel(PRODUCT, "product", 128, 32 << 10, defines)
    kernel.launch(device, ONE_BLOCK, a=maps[0], b=maps[1], d=d)
    assert torch.equal(d.cpu(), a @ b.T)


def test_warp_matrices(hopper_device):
    device = hopper_device
    a, b = small_integers(16, 16), small_integers(16, 8)
    words = torch.cat([a.flatten(), b.flatten()]).bfloat16().view(torch.int32)
    stored, moved, product = run_probe("warp_matrices", 32, words, 384, device).chunk(3)
    assert torch.equal(stored.view(torch.bfloat16).view(16, 16).float(), a.T)
    assert torch.equal(moved.view(torch.bfloat16).view(16, 16).float(), a.T)
    assert torch.equal(product.view(torch.float32).view(16, 8), a @ b)


def test_conversions(hopper_device):
    device = hopper_device
    every_byte = torch.arange(256, dtype=torch.uint8).view(64, 4)
    floats = torch.randn(64, 2) * torch.logspace(-9, 6, 64)[:, None]
    words = torch.cat([every_byte.view(torch.int32), floats.view(torch.int32)], dim=1)
    out = run_probe("conversions", 64, words, 256, device).view(torch.float16).view(64, 8)
    widened = every_byte.view(torch.float8_e4m3fn).half()
    torch.testing.assert_close(out[:, :4], widened, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(out[:, 4:6], floats.half())
    assert torch.equal(out[:, 6:].view(torch.bfloat16), floats.bfloat16())


def test_multicast_reaches_both_blocks_and_pads_with_zeros(hopper_device):
    device = hopper_device
    rows = torch.randn(13, 16, device=device)
    planes = torch.full((2, 15, 16), torch.nan, device=device)
    source = tensor_map(rows, (16, 13), (16,), (16, 8), swizzle=64)
    target = tensor_map(planes, (16, 15, 2), (16, 240), (16, 16, 1), swizzle=64)
    kernel = Kernel(PROBES, "multicast", 32, 2048, cluster=2, overlap=True)
    kernel.launch(device, (2, 1, 1), **{"from": source, "to": target})
    assert torch.equal(planes, torch.nn.functional.pad(rows, (0, 0, 0, 2)).expand(2, -1, -1))


def test_emulator_exposes_a_deadlock_and_a_missing_wait():
    def copy(mistake):
        words = torch.tensor([mistake, 7, 0, 0], dtype=torch.int32)
        return run_probe("faulty", 32, words, 1, torch.device("cpu")).item()

    with emulate_hopper():
        assert copy(0) == 7
        with pytest.raises(EmulationError, match="deadlock"):
            copy(1)
        assert copy(2) == -1
