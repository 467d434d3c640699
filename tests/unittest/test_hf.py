"""The transformers switch, against the stock model and the golden logits."""

import contextlib
import copy
import inspect
import types

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.numerics import relative_error
from trtllm_kimi import hf
from trtllm_kimi.ops.runtime.tiers import Tier, record_tiers

transformers = pytest.importorskip("transformers")
stock = pytest.importorskip("transformers.models.kimi_linear.modeling_kimi_linear")

OPS = {"kda_prefill", "kda_decode", "mla_decode"}
PROMPTS = torch.arange(2 * 9).view(2, 9) * 7 % 64


@pytest.fixture(autouse=True)
def plain_pytorch_stock(monkeypatch):
    """Where FLA is installed the stock model calls it, even with tensors on the CPU."""
    for name in (
        "chunk_kimi_delta_attention",
        "recurrent_kimi_delta_attention",
        "causal_conv1d_fn",
        "causal_conv1d_update",
    ):
        monkeypatch.setattr(stock, name, inspect.unwrap(getattr(stock, name)))


def small_model(**overrides):
    config = stock.KimiLinearConfig(
        vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"], mlp_layer_types=["dense", "dense"],
        num_attention_heads=2, num_key_value_heads=2, linear_num_heads=1, initializer_range=0.2,
        pad_token_id=0, bos_token_id=None, eos_token_id=None, **overrides,
    )  # fmt: skip
    torch.manual_seed(0)
    return stock.KimiLinearForCausalLM(config).eval()


def remote_model(model_type):
    model = torch.nn.Linear(2, 2)
    model.config = types.SimpleNamespace(model_type=model_type)
    return model


