"""The Gated DeltaNet layer, against the Qwen3-Next module in transformers."""

import inspect

import pytest
import torch

from tests.mixers import LAYER_LIMIT, Served, loaded
from tests.numerics import relative_error
from trtllm_kimi.mamba import GdnConfig, GdnMixer, Mamba2Metadata

CONFIG = GdnConfig(hidden_size=96, num_key_heads=2, num_value_heads=4)


@pytest.fixture(scope="module")
def oracle():
    """Return the module's weights, an input and its output."""
    qwen = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    torch.manual_seed(0)
    config = qwen.Qwen3NextConfig(hidden_size=96, linear_num_key_heads=2, linear_num_value_heads=4)
    module = qwen.Qwen3NextGatedDeltaNet(config, 0).requires_grad_(False)
    module.norm.weight.normal_()
    module.dt_bias.uniform_(-7, -2)  # Its initial value forgets everything within a token.
    x = torch.randn(75, 96)
    with pytest.MonkeyPatch.context() as patch:
        # transformers swaps in other packages' GPU kernels where they are installed.
        for name in ("torch_chunk_gated_delta_rule", "causal_conv1d_fn"):
            patch.setattr(qwen, name, inspect.unwrap(getattr(qwen, name)))
        return module.state_dict(), x, module(x[None])[0]


@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.float32), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)],
)
def test_prefill_decode_and_verify(oracle, device, dtype):
    weights, x, expected = oracle
    mixer = loaded(GdnMixer(CONFIG, 0, dtype=dtype, device=device), weights)
    served = Served(mixer, metadata_cls=Mamba2Metadata)
    pieces = [served.run(x[:70], [2, 68])]
    pieces.append(served.step([], [(1, 70, x[[70, 71, 0]])], num_accepted=[0])[0][:2])
    pieces += served.step([], [(1, 72, x[72:])], num_accepted=[2])
    for got, wanted in zip(pieces, expected.split([70, 2, 3]), strict=True):
        assert relative_error(got, wanted) < LAYER_LIMIT[dtype]


def test_ranks_sum_to_the_whole_layer(oracle):
    weights, x, expected = oracle
    ranks = [GdnMixer(CONFIG, 0, tp_size=2, tp_rank=r, dtype=torch.float32) for r in range(2)]
    total = sum(Served(loaded(rank, weights)).run(x[:9], [7]) for rank in ranks)
    assert relative_error(total, expected[:9]) < 1e-5


def test_qwen3_5s_flat_projections_on_two_ranks(monkeypatch):
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    for name in ("torch_chunk_gated_delta_rule", "causal_conv1d_fn"):
        monkeypatch.setattr(qwen, name, inspect.unwrap(getattr(qwen, name)))
    torch.manual_seed(0)
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    module = qwen.Qwen3_5GatedDeltaNet(qwen.Qwen3_5TextConfig(hidden_size=96, **heads), 0)
    module.requires_grad_(False).dt_bias.uniform_(-7, -2)
    x, total = torch.randn(9, 96), 0
    for rank in range(2):
        mixer = GdnMixer(CONFIG, 0, tp_size=2, tp_rank=rank, dtype=torch.float32)
        for name, tensor in module.state_dict().items():
            mixer.load_weight(name, tensor)
        total += Served(mixer).run(x, [7])
    assert relative_error(total, module(x[None])[0]) < 1e-5


def test_bad_weights_and_settings():
    for name in (
        "in_proj_qkvz.weight",
        "in_proj_qkv.weight",
        "in_proj_ba.weight",
        "conv1d.weight",
        "dt_bias",
    ):
        with pytest.raises(ValueError, match=f"{name} must have shape"):
            GdnMixer(CONFIG, 0).load_weight(name, torch.zeros(3, 96))
    with pytest.raises(ValueError, match="must divide num_value_heads"):
        GdnMixer(GdnConfig(96, 2, 3), 0)
