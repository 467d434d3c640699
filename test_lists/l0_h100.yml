# Everything that runs on a GPU, the tuned kernels included.
version: 0.0.1
l0_h100:
- condition:
    ranges:
      system_gpu_count:
        gte: 1
        lte: 1
    wildcards:
      gpu:
      - '*h100*'
      - '*h200*'
      linux_distribution_name: ubuntu*
    terms:
      stage: pre_merge
      backend: pytorch
  tests:
  - unittest/attention_backend
  - unittest/bench
  - unittest/executor
  - unittest/hosts
  - unittest/mamba
  - unittest/model
  - unittest/ops --ignore=unittest/ops/test_cross_compilation.py
  - unittest/plugin
  - unittest/real_vllm
  - unittest/test_cli.py
  - unittest/test_fla.py
  - unittest/test_hf.py
  - unittest/test_public_surface.py
# The plugin in the real TensorRT-LLM, which this stage needs.
- condition:
    ranges:
      system_gpu_count:
        gte: 1
        lte: 1
    wildcards:
      gpu:
      - '*h100*'
      - '*h200*'
      linux_distribution_name: ubuntu*
    terms:
      stage: post_merge
      backend: pytorch
  tests:
  - unittest/real_tensorrt_llm
