"""Constants of the MLA kernels written in Triton."""

import triton.language as tl

from trtllm_kimi.ops.mla import latent

FP8_MAX = tl.constexpr(latent.FP8_MAX)
LOG2_E = tl.constexpr(1.4426950408889634)
# A running maximum starts finite: a query that sees no row then has zero weights, not NaN.
NO_SCORE = tl.constexpr(-1e30)
