"""The soak benchmark in a small form: it passes a sound executor, and fails each broken one."""

import pytest

from tests.serving import make_llm
from trtllm_kimi.bench.executor.soak import Soak, soak_failures
from trtllm_kimi.executor.engine import Engine
from trtllm_kimi.executor.resources import ResourceManager
from trtllm_kimi.model.config import read_config
from trtllm_kimi.model.random_checkpoint import write_random_checkpoint

SOAK = Soak(30, 15, check_every=1, stems=2, stem_step=16, longest_tail=24, longest_output=10)


@pytest.fixture(scope="module")
def narrow_model(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("narrow")
    section = read_config(model_dir).linear_attn_config.model_dump()
    section |= {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 1, "head_dim": 64}
    write_random_checkpoint(folder, 32, 1, 16, num_hidden_layers=2, linear_attn_config=section)
    return folder


def failures(model_dir, **changes):
    cache = {"enable_block_reuse": True, "max_tokens": 80}
    settings = {"cache": cache, "speculative_config": {}, "max_seq_len": 80} | changes
    return "\n".join(soak_failures(SOAK.run(make_llm(model_dir, **settings))))


def test_a_sound_executor_passes(narrow_model):
    assert failures(narrow_model) == ""


def test_a_run_without_pressure_proves_nothing(narrow_model):
    assert failures(narrow_model, cache={}, speculative_config=None).count("went untested") == 5


def test_a_hit_that_loses_its_state_fails(narrow_model, monkeypatch):
    context_row = ResourceManager.context_row

    def forget_snapshot(*arguments):
        row = context_row(*arguments)
        row.source_slot = -1
        return row

    monkeypatch.setattr(ResourceManager, "context_row", forget_snapshot)
    assert "worst row of their logits" in failures(narrow_model)


def test_accepting_wrong_drafts_fails(narrow_model, monkeypatch):
    """The logits then still match a solo run of the same tokens."""

    def accept_all(self, row, sampled):
        return [*row.token_ids[1:].tolist(), sampled[-1]]

    monkeypatch.setattr(Engine, "_accept", accept_all)
    found = failures(narrow_model)
    assert "their logits did not choose" in found
    assert "worst row" not in found


def test_a_leak_fails(narrow_model, monkeypatch):
    release, leaked = ResourceManager.release, []

    def leak_a_page(self, request):
        release(self, request)
        if not leaked:
            leaked.extend(self.pages.cache.allocate(1))

    monkeypatch.setattr(ResourceManager, "release", leak_a_page)
    assert "slots and pages leaked: 1," in failures(narrow_model, cache={})
