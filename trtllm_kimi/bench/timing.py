"""Device time from CUDA graphs, host time of eager calls, and the GPU's memory bandwidth."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import torch

REPLAYS = 11

# A graph should outlast its own launch by far, and still be quick to capture.
_BYTES_PER_GRAPH = 2**30
_MOST_CALLS_PER_GRAPH = 32
_MOST_COPIES = 128

# Capture returns PyTorch's cached memory to the driver. For about 1 ms a GB after that, MLA decode
# takes a sixth longer on an H100. Waiting ten times as long keeps that out of the figures.
_SECONDS_PER_RELEASED_BYTE = 10e-3 / 1e9


def copies_past_l2(bytes_touched: int, device: torch.device) -> int:
    """Return how many copies of its inputs a call must rotate through to find L2 cold."""
    cache = torch.cuda.get_device_properties(device).L2_cache_size
    return min(-(-3 * cache // bytes_touched), _MOST_COPIES)


def graph_microseconds(calls: Sequence[Callable[[], object]], bytes_moved: int) -> float:
    """Return the median time of a call, from replays of a graph that makes `calls` in turn."""
    wanted = min(max(_BYTES_PER_GRAPH // bytes_moved, 2), _MOST_CALLS_PER_GRAPH)
    sequence = list(calls) * -(-wanted // len(calls))
    graph = capture(sequence)
    graph.replay()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    milliseconds = (start.elapsed_time(end) for start, end in itertools.pairwise(marks))
    return 1e3 * statistics.median(milliseconds) / len(sequence)


def host_microseconds(call: Callable[[], object]) -> float:
    """Return the median time for an eager call to return, with room in the launch queue."""
    batches, calls_per_batch = 41, 10
    seconds = []
    for _ in range(batches):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls_per_batch):
            call()
        seconds.append(time.perf_counter() - start)
    return 1e6 * statistics.median(seconds) / calls_per_batch


@functools.cache
def bandwidth(device: torch.device, *, read_only: bool) -> float:
    """Return the bytes a microsecond of a 2 GiB read, or of a copy that moves as much."""
    from trtllm_kimi.bench.read_kernel import read_all

    data = torch.randn(2**29, device=device)
    source, target = data.chunk(2)
    # An elementwise kernel, because `copy_` becomes a memcpy node, which is a fifth slower.
    call = (lambda: read_all(data)) if read_only else (lambda: torch.neg(source, out=target))
    # The best of three: a GPU that has been idle is slow at first.
    return data.nbytes / min(graph_microseconds([call], data.nbytes) for _ in range(3))


@functools.cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


def capture(calls: Sequence[Callable[[], object]]) -> torch.cuda.CUDAGraph:
    """Return a graph of `calls`, each of which first runs once eagerly."""
    stream = _capture_stream(torch.cuda.current_device())
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # Some peers plan on their first sight of a tensor or a stream, reading device memory.
        for call in dict.fromkeys(calls):
            call()
    _release_cached_memory()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for call in calls:
            call()
    return graph


def _release_cached_memory() -> None:
    torch.cuda.synchronize()
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((reserved - torch.cuda.memory_reserved()) * _SECONDS_PER_RELEASED_BYTE)
