"""Random workloads under random settings.

Most run on a stand-in model whose state is the list of the tokens that it has seen. It is quick,
and any mistake in the bookkeeping shows exactly. A few run on the real model.
"""

import sys
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.numerics import same_bits
from tests.properties import seeded
from tests.serving import (
    DEVICES,
    assert_matches_solo_runs,
    assert_nothing_leaked,
    make_llm,
    with_logits,
)
from trtllm_kimi import KvCacheConfig, NGramDecodingConfig, SamplingParams
from trtllm_kimi.attention_backend.cache import PagedLatentCache
from trtllm_kimi.executor.engine import Engine
from trtllm_kimi.executor.request import Request
from trtllm_kimi.executor.settings import LlmArgs
from trtllm_kimi.free_list import FreeList

VOCAB, PAGE = 3, 16  # So few ids that drafts are often right.
KDA_LAYERS, MLA_LAYER = range(3), 3


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % VOCAB


class HistoryRunner:
    """Stands in for `ModelRunner`, and checks that each row's slot and pages hold its history."""

    def __init__(self, args, num_snapshots, num_pages):
        self.args = args
        self.recurrent_cache = FreeList(args.max_running + num_snapshots, "slots")
        self.latent_cache = PagedLatentCache(
            [], num_pages, tokens_per_block=PAGE, dtype=torch.float32, device="cpu"
        )
        self.states, self.unverified, self.page_rows = {}, {}, {}

    def run(self, step, context_logit_rows):
        self._check_ownership(step)
        tokens = [token for row in step.contexts for token in self._context(row)]
        tokens = [tokens[index] for index in context_logit_rows]
        tokens += [token for row in step.generations for token in self._generation(row)]
        return torch.eye(VOCAB)[tokens], step.kind

    def _check_ownership(self, step):
        assert 0 < sum(len(row.token_ids) for row in step.rows) <= self.args.max_num_tokens
        assert len(step.rows) <= self.args.max_batch_size
        assert len({len(row.token_ids) for row in step.generations}) <= 1
        written = [slot for row in step.rows for _, slot in [(0, row.slot), *row.snapshots]]
        assert len(set(written)) == len(written)
        assert not {row.source_slot for row in step.contexts}.intersection(written)
        pages = np.concatenate([row.pages for row in step.rows]).tolist()
        for row in step.rows:
            assert all(pages.count(page) == 1 for page in row.pages[row.num_cached // PAGE :])

    def _context(self, row):
        source = row.slot if row.source_slot < 0 else row.source_slot
        history = self.states[source] if row.num_cached else []
        self.states[row.slot], self.unverified[row.slot] = history + row.token_ids.tolist(), []
        for position, slot in row.snapshots:
            self.states[slot] = history + row.token_ids[:position].tolist()
        return self._attend(row, history)

    def _generation(self, row):
        assert row.num_accepted <= len(self.unverified[row.slot])
        self.states[row.slot] += self.unverified[row.slot][: row.num_accepted]
        self.unverified[row.slot] = row.token_ids.tolist()
        return self._attend(row, self.states[row.slot])

    def _attend(self, row, history):
        assert len(history) == row.num_cached
        tokens = history + row.token_ids.tolist()
        for i, token in enumerate(tokens):
            place = (row.pages[i // PAGE], i % PAGE)
            if i >= len(history):
                self.page_rows[place] = token
            assert self.page_rows[place] == token
        return [next_token(tokens[: i + 1]) for i in range(len(history), len(tokens))]


def token_loop(prompt, max_tokens):
    tokens = list(prompt)
    for _ in range(max_tokens):
        tokens.append(next_token(tokens))
    return tokens


def stand_in_engine(batch_size, budget, draft_len, num_snapshots, num_pages):
    args = LlmArgs(
        device="cpu",
        max_batch_size=batch_size,
        max_num_tokens=budget + draft_len,
        speculative_config=NGramDecodingConfig(max_draft_len=draft_len) if draft_len else None,
        kv_cache_config=KvCacheConfig(
            tokens_per_block=PAGE,
            enable_block_reuse=num_snapshots > 0,
            mamba_state_cache_interval=32,
        ),
    )
    return Engine(args, HistoryRunner(args, num_snapshots, num_pages))


def serve_and_check(engine, workload):
    requests = [
        Request(prompt, SamplingParams(max_tokens=count), 128, ()) for prompt, count in workload
    ]
    engine.run(requests)
    assert [r.tokens.tolist() for r in requests] == [token_loop(*item) for item in workload]
    assert_nothing_leaked(engine)


def count_holders_at_each_step(engine):
    """Have each step check that every slot and page is free, a request's or a cached prefix's."""
    admit, run, admitted = engine.resources.admit, engine.runner.run, []

    def remember(request):
        if is_admitted := admit(request):
            admitted.append(request)
        return is_admitted

    def count_and_run(*arguments):
        resources = engine.resources
        holders = [r for r in admitted if not r.is_finished]
        holders += resources.prefix_cache.prefixes.values()
        slots = {holder.slot for holder in holders}
        pages = {page for holder in holders for page in holder.pages.tolist()}
        assert len(holders) == len(slots) == resources.slots.capacity - resources.slots.num_free
        assert len(pages) == resources.pages.cache.capacity - resources.pages.cache.num_free
        return run(*arguments)

    engine.resources.admit, engine.runner.run = remember, count_and_run


def compare_pools_at_each_step(runner):
    """Have each step check that it changed no bit outside its slots and its new rows."""
    caches = [runner.recurrent_cache.mamba_layer_cache(layer) for layer in KDA_LAYERS]
    pools = [pool for cache in caches for pool in (cache.conv, cache.temporal, *cache.records)]
    rows, run = runner.latent_cache.get_buffers(MLA_LAYER), runner.run

    def run_and_compare(step, *arguments):
        slots = [slot for row in step.rows for _, slot in [(0, row.slot), *row.snapshots]]
        others = sorted(set(range(runner.recurrent_cache.capacity)).difference(slots))
        unwritten = torch.ones(rows.shape[:2], dtype=torch.bool)
        for row in step.rows:
            for position in range(row.num_cached, row.num_cached + len(row.token_ids)):
                unwritten[row.pages[position // PAGE], position % PAGE] = False
        before = [rows[unwritten], *(pool[others] for pool in pools)]
        result = run(step, *arguments)
        assert all(map(same_bits, before, [rows[unwritten], *(pool[others] for pool in pools)]))
        return result

    runner.run = run_and_compare


def workloads(longest_stem, most_requests):
    """Prompts that share stems of any length, each with its `max_tokens`."""
    stems = st.builds(
        lambda kind, length: [(kind + i * i) % VOCAB for i in range(length)],
        st.integers(0, 1),
        st.integers(0, longest_stem),
    )
    tails = st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=20)
    request = st.tuples(st.builds(list.__add__, stems, tails), st.integers(1, 8))
    return st.lists(request, min_size=1, max_size=most_requests)


@seeded(quick=120, on_gpu=500)
@given(
    engine=st.builds(
        stand_in_engine,
        batch_size=st.integers(1, 5),
        budget=st.integers(1, 150),
        draft_len=st.integers(0, 7),
        num_snapshots=st.integers(0, 5),
        num_pages=st.integers(7, 20),
    ),
    calls=st.lists(workloads(70, 8), min_size=1, max_size=3),
)
def test_any_schedule_gives_the_token_loops_result(engine, calls):
    count_holders_at_each_step(engine)
    for workload in calls:
        serve_and_check(engine, workload)


def test_ctrl_c_on_any_line_leaks_nothing():
    workload = [([0] * 17, 3), ([0] * 16 + [1], 1), ([1] * 33, 1)]
    engine = stand_in_engine(batch_size=2, budget=17, draft_len=1, num_snapshots=1, num_pages=4)
    bookkeeping = ("engine", "scheduler", "resources", "prefix_cache", "pages", "chains")
    files = tuple(f"{name}.py" for name in (*bookkeeping, "free_list"))
    visited = set()

    def interrupt_at_a_new_line(frame, event, _):
        if not frame.f_code.co_filename.endswith(files):
            return None
        if event == "line" and (line := (frame.f_code, frame.f_lineno)) not in visited:
            visited.add(line)
            raise KeyboardInterrupt
        return interrupt_at_a_new_line

    previous = sys.gettrace()
    while True:
        sys.settrace(interrupt_at_a_new_line)
        try:
            serve_and_check(engine, workload)
            break
        except KeyboardInterrupt:
            assert_nothing_leaked(engine)
        finally:
            sys.settrace(previous)
        serve_and_check(engine, workload)
    assert len(visited) > 100


@pytest.mark.parametrize("device", DEVICES)
def test_requests_on_the_real_model_never_affect_one_another(model_dir, device):
    llm = make_llm(
        model_dir,
        device,
        max_num_tokens=29,
        max_seq_len=128,
        cache={"max_tokens": 160, "enable_block_reuse": True, "mamba_state_cache_interval": 16},
        speculative_config=NGramDecodingConfig(max_draft_len=2),
    )
    compare_pools_at_each_step(llm._engine.runner)
    examples, longest_stem = (5, 35) if device == "cpu" else (40, 100)

    @seeded(examples, examples)
    @given(workloads(longest_stem, 5))
    def check(workload):
        params = [with_logits(count) for _, count in workload]
        results = llm.generate([prompt for prompt, _ in workload], params)
        assert_nothing_leaked(llm._engine)
        assert_matches_solo_runs(llm, results)

    check()
