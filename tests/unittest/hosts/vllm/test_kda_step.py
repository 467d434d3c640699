"""vLLM's KDA metadata and pools, turned into calls of our ops."""

import dataclasses
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from trtllm_kimi.hosts.vllm.kda_step import KdaStep, Tokens, pools
from trtllm_kimi.ops import kda_decode, kda_prefill

HEADS, SIZE, SLOTS = 2, 8, 8
CHANNELS = 3 * HEADS * SIZE
COUNTS = """decodes decode_tokens prefills prefill_tokens spec_decodes spec_decode_tokens
    actual_tokens"""
TENSORS = """checkpoint has_initial_state non_spec_query_start_loc non_spec_state_indices_tensor
    spec_state_indices_tensor spec_sequence_masks_cpu spec_token_indx non_spec_token_indx"""
Metadata = dataclasses.make_dataclass(
    "Metadata",
    [(f"num_{name}", int, 0) for name in COUNTS.split()]
    + [(name, object, None) for name in TENSORS.split()],
)
K3Metadata = dataclasses.make_dataclass(
    "K3Metadata",
    [("spec_token_start", object, None), ("non_spec_token_start", object, None)],
    bases=(Metadata,),
)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def random_tokens(count):
    heads = torch.randn(3, count, HEADS, SIZE)
    return Tokens(torch.randn(count, CHANNELS), heads[0], torch.randn(count, HEADS), *heads[1:])


@pytest.mark.parametrize("channels_first", [False, True])
def test_a_mixed_step_with_a_checkpoint_equals_each_request_alone(channels_first):
    torch.manual_seed(0)
    # A decode, a padding row, a resumed prompt with a checkpoint in slot 6, and a fresh prompt.
    lengths, slots, resumed = [1, 1, 20, 5], [3, 0, 1, 7], [True, True, True, False]
    offsets = [0, *accumulate(lengths)]
    metadata = Metadata(2, 2, 2, 25, 0, 0, 27)
    metadata.non_spec_query_start_loc = ints(*offsets)
    metadata.non_spec_state_indices_tensor = ints(*slots)[:, None].repeat(1, 3)[:, 0]
    metadata.has_initial_state = torch.tensor(resumed)
    metadata.checkpoint = SimpleNamespace(
        checkpoint_offsets=ints(0, 0, 16, 0), state_indices=ints(0, 0, 6, 0)
    )
    windows = torch.randn(SLOTS, CHANNELS, 6)  # As with three drafts.
    states = torch.randn(SLOTS, HEADS, SIZE, SIZE)
    got_windows = windows.clone() if channels_first else windows.mT.contiguous()
    got_states, tokens = states.clone(), random_tokens(32)  # A graph pads the tokens.
    layer = {"A_log": torch.zeros(HEADS), "conv_weight": torch.randn(CHANNELS, 4)}

    step = KdaStep.of(metadata, tokens.out.device)
    assert KdaStep.of(metadata, tokens.out.device) is step
    shared = layer | pools(got_windows, got_states, channels_first)
    rows = {"state_indices": step.decode_slots}
    tokens.run(step.decode, lambda t: kda_decode(*t.inputs(), **shared, **rows, out=t.out))
    rows = step.prefill_rows
    tokens.run(step.prefill, lambda t: kda_prefill(*t.inputs(), **shared, **rows, out=t.out))

    def alone(row, length, target):
        window, state = windows[slots[row], None, :, :3].clone(), states[slots[row], None].clone()
        out = kda_prefill(
            *(x[offsets[row] : offsets[row] + length] for x in tokens.inputs()),
            **layer | {"conv_pool": window, "state_pool": state},
            **{"state_indices": ints(0), "cu_seqlens": ints(0, length)},
            has_initial_states=torch.tensor([resumed[row]]),
        )
        windows[target, :, :3], states[target] = window[0], state[0]
        return out

    alone(2, 16, target=6)
    for row in (0, 2, 3):
        expected = alone(row, lengths[row], target=slots[row])
        torch.testing.assert_close(tokens.out[offsets[row] : offsets[row + 1]], expected)
    # The null block, the other slots and the drafts' columns are as they were.
    torch.testing.assert_close(got_windows if channels_first else got_windows.mT, windows)
    torch.testing.assert_close(got_states, states)


@pytest.mark.parametrize("kind", [Metadata, K3Metadata])
@pytest.mark.parametrize("lengths", [(4, 2, -3), (4, -3, 2)], ids=["leading", "interleaved"])
def test_drafts_and_prompts_each_get_their_own_tokens(kind, lengths):
    """A negative length is a prompt's."""
    is_draft = torch.tensor([n > 0 for n in lengths for _ in range(abs(n))])
    metadata = kind(0, 0, 1, 3, 2, 6, 9)
    metadata.spec_token_indx = is_draft.nonzero()[:, 0]
    metadata.non_spec_token_indx = (~is_draft).nonzero()[:, 0]
    if kind is Metadata:
        metadata.spec_sequence_masks_cpu = torch.tensor(lengths) > 0
    elif lengths[-1] < 0:
        metadata.spec_token_start, metadata.non_spec_token_start = 0, 6
    step, tokens = KdaStep(metadata), random_tokens(9)

    tokens.run(step.verify, lambda part: part.out.copy_(part.g))
    tokens.run(step.prefill, lambda part: part.out.copy_(part.gate))
    assert torch.equal(tokens.out, torch.where(is_draft[:, None, None], tokens.g, tokens.gate))
    assert isinstance(step.prefill, slice) == (lengths[-1] < 0)
    alone = step.drafts_alone
    assert (alone.num_prefills, alone.num_actual_tokens, alone.num_spec_decodes) == (0, 6, 2)
    assert getattr(alone, "spec_token_start", None) is None
