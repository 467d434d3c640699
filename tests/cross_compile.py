"""Compile Triton kernels for a GPU that is not there, and report what each one uses.

    python -m tests.cross_compile [--target sm90] [--dump DIR] SCRIPT.py [ARGUMENT ...]

The script calls the ops as usual, on CPU tensors in the GPU's dtypes. Triton's driver is replaced
by one whose launches do nothing, so the real launchers choose and compile the real
specialisations, and outputs stay unwritten. Tests call `compile_in_subprocess`, because a
process that interprets kernels cannot also compile them.
"""

import argparse
import dataclasses
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace


@dataclasses.dataclass(frozen=True)
class Target:
    """A GPU as Triton and the launchers see it."""

    backend: str
    arch: int | str
    warp_size: int
    shared_bytes: int
    multiprocessors: int

    @property
    def capability(self):
        return divmod(self.arch, 10) if self.backend == "cuda" else (0, 0)


TARGETS = {
    "sm80": Target("cuda", 80, 32, 163 * 1024, 108),
    "sm89": Target("cuda", 89, 32, 99 * 1024, 142),
    "sm90": Target("cuda", 90, 32, 227 * 1024, 132),
    "sm100": Target("cuda", 100, 32, 227 * 1024, 148),
    "sm103": Target("cuda", 103, 32, 227 * 1024, 160),
    "gfx950": Target("hip", "gfx950", 64, 160 * 1024, 256),
}

# Matrix units, asynchronous copies and barriers, in PTX and in AMD's assembly.
NOTABLE = re.compile(
    r"\b(wgmma\.mma_async|tcgen05\.mma|mma\.sync|cp\.async\.bulk|cp\.async\.c[ag]|bar\.sync|v_mfma)"
)


@dataclasses.dataclass(frozen=True)
class KernelReport:
    """What one specialisation of a kernel uses. Instruction counts are static."""

    name: str
    constants: str
    warps: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    instructions: dict[str, int]

    def __str__(self):
        counts = " ".join(f"{name}:{count}" for name, count in self.instructions.items())
        return (
            f"{self.name}  warps {self.warps}  registers {self.registers}  "
            f"spilled {self.spilled_bytes} B  shared {self.shared_bytes} B  {counts}\n"
            f"    {self.constants}"
        )


def compile_in_subprocess(target, script, *arguments):
    """Run `script` against `target`, and return a report on each kernel that it launches."""
    with tempfile.NamedTemporaryFile("r") as file:
        options = ["--target", target, "--json", file.name]
        command = [sys.executable, "-m", "tests.cross_compile", *options, script, *arguments]
        done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return [KernelReport(**fields) for fields in json.load(file)]


def _install_driver(target, on_compiled):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import CompiledKernel

    gpu = GPUTarget(target.backend, target.arch, target.warp_size)
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: gpu,
    )
    triton.runtime.driver.set_active(driver)

    def load(kernel):
        if kernel.module is not None:
            return
        kernel.module, kernel._run = "not loaded", lambda *arguments: None
        on_compiled(kernel)
        if kernel.metadata.shared > target.shared_bytes:
            raise triton.OutOfResources(kernel.metadata.shared, target.shared_bytes, kernel.name)

    CompiledKernel._init_handles = load


def _describe_cpu_as(target):
    """Answer the launchers' questions about the device, wherever they were imported to."""
    from trtllm_kimi.ops.runtime import Triton, tiers

    Triton.runs_on = lambda kernel, device: True
    answers = {
        "capability": lambda device: target.capability,
        "multiprocessor_count": lambda device: target.multiprocessors,
    }
    originals = {name: getattr(tiers, name) for name in answers}
    for module in [m for name, m in sys.modules.items() if name.startswith("trtllm_kimi")]:
        for name, answer in answers.items():
            if vars(module).get(name) is originals[name]:
                setattr(module, name, answer)


def inspect_cubin(cubin, option):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def _report(kernel):
    if "cubin" in kernel.asm:
        assembly = kernel.asm["ptx"]
        usage = inspect_cubin(kernel.asm["cubin"], "-res-usage")
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    else:
        assembly = usage = kernel.asm["amdgcn"]
        patterns = r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)"
    registers, spilled = (int(re.search(pattern, usage)[1]) for pattern in patterns)
    names = kernel.src.fn.arg_names
    constants = " ".join(f"{names[at[0]]}={value}" for at, value in kernel.src.constants.items())
    counts = dict(Counter(NOTABLE.findall(assembly)))
    warps, shared = kernel.metadata.num_warps, kernel.metadata.shared
    return KernelReport(kernel.name, constants, warps, registers, spilled, shared, counts)


def _dump(kernel, stem):
    stem.parent.mkdir(parents=True, exist_ok=True)
    for stage in {"ttgir", "ptx", "amdgcn"} & kernel.asm.keys():
        Path(f"{stem}.{stage}").write_text(kernel.asm[stage])
    # Triton's disassembler does not know SM103.
    if "cubin" in kernel.asm and kernel.metadata.target.arch != 103:
        Path(f"{stem}.sass").write_text(inspect_cubin(kernel.asm["cubin"], "-sass"))


def _parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", choices=TARGETS, default="sm90")
    parser.add_argument("--dump", type=Path, help="folder for each kernel's IR and assembly")
    parser.add_argument("--json", type=Path, help="file for the reports")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    return parser.parse_args()


def main():
    args = _parse_arguments()
    os.environ.pop("TRITON_INTERPRET", None)
    from trtllm_kimi.ops.runtime.tiers import Tier, force_tier

    reports = []

    def on_compiled(kernel):
        reports.append(_report(kernel))
        print(reports[-1], flush=True)
        if args.dump:
            _dump(kernel, args.dump / f"{len(reports):02}-{kernel.name}")

    _install_driver(TARGETS[args.target], on_compiled)
    _describe_cpu_as(TARGETS[args.target])
    sys.argv = [args.script, *args.arguments]
    with force_tier(Tier.TRITON):
        runpy.run_path(args.script, run_name="__main__")
    if args.json:
        args.json.write_text(json.dumps([dataclasses.asdict(report) for report in reports]))


if __name__ == "__main__":
    main()
