"""The specification of the attention residual."""

import torch
import torch.nn.functional as F

from trtllm_kimi.ops.attention_residual.call import ResidualCall


def run(call: ResidualCall) -> None:
    """Compute in float32, and round once."""
    sources = torch.cat([call.blocks, call.hidden[None]]).float()  # [n + 1, T, D]
    width = sources.shape[2:]
    keys = F.rms_norm(sources, width, call.norm_weight.float(), call.eps)
    scores = (keys * call.proj_weight.float()).sum(2, keepdim=True)
    mixed = (scores.softmax(0) * sources).sum(0)
    if call.output_norm_weight is not None:
        mixed = F.rms_norm(mixed, width, call.output_norm_weight.float(), call.output_norm_eps)
    call.out.copy_(mixed)
