"""Steps that build every kernel and reach the peak of memory before the first request."""

import dataclasses
import itertools
import time
from collections.abc import Iterator

import numpy as np
import torch

from trtllm_kimi.executor.request import Request
from trtllm_kimi.executor.runner import ModelRunner
from trtllm_kimi.executor.sampler import sample
from trtllm_kimi.executor.settings import LlmArgs, SamplingParams
from trtllm_kimi.executor.step import Row, Step


def warm_up(args: LlmArgs, runner: ModelRunner) -> float:
    """Warm up, and return the seconds that it took.

    This must precede every request: the steps write slots and pages without allocating them.
    """
    start = time.perf_counter()
    request = Request([0], SamplingParams(temperature=1), args.max_seq_len, ())
    # The largest generation comes first, because it sizes the workspace that graphs will hold.
    for tokens in args.generation_lengths:
        logits, _ = runner.run(Step([], runner.padding(args.max_running, tokens)))
        sample(logits, [(request, 0)] * len(logits))
    runner.capture_graphs()
    for step in _context_steps(args, runner):
        runner.run(step, range(len(step.contexts)))
    torch.cuda.synchronize(args.device)
    return time.perf_counter() - start


def _context_steps(args: LlmArgs, runner: ModelRunner) -> Iterator[Step]:
    """Yield the extremes: fresh and resumed, one row and many, a full budget and one token."""
    cache, budget = runner.latent_cache, args.max_num_tokens
    longest = min(args.max_seq_len, cache.capacity * cache.tokens_per_block)
    pages = np.arange(cache.pages_for(longest), dtype=np.int32)

    def contexts(count: int, tokens: int, resumed: bool) -> list[Row]:
        length = min(tokens // count, longest - resumed)
        cached = longest - length if resumed else 0
        return [Row(np.zeros(length, np.int32), cached, slot, pages) for slot in range(count)]

    fewest = min(-(-budget // longest), args.max_running)  # The fewest rows that fill a step.
    shapes = dict.fromkeys([(fewest, budget), (args.max_running, budget), (1, budget), (1, 1)])
    for (count, tokens), resumed in itertools.product(shapes, (False, True)):
        first, *others = contexts(count, tokens, resumed)
        for row in _reuse_variants(first, args, runner.recurrent_cache.capacity):
            yield Step([row, *others], [])

    for tokens in args.generation_lengths if args.max_running > 1 else ():
        generations = runner.padding(args.max_running - 1, tokens)
        yield Step(contexts(1, budget - len(generations) * tokens, resumed=True), generations)


def _reuse_variants(row: Row, args: LlmArgs, num_slots: int) -> Iterator[Row]:
    """Yield `row` with and without a snapshot to write and one to read: the kernels differ."""
    spare_slots = range(args.max_running, num_slots)
    writes = [[], *([(len(row.token_ids), slot)] for slot in spare_slots[:1])]
    reads = [-1, *(spare_slots[-1:] if row.num_cached else ())]
    for snapshots, source_slot in itertools.product(writes, reads):
        if source_slot not in (slot for _, slot in snapshots):
            yield dataclasses.replace(row, snapshots=snapshots, source_slot=source_slot)
