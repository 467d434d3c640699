# The portable kernels and the plugin on Blackwell. Needs tensorrt_llm.
version: 0.0.1
l0_b200:
- condition:
    ranges:
      system_gpu_count:
        gte: 1
        lte: 1
    wildcards:
      gpu:
      - '*b100*'
      - '*b200*'
      - '*b300*'
      linux_distribution_name: ubuntu*
    terms:
      stage: pre_merge
      backend: pytorch
  tests:
  # K3 metadata and the state cache
  - unittest/mamba/test_metadata.py
  - unittest/mamba/test_recurrent_state_cache.py
  # KDA and GDN: prefill, decode, verify against repeated decode, and rollback over rounds
  - unittest/ops/delta_rule
  - unittest/mamba/test_kda_mixer.py
  - unittest/mamba/test_gdn_mixer.py
  # MLA and the FMHA adapter
  - unittest/ops/mla
  - unittest/attention_backend
  # Experts and attention residuals
  - unittest/ops/experts
  - unittest/ops/test_attention_residual.py
  # The plugin, in the test double and in the real host
  - unittest/plugin
  - unittest/real_tensorrt_llm
