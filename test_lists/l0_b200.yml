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
  - unittest/ops/delta_rule/prefill
  - unittest/ops/delta_rule/conv/test_conv.py
  - unittest/ops/delta_rule/norm/test_norm.py
  - unittest/ops/delta_rule/step/test_decode.py
  - unittest/ops/delta_rule/step/test_verify.py
  - unittest/ops/delta_rule/step/test_known_faults.py
  - unittest/ops/delta_rule/step/test_at_scale.py
  - unittest/mamba/test_kda_mixer.py
  - unittest/mamba/test_gdn_mixer.py
  # MLA and the FMHA adapter
  - unittest/ops/mla/append
  - unittest/ops/mla/context
  - unittest/ops/mla/decode
  - unittest/attention_backend
  # The plugin, in the test double and in the real host
  - unittest/plugin
  - unittest/real_tensorrt_llm
