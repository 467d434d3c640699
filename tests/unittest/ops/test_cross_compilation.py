"""Every Triton kernel builds for GPUs that CI lacks. Nothing here runs one."""

import re
from pathlib import Path

import pytest

import trtllm_kimi.ops
from tests import launch_every_kernel
from tests.cross_compile import compile_in_subprocess

pytest.importorskip("triton")

# Each GPU's own generation of matrix instructions.
MATRIX_UNITS = {
    "sm90": "wgmma.mma_async",
    "sm100": "tcgen05.mma",
    "sm103": "tcgen05.mma",
    "gfx950": "v_mfma",
}


def launched_kernels():
    """Name the Triton functions that the ops' sources launch, as opposed to inline."""
    folder = Path(trtllm_kimi.ops.__file__).parent
    source = "\n".join(path.read_text(encoding="utf-8") for path in folder.rglob("*.py"))
    defined = re.findall(r"^@triton\.jit.*?^def (\w+)", source, re.MULTILINE | re.DOTALL)
    return {name for name in defined if re.search(rf"\b{name}\[.*\]\(", source)}


@pytest.mark.parametrize("target", MATRIX_UNITS)
def test_every_kernel_compiles_and_fits(target):
    reports = compile_in_subprocess(target, launch_every_kernel.__file__)
    assert {report.name for report in reports} == launched_kernels()
    on_matrix_units = {r.name for r in reports if MATRIX_UNITS[target] in r.instructions}
    assert on_matrix_units >= {"mla_decode_kernel", "mla_context_kernel", "run_chunks"}
