"""Generation steps as CUDA graphs."""

import bisect
import contextlib
import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch

from trtllm_kimi.executor.settings import LlmArgs

# CUDA fails a capture if any thread waits for the whole device, as the start of another one does.
_capturing = threading.RLock()
# cuBLAS keeps a workspace of 32 MiB for good for each stream that it has seen, so streams are used
# again. Live models do not share one: their graphs would share the workspace.
_spare_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def wait_for_device(device: torch.device) -> None:
    """Wait for all of a GPU's streams, without failing a capture in another thread."""
    with _capturing:
        torch.cuda.synchronize(device)


def graph_shapes(args: LlmArgs) -> list[tuple[int, int]]:
    """Return the (batch size, tokens a row) of every graph, smallest first."""
    if args.cuda_graph_config is None or args.device.type != "cuda":
        return []
    most = min(args.max_running, args.cuda_graph_config.max_batch_size or args.max_running)
    sizes = args.cuda_graph_config.batch_sizes or (1, 2, 4, *range(8, most, 8), most)
    return sorted({(min(size, most), q) for size in sizes for q in args.generation_lengths})


class GenerationGraphs:
    """One graph for each shape. They share their memory, so only one may run at a time."""

    def __init__(self, shapes: list[tuple[int, int]], vocab_size: int, args: LlmArgs) -> None:
        self.shapes = shapes
        self._batch_sizes = sorted({size for size, _ in shapes})
        self._graphs: dict[tuple[int, int], torch.cuda.CUDAGraph] = {}
        rows = max(size * tokens for size, tokens in shapes)
        self._logits = torch.empty(rows, vocab_size, dtype=args.torch_dtype, device=args.device)
        self._pool = torch.cuda.graph_pool_handle()
        with _capturing:
            spare = _spare_streams[args.device]
            self._stream = spare.pop() if spare else torch.cuda.Stream(args.device)
        weakref.finalize(self, spare.append, self._stream)

    def padded_size(self, batch_size: int) -> int | None:
        """Return the smallest graph's batch size that holds `batch_size` rows, if any does."""
        index = bisect.bisect_left(self._batch_sizes, batch_size)
        return self._batch_sizes[index] if index < len(self._batch_sizes) else None

    def capture(self, shape: tuple[int, int], forward: Callable[[], torch.Tensor]) -> None:
        """Record `forward`, which has already run eagerly on a step of this shape."""
        graph = torch.cuda.CUDAGraph()
        # In the default mode, the copies and waits of a thread that serves would fail both threads.
        capture = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
        with _capturing, _collector_paused(), capture:
            self._logits[: shape[0] * shape[1]] = forward()
        self._graphs[shape] = graph

    def replay(self, shape: tuple[int, int]) -> torch.Tensor:
        """Run the prepared step, and return its logits, which the next replay overwrites."""
        self._graphs[shape].replay()
        return self._logits[: shape[0] * shape[1]]


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Collecting another model's graph in the middle of a capture would invalidate it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
