"""`conv_pool` with any strides, in every op that takes one besides `kda_prefill`."""

import dataclasses

import pytest
import torch

from tests.generation import GDN, STEPS, Speculating
from tests.numerics import same_bits

FORM = dataclasses.replace(GDN, heads=2, key_heads=1)
# A host's buffer as axes of [slots, channels, 5], outermost first. The window is 3 of the 5.
ORDERS = {"taps, channels": (0, 2, 1), "channels, taps": (0, 1, 2), "slots innermost": (2, 1, 0)}


def move_windows(layer, order):
    """Put the layer's windows in a wider buffer, and return the rest of it."""
    slots, channels, _ = layer.windows.shape
    wide = torch.empty_permuted((slots, channels, 5), order, dtype=layer.dtype, device=layer.device)
    layer.windows = wide.fill_(7)[..., 1:4].copy_(layer.windows)
    return wide[..., ::4]


@pytest.mark.emulated
@pytest.mark.parametrize(
    "order",
    [
        pytest.param(order, id=name, marks=[pytest.mark.gpu] if index else [])
        for index, (name, order) in enumerate(ORDERS.items())
    ],
)
def test_results_are_those_of_a_dense_pool(tuned_backend, order):
    strided, dense = (Speculating(FORM, tuned_backend, slots=3) for _ in range(2))
    rest, tokens = move_windows(strided, order), dense.tokens(2)
    for name, step in STEPS.items():
        assert torch.equal(step(strided, tokens[:1], [2]), step(dense, tokens[:1], [2])), name
        assert all(map(same_bits, strided.pools, dense.pools)), name
    for layer in strided, dense:
        layer.verify(tokens, [1], [0])
        layer.verify(tokens[:1], [1], [2])
        layer.reset([0])
    assert all(map(same_bits, strided.pools, dense.pools)) and not strided.windows[0].any()
    assert (rest == 7).all()


@pytest.mark.parametrize("strides", [(0, 3, 1), (1024, 2, 1), (1024, 1, 64), (256, 1, 128)])
def test_windows_that_overlap_are_refused(backend, strides):
    layer = Speculating(FORM, backend, slots=2)
    layer.windows = layer.windows.new_zeros(2048).as_strided(layer.windows.shape, strides)
    for step in STEPS.values():
        with pytest.raises(ValueError, match="conv_pool has overlapping"):
            step(layer, layer.tokens(1), [0])
    with pytest.raises(ValueError, match="conv_states has overlapping"):
        layer.reset([0])
