"""Verify and commit on vLLM's pools under `--use-replayssm`, against the float64 model."""

import pytest

from tests.generation import Form, Speculating, kernel_tiers
from tests.layouts import int32

pytestmark = kernel_tiers
BLOCK = 8


def verified(backend, blocks, lengths, block_size):
    """Return a layer that has verified chains in these blocks of vLLM's, them, and its commit."""
    from trtllm_kimi.hosts.vllm.replay_commit import ReplayCommit

    layer = Speculating(Form(1, 1), backend, capacity=4, slots=8, rows=4)
    context = ReplayCommit([(layer.state, layer.windows, layer.records)], block_size)
    bounds, tokens = int32(backend, 0, *lengths).cumsum(0).int(), layer.tokens(sum(lengths))
    rows = {"cu_seqlens": bounds, "record_indices": context.rows[: len(blocks)]}
    layer.verify(tokens, [block - 1 for block in blocks], None, **rows)
    column = int32(backend, *([block, 0] for block in blocks))[:, 0]

    def commit(sampled, **options):
        context.commit(int32(backend, *sampled), column, bounds, **options)

    return layer, tokens.split(lengths), commit


def test_each_request_keeps_what_was_sampled_of_its_chain(tuned_backend):
    backend = tuned_backend
    layer, chains, commit = verified(backend, [3, 0, 1, 5], [3, 1, 1, 2], None)
    # A prefill lies among them. The null block is padding, and the last request was discarded.
    commit([2, 9, 1, 4, 0], request_indices=int32(backend, 0, 2, 3, 4))
    layer.expect(chains[0], 2, 2)
    layer.expect(chains[2], 0)
    layer.assert_pools()


@pytest.mark.parametrize(
    ("computed", "kept", "source", "held"),
    [
        pytest.param(9, 2, 4, {4: 2}, id="inside a block"),
        pytest.param(12, 4, 4, {4: 4}, id="up to its end"),
        pytest.param(14, 1, 6, {4: 1}, id="only rejected drafts pass its end"),
        pytest.param(14, 2, 6, {4: 2}, id="rejected from its end on"),
        pytest.param(14, 3, 6, {4: 2, 6: 3}, id="across its end"),
        pytest.param(16, 1, 6, {6: 1}, id="from its end"),
    ],
)
def test_prefix_caching_leaves_each_block_the_state_at_its_end(
    tuned_backend, computed, kept, source, held
):
    """`held` gives the tokens of the chain that each block holds afterwards."""
    backend = tuned_backend
    layer, [chain], commit = verified(backend, [source], [4], BLOCK)
    start = layer.exact_state[source - 1].clone(), layer.exact_windows[source - 1].clone()
    for block, tokens in held.items():
        layer.exact_state[block - 1], layer.exact_windows[block - 1] = start
        layer.expect(chain, block - 1, tokens)
    commit(
        [1, kept],
        request_indices=int32(backend, 1),
        block_table=int32(backend, [7, 7, 7], [2, 4, 6]),
        num_computed_tokens=int32(backend, 0, computed),
        mamba_block_size=BLOCK,
    )
    layer.assert_pools()
