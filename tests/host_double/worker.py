"""What a worker process does, and what can be seen of the plugin from the host's side."""

import re

import torch

from tests import host_double
from tests.host_double.attention import FallbackFmha
from tests.host_double.cache import ResourceManager, ResourceManagerType
from tests.host_double.engine import Config, Engine
from tests.host_double.kda import KimiK3MambaMetadata
from trtllm_kimi.ops.runtime.tiers import record_tiers

# Off Hopper, the one prefill call hands its convolution and its norm to these.
STAGE_OPS = {"causal_conv_prefill", "gated_rms_norm"}


def active_parts(model):
    """Name the parts of a built model that are not the double's own."""
    text_model = getattr(model, "llm", model)
    dispatches = [mixer._dispatch for mixer in text_model.mixers]
    changed = {
        "kda_prefill": all(each.prefill_kernel_path == "optimized" for each in dispatches),
        "kda_decode": all(each.decode_kernel_path == "optimized" for each in dispatches),
        "mla_decode": not isinstance(text_model.attentions[0].fmha_libs[0], FallbackFmha),
        "step plan": model.mamba_metadata_cls is not KimiK3MambaMetadata,
    }
    return {part for part, is_changed in changed.items() if is_changed}


def host_warm_up(engine, revision=host_double.NEWER):
    from tensorrt_llm._torch.pyexecutor import model_engine

    resources = ResourceManager({ResourceManagerType.KV_CACHE_MANAGER: engine.manager})
    return getattr(model_engine, revision.engine)(engine).warmup(resources)


def reported_kernels(log):
    """Read the last report of kernel calls in a log: the kernels that took each op's calls."""
    *_, line = re.findall(r"trtllm_kimi kernel calls, rank \d+: (.*)", log)
    return {op: set(calls.split()[::2]) for op, calls in re.findall(r"(\w+) \((.*?)\)", line)}


def serve(external_modules):
    """Start as an MPI worker does, from module names alone. Return the parts, and the ops run."""
    with host_double.installed():
        from tensorrt_llm._torch.models.modeling_utils import register_external_model_modules

        register_external_model_modules(external_modules)
        sizes = {"kda_layers": 1, "kda_heads": 12, "mla_layers": 1, "mla_heads": 12}
        gpu = {"device": "cuda", "dtype": torch.bfloat16} if torch.cuda.is_available() else {}
        engine = Engine(Config(**sizes, **gpu))
        with record_tiers() as taken:
            outputs = engine.step({0: 3}) + engine.step(generations=(0,))
        assert all(output.isfinite().all() for output in outputs)
        return active_parts(engine.model), set(taken)
