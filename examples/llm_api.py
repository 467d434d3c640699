"""Kimi K3 through TensorRT-LLM's LLM API, with the plugin.

    srun -N 2 --ntasks 16 --ntasks-per-node 8 --gpus-per-node 8 --mpi=pmix \
        trtllm-llmapi-launch python examples/llm_api.py /models/Kimi-K3

Its layout is that of k3-h200.yml. It has not been run.
"""

import argparse

from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.llmapi import KvCacheConfig

import trtllm_kimi_plugin  # noqa: F401 (importing it is what activates it)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Kimi K3 checkpoint folder")
    parser.add_argument("--gpus", type=int, default=16)
    args = parser.parse_args()
    cache = KvCacheConfig(
        dtype="fp8", tokens_per_block=64, free_gpu_memory_fraction=0.25, enable_block_reuse=False
    )
    with LLM(
        args.model,
        trust_remote_code=True,  # Kimi's tokenizer is code in the checkpoint.
        tensor_parallel_size=args.gpus,
        moe_expert_parallel_size=args.gpus,
        max_batch_size=32,
        max_seq_len=8192,
        enable_chunked_prefill=True,
        kv_cache_config=cache,
    ) as llm:
        [result] = llm.generate(["The capital of France is"], SamplingParams(max_tokens=16))
        print(result.outputs[0].text)


if __name__ == "__main__":
    main()
