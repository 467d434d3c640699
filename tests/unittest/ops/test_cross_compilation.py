"""Every Triton kernel builds for GPUs that CI lacks. Nothing here runs one."""

import re
from pathlib import Path

import pytest

import trtllm_kimi.ops
from tests import launch_every_kernel
from tests.cross_compile import compile_in_subprocess
from tests.machine_code import unset_descriptors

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
def test_every_kernel_compiles_and_fits(target, tmp_path):
    dump = [f"--dump={tmp_path}"] if target == "sm90" else []
    reports = compile_in_subprocess(target, *dump, launch_every_kernel.__file__)
    assert {report.name for report in reports} == launched_kernels()
    on_matrix_units = {r.name for r in reports if MATRIX_UNITS[target] in r.instructions}
    assert on_matrix_units >= {"mla_decode_kernel", "mla_context_kernel", "run_chunks"}
    if dump:
        listings = {path.name: path.read_text() for path in tmp_path.glob("*.sass")}
        found = {name: unset_descriptors(s) for name, s in listings.items() if "gdesc[" in s}
        assert found and not any(found.values()), found


@pytest.mark.parametrize(
    ("copy", "faults"),
    [(["UMOV UR14, UR16"], 0), ([], 1), (["@P0 BRA 0x40", "UMOV UR14, UR16"], 1)],
    ids=["copied", "dropped", "skipped on one path"],
)
def test_a_descriptor_that_is_never_copied_is_found(copy, faults):
    lines = ["UMOV UR16, 0x40", "UMOV UR15, URZ", *copy, "UIADD3.64 UR6, UR14, 0x20, URZ"]
    lines += ["HGMMA.64x16x16.F32 R24, R40, gdesc[UR4].tnspB, R24", "EXIT"]
    sass = "\n".join(f"/*{16 * i:04x}*/ {line} ;" for i, line in enumerate(lines))
    assert len(unset_descriptors(sass)) == faults
