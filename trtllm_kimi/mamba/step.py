"""What the recurrent layers read of a step, without importing the package that prepares it."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch

from trtllm_kimi.mamba.rows import RecurrentRows


class Step(Protocol):
    """The part of `AttentionMetadata` that is used here. It is documented there."""

    kv_cache_manager: Any
    device: torch.device
    seq_lens: Sequence[int]
    num_cached_tokens: Sequence[int]
    num_contexts: int
    num_generations: int
    num_ctx_tokens: int
    num_tokens: int
    generation_seq_len_q: int
    recurrent_rows: RecurrentRows | None
    mamba_metadata: Any

    def stage(
        self, name: str, values: Sequence[int] | np.ndarray, capacity: int
    ) -> torch.Tensor: ...
