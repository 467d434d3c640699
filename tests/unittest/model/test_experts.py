"""The routed experts against a loop over tokens, and the MXFP4 format."""

import pytest
import torch

from tests.numerics import relative_error
from trtllm_kimi.model import experts as experts_module
from trtllm_kimi.model.config import read_config
from trtllm_kimi.model.experts import Mxfp4ExpertMatrices, RoutedExperts

CPU = torch.device("cpu")


@pytest.mark.parametrize("tokens", [1, 7, 8, 61])
@pytest.mark.parametrize("gathered", [1 << 26, 3 * 64 * 64], ids=["at once", "in parts"])
def test_each_pair_gets_its_expert_and_no_other_is_read(model_dir, monkeypatch, tokens, gathered):
    monkeypatch.setattr(experts_module, "_MAX_GATHERED_WEIGHTS", gathered)
    changes = {"num_experts": 8, "quantization_config": None}
    layer = RoutedExperts(
        read_config(model_dir).model_copy(update=changes), torch.mul, CPU, torch.float32
    )
    torch.manual_seed(tokens)
    for matrices in (layer.w1, layer.w2, layer.w3):
        matrices.weight.normal_()
    x = torch.randn(tokens, 64)
    odds = torch.tensor([0.0, 9, 1, 0, 3, 1, 1, 0]).expand(tokens, -1)
    chosen = torch.multinomial(odds, 2)
    read = set()
    layer.w2.register_forward_pre_hook(lambda _, args: read.update(args[0].tolist()))

    w1, w2, w3 = layer.w1.weight, layer.w2.weight, layer.w3.weight
    expected = [
        [w2[e] @ ((w1[e] @ u) * (w3[e] @ u)) for e in row] for u, row in zip(x, chosen, strict=True)
    ]
    assert relative_error(layer(x, chosen), torch.stack(list(map(torch.stack, expected)))) < 1e-5
    assert read == set(chosen.flatten().tolist())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mxfp4_has_the_even_column_in_the_low_nibble_and_a_scale_for_32(dtype):
    matrices = Mxfp4ExpertMatrices(2, 1, 64, CPU, dtype)
    matrices.weight_packed[1, 0] = torch.tensor(
        [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 4
    )
    matrices.weight_scale[1, 0] = torch.tensor([127, 124])
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=dtype)
    group = torch.cat([magnitudes, -magnitudes]).repeat(2)
    assert torch.equal(matrices(torch.tensor([1]))[0, 0], torch.cat([group, group / 8]))
