"""Models as transformers saves them, and of other widths than Moonshot's, against its logits."""

import inspect

import pytest
import torch
from safetensors.torch import load_file

from tests.serving import DEVICES, make_llm, random_prompt, with_logits
from trtllm_kimi import hf
from trtllm_kimi.executor.cross_check import row_errors
from trtllm_kimi.ops.runtime.tiers import Tier, record_tiers

stock = pytest.importorskip("transformers.models.kimi_linear.modeling_kimi_linear")

# KDA's heads, the latent, the rope channels, and MLA's other key and value channels.
SMALL_K3, UNUSUAL = (32, 128, 32, 64), (6, 22, 10, 14)


def stock_model(monkeypatch, head, latent, rope, nope):
    for name in ("chunk_kimi_delta_attention", "causal_conv1d_fn"):  # Not FLA's, if it is there.
        monkeypatch.setattr(stock, name, inspect.unwrap(getattr(stock, name)))
    config = stock.KimiLinearConfig(
        vocab_size=256, hidden_size=32, intermediate_size=32, moe_intermediate_size=16,
        num_local_experts=3, num_experts_per_tok=2, num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"], linear_num_heads=2,
        linear_head_dim=head, num_attention_heads=2, num_key_value_heads=2, kv_lora_rank=latent,
        qk_rope_head_dim=rope, qk_nope_head_dim=nope, v_head_dim=nope, initializer_range=0.2,
        pad_token_id=0, bos_token_id=None, eos_token_id=None,
    )  # fmt: skip
    torch.manual_seed(0)
    return stock.KimiLinearForCausalLM(config).eval().requires_grad_(False)


@pytest.mark.parametrize("original", [True, False], ids=["Moonshot's names", "its own"])
def test_the_golden_checkpoint_after_transformers_saved_it(shared_dir, tmp_path, original):
    folder = shared_dir / "golden" / "kimi-linear-tiny"
    model = stock.KimiLinearForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.save_pretrained(tmp_path, save_original_format=original)
    golden = load_file(folder / "expected.safetensors")
    result = make_llm(tmp_path).generate(golden["case2.input_ids"], with_logits(2))
    errors = row_errors(result.outputs[0].generation_logits, golden["case2.logits"][16:18])
    assert errors.max() < 1e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("widths", "page"), [(SMALL_K3, 256), (SMALL_K3, 1), (UNUSUAL, 5)])
def test_other_widths_and_pages(tmp_path, monkeypatch, device, widths, page):
    model = stock_model(monkeypatch, *widths)
    model.save_pretrained(tmp_path)
    cache = {"tokens_per_block": page, "enable_block_reuse": True}
    with record_tiers() as tiers:
        llm = make_llm(tmp_path, device, cache, dtype="float32", speculative_config={})
        results = [llm.generate(random_prompt(18), with_logits(3)) for _ in range(2)]
    assert results[1].cached_tokens == 17 // page * page
    for result in results:
        completion = result.outputs[0]
        expected = model(torch.tensor([result.prompt_token_ids + completion.token_ids[:-1]]))
        assert row_errors(completion.generation_logits, expected.logits[0, 17:]).max() < 1e-4
    if device == "cuda" and widths == SMALL_K3:
        assert [op for op, taken in tiers.items() if Tier.REFERENCE in taken] == []


def test_the_switch_for_transformers_takes_other_widths(monkeypatch):
    model, ids = stock_model(monkeypatch, *UNUSUAL), torch.tensor([random_prompt(6)])
    expected = model(ids).logits[0, -1:]
    hf.enable(model)
    with record_tiers() as tiers:
        got = model(ids[:, -1:], past_key_values=model(ids[:, :-1]).past_key_values).logits[0]
    assert "mla_decode" in tiers
    assert row_errors(got, expected).max() < 1e-4
