"""The sampler's distribution, read off an even grid of random numbers."""

import pytest
import torch

from trtllm_kimi.executor.sampler import draw

PROBABILITIES = torch.tensor([0.1, 0.4, 0.0, 0.2, 0.3])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, 5, 1, [1, 4, 0, 2, 3]),
        (0.5, 99, 1, [1, 16, 0, 4, 9]),
        (1e-300, 5, 1, [0, 1, 0, 0, 0]),
        (1, 3, 1, [0, 4, 0, 2, 3]),
        (1, 5, 0.75, [0, 4, 0, 2, 3]),
        (1, 3, 0.75, [0, 4, 0, 0, 3]),
        (1, 5, 1e-9, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(temperature, top_k, top_p, weights):
    draws = 2000
    uniform = torch.arange(draws, dtype=torch.float64)[:, None] / draws
    settings = (torch.full_like(uniform, value) for value in (temperature, top_k, top_p))
    tokens = draw(PROBABILITIES.log().expand(draws, -1), *settings, uniform)
    shares, expected = tokens.bincount(minlength=5) / draws, torch.tensor(weights) / sum(weights)
    torch.testing.assert_close(shares, expected, rtol=0, atol=1e-3)
    assert not shares[expected == 0].any()
