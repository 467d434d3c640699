"""K3's drafts under `--use-replayssm`, in the real vLLM."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import vllm_runs
from tests.unittest.real_vllm.test_serving import CHANNELS_FIRST, CUT, EAGER, assert_close
from tests.vllm_runs import DRAFTS, copy_golden, golden_cases
from trtllm_kimi.bench.hosts.vllm.process import in_new_process

pytestmark = [pytest.mark.hopper, pytest.mark.vllm]
REPLAY = DRAFTS | {"use_replayssm": True}


@pytest.fixture
def k3(shared_dir):
    return shared_dir / "golden" / "kimi-k3-tiny"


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
    cases = golden_cases(k3)
    run = in_new_process(
        vllm_runs.run_goldens,
        *(copy_golden(k3, tmp_path), REPLAY | arguments, [prompt for prompt, _, _ in cases]),
        plugin=True,
        variables=variables,
    )
    for answers in (run["together"], run["staggered"]):
        for answer, (_, tokens, logits) in zip(answers, cases, strict=True):
            assert answer.tokens == tokens
            assert_close(answer.logits, logits, arguments)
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
