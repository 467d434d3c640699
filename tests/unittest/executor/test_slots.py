"""Recycled slots, graph padding, and recovery from an exception, on the real model."""

import sys

import numpy as np
import pytest
import torch

from tests.serving import (
    DEVICES,
    assert_matches_solo_runs,
    assert_nothing_leaked,
    make_llm,
    output_ids,
    random_prompt,
    with_logits,
)
from trtllm_kimi import NGramDecodingConfig
from trtllm_kimi.executor.step import Row, Step

KDA_LAYERS, MLA_LAYER = range(3), 3


def state_pools(runner):
    layers = [runner.recurrent_cache.mamba_layer_cache(layer) for layer in KDA_LAYERS]
    return [pool for layer in layers for pool in (layer.conv, layer.temporal)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_one_token_prompt_ignores_a_recycled_slot(model_dir, device, monkeypatch):
    llm = make_llm(model_dir, device, max_batch_size=3)
    runner, resources = llm._engine.runner, llm._engine.resources
    release, windows = resources.release, []

    def release_and_poison(request):
        windows.append(state_pools(runner)[0][request.slot].clone())
        for pool in state_pools(runner):
            pool[request.slot] = torch.nan
        runner.latent_cache.get_buffers(MLA_LAYER)[request.pages.tolist()] = torch.nan
        release(request)

    monkeypatch.setattr(resources, "release", release_and_poison)
    prompts = [random_prompt(5, 1), random_prompt(6, 2), random_prompt(7, 3), [42]]
    results = llm.generate(prompts, [with_logits(count) for count in (5, 5, 2, 1)])
    assert llm.stats.steps["mixed, eager"] == 1  # The new prompt, beside two decodes.
    window = windows[1]
    assert not window[:, :2].any()
    assert window[:, 2].isfinite().all() and window[:, 2].any()
    assert_matches_solo_runs(llm, results)


@pytest.mark.parametrize("device", DEVICES)
def test_padding_leaves_a_live_request_outside_the_batch_alone(model_dir, device):
    runner = make_llm(model_dir, device, max_batch_size=4)._engine.runner
    pages = [np.array([slot], dtype=np.int32) for slot in range(4)]
    pools = [*state_pools(runner), runner.latent_cache.get_buffers(MLA_LAYER)]
    runner.run(Step([Row(np.arange(5) + slot, 0, slot, pages[slot]) for slot in range(4)], []))
    before = [pool[:4].clone().view(torch.uint8) for pool in pools]

    rows = [Row(np.array([9]), 5, slot, pages[slot]) for slot in (1, 2, 3)]
    # A GPU pads the three rows for its graph of four by itself.
    _, path = runner.run(Step([], rows + runner.padding(int(device == "cpu"), 1)))
    assert path == ("decode, eager" if device == "cpu" else "decode, graph")
    for pool, old in zip(pools, before, strict=True):
        unchanged = [torch.equal(pool[i].view(torch.uint8), old[i]) for i in range(4)]
        assert unchanged == [True, False, False, False]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_the_llm_works_after_an_error_between_two_layers(model_dir, device, error):
    llm = make_llm(
        model_dir,
        device,
        max_num_tokens=20,
        cache={"enable_block_reuse": True},
        speculative_config=NGramDecodingConfig(),
    )
    prompts, calls = [random_prompt(3, 1), random_prompt(36, 2)], []

    def fail_in_the_second_step(*_):
        calls.append(None)
        if len(calls) == 2:
            raise error

    llm._engine.runner.model.model.layers[1].register_forward_hook(fail_in_the_second_step)
    with pytest.raises(error):
        llm.generate(prompts, with_logits(4))
    assert_nothing_leaked(llm._engine)
    results = llm.generate(prompts, with_logits(4))
    assert [len(ids) for ids in output_ids(results)] == [4, 4]
    assert_matches_solo_runs(llm, results)


@pytest.mark.parametrize("device", DEVICES)
def test_ctrl_c_as_any_part_of_a_step_ends_does_no_harm(model_dir, device):
    cache = {"enable_block_reuse": True}
    llm = make_llm(model_dir, device, cache=cache, max_num_tokens=16, speculative_config={})
    prompts = [[1] * 17, [1] * 16 + [2]]
    params = [with_logits(2), with_logits(1, temperature=1, seed=0)]
    files = ("runner.py", "graphs.py", "sampler.py", "staging.py", "metadata.py", "mixer.py")
    visited, previous = set(), sys.getprofile()

    def interrupt_at_a_new_return(frame, event, _):
        code = frame.f_code
        ours = "trtllm_kimi" in code.co_filename and code.co_filename.endswith(files)
        # Python would swallow an exception from a generator that is being closed.
        if event == "return" and ours and code.co_name != "<genexpr>" and code not in visited:
            visited.add(code)
            raise KeyboardInterrupt

    # Each call inherits what the one before left half done, and gets further.
    while True:
        sys.setprofile(interrupt_at_a_new_return)
        try:
            results = llm.generate(prompts, params)
            break
        except KeyboardInterrupt:
            assert_nothing_leaked(llm._engine)
        finally:
            sys.setprofile(previous)
    assert len(visited) > 20
    assert torch.is_grad_enabled()
    assert [result.cached_tokens for result in results] == [0, 16]
    assert_matches_solo_runs(llm, results)
