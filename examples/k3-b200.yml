# Kimi K3 on two nodes of eight B200s. It has not been run.
#
#   srun -N 2 --ntasks 16 --ntasks-per-node 8 --gpus-per-node 8 --mpi=pmix \
#     trtllm-llmapi-launch trtllm-serve /models/Kimi-K3 --config examples/k3-b200.yml \
#     --custom_module_dirs "$(trtllm-kimi plugin-dir)"
#
# Each rank holds 115 GB of weights in its 180 GB. One node, or attention data parallelism, would
# need 210 GB. Here every op stays TensorRT-LLM's: turn on only those of ours that
# `trtllm-kimi bench tensorrt-llm` shows to be faster.
trust_remote_code: true
tensor_parallel_size: 16
moe_expert_parallel_size: 16
max_batch_size: 128
max_seq_len: 32768
max_num_tokens: 8192
enable_chunked_prefill: true
cuda_graph_config:
  enable_padding: true
  max_batch_size: 128
kv_cache_config:
  dtype: fp8
  free_gpu_memory_fraction: 0.5
