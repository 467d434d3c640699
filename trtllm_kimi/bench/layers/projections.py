"""The strategies for a K3 layer's input projections, hidden size 7,168."""

import functools
import re

import torch
import torch.nn.functional as F

from trtllm_kimi.bench import timing
from trtllm_kimi.bench.benchmark import Benchmark, Measurement, Options, Row
from trtllm_kimi.mamba import ProjectionConfig
from trtllm_kimi.mamba.projections import KdaProjections

_HIDDEN, _SIZE = 7168, 128
_TOKENS = (1, 64, 8192)
_STRATEGIES = {
    "merged": ProjectionConfig(),
    "merged, overlap": ProjectionConfig(overlap=True),
    "composed": ProjectionConfig("composed"),
    "composed, overlap": ProjectionConfig("composed", overlap=True),
    "FP8 merged": ProjectionConfig(fp8_qkv=True),
    "FP8 merged, overlap": ProjectionConfig(overlap=True, fp8_qkv=True),
    "FP8 composed, overlap": ProjectionConfig("composed", overlap=True, fp8_qkv=True),
}
_BF16_LIMIT, _FP8_LIMIT = 0.005, 0.05


def benchmarks() -> list[Benchmark]:
    """Return the suite's table."""
    title = "KDA input projections, µs"
    return [Measurement("strategies", title, _rows, functools.partial(_rows, timed=False))]


def _rows(options: Options, timed: bool = True) -> list[Row]:
    rows: dict[str, Row] = {}
    for heads in (12, 96):
        cases = {f"H{heads} {count}": count for count in _TOKENS}
        cases = {name: count for name, count in cases.items() if re.search(options.cases, name)}
        weights = _weights(heads, options.device) if cases else {}
        for column, config in _STRATEGIES.items():
            if not cases or not re.search(options.contenders, column):
                continue
            # Two layers' weights do not fit in L2 together, as one layer's FP8 weights would.
            layers = [_loaded(config, heads, weights) for _ in range(2 if heads == 12 else 1)]
            for name, count in cases.items():
                x = torch.randn(count, _HIDDEN, dtype=torch.bfloat16, device=options.device)
                _check(layers[0], weights, x, column)
                calls = [functools.partial(layer, x) for layer in layers]
                # At prefill sizes the GEMMs take as long as moving this much more.
                work = layers[0].weight.nbytes * max(1, count // 256)
                time = timing.graph_microseconds(calls, work) if timed else None
                rows.setdefault(name, {"case": name})[column] = time
    return list(rows.values())


def _weights(heads: int, device: torch.device) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    shapes = dict.fromkeys(("q_proj", "k_proj", "v_proj", "g_proj"), (heads * _SIZE, _HIDDEN))
    shapes |= {"f_a_proj": (_SIZE, _HIDDEN), "f_b_proj": (heads * _SIZE, _SIZE)}
    shapes["b_proj"] = (heads, _HIDDEN)
    like = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    return {name: like(shape) / shape[1] ** 0.5 for name, shape in shapes.items()}


def _loaded(
    config: ProjectionConfig, heads: int, weights: dict[str, torch.Tensor]
) -> KdaProjections:
    device = weights["q_proj"].device
    layer = KdaProjections(config, _HIDDEN, heads, _SIZE, True, torch.bfloat16, device)
    for name, tensor in weights.items():
        layer.load(name, tensor, 1, 0)
    return layer


def _check(
    layer: KdaProjections, weights: dict[str, torch.Tensor], x: torch.Tensor, column: str
) -> None:
    """Compare the last token's projections with separate float32 products."""

    def linear(x: torch.Tensor, *names: str) -> torch.Tensor:
        return torch.cat([F.linear(x.float(), weights[f"{name}_proj"].float()) for name in names])

    token = x[-1]
    decay = linear(linear(token, "f_a"), "f_b")
    expected = (linear(token, *"qkv"), decay, linear(token, "b"), linear(token, "g"))
    limits = (_FP8_LIMIT if layer.config.fp8_qkv else _BF16_LIMIT, *[_BF16_LIMIT] * 3)
    for got, wanted, limit in zip(layer(x), expected, limits, strict=True):
        error = ((got[-1].flatten() - wanted).norm() / wanted.norm()).item()
        if not error < limit:
            raise ValueError(f"{column}: wrong result: error {error:.2%}, limit {limit:.2%}")
