"""`trtllm-kimi doctor`."""

import argparse
import importlib.metadata
import os
import platform
import tempfile
from pathlib import Path

import torch

from trtllm_kimi import LLM, KvCacheConfig, NGramDecodingConfig, SamplingParams, __version__
from trtllm_kimi.commands.tables import print_rows, tier_rows
from trtllm_kimi.executor.settings import LlmArgs
from trtllm_kimi.hosts.vllm import SUPPORTED_VERSION
from trtllm_kimi.model.random_checkpoint import K3_TP8, SMALL, write_random_checkpoint
from trtllm_kimi.ops.runtime.tiers import record_tiers
from trtllm_kimi.plugin_info import plugin_report

_PACKAGES = ("torch", "triton", "cuda-bindings", "transformers", "vllm", "tensorrt-llm")
_ABSENT = "not installed"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help=LlmArgs.model_fields["device"].description)


def run(args: argparse.Namespace) -> int:
    device = LlmArgs(device=args.device).device
    versions = [("Python", platform.python_version()), ("trtllm-kimi", __version__)]
    versions += [(package, _version(package)) for package in _PACKAGES]
    print_rows("Versions", versions)
    print_rows("Device", _describe(device))
    print_rows("Plugins", [("vLLM plugin", _vllm_verdict()), *plugin_report()])
    print_rows("Kernels, as taken by a run with 12 heads and an FP8 cache", _probe(device))
    return 0


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return _ABSENT


def _vllm_verdict() -> str:
    """Say whether vLLM would load us. Which parts are ours depends on its settings and model."""
    version, allowed = _version("vllm"), os.environ.get("VLLM_PLUGINS")
    if version == _ABSENT:
        return "inactive: vllm is not installed"
    if version.split(".")[:2] != SUPPORTED_VERSION.split("."):
        return f"inactive: it is for vLLM {SUPPORTED_VERSION}, not {version}"
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name="trtllm_kimi"):
        return "inactive: its entry point is missing; pip install this package"
    if allowed is not None and "trtllm_kimi" not in allowed.split(","):
        return "inactive: VLLM_PLUGINS does not list trtllm_kimi"
    return "vLLM will load it, and each rank then logs which parts are ours"


def _describe(device: torch.device) -> list[tuple[str, str]]:
    if device.type == "cpu":
        return [("GPU", "not used" if torch.cuda.is_available() else "none that PyTorch can see")]
    gpu = torch.cuda.get_device_properties(device)
    return [
        ("GPU", f"{gpu.name} ({device})"),
        ("compute capability", f"{gpu.major}.{gpu.minor}"),
        ("memory", f"{gpu.total_memory / 2**30:.0f} GiB"),
        (
            "runtime",
            f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}",
        ),
    ]


def _probe(device: torch.device) -> list[tuple[str, str]]:
    """Run the ops for real, so that a kernel which cannot be built shows as its fallback."""
    with tempfile.TemporaryDirectory() as folder, record_tiers() as tiers:
        write_random_checkpoint(Path(folder), **SMALL | {"num_heads": K3_TP8["num_heads"]})
        for speculative_config in (None, NGramDecodingConfig()):
            llm = LLM(
                folder,
                device=device,
                max_batch_size=1,
                max_num_tokens=128,
                max_seq_len=256,
                kv_cache_config=KvCacheConfig(dtype="fp8"),
                speculative_config=speculative_config,
            )
            llm.generate([1, 2, 3], SamplingParams(max_tokens=2, ignore_eos=True))
    return tier_rows(tiers)
