"""Random MXFP4 experts, and their result computed from the checkpoint's tensors in float64."""

import math

import torch

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def checkpoint(count, inner, hidden, device="cpu", seed=0):
    """Return `Mxfp4Experts.pack`'s arguments. Unit inputs give gates of about 2."""
    generator = torch.Generator(device).manual_seed(seed)

    def draw(low, high, *shape):
        return torch.randint(
            low, high, shape, generator=generator, device=device, dtype=torch.uint8
        )

    tensors = []
    for rows, columns in ((inner, hidden), (inner, hidden), (hidden, inner)):
        middle = 126 - round(math.log2(columns) / 2)
        tensors += [draw(0, 256, count, rows, columns // 2)]
        tensors += [draw(middle - 2, middle + 2, count, rows, columns // 32)]
    return tensors


def dequantize(packed, scales):
    nibbles = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
    values = torch.tensor(E2M1, dtype=torch.float64, device=packed.device)[nibbles.long()]
    return values * torch.exp2(scales.double() - 127).repeat_interleave(32, dim=-1)


def routing(tokens, count, top_k, device="cpu", seed=0):
    """Return distinct experts for each token, and their weights."""
    scores = torch.rand(tokens, count, generator=torch.Generator().manual_seed(seed))
    weights, ids = scores.topk(top_k)
    return ids.to(device), (weights / top_k).to(device)


def exact(tensors, x, ids, weights, activation="situ", beta=4.0, linear_beta=25.0):
    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in ids[(ids >= 0) & (ids < len(tensors[0]))].unique().tolist():
        w1, w3, w2 = (dequantize(tensors[i][expert], tensors[i + 1][expert]) for i in (0, 2, 4))
        tokens, slots = (ids == expert).nonzero().T
        gate, up = x[tokens].double() @ w1.T, x[tokens].double() @ w3.T
        inner = gate.sigmoid() * gate * up
        if activation == "situ":
            inner = (
                beta
                * (gate / beta).tanh()
                * gate.sigmoid()
                * linear_beta
                * (up / linear_beta).tanh()
            )
        total.index_add_(0, tokens, weights[tokens, slots, None].double() * (inner @ w2.T))
    return total
