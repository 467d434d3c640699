# References, interpreted and cross-compiled kernels. The GPU cases in these files skip.
version: 0.0.1
l0_cpu:
- condition:
    ranges:
      system_gpu_count:
        gte: 0
        lte: 0
    wildcards:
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
  - unittest/ops
  - unittest/plugin
  - unittest/real_vllm
  - unittest/test_cli.py
  - unittest/test_docs.py
  - unittest/test_fla.py
  - unittest/test_hf.py
  - unittest/test_imports.py
  - unittest/test_packaging.py
  - unittest/test_public_surface.py
  - unittest/test_test_lists.py