@torch.no_grad()
def stepwise_logits(model, ids, cuts, before_step=lambda step: None):
    cache, logits = None, []
    for step, part in enumerate(ids.tensor_split(cuts, dim=1)):
        before_step(step)
        output = model(part, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        logits.append(output.logits)
    counted = getattr(cache.layers[0], "cumulative_length_linear", ids.shape[1])
    assert counted == cache.get_seq_length() == ids.shape[1]
    return torch.cat(logits, dim=1)


@pytest.mark.parametrize(
    ("device", "dtype", "row_limit", "case_limit"),
    [
        ("cpu", torch.float32, 1e-4, 1e-4),
        pytest.param("cuda", torch.float32, 1e-4, 1e-4, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, 0.05, 0.03, marks=pytest.mark.gpu),
    ],
)
@sdpa_kernel(SDPBackend.MATH)  # cuDNN's attention would compile anew for each length.
def test_golden_logits(shared_dir, device, dtype, row_limit, case_limit):
    folder = shared_dir / "golden" / "kimi-linear-tiny"
    model = stock.KimiLinearForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    golden = load_file(folder / "expected.safetensors")
    for case in (0, 4) if device == "cpu" else range(6):
        prompt, greedy = golden[f"case{case}.input_ids"], golden[f"case{case}.greedy_ids"]
        ids = torch.cat([prompt, greedy[:-1]])[None].to(device)
        cuts = list(range(len(prompt), ids.shape[1]))
        hf.enable(model)
        with record_tiers() as taken:
            logits = stepwise_logits(model, ids, cuts)[0].cpu()
        hf.disable(model)
        assert all((Tier.REFERENCE in taken[op]) == (device == "cpu") for op in OPS)
        assert logits[len(prompt) - 1 :].argmax(-1).tolist() == greedy.tolist()
        stock_logits = stepwise_logits(model, ids, [])[0].cpu()
        for name, expected in (("golden", golden[f"case{case}.logits"]), ("stock", stock_logits)):
            error = relative_error(logits, expected)
            print(f"{dtype} case {case}: {error:.2e} from the {name} logits")
            assert error < case_limit
            assert max(map(relative_error, logits, expected)) < row_limit


@pytest.mark.parametrize("q_lora_rank", [None, 16])
@pytest.mark.parametrize("on", [(0, 1, 2, 3), (0, 2), (1, 3)], ids=str)
def test_a_cache_carries_over_between_our_steps_and_stock_ones(on, q_lora_rank):
    model = small_model(q_lora_rank=q_lora_rank)
    expected = stepwise_logits(model, PROMPTS, [])

    def switch(step):
        (hf.enable if step in on else hf.disable)(model)

    assert relative_error(stepwise_logits(model, PROMPTS, [2, 7, 8], switch), expected) < 1e-4


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2}, {"use_cache": False}, {"cache_implementation": "static"}],
    ids=str,
)
def test_generate_with_left_padding(options):
    model, mask = small_model(), torch.ones_like(PROMPTS)
    mask[0, :4] = 0
    options = options | {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(PROMPTS, attention_mask=mask, max_new_tokens=3, **options)
    hf.enable(model)
    with record_tiers() as taken:
        got = model.generate(PROMPTS, attention_mask=mask, max_new_tokens=3, **options)
    assert taken.keys() >= (OPS if options.get("use_cache", True) else {"kda_prefill"})
    assert torch.equal(got.sequences, expected.sequences)
    assert relative_error(torch.stack(got.logits), torch.stack(expected.logits)) < 1e-4


def test_disable_undoes_enable_for_that_model_alone():
    model = small_model()
    attributes = [set(vars(module)) for module in model.modules()]
    hf.enable(model)
    hf.enable(model)
    twin = copy.deepcopy(model)
    hf.disable(model)
    assert [set(vars(module)) for module in model.modules()] == attributes
    for each, ops in ((model, set()), (twin, OPS)):
        with record_tiers() as taken:
            stepwise_logits(each, PROMPTS, [8])
        assert taken.keys() & OPS == ops


def test_gradients_come_from_the_stock_layer_with_one_warning(caplog):
    model = small_model()
    hf.enable(model)
    for _ in range(2):
        model(PROMPTS, use_cache=False).logits.sum().backward()
    assert model.model.layers[0].self_attn.q_proj.weight.grad.any()
    assert caplog.text.count("gradients are needed") == 1


def hooked(layer, name):
    model = small_model()
    module = getattr(model.model.layers[layer].self_attn, name)
    module.register_forward_hook(lambda module, inputs, output: 2 * output)
    return model


class StoredNegated(torch.Tensor):
    """Like a quantized weight, it holds the true values only as `linear` sees it."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            return -function(args[0], args[1].as_subclass(torch.Tensor))
        return super().__torch_function__(function, types, args, kwargs)


def with_a_weight_subclass():
    model = small_model()
    up = model.model.layers[1].self_attn.kv_b_proj
    up.weight = torch.nn.Parameter(up.weight.data.as_subclass(StoredNegated))
    return model


STOCK_CALLS = {
    "not 'sdpa'": (lambda: small_model(attn_implementation="eager"), {"mla_decode"}),
    "dropout is on": (lambda: small_model(attention_dropout=0.5).train(), {"mla_decode"}),
    "torch.float64": (lambda: small_model().double(), {"mla_decode"}),
    "kv_b_proj is quantized": (with_a_weight_subclass, {"mla_decode"}),
    "kv_b_proj has a hook": (lambda: hooked(1, "kv_b_proj"), {"mla_decode"}),
    "forget_gate has a hook": (lambda: hooked(0, "forget_gate"), {"kda_prefill", "kda_decode"}),
    "o_norm has a hook": (lambda: hooked(0, "o_norm"), {"kda_prefill", "kda_decode"}),
}


@pytest.mark.parametrize("reason", STOCK_CALLS)
def test_what_our_kernels_would_ignore_runs_the_stock_layer(caplog, reason):
    make_model, left = STOCK_CALLS[reason]
    expected = stepwise_logits(make_model(), PROMPTS, [8])
    model = make_model()  # Seeds dropout again.
    hf.enable(model)
    with record_tiers() as taken:
        assert relative_error(stepwise_logits(model, PROMPTS, [8]), expected) < 1e-4
    assert taken.keys() & OPS == OPS - left
    assert caplog.text.count(reason) == 1


@pytest.mark.parametrize("first_step", [0, 1])
def test_a_float32_model_under_autocast(first_step):
    model = small_model()
    expected = stepwise_logits(model, PROMPTS, [])
    hf.enable(model)
    with record_tiers() as taken, contextlib.ExitStack() as contexts:

        def start_autocast(step):
            if step == first_step:
                contexts.enter_context(torch.autocast("cpu", torch.bfloat16))

        logits = stepwise_logits(model, PROMPTS, [7, 8], start_autocast)
    assert taken.keys() >= OPS
    assert relative_error(logits[:, 7:], expected[:, 7:]) < 0.03


def test_assisted_generation_rolls_back_through_the_stock_kda_layer():
    model, prompt = small_model(), torch.tensor([[1, 2, 3, 4, 1, 2, 3, 4, 1, 2]])
    options = {"max_new_tokens": 6, "prompt_lookup_num_tokens": 2}
    try:
        expected = model.generate(prompt, **options)
    except ValueError as error:
        pytest.skip(f"the stock model cannot: {error}")
    hf.enable(model)
    assert torch.equal(model.generate(prompt, **options), expected)


def test_a_layer_with_a_parameter_that_we_do_not_know_is_refused(monkeypatch):
    monkeypatch.setattr(stock.KimiLinearAttention, "forward", lambda self, hidden_states, past: 0)
    with pytest.raises(ValueError, match="past"):
        hf.enable(small_model())


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), "only Kimi Linear is supported.* is None$"),
        (lambda: remote_model("qwen3_next"), "only Kimi Linear .* is 'qwen3_next'$"),
        (lambda: remote_model("kimi_linear"), "without trust_remote_code"),
        (lambda: small_model().to("meta"), "offloaded"),
        (lambda: small_model(hidden_act="gelu"), "SiLU"),
    ],
)
def test_other_models_are_refused_untouched(make_model, message):
    model = make_model()
    with pytest.raises(ValueError, match=message):
        hf.enable(model)
    assert not any("forward" in vars(module) for module in model.modules())


@torch.no_grad()
def test_a_decode_step_on_a_static_cache_compiles_as_one_graph():
    """On a GPU, `generate` compiles that step by itself."""
    model = small_model()
    expected = stepwise_logits(model, PROMPTS, [])[:, -2:]
    hf.enable(model)
    cache = transformers.StaticCache(config=model.config, max_cache_len=16)
    model(PROMPTS[:, :-2], past_key_values=cache)
    step = torch.compile(model, backend="aot_eager", fullgraph=True)
    logits = [step(token, past_key_values=cache).logits for token in PROMPTS[:, -2:].split(1, 1)]
    assert relative_error(torch.cat(logits, dim=1), expected) < 1e-4
