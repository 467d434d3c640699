"""K3's drafts under `--use-replayssm`, in the real vLLM."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import vllm_runs
from tests.unittest.real_vllm.test_serving import (
    CHANNELS_FIRST,
    CUT,
    EAGER,
    FP8,
    assert_close,
    assert_goldens_are_served,
)
from tests.vllm_runs import DRAFTS, VOCABULARY, copy_golden, in_new_process

pytestmark = [pytest.mark.hopper, pytest.mark.vllm]
REPLAY = DRAFTS | {"use_replayssm": True}


@pytest.fixture
def k3(shared_dir):
    return shared_dir / "golden" / "kimi-k3-tiny"


def dspark(folder):
    """Return the arguments for K3's own kind of drafter, whose dummy weights guess at random."""
    config = {"architectures": ["K3DSparkModel"], "model_type": "k3_dspark", "dtype": "bfloat16"}
    config |= dict.fromkeys(("hidden_size", "intermediate_size", "target_hidden_size"), 256)
    config |= dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 4)
    config |= {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "q_lora_rank": 128}
    config |= {"target_layer_ids": [1, 3], "num_target_layers": 2}
    config |= {"markov_rank": 64, "mask_token_id": 510}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    drafter = {"method": "dspark", "model": str(folder), "num_speculative_tokens": 7}
    return {"speculative_config": drafter | {"draft_load_config": {"load_format": "dummy"}}}


def assert_drafts_were_ours(run):
    assert run["served by"]["kda_verify"] == {"hopper"}
    assert run["built late"] == []
    assert run["drafts"] > 0


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        pytest.param({}, {}, id="graphs"),
        pytest.param(
            EAGER | CUT | {"enable_prefix_caching": False}, CHANNELS_FIRST, id="eager-cut-uncached"
        ),
    ],
)
def test_goldens(k3, tmp_path, arguments, variables):
    run = assert_goldens_are_served(k3, tmp_path, REPLAY | arguments, variables=variables)
    assert_drafts_were_ours(run)


def test_goldens_beside_a_draft_model(k3, tmp_path):
    """The drafter keeps vLLM's MLA layer and backend, on the same FP8 cache."""
    arguments = FP8 | dspark(tmp_path / "drafter") | {"use_replayssm": True}
    run = assert_goldens_are_served(k3, tmp_path / "model", arguments)
    assert run["served by"]["mla_decode"] == {"hopper"}
    assert_drafts_were_ours(run)


def test_hits_on_blocks_that_drafts_ended_agree_with_stock_vllm(k3, tmp_path):
    folder = copy_golden(k3, tmp_path, num_experts_per_token=8)

    def start(arguments, plugin):
        return in_new_process(vllm_runs.run_across_a_block, folder, arguments, plugin=plugin)

    with ThreadPoolExecutor() as pool:
        stock, run = pool.map(start, (EAGER, REPLAY), (False, True))
    for name in ("cold", "hit", "preempted"):
        for answer, expected in zip(run[name], stock[name], strict=True):
            assert_close(answer.logits, expected.logits, {})
    assert {answer.cached for answer in run["hit"]} == {vllm_runs.BLOCK_END}
    assert 0 < run["drafts kept"] < run["drafts"] and run["preemptions"] > 0
    assert_drafts_were_ours(run)
