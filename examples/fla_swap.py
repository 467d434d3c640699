"""Code written for flash-linear-attention, on our kernels: only the import differs.

It prefills a prompt, decodes one more token, and compares that with prefilling them together.
"""

from typing import Any

import torch

# Was: from fla.ops.kda import chunk_kda, fused_recurrent_kda
from trtllm_kimi.fla import chunk_kda, fused_recurrent_kda


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    batch, tokens, heads, size = 2, 101, 4, 128
    q, k, v, g = torch.randn(4, batch, tokens, heads, size, device=device, dtype=dtype)
    beta = torch.randn(batch, tokens, heads, device=device, dtype=dtype)
    inputs = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    prompt: dict[str, Any] = {name: x[:, :-1] for name, x in inputs.items()}
    last: dict[str, Any] = {name: x[:, -1:] for name, x in inputs.items()}
    options: dict[str, Any] = {
        "A_log": torch.zeros(heads, device=device),
        "dt_bias": torch.full((heads * size,), -4.0, device=device),
        "lower_bound": -5.0,
        "use_qk_l2norm_in_kernel": True,
        "use_gate_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
        "output_final_state": True,
        "state_v_first": True,
    }

    _, state = chunk_kda(**prompt, safe_gate=True, **options)
    decoded, _ = fused_recurrent_kda(**last, initial_state=state, **options)
    whole, _ = chunk_kda(q, k, v, g, beta, safe_gate=True, **options)

    error = (decoded - whole[:, -1:]).norm() / decoded.norm()
    print(f"decode against prefill on {device}, relative error: {error:.1e}")


if __name__ == "__main__":
    main()
