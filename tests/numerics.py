"""The error measure used throughout the tests."""

import torch


def relative_error(got, expected):
    """Return ||got - expected|| / ||expected|| in float64; NaN compares below no limit."""
    assert got.shape == expected.shape, f"shapes differ: {got.shape} and {expected.shape}"
    expected = expected.to(torch.float64)
    difference = got.to(expected) - expected
    return (difference.norm() / expected.norm().clamp_min(1e-300)).item()
