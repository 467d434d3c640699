"""Three KDA layers and one MLA layer of K3, beside FLA and FlashMLA around the same GEMMs."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from trtllm_kimi.bench import timing
from trtllm_kimi.bench.benchmark import Benchmark, Measurement, Options, Row
from trtllm_kimi.bench.layers.step_layers import Layer, Step, StepShape

_PREFILL = [
    StepShape(heads, batch, 8192 // batch, cached=8192 // batch)
    for heads in (12, 96)
    for batch in (1, 8)
]
_DECODE = [StepShape(heads, batch, 1, cached=8191) for heads in (12, 96) for batch in (1, 64)]
_OURS, _HOST = "ours", "FLA + FlashMLA"
# Both paths round to bf16, and FlashMLA rounds its probabilities to FP8.
_TOLERANCE = 0.04
_CONTEXT_KERNELS = ("mla_context_kernel", "mla_gather_kernel")
_PROFILED_REPLAYS = 3
_MIB = 2**20


def benchmarks() -> list[Benchmark]:
    """Return the suite's tables. Cases read `heads requests x (cached + new tokens)`."""
    return [
        Measurement(
            name,
            f"four K3 attention layers, {name}: microseconds, and peak MiB",
            functools.partial(_rows, shapes),
            functools.partial(_check, shapes),
        )
        # Decode first: a short step that is timed right after the long prefills runs slower.
        for name, shapes in (("decode", _DECODE), ("prefill", _PREFILL))
    ]


def _steps(
    shapes: Sequence[StepShape], options: Options
) -> Iterator[tuple[StepShape, Step, dict[str, list[Layer]]]]:
    for shape in shapes:
        if re.search(options.cases, str(shape)):
            step = Step(shape, options.device)
            try:
                peers = {_HOST: step.host_layers()}
            except ImportError:
                peers = {}
            yield shape, step, {_OURS: step.our_layers(), **peers}


@torch.no_grad()
def _check(shapes: Sequence[StepShape], options: Options) -> None:
    """Compile, and require each layer's output to be finite and to match the peers', if any."""
    for shape, _, paths in _steps(shapes, options):
        for index, layers in enumerate(zip(*paths.values(), strict=True)):
            outputs = [layer().float() for layer in layers]
            error = ((outputs[0] - outputs[-1]).norm() / outputs[-1].norm()).item()
            if not error <= _TOLERANCE:
                raise ValueError(f"{shape}: layer {index} is {error:.2%} away from the peers'")


@torch.no_grad()
def _rows(shapes: Sequence[StepShape], options: Options) -> list[Row]:
    rows: list[Row] = []
    for shape, step, paths in _steps(shapes, options):
        times = {name: _microseconds(layers) for name, layers in paths.items()}
        projections = _peak_mib(functools.partial(step.mixers[0].project, step.x))
        for name, layers in paths.items():
            compared = name == _OURS and _HOST in times
            rows.append(
                {
                    "case": str(shape),
                    "path": name,
                    **times[name],
                    "rest, speed-up": times[_HOST]["rest"] / times[name]["rest"]
                    if compared
                    else None,
                    "KDA GEMMs MiB": projections,
                    "KDA rest MiB": _peak_mib(layers[0]) - projections,
                    "MLA MiB": _peak_mib(layers[-1]),
                }
            )
    return rows


def _microseconds(layers: Sequence[Layer]) -> dict[str, float]:
    """Time a graph of the layers, and sum the durations of its kernels by kind.

    The parts come from a profile of the whole step, so that each kernel finds the cache as its
    neighbours left it. They leave out the gaps between kernels, which the step's time includes.
    """

    def run() -> None:
        for layer in layers:
            layer()

    times = {"step": timing.graph_microseconds([run], 2**30)}
    times |= dict.fromkeys(("GEMMs", "MLA context", "rest"), 0.0)
    gemm_kernels, graph = _gemm_kernels(run), timing.capture([run])
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        for _ in range(_PROFILED_REPLAYS):
            graph.replay()
        torch.cuda.synchronize()
    for event in profiled.events():
        if event.device_type == DeviceType.CUDA:
            other = "MLA context" if event.name in _CONTEXT_KERNELS else "rest"
            kind = "GEMMs" if event.name in gemm_kernels else other
            times[kind] += event.device_time / _PROFILED_REPLAYS
    return times


def _gemm_kernels(run: Callable[[], None]) -> set[str]:
    """Learn the names of cuBLAS's kernels from an eager run, where each has its op."""
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiled:
        run()
        torch.cuda.synchronize()
    gemms = [event for event in profiled.events() if event.name in ("aten::mm", "aten::bmm")]
    return {kernel.name for event in gemms for kernel in event.kernels}


def _peak_mib(call: Callable[[], object]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / _MIB
