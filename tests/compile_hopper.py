"""Compile every Hopper kernel with whichever NVRTC is first on the path, and inspect its SASS.

    python -m tests.compile_hopper [VERSION]

The ops choose the builds, for the calls of `launch_every_kernel` and `op_calls`. No kernel runs.
"""

import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
from cuda.bindings import nvrtc

import trtllm_kimi.ops
from tests.cross_compile import inspect_cubin
from tests.machine_code import unset_descriptors
from tests.op_calls import valid_calls
from trtllm_kimi.ops.runtime import Cuda, dispatch
from trtllm_kimi.ops.runtime.cuda import compiler, driver, kernel


def chosen_builds():
    """Return the source and macros of each build that the calls load."""
    builds = {}

    def note(variant, device):
        builds[variant.source.path, str(variant.defines)] = variant.source, variant.defines
        return mock.Mock(resident_blocks=lambda: 8)

    with (
        mock.patch.object(kernel, "load_function", note),
        mock.patch.object(driver, "encode_tensor_map", return_value=b""),
        mock.patch.object(Cuda, "runs_on", return_value=True),
        mock.patch.object(dispatch, "_run_plainly"),
        mock.patch("triton.runtime.JITFunction.run"),
    ):
        runpy.run_module("tests.launch_every_kernel", run_name="__main__")
        for op, keywords in valid_calls(dtype=torch.bfloat16).items():
            op(**keywords)
    return list(builds.values())


def main(expected_version=None):
    version = "{}.{}".format(*nvrtc.nvrtcVersion()[1:])
    assert expected_version in (None, version), f"NVRTC {version} was loaded"
    builds = chosen_builds()
    files = set(Path(trtllm_kimi.ops.__file__).parent.rglob("*.cu"))
    assert not (unbuilt := files - {source.path for source, _ in builds}), f"no call for {unbuilt}"
    for source, defines in builds:
        cubin, log = compiler.compile_cubin(source, defines)
        for listing in inspect_cubin(cubin, "-sass").split("Function :")[1:]:
            assert not (faults := unset_descriptors(listing)), (source.path, defines, faults)
        usage = re.findall(r"\d+ bytes spill stores|\d+ registers|Performance Loss", log)
        print(source.path.name, *map(int, defines.values()), usage, flush=True)
    print(f"NVRTC {version} compiled {len(builds)} builds of {len(files)} files")


if __name__ == "__main__":
    main(*sys.argv[1:])
