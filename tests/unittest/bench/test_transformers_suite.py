"""The transformers suite's method, on a small model and a clock that the test controls."""

import functools
import inspect
from types import SimpleNamespace

import pytest
import torch

from trtllm_kimi.bench.benchmark import Options
from trtllm_kimi.bench.hosts import transformers as suite

stock = pytest.importorskip("transformers.models.kimi_linear.modeling_kimi_linear")

SMALL = {
    "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1,
    "linear_num_heads": 1, "linear_head_dim": 16,
}  # fmt: skip
STOCK_MS, OUR_MS = 3, 1


def test_a_slow_spell_over_most_of_the_run_moves_no_figure(monkeypatch):
    cases = [suite._Case("KDA layer", 1, 2, is_decode) for is_decode in (False, True)]
    steps = suite._ROUNDS * 2 * (1 + suite._DECODE_STEPS)
    clock = SimpleNamespace(now=0.0, steps=0)

    def costing(milliseconds, function):
        def call(*args, **kwargs):
            clock.steps += 1
            clock.now += 1e-3 * milliseconds * (2 if clock.steps < 0.8 * steps else 1)
            return function(*args, **kwargs)

        return call

    for name in ("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"):
        monkeypatch.setattr(stock, name, costing(STOCK_MS, inspect.unwrap(getattr(stock, name))))
    for name in ("causal_conv1d_fn", "causal_conv1d_update"):
        monkeypatch.setattr(stock, name, inspect.unwrap(getattr(stock, name)))
    for name in ("kda_prefill", "kda_decode"):
        monkeypatch.setattr(suite.hf, name, costing(OUR_MS, getattr(suite.hf, name)))
    monkeypatch.setattr(suite, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(suite, "_CASES", cases)
    monkeypatch.setattr(suite, "_CONFIG", suite._CONFIG | SMALL)
    monkeypatch.setattr(suite, "_model", functools.cache(suite._model.__wrapped__))
    monkeypatch.setattr(suite.peers, "fla", lambda name: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)

    [benchmark] = suite.benchmarks()
    rows = benchmark.measure(Options(torch.device("cpu"))).rows
    assert [row["case"] for row in rows] == [str(case) for case in cases]
    for row in rows:
        assert (row["stock"], row["ours"]) == pytest.approx((STOCK_MS, OUR_MS))
