"""How the tests compare tensors, and the inverse of the gates."""

import torch


def relative_error(got, expected):
    """Return ||got - expected|| / ||expected|| in float64; NaN compares below no limit."""
    assert got.shape == expected.shape, f"shapes differ: {got.shape} and {expected.shape}"
    expected = expected.to(torch.float64)
    difference = got.to(expected) - expected
    return (difference.norm() / expected.norm().clamp_min(1e-300)).item()


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def raw_gate(log_decay, lower_bound):
    """Return what gives these log decays with `A_log` = 0. 30 stands in for infinity."""
    g = torch.as_tensor(log_decay, dtype=torch.float64)
    if lower_bound is not None:
        return (g / lower_bound).logit().clamp(-30, 30).float()
    return (-g + (-g.expm1()).log()).clamp_min(-30).float()
