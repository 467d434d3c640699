"""Steps that build every kernel and reach the peak of memory before the first request."""

import dataclasses
import itertools
import time
from collections.abc import Iterator

import numpy as np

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
    # The largest generation comes first, because it sizes the workspace that graphs will hold.
    # The smallest takes other tiles, and there may be no graph to run it.
    for count in sorted({args.max_running, 1}, reverse=True):
        for tokens in args.generation_lengths:
            runner.run(Step([], runner.padding(count, tokens)))
    runner.capture_graphs()

    # The peaks come after the capture, so that they lie on top of what the graphs hold.
    for step in _context_steps(args, runner):
        generated = sum(len(row.token_ids) for row in step.generations)
        logits, _ = runner.run(step, [0] * (args.max_logit_rows - generated))
    request = Request([0], SamplingParams(temperature=1), args.max_seq_len, ())
    owners = [(request, 0)] * args.max_sampled_rows
    sample(logits[: len(owners)], owners)  # This waits for the device.
    return time.perf_counter() - start


def _context_steps(args: LlmArgs, runner: ModelRunner) -> Iterator[Step]:
    """Yield the extremes: fresh and resumed, one row and many, a full budget and one token."""
    cache, budget = runner.latent_cache, args.max_num_tokens
    reach = min(args.max_seq_len, cache.capacity * cache.tokens_per_block)
    longest = reach - 1  # Of a resumed row.
    pages = np.arange(cache.pages_for(reach), dtype=np.int32)

    def contexts(count: int, tokens: int, resumed: bool) -> list[Row]:
        """Ragged rows: each is as long as it can be while leaving a token for every later one."""
        rows: list[Row] = []
        for slot in range(count):
            length = min(tokens - (count - 1 - slot), longest if resumed else reach)
            # One long history is enough, and more would only take time.
            cached = (1 if rows else reach - length) if resumed else 0
            rows.append(Row(np.zeros(length, np.int32), cached, slot, pages))
            tokens -= length
        return rows

    most = args.max_running
    fewest = min(-(-budget // longest), most)  # The fewest rows that fill a step.
    shapes = dict.fromkeys([(fewest, budget), (most, budget), (1, budget), (1, 1)])
    for (count, tokens), resumed in itertools.product(shapes, (False, True)):
        first, *others = contexts(count, tokens, resumed)
        for row in _reuse_variants(first, args, runner.recurrent_cache.capacity):
            yield Step([row, *others], [])

    # The experts choose their tiles by the number of tokens.
    for tokens in (2**power for power in range(1, budget.bit_length())):
        yield Step(contexts(min(-(-tokens // longest), most), tokens, False), [])

    # A full budget again, with as many generations as leave rows to fill it.
    for tokens in args.generation_lengths if most > 1 else ():
        filling = (n for n in range(1, most) if n * longest + (most - n) * tokens >= budget)
        count = next(filling, most - 1)
        generations = runner.padding(most - count, tokens)
        yield Step(contexts(count, budget - len(generations) * tokens, True), generations)


def _reuse_variants(row: Row, args: LlmArgs, num_slots: int) -> Iterator[Row]:
    """Yield `row` with and without snapshots to write and one to read: the kernels differ."""
    spare_slots = range(args.max_running, num_slots)
    # The portable prefill's scratch grows with the most snapshots that any row takes: one at each
    # interval, one where the prompt branches, and one at its end.
    length = len(row.token_ids)
    most = min(-(-length // args.kv_cache_config.mamba_state_cache_interval) + 2, length)
    for source_slot in (-1, *(spare_slots[-1:] if row.num_cached else ())):
        targets = [slot for slot in spare_slots[:most] if slot != source_slot]
        snapshots = [(length - i, slot) for i, slot in enumerate(targets)]
        for taken in ([], snapshots) if snapshots else ([],):
            yield dataclasses.replace(row, snapshots=taken, source_slot=source_slot)
