"""What each kernel of `reset_recurrent_state_rows` receives."""

from typing import NamedTuple

import torch


class ResetCall(NamedTuple):
    """The checked arguments of `reset_recurrent_state_rows`."""

    recurrent_states: torch.Tensor
    state_indices: torch.Tensor
    has_initial_states: torch.Tensor
    conv_states: torch.Tensor | None
