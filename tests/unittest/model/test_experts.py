"""Unquantized experts against a loop over tokens, and how a model holds and chooses its experts."""

import gc

import pytest
import torch

from tests.numerics import relative_error
from tests.serving import make_llm, random_prompt, with_logits
from trtllm_kimi.model import grouped_products
from trtllm_kimi.model.feed_forward import Router
from trtllm_kimi.model.random_checkpoint import SMALL, write_random_checkpoint


@pytest.mark.parametrize("tokens", [1, 7, 8, 61])
@pytest.mark.parametrize("inner", [32, 30], ids=["grouped", "by blocks"])
@pytest.mark.parametrize(
    ("device", "dtype", "limit"),
    [
        ("cpu", torch.float32, 1e-5),
        pytest.param("cuda", torch.bfloat16, 2**-7, marks=pytest.mark.hopper),  # Four roundings.
    ],
)
def test_each_pair_gets_its_expert_and_no_other_matters(
    monkeypatch, tokens, inner, device, dtype, limit
):
    monkeypatch.setattr(grouped_products, "_MAX_GATHERED_WEIGHTS", 3 * 64 * inner)
    torch.manual_seed(tokens)
    odds = torch.tensor([0.0, 9, 1, 0, 3, 1, 1, 0], device=device)
    shapes = [(8, inner, 64), (8, inner, 64), (8, 64, inner)]
    matrices = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
    for matrix in matrices:
        matrix[odds == 0] = torch.nan
    x = torch.randn(tokens, 64, device=device, dtype=dtype)
    chosen = torch.multinomial(odds.expand(tokens, -1), 2)
    assert grouped_products.has_grouped_product(matrices[0]) == (inner == 32)

    w1, w3, w2 = (matrix.double() for matrix in matrices)
    expected = [
        torch.stack([w2[e] @ ((w1[e] @ u) * (w3[e] @ u)) for e in row])
        for u, row in zip(x.double(), chosen, strict=True)
    ]
    got = grouped_products.apply_by_expert(x, chosen, matrices, torch.mul)
    assert relative_error(got, torch.stack(expected)) < limit


def test_a_random_checkpoint_routes_by_the_token_alone(tmp_path):
    write_random_checkpoint(tmp_path, **SMALL, num_experts=8)
    llm, routes = make_llm(tmp_path, dtype="bfloat16"), []
    for module in llm._engine.runner.model.modules():
        if isinstance(module, Router):
            module.register_forward_hook(lambda *call: routes.append(call[-1][0].sort().values))
    llm.generate(random_prompt(12) * 2, with_logits(1))
    assert len(routes) == 3 and len(routes[0].unique()) > 4
    assert all(torch.equal(layer, routes[0][:12].repeat(2, 1)) for layer in routes)


@pytest.mark.gpu
def test_mxfp4_experts_are_held_once(tmp_path):
    wide = {"num_experts": 64, "moe_intermediate_size": 1024, "routed_expert_hidden_size": 1024}
    write_random_checkpoint(tmp_path, **SMALL, **wide)
    make_llm(tmp_path, "cuda").shutdown()  # It may leave cuBLAS's workspaces.
    gc.collect()
    before = torch.cuda.memory_allocated()
    with make_llm(tmp_path, "cuda"):
        held = torch.cuda.memory_allocated() - before
    assert 0.9 < held / (tmp_path / "model.safetensors").stat().st_size < 1.25
