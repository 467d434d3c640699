"""`scripts/memcheck` is only worth running if it sees a stray address."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNEL = """
#include <ptx.cuh>
struct Params { int* values; };
KERNEL(32, 1) add(PARAMS(Params) p) { __syncthreads(), p.values[threadIdx.x] += 1; }
"""
LAUNCHES = """
import pathlib, sys, torch
from tests.emulator import emulate_hopper
from trtllm_kimi.ops.runtime.cuda import POINTER, SM90, Kernel, Source, Struct

source = Source(pathlib.Path(sys.argv[1]), SM90, {"add": Struct({"values": POINTER})})
with emulate_hopper():
    for length in (32, 31):
        values = torch.zeros(length, dtype=torch.int32)
        Kernel(source, "add", threads=32).launch(values.device, (1, 1, 1), values=values)
        print(length, flush=True)
"""


@pytest.mark.skipif(
    "libasan" not in os.environ.get("LD_PRELOAD", ""), reason="needs scripts/memcheck"
)
def test_one_element_past_a_tensor_stops_the_emulator(tmp_path):
    (tmp_path / "add.cu").write_text(KERNEL)
    command = [sys.executable, "-c", LAUNCHES, tmp_path / "add.cu"]
    run = subprocess.run(command, cwd=Path(__file__).parents[5], capture_output=True, text=True)
    assert run.stdout.split() == ["32"]
    assert "heap-buffer-overflow" in run.stderr
