"""The attention residuals among the globals of `modeling_kimi_linear.py` [00458fc2]."""

import sys

import torch


def modeling():
    """The host's functions find one another, and their switches, in their module's globals."""
    return sys.modules["tensorrt_llm._torch.models.modeling_kimi_linear"]


def rms_norm(x, weight, eps):
    return torch.nn.functional.rms_norm(x.float(), x.shape[-1:], weight.float(), eps).to(x.dtype)


def _fused_op():
    """Upstream calls it unguarded at K3's width, and it raises off SM10x [1e8a4267]."""
    if (
        modeling()._FUSED_ATTN_RES_ENABLED
        and sys.modules["tensorrt_llm._utils"].get_sm_version() < 100
    ):
        raise RuntimeError("attn_res_fwd needs Blackwell")


def _apply_attn_res(prefix_sum, block_residual, proj, norm):
    _fused_op()
    vectors = torch.cat([block_residual, prefix_sum[None]]).float()
    scores = rms_norm(vectors, norm.weight, norm.eps) @ proj.weight.float().t()
    return (scores.softmax(0) * vectors).sum(0).to(prefix_sum.dtype)


def _apply_attn_res_and_rmsnorm(prefix_sum, block_residual, proj, norm, output_norm):
    mixed = modeling()._apply_attn_res(prefix_sum, block_residual, proj, norm)
    return rms_norm(mixed, output_norm.weight, output_norm.variance_epsilon)


def _apply_attn_res_add_and_rmsnorm(prefix_sum, addend, block_residual, proj, norm, output_norm):
    _fused_op()
    total = prefix_sum + addend
    mix = modeling()._apply_attn_res_and_rmsnorm
    return total, mix(total, block_residual, proj, norm, output_norm)


SYMBOLS = {
    "_FUSED_ATTN_RES_ENABLED": True,
    "_apply_attn_res": _apply_attn_res,
    "_apply_attn_res_and_rmsnorm": _apply_attn_res_and_rmsnorm,
    "_apply_attn_res_add_and_rmsnorm": _apply_attn_res_add_and_rmsnorm,
}
