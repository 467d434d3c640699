"""Reading `config.json`."""

import json

import pytest

from trtllm_kimi import LLM
from trtllm_kimi.model.config import read_config
from trtllm_kimi.model.fields import CheckedFields


def rewrite(folder, outer=None, **text):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | (outer or {})
    config["text_config"] |= text
    path.write_text(json.dumps(config))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_crlf_and_extra_keys_change_nothing(model_dir, model_copy, encoding):
    rewrite(model_copy, {"comment": "é"}, future_key=[1])
    path = model_copy / "config.json"
    text = json.dumps(json.loads(path.read_text()), indent=1, ensure_ascii=False)
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert read_config(model_copy) == read_config(model_dir)


@pytest.mark.parametrize(
    ("outer", "text", "message"),
    [
        ({"model_type": "llama"}, {}, "model_type must be one of .* got 'llama'"),
        ({"model_type": "kimi_k31"}, {}, "K3.1's sparse MLA"),
        ({}, {"dsa_config": {"index_topk": 2048}}, "K3.1's sparse MLA"),
        ({}, {"quantization_config": {"quant_method": "fp8"}}, "unsupported quantization.*fp8"),
        ({}, {"mla_use_nope": False}, "mla_use_nope: input should be True, got False"),
        ({}, {"num_expert_group": 8}, "num_expert_group: input should be 1"),
        ({}, {"hidden_size": None}, "hidden_size: missing"),
        ({}, {"hidden_size": -1}, "hidden_size: input should be greater than 0, got -1"),
        ({}, {"model_type": "llama"}, "model_type must be one of .* got 'llama'"),
        ({}, {"quantization_config": {"load_in_4bit": True}}, "unsupported .*load_in_4bit"),
        ({}, {"hidden_size": 2**62}, "hidden_size: input should be less than or equal to"),
        ({}, {"num_experts_per_token": True}, "num_experts_per_token: .* truth value"),
        ({}, {"eos_token_id": True}, "eos_token_id: .* truth value"),
        ({}, {"rms_norm_eps": float("nan")}, "rms_norm_eps: input should be a finite number"),
        ({}, {"routed_scaling_factor": 1e300}, "routed_scaling_factor: .* range of float32"),
        ({}, {"num_hidden_layers": 5}, r"each layer from 1 to num_hidden_layers \(5\) once"),
        ({}, {"num_hidden_layers": 50_000}, "num_hidden_layers: .* less than or equal to 1024"),
        ({}, {"num_experts": 2**20}, "num_experts: .* less than or equal to 16384"),
        ({}, {"kv_lora_rank": 127}, "kv_lora_rank: input should be a multiple of 2"),
        ({}, {"n_group": 8}, "n_group: input should be 1"),
        ({}, {"num_experts_per_token": 3}, r"\(3\) exceeds num_experts \(2\)"),
        ({}, {"activation_situ_beta": None}, "situ needs"),
        ({}, {"moe_intermediate_size": 48}, "multiples of 32"),
    ],
)
def test_an_unsupported_model_is_refused_by_name(model_copy, outer, text, message):
    rewrite(model_copy, outer, **text)
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        read_config(model_copy)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b'{"model_type": ', "not valid JSON"),
        (b"[]", "a JSON object"),
        (b'{"\xe9"}', "not UTF-8"),
        pytest.param(b"[" * 10**5, "not valid JSON", id="deep"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, contents, message):
    (tmp_path / "config.json").write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        read_config(tmp_path)


def test_an_optional_flag_takes_a_truth_value():
    class Section(CheckedFields):
        flag: bool | None = None

    assert Section(flag=True).flag is True


def test_an_end_id_outside_the_vocabulary_gets_a_warning(model_copy, caplog):
    rewrite(model_copy, eos_token_id=[257, 258])
    assert read_config(model_copy).eos_token_id == (257, 258)
    assert "eos_token_id 258 is outside the vocabulary of 258" in caplog.text


@pytest.mark.parametrize(
    ("layers", "experts", "message"),
    [(1024, 2, "num_hidden_layers is 1024 .* for 4"), (4, 16384, "num_experts is 16384 .* for 2")],
)
def test_counts_are_compared_with_the_checkpoint_before_a_model_is_built(
    model_copy, monkeypatch, layers, experts, message
):
    section = read_config(model_copy).linear_attn_config.model_dump()
    section |= {"kda_layers": list(range(1, layers)), "full_attn_layers": [layers]}
    rewrite(model_copy, num_hidden_layers=layers, num_experts=experts, linear_attn_config=section)
    monkeypatch.setattr("trtllm_kimi.executor.llm.KimiForCausalLM", lambda *_: pytest.fail("built"))
    with pytest.raises(ValueError, match=message):
        LLM(model_copy)


def test_the_real_k3_is_refused_for_its_size_before_any_weight_is_read(shared_dir, tmp_path):
    (tmp_path / "config.json").write_bytes((shared_dir / "configs" / "kimi-k3.json").read_bytes())
    config = read_config(tmp_path)
    assert (len(config.kda_layers), len(config.mla_layers), config.eos_token_id) == (
        69,
        24,
        (163586,),
    )
    with pytest.raises(ValueError, match=r"weights 1,5\d\d\.\d\d GB.* available"):
        LLM(tmp_path, dtype="bfloat16")
