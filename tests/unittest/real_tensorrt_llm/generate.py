"""Save a few prompts, their tokens and their logits: generate.py CHECKPOINT CACHE_DTYPE OUTPUT."""

import sys

import torch
from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.llmapi import KvCacheConfig

import trtllm_kimi_plugin  # noqa: F401

if __name__ == "__main__":
    checkpoint, cache_dtype, output = sys.argv[1:]
    cache = KvCacheConfig(
        dtype=cache_dtype,
        tokens_per_block=64,
        free_gpu_memory_fraction=0.1,
        enable_block_reuse=False,
    )
    limits = {"max_batch_size": 4, "max_seq_len": 512, "max_num_tokens": 128}
    prompts = [[(7 * i + length) % 256 for i in range(length)] for length in (1, 17, 65, 300)]
    sampling = SamplingParams(max_tokens=16, ignore_eos=True, return_generation_logits=True)
    # A real checkpoint's tokenizer is code, and the host takes the end token from it.
    options = {"trust_remote_code": True, "enable_chunked_prefill": True}
    with LLM(checkpoint, kv_cache_config=cache, **options, **limits) as llm:
        results = [each.outputs[0] for each in llm.generate(prompts, sampling)]
        rows = [(list(each.token_ids), each.generation_logits.float().cpu()) for each in results]
        torch.save(list(zip(prompts, rows, strict=True)), output)
