import pytest
import torch

from tests.expert_cases import checkpoint, dequantize
from trtllm_kimi.ops import Mxfp4Experts
from trtllm_kimi.ops.experts import weights


def assert_unpacks_to(experts, tensors):
    for index in range(len(tensors[0])):
        for i, matrix in enumerate(weights.unpack_expert(experts, index)):
            assert torch.equal(matrix, dequantize(tensors[2 * i][index], tensors[2 * i + 1][index]))


@pytest.mark.parametrize(("inner", "hidden"), [(32, 32), (96, 160), (128, 256)])
def test_packing_loses_nothing_at_any_scale(inner, hidden):
    tensors = checkpoint(3, inner, hidden)
    for scales in tensors[1::2]:
        scales[1].random_(0, 255)
        scales[2, 0, 0], scales[2, 1, 0] = 0, 254
    assert_unpacks_to(Mxfp4Experts.pack(*tensors), tensors)


def test_views_are_packed_in_slices_and_copied(monkeypatch):
    monkeypatch.setattr(weights, "_BYTES_AT_ONCE", 2 * 64 * 64)
    tensors = checkpoint(5, 64, 64)
    views = [torch.stack([tensor, tensor], dim=2)[:, :, 1] for tensor in tensors]
    experts = Mxfp4Experts.pack(*views)
    for view in views:
        view.zero_()
    assert_unpacks_to(experts, tensors)


def test_weights_stay_four_bits():
    tensors = checkpoint(2, 384, 512)
    assert Mxfp4Experts.pack(*tensors).nbytes < 1.01 * sum(tensor.nbytes for tensor in tensors)


def test_a_nan_scale_is_named():
    tensors = checkpoint(3, 32, 64)
    tensors[3][2, 7, 1] = 255
    with pytest.raises(ValueError, match=r"w3_scale is 255.*row 7 of expert 2"):
        Mxfp4Experts.pack(*tensors)


@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (0, lambda w: w[:, :16], "multiples of 32"),
        (0, lambda w: w[:0], "at least one expert"),
        (1, lambda w: w.float(), "w1_scale must have dtype"),
        (2, lambda w: w[:1], "w3 must have shape"),
        (4, lambda w: w.mT, "w2 must have shape"),
    ],
)
def test_tensors_that_do_not_fit_are_named(index, spoil, message):
    tensors = checkpoint(2, 32, 64)
    tensors[index] = spoil(tensors[index])
    with pytest.raises(ValueError, match=message):
        Mxfp4Experts.pack(*tensors)
