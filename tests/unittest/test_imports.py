"""What importing the package needs and touches, seen from a new interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PUBLIC_MODULES = ("ops", "mamba", "attention_backend", "executor", "fla", "cli", "bench.command")
IMPORT_ALL = "import " + ", ".join(f"trtllm_kimi.{module}" for module in PUBLIC_MODULES)


def run_python(code):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_cpu_demo_runs_without_triton_and_cuda_python():
    output = run_python(f"""
import sys
sys.modules.update(triton=None, cuda=None, transformers=None, matplotlib=None)
{IMPORT_ALL}
sys.exit(trtllm_kimi.cli.main(["demo", "--device", "cpu"]))
""")
    assert "reference" in output
    assert "within the limit" in output


def test_import_leaves_cuda_the_environment_and_logging_alone():
    output = run_python(f"""
import logging, os, sys, torch
before = dict(os.environ), list(logging.root.handlers), set(sys.modules)
{IMPORT_ALL}
print(os.environ == before[0], logging.root.handlers == before[1], torch.cuda.is_initialized())
print(*{{name.partition(".")[0] for name in sys.modules.keys() - before[2]}})
""")
    state, imported = output.splitlines()
    assert state == "True True False"
    assert not {"triton", "cuda", "tensorrt_llm", "transformers"} & set(imported.split())


@pytest.mark.parametrize("order", [1, -1], ids=["module first", "function first"])
def test_the_module_of_workspace_size_does_not_hide_the_function(order):
    imports = [
        "from trtllm_kimi.ops.mla_decode import workspace_size",
        "from trtllm_kimi.ops import mla_decode",
    ][::order]
    uses = "import torch, trtllm_kimi.ops as ops; size = workspace_size(torch.device('cpu'))"
    check = "print(callable(mla_decode), ops.mla_decode is mla_decode, size > 0)"
    assert run_python("\n".join([*imports, uses, check])) == "True True True\n"
