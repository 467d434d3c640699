"""Reading shards, and refusing damaged ones."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.serving import make_llm, with_logits
from trtllm_kimi.model.decoder import KimiForCausalLM

LAYER = "language_model.model.layers.1."
EXPERT = LAYER + "block_sparse_moe.experts.1.w2."


def take_tensors(folder):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    return tensors


def first_logits(folder):
    return make_llm(folder).generate([1, 2], with_logits(1)).outputs[0].generation_logits


def write_index(folder, weight_map):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.fixture
def no_allocation(monkeypatch):
    """Fails the test if a model is built anywhere but on the meta device."""

    def build(config, projection, device, dtype):
        assert device.type == "meta", "the weights were allocated"
        return KimiForCausalLM(config, projection, device, dtype)

    monkeypatch.setattr("trtllm_kimi.executor.llm.KimiForCausalLM", build)


@pytest.fixture
def weight_map(model_copy):
    """Splits `model_copy` into three shards."""
    tensors = take_tensors(model_copy) | {"vision_tower.patch_embed.weight": torch.ones(3)}
    weight_map = {name: f"part-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({n: t for n, t in tensors.items() if weight_map[n] == file}, model_copy / file)
    write_index(model_copy, weight_map)
    return weight_map


def test_shards_read_like_one_file_even_through_symlinks(model_dir, model_copy, weight_map):
    shard = model_copy / "part-0.safetensors"
    shard.symlink_to(shard.rename(model_copy.parent / "blob"))
    assert torch.equal(first_logits(model_copy), first_logits(model_dir))


def test_an_index_that_outlived_its_shards_is_passed_over(model_dir, model_copy, weight_map):
    single = model_copy / "model.safetensors"
    single.write_text("An earlier save, which must not be read while the shards are there.")
    assert torch.equal(first_logits(model_copy), first_logits(model_dir))
    single.write_bytes((model_dir / single.name).read_bytes())
    (model_copy / "part-0.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="which is missing"):
        make_llm(model_copy)
    for shard in model_copy.glob("part-*"):
        shard.unlink()
    assert torch.equal(first_logits(model_copy), first_logits(model_dir))


def test_a_compiled_models_names_are_read(model_dir, model_copy):
    tensors = {f"_orig_mod.{name}": tensor for name, tensor in take_tensors(model_copy).items()}
    save_file(tensors, model_copy / "model.safetensors")
    assert torch.equal(first_logits(model_copy), first_logits(model_dir))


def test_a_missing_shard_is_named(model_copy, weight_map):
    (model_copy / "part-1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"'part-1\.safetensors', which is missing"):
        make_llm(model_copy)


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_cut_shard_is_named(model_copy, weight_map, kept):
    shard = model_copy / "part-2.safetensors"
    shard.write_bytes(shard.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"part-2\.safetensors is cut short"):
        make_llm(model_copy)


@pytest.mark.parametrize("outside", ["../other.safetensors", "{parent}/other.safetensors"])
def test_the_index_may_not_point_outside_its_folder(model_copy, weight_map, outside):
    (model_copy / "part-0.safetensors").rename(model_copy.parent / "other.safetensors")
    outside = outside.format(parent=model_copy.parent)
    write_index(
        model_copy, {n: f.replace("part-0.safetensors", outside) for n, f in weight_map.items()}
    )
    with pytest.raises(ValueError, match="points outside its folder"):
        make_llm(model_copy)


def test_the_index_must_agree_with_the_shards(model_copy, weight_map):
    write_index(model_copy, weight_map | {"ghost": "part-0.safetensors"})
    with pytest.raises(ValueError, match=r"part-0\.safetensors lacks the tensor ghost"):
        make_llm(model_copy)


def test_a_git_lfs_pointer_is_told_from_damage(model_copy):
    (model_copy / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match=r"model\.safetensors is a Git LFS pointer"):
        make_llm(model_copy)


def test_pickles_are_not_read(model_copy):
    torch.save(take_tensors(model_copy), model_copy / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"pickled weights .* are never read"):
        make_llm(model_copy)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (EXPERT + "weight_scale", None, "lacks the tensor"),
        (LAYER + "self_attn.q_proj.weight_scale_inv", torch.ones(2), "has no place"),
        (LAYER + "input_layernorm.weight", torch.ones(1), r"shape \[128\], got \[1\]"),
        (LAYER + "self_attn.q_proj.weight", torch.ones(128, 256), r"shape \[256, 128\]"),
        (LAYER + "self_attn.A_log", torch.ones(128), "A_log"),
        (LAYER + "mlp_res_proj.weight", torch.ones(1, 128).to(torch.float8_e4m3fn), "unquantized"),
        (LAYER + "self_attn.A_log", torch.zeros(128).to(torch.float8_e4m3fn), "unquantized"),
        # Block FP8, padded to 128 rows: refused for what it is, and never cut to the heads.
        (
            LAYER + "self_attn.b_proj.weight",
            torch.ones(128, 128).to(torch.float8_e4m3fn),
            "unquantized",
        ),
        ("model.norm.weight", torch.ones(128), "twice"),
        (EXPERT + "weight_packed", torch.ones(64, 32), "must be torch.uint8"),
    ],
)
def test_a_bad_tensor_is_named_before_allocating(model_copy, no_allocation, name, tensor, message):
    tensors = take_tensors(model_copy) | {name: tensor}
    save_file({n: t for n, t in tensors.items() if t is not None}, model_copy / "model.safetensors")
    with pytest.raises(ValueError, match=message) as error:
        make_llm(model_copy)
    assert name.removeprefix("language_model.") in str(error.value)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_weight_that_is_not_finite_is_named(model_copy, value):
    tensors = take_tensors(model_copy)
    tensors[LAYER + "self_attn.o_proj.weight"][77, 5] = value
    save_file(tensors, model_copy / "model.safetensors")
    with pytest.raises(ValueError, match=r"1\.self_attn\.o_proj\.weight .* NaN or infinity"):
        make_llm(model_copy)


def test_the_mxfp4_scale_that_means_nan_is_named(model_copy):
    tensors = take_tensors(model_copy)
    tensors[EXPERT + "weight_scale"][7, 1] = 255
    save_file(tensors, model_copy / "model.safetensors")
    with pytest.raises(ValueError, match=r"experts\.1\.w2\.weight_scale .* 255, which means NaN"):
        make_llm(model_copy)


def test_other_tools_names_read_alike(model_dir, model_copy):
    tensors = {"model.vision_tower.weight": torch.ones(3)}
    for name, tensor in take_tensors(model_copy).items():
        for old, new in {
            "language_model.model.": "model.language_model.",
            "language_model.lm_head": "lm_head",
            "block_sparse_moe": "mlp",
            ".w1.": ".gate_proj.",
            ".w3.": ".up_proj.",
            ".w2.": ".down_proj.",
        }.items():
            name = name.replace(old, new)
        tensors[name] = tensor.view(torch.float8_e8m0fnu) if name.endswith("_scale") else tensor
    save_file(tensors, model_copy / "model.safetensors")
    assert torch.equal(first_logits(model_copy), first_logits(model_dir))
