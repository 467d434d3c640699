# Kimi K3 on two nodes of eight H200s, on our kernels. It has not been run.
#
#   srun -N 2 --ntasks 16 --ntasks-per-node 8 --gpus-per-node 8 --mpi=pmix \
#     trtllm-llmapi-launch trtllm-serve /models/Kimi-K3 --config examples/k3-h200.yml \
#     --custom_module_dirs "$(trtllm-kimi plugin-dir)"
#
# Each rank holds 6 heads and 56 whole experts: 115 GB of weights in its 141 GB. With attention data
# parallelism it would hold 210 GB.
trust_remote_code: true
tensor_parallel_size: 16
moe_expert_parallel_size: 16
max_batch_size: 32
max_seq_len: 32768
max_num_tokens: 8192
enable_chunked_prefill: true
cuda_graph_config:
  enable_padding: true
  max_batch_size: 32
kv_cache_config:
  dtype: fp8
  free_gpu_memory_fraction: 0.5
