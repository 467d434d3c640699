# Kimi K3 on 16 Blackwell GPUs with attention data parallelism: upstream's recipe, plus an FP8 cache.
#
#   srun -N 4 --ntasks 16 --ntasks-per-node 4 --gpus-per-node 4 --mpi=pmix \
#     trtllm-llmapi-launch trtllm-serve /models/Kimi-K3 --config examples/k3-serve.yml \
#     --custom_module_dirs "$(trtllm-kimi plugin-dir)"
trust_remote_code: true
tensor_parallel_size: 16
moe_expert_parallel_size: 16
enable_attention_dp: true
max_batch_size: 32
max_seq_len: 8192
max_num_tokens: 8192
enable_chunked_prefill: true
disable_overlap_scheduler: false
cuda_graph_config:
  enable_padding: true
  max_batch_size: 32
moe_config:
  max_num_tokens: 33024
  use_low_precision_moe_combine: true
kv_cache_config:
  dtype: fp8
  tokens_per_block: 64
  free_gpu_memory_fraction: 0.25
  enable_block_reuse: false
# On Blackwell the host's kernels are the default. Keep the ones here that
# `trtllm-kimi bench tensorrt-llm` shows to be faster on your GPU.
env_overrides:
  TRTLLM_KIMI_KDA_PREFILL: "on"
  TRTLLM_KIMI_KDA_DECODE: "on"
  TRTLLM_KIMI_MLA_DECODE: "on"
