"""A transformers Kimi Linear model with our switch, beside the stock model with FLA."""

import functools
import gc
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from trtllm_kimi import hf
from trtllm_kimi.bench import peers
from trtllm_kimi.bench.benchmark import Benchmark, Measurement, Options, Row

# Kimi-Linear-48B's dimensions and its repeating unit of layers. The feed-forward parts are dense,
# as its first layer's is, and the vocabulary is small: the switch touches neither.
_CONFIG = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "linear_num_heads": 32,
    "q_lora_rank": None,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "mlp_layer_types": ["dense"] * 4,
    "vocab_size": 1024,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_PARTS = {"KDA layer": 0, "MLA layer": 3, "4 layers": None}
_TOLERANCE = 0.03  # Two bf16 runs through four layers.
# Each decode step lengthens its cache. Up to 64 in all leave every case's page count unchanged.
_ROUNDS, _DECODE_STEPS = 12, 5


class _Case(NamedTuple):
    part: str
    batch: int
    tokens: int
    is_decode: bool

    def __str__(self) -> str:
        step = "decode at" if self.is_decode else "prefill"
        return f"{self.part}, {step} {self.batch} x {self.tokens}"


_SIZES = ((1, 8192), (8, 1024))
_CASES = (
    # An MLA layer's prefill is the stock one either way.
    *(_Case(part, *size, False) for part in ("KDA layer", "4 layers") for size in _SIZES),
    *(_Case(part, *size, True) for part in _PARTS for size in _SIZES),
    _Case("MLA layer", 4, 16384, True),
)


def benchmarks() -> list[Benchmark]:
    """Return the suite's table."""
    title = "transformers at Kimi-Linear-48B's layer dimensions, bf16 (ms of wall time, eager)"
    return [Measurement("kimi-linear", title, _rows, warm_up=_check)]


@torch.no_grad()
def _check(options: Options) -> None:
    for case in _selection(options):
        stock, ours = (_prepare(case, options.device, on)().float() for on in (False, True))
        error = float((ours - stock).norm() / stock.norm())
        if not error < _TOLERANCE:
            raise RuntimeError(f"{case}: ours differs from the stock model by {error:.2%}")


@torch.no_grad()
def _rows(options: Options) -> list[Row]:
    """Time every case and side in each round, and keep each one's best round.

    An eager step is mostly host time, which other work on the machine only lengthens, often for
    seconds together. Rounds spread each figure's samples over the whole run.
    """
    cases, device = _selection(options), options.device
    steps = {(case, on): _prepare(case, device, on) for case in cases for on in (False, True)}
    rounds: dict[tuple[_Case, bool], list[float]] = defaultdict(list)
    for _ in range(_ROUNDS):
        for (case, on), step in steps.items():
            _switch(device, on)
            rounds[case, on].append(_milliseconds(step, _DECODE_STEPS if case.is_decode else 1))
    rows: list[Row] = []
    for case in cases:
        stock, ours = min(rounds[case, False]), min(rounds[case, True])
        rows.append({"case": str(case), "stock": stock, "ours": ours, "stock / ours": stock / ours})
    return rows


def _selection(options: Options) -> list[_Case]:
    return [case for case in _CASES if re.search(options.cases, str(case))]


@functools.cache
def _model(device: torch.device) -> Any:
    peers.fla("ops.kda")  # Without it the stock model runs plain PyTorch, which is no baseline.
    from transformers import AutoModel, KimiLinearConfig

    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        torch.manual_seed(0)
        return AutoModel.from_config(KimiLinearConfig(**_CONFIG), dtype=torch.bfloat16).eval()


def _switch(device: torch.device, on: bool) -> None:
    (hf.enable if on else hf.disable)(_model(device))


def _prepare(case: _Case, device: torch.device, switched_on: bool) -> Callable[[], torch.Tensor]:
    """Return one step of the case, with a decode step's prompt already in its cache."""
    model, index = _model(device), _PARTS[case.part]
    from transformers import DynamicCache

    _switch(device, switched_on)

    def run(x: torch.Tensor, cache: Any) -> torch.Tensor:
        if index is None:
            return model(inputs_embeds=x, past_key_values=cache, use_cache=True).last_hidden_state
        layer = model.layers[index].self_attn
        return layer(x, cache) if case.part == "KDA layer" else layer(x, None, cache)[0]

    shape = (case.batch, case.tokens, model.config.hidden_size)
    random = torch.Generator(device).manual_seed(0)
    prompt = torch.randn(shape, generator=random, device=device, dtype=model.dtype)
    if not case.is_decode:
        return lambda: run(prompt, DynamicCache(config=model.config))
    cache = DynamicCache(config=model.config)
    run(prompt, cache)
    # Spare the stock model cuDNN's attention, which would build a kernel for each new length.
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    token = prompt[:, :1].contiguous()

    def decode() -> torch.Tensor:
        with sdpa_kernel(backends):
            return run(token, cache)

    return decode


def _milliseconds(step: Callable[[], torch.Tensor], repeats: int) -> float:
    """Return the median, which drops a first step that finds the CPU's caches cold."""
    seconds, was_collecting = [], gc.isenabled()
    gc.disable()
    try:
        for _ in range(repeats):
            torch.cuda.synchronize()
            start = time.perf_counter()
            step()
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
    finally:
        if was_collecting:
            gc.enable()
    return 1e3 * statistics.median(seconds)
