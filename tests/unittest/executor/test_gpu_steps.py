"""What a step does on the GPU, and that warm-up leaves nothing to build."""

import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.serving import make_llm, output_ids, random_prompt, with_logits
from trtllm_kimi import NGramDecodingConfig, SamplingParams
from trtllm_kimi.bench.compilations import record_compilations
from trtllm_kimi.executor.step import Row, Step
from trtllm_kimi.ops.runtime.tiers import Tier, record_tiers

pytestmark = pytest.mark.gpu


class PoolWatcher(TorchDispatchMode):
    """Lists the PyTorch operators, other than views, that read or write the given tensors."""

    def __init__(self, pools):
        super().__init__()
        self.storages = {pool.untyped_storage().data_ptr() for pool in pools}
        self.operators = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not func.is_view and any(
            t.untyped_storage().data_ptr() in self.storages for t in tensors
        ):
            self.operators.append(str(func))
        return func(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def runner(model_dir):
    return make_llm(model_dir, "cuda", cache={"dtype": "fp8"})._engine.runner


def row(slot, num_cached, length):
    pages = np.arange(8 * slot, 8 * slot + 8, dtype=np.int32)
    return Row(np.arange(length, dtype=np.int32), num_cached, slot, pages)


MIXED = Step([row(0, 0, 70), row(1, 20, 9)], [row(2, 30, 1), row(3, 5, 1)])
DECODE = Step([], MIXED.generations)


# Patterns that match the name of a tuned or a portable kernel.
DECODE_KERNELS = ["kda_decode", "mla_append", "mla_attend|mla_decode"]
CONTEXT_KERNELS = [
    "kda_prefill_windows|conv_prefill",
    "kda_prefill_chunks|run_chunks",
    "mla_context",
]


@pytest.mark.parametrize(
    ("step", "kernels"),
    [(MIXED, CONTEXT_KERNELS + DECODE_KERNELS), (DECODE, DECODE_KERNELS)],
    ids=["mixed", "graph"],
)
def test_a_step_runs_our_kernels_after_one_upload_and_reads_nothing_back(runner, step, kernels):
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        runner.run(step)
        torch.cuda.synchronize()
    names = [event.name for event in profiler.events() if event.device_type.name == "CUDA"]
    print(len(names), "device events:", sorted({name[:60] for name in names}))
    assert [name for name in names if "HtoD" in name] == ["Memcpy HtoD (Pinned -> Device)"]
    assert not [name for name in names if "DtoH" in name]
    assert [kernel for kernel in kernels if not re.search(kernel, " ".join(names))] == []


def test_only_our_kernels_touch_state_rows_and_nothing_waits_for_the_gpu(runner):
    layers = [runner.recurrent_cache.mamba_layer_cache(layer) for layer in range(3)]
    pools = [pool for layer in layers for pool in (layer.conv, layer.temporal)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        with record_tiers() as tiers, PoolWatcher(pools) as watcher:
            runner.run(MIXED)
            during_step = list(watcher.operators)
            pools[0][:1].clone()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (during_step, watcher.operators) == ([], ["aten.clone.default"])
    assert Tier.REFERENCE not in set().union(*tiers.values())


def tensor_bytes():
    """Return the current and the peak bytes of tensors, without the allocator's rounding."""
    stats = torch.cuda.memory_stats()
    return stats["requested_bytes.all.current"], stats["requested_bytes.all.peak"]


@pytest.mark.parametrize("extras", [False, True], ids=["plain", "reuse and speculation"])
def test_after_warm_up_nothing_compiles_and_memory_does_not_grow(model_dir, extras):
    gc.collect()  # An earlier test's model that went during this one would hide any growth.
    torch.cuda.reset_peak_memory_stats()
    llm = make_llm(
        model_dir,
        "cuda",
        max_batch_size=16,
        max_num_tokens=2048,
        max_seq_len=512,
        cache={"dtype": "fp8", "enable_block_reuse": extras},
        speculative_config=NGramDecodingConfig() if extras else None,
    )
    held, peak = tensor_bytes()
    with record_compilations() as compilations:
        for batch_size in (1, 3, 16):
            for length in range(1, 301, 13 if extras else 1):
                prompts = [random_prompt(length, seed) for seed in range(batch_size)]
                llm.generate(prompts, SamplingParams(max_tokens=1))
        # Mixed steps with every count of contexts and of generations.
        prompts = [random_prompt(1 + 37 * seed % 400, seed % 5) for seed in range(100)]
        llm.generate(prompts, [with_logits(1 + i * i % 23, temperature=1) for i in range(100)])
        llm.generate(prompts[:16], with_logits(1, return_context_logits=True))
    assert compilations == []
    held_after, peak_after = tensor_bytes()
    assert held_after <= held
    assert peak_after <= peak


def test_one_thread_builds_models_while_another_serves(model_dir):
    llm, done = make_llm(model_dir, "cuda"), threading.Event()
    prompts, params = [random_prompt(40), [1]], with_logits(4, temperature=1, seed=0)
    expected = output_ids(llm.generate(prompts, params))

    def serve():
        while not done.is_set():
            assert output_ids(llm.generate(prompts, params)) == expected

    def build():
        built = make_llm(model_dir, "cuda")
        assert output_ids(built.generate(prompts, params)) == expected
        assert built.stats.steps["decode, graph"]

    with ThreadPoolExecutor(3) as threads:
        serving = threads.submit(serve)
        try:
            for building in [threads.submit(build) for _ in range(4)]:
                building.result()
        finally:
            done.set()
        serving.result()


@pytest.mark.parametrize("overlap", [False, True])
def test_shutdown_gives_back_all_memory(model_dir, overlap):
    gc.collect()
    held = []
    for _ in range(4):
        with make_llm(model_dir, "cuda", kda_projection_config={"overlap": overlap}) as llm:
            llm.generate([1, 2, 3])
        held.append(tensor_bytes()[0])
    assert held == [held[0]] * 4  # The first may leave cuBLAS's workspaces, which the others use.
