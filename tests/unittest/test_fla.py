"""The FLA-compatible entry points: against a token loop in FLA's layouts, and against FLA."""

import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.numerics import relative_error
from tests.prefill_cases import FLAGS, TOLERANCE
from trtllm_kimi import fla
from trtllm_kimi.fla import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from trtllm_kimi.ops.runtime.tiers import record_tiers

RAW = dict.fromkeys(FLAGS, True)
both = pytest.mark.parametrize("function", [chunk_kda, fused_recurrent_kda])
# The batch's [B, T], and the options.
CALLS = {
    "dense, activated": ((2, 19), {}),
    "one token": ((3, 1), RAW | {"lower_bound": -5.0}),
    "one token, fresh": ((3, 1), {"initial_state": None}),
    "packed, softplus, V first": (
        (1, 90),
        RAW | {"cu_seqlens": [0, 70, 71, 90], "state_v_first": True},
    ),
    "packed, bounded, V first": (
        (1, 90),
        RAW | {"cu_seqlens": [0, 20, 90], "lower_bound": -5.0, "state_v_first": True},
    ),
    "bound without a gate": ((1, 19), {"lower_bound": -1e-3, "scale": 0.5}),
    "negative eigenvalues": ((1, 19), RAW | {"allow_neg_eigval": True, "initial_state": None}),
    "no A_log": ((1, 19), RAW | {"A_log": None, "dt_bias": None}),
}
GDN_CALLS = [
    "dense, activated",
    "one token, fresh",
    "packed, softplus, V first",
    "negative eigenvalues",
]


def make_call(shape, options, device="cpu", dtype=torch.float32, sizes=(16, 32), heads=(1, 2)):
    torch.manual_seed(0)
    (keys, values), (key_heads, heads) = sizes, heads
    q, k = (F.normalize(torch.randn(*shape, key_heads, keys), dim=-1) for _ in "qk")
    call = {"q": q, "k": k, "v": torch.randn(*shape, heads, values)}
    g, beta = torch.randn(*shape, heads, keys), torch.randn(*shape, heads)
    if options.get("use_gate_in_kernel"):
        call |= {"q": 3 * q, "k": 2 * k, "g": g, "beta": beta}
    else:
        call |= {"g": F.logsigmoid(g + 3), "beta": beta.sigmoid()}
    call = {name: x.to(dtype) for name, x in call.items()}
    rows = len(options["cu_seqlens"]) - 1 if "cu_seqlens" in options else shape[0]
    state = (values, keys) if options.get("state_v_first") else (keys, values)
    call["initial_state"] = torch.randn(rows, heads, *state)
    if options.get("use_gate_in_kernel"):
        call |= {"A_log": 0.3 * torch.randn(heads), "dt_bias": torch.randn(heads * keys) - 4}
    call |= options | {"output_final_state": True}
    if "cu_seqlens" in call:
        call["cu_seqlens"] = torch.tensor(call["cu_seqlens"])
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in call.items()}


def per_head(call):
    """Return the call with one decay for each head: as the gated delta rule's, and as KDA's."""
    gdn = call | {"g": call["g"][..., 0].clone()}
    kda = call | {"g": call["g"][..., :1].expand_as(call["g"])}
    if "dt_bias" in call:
        bias = call["dt_bias"].view(call["g"].shape[2:])
        gdn["dt_bias"], kda["dt_bias"] = bias[:, 0].clone(), bias[:, :1].expand_as(bias).flatten()
    return gdn, kda


def token_loop(call):
    """Return the output and final states in float64, keeping states [K, V] as FLA does."""
    q, k, v, g, beta = (call[x].flatten(0, 1).double() for x in ("q", "k", "v", "g", "beta"))
    if call.get("use_gate_in_kernel"):
        q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
        beta = beta.sigmoid() * (2 if call.get("allow_neg_eigval") else 1)
        rate, bound = 1, call.get("lower_bound")
        if call["A_log"] is not None:
            rate, g = call["A_log"].exp()[:, None], g + call["dt_bias"].view(g.shape[1:])
        g = -rate * F.softplus(g) if bound is None else bound * torch.sigmoid(rate * g)
    bounds = call.get("cu_seqlens", range(0, len(v) + 1, call["v"].shape[1]))
    layout = (lambda x: x.mT) if call.get("state_v_first") else (lambda x: x)
    out, states = torch.empty_like(v), []
    for row, (start, stop) in enumerate(itertools.pairwise(bounds)):
        state = g.new_zeros(*g.shape[1:], v.shape[2])
        if call["initial_state"] is not None:
            state += layout(call["initial_state"][row])
        for t in range(start, stop):
            state = g[t].exp()[..., None] * state
            error = v[t][:, None] - k[t][:, None] @ state
            state = state + beta[t][:, None, None] * k[t][..., None] * error
            out[t] = (q[t][:, None] @ state)[:, 0] * call.get("scale", q.shape[2] ** -0.5)
        states.append(layout(state))
    return out.view(call["v"].shape), torch.stack(states)


@both
@pytest.mark.parametrize("name", CALLS)
def test_matches_the_token_loop(function, name):
    call = make_call(*CALLS[name])
    got = function(**call)
    # After the call, so that a changed initial state would show.
    for result, expected in zip(got, token_loop(call), strict=True):
        assert relative_error(result, expected) < 1e-5
        assert result.dtype == torch.float32 and result.is_contiguous()


@pytest.mark.parametrize("function", [chunk_gated_delta_rule, fused_recurrent_gated_delta_rule])
@pytest.mark.parametrize("name", GDN_CALLS)
def test_the_gated_delta_rule_matches_the_token_loop(function, name):
    gdn, kda = per_head(make_call(*CALLS[name]))
    for result, expected in zip(function(**gdn), token_loop(kda), strict=True):
        assert relative_error(result, expected) < 1e-5


def test_the_recurrent_gated_delta_rule_with_gk_or_with_neither_gate_nor_beta():
    call = make_call((2, 5), {})
    g, beta = call.pop("g"), call.pop("beta")
    for given, meant in (
        ({"gk": g, "beta": beta}, {"g": g, "beta": beta}),
        ({}, {"g": 0 * g, "beta": beta**0}),
    ):
        out, _ = fused_recurrent_gated_delta_rule(**call, **given)
        assert relative_error(out, token_loop(call | meant)[0]) < 1e-5


@both
def test_k3s_padded_a_log(function):
    call = make_call((1, 5), RAW | {"lower_bound": -5.0})
    out, _ = function(**call | {"A_log": F.pad(call["A_log"], (0, 126))})
    assert relative_error(out, token_loop(call)[0]) < 1e-5


@both
def test_any_strides_and_no_final_state_by_default(function):
    call = make_call((2, 5), {})
    expected, _ = function(**call)
    head_first = {x: call[x].transpose(1, 2).contiguous().transpose(1, 2) for x in "qkvg"}
    out, state = function(*head_first.values(), call["beta"], initial_state=call["initial_state"])
    assert torch.equal(out, expected) and state is None


@pytest.mark.parametrize(("function", "like"), [(chunk_kda, "q"), (fused_recurrent_kda, "v")])
@pytest.mark.parametrize("narrow", ["qk", "v"])
def test_mixed_dtypes_give_the_dtype_that_fla_does(function, like, narrow):
    call = make_call((2, 5), {})
    call |= {name: call[name].bfloat16() for name in narrow}
    (out, state), (expected_out, expected_state) = function(**call), token_loop(call)
    assert out.dtype == call[like].dtype
    assert relative_error(out, expected_out) < (2**-8 if like in narrow else 1e-5)
    assert relative_error(state, expected_state) < 1e-5


@both
def test_older_name_for_the_state_layout(function):
    call = make_call((1, 5), {"state_v_first": True})
    _, expected = function(**call)
    call["transpose_state_layout"] = call.pop("state_v_first")
    assert torch.equal(function(**call)[1], expected)


@pytest.mark.parametrize(("function", "name"), [(chunk_kda, "A_log"), (fused_recurrent_kda, "q")])
def test_gradients_are_refused_by_name(function, name):
    call = make_call((1, 5), RAW)
    call[name].requires_grad_()
    with pytest.raises(NotImplementedError, match=f"gradients are needed for {name}"):
        function(**call)
    with torch.no_grad():
        assert not function(**call)[0].requires_grad


def test_parameters_that_the_gate_does_not_use_need_no_gradients():
    gdn, kda = per_head(make_call((1, 5), {}))
    unused = {name: torch.nn.Parameter(torch.ones(2)) for name in ("A_log", "dt_bias")}
    for function, call in ((chunk_gated_delta_rule, gdn), (chunk_kda, kda)):
        assert relative_error(function(**call, **unused)[0], token_loop(kda)[0]) < 1e-5


def test_the_recurrent_functions_take_parameters_outside_no_grad():
    gdn, kda = per_head(make_call((2, 1), RAW))
    for function, call in ((fused_recurrent_gated_delta_rule, gdn), (fused_recurrent_kda, kda)):
        parameters = {name: torch.nn.Parameter(call[name]) for name in ("A_log", "dt_bias")}
        out, _ = function(**call | parameters)
        assert not out.requires_grad and relative_error(out, token_loop(kda)[0]) < 1e-5


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (chunk_kda, {"return_intermediate_states": True}, "support: return_intermediate_states"),
        (chunk_kda, {"cp_context": object()}, "support: cp_context"),
        (chunk_kda, {"head_first": True}, "support: head_first"),
        (chunk_kda, {"chunk_size": 48}, "chunk_size must be"),
        (chunk_kda, RAW | {"safe_gate": True}, "safe_gate needs a lower_bound"),
        (chunk_kda, {"allow_neg_eigval": True}, "needs use_beta_sigmoid_in_kernel"),
        (chunk_kda, {"cu_seqlens": torch.tensor([0, 10])}, "needs a batch of 1"),
        (chunk_kda, {"initial_state": torch.zeros(2, 2, 32, 16)}, "initial_state must have shape"),
        (chunk_kda, {"beta": torch.zeros(5, 2, 2)}, "beta must have shape"),
        (
            chunk_kda,
            {"use_graph": True, "max_num_seqs": 3, "cu_seqlens": torch.tensor([0, 10])},
            "max_num_seqs is 3",
        ),
        (chunk_gated_delta_rule, {}, r"g must have shape \[2, 5, 2\]"),
        (chunk_gated_delta_rule, {"use_gate_in_kernel": True, "A_log": None}, "needs g and A_log"),
        (chunk_gated_delta_rule, {"lower_bound": -5.0}, "support: lower_bound"),
        (fused_recurrent_gated_delta_rule, {"gv": torch.zeros(2, 5, 2, 32)}, "support: gv"),
        (fused_recurrent_gated_delta_rule, {"gk": torch.zeros(2, 5, 2, 16)}, "g_with_gk"),
        (fused_recurrent_kda, {"ssm_state_indices": [0]}, "support: ssm_state_indices"),
        (fused_recurrent_kda, {"beta": torch.zeros(2, 5, 2, 32)}, "beta per value channel"),
    ],
)
def test_refusals_name_the_option(function, options, message):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        function(**make_call((2, 5), {}) | options)


def flas(function):
    module = "kda" if function.endswith("kda") else "gated_delta_rule"
    return getattr(pytest.importorskip(f"fla.ops.{module}"), function)


@pytest.mark.parametrize("function", [name for name in fla.__all__ if name != "register"])
def test_signatures_start_with_flas(function):
    theirs = flas(function)

    def positional(f):
        parameters = inspect.signature(f).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert len(positional(theirs)) >= 17
    assert positional(getattr(fla, function))[: len(positional(theirs))] == positional(theirs)


def run_first_config(autotuner, *args, **kwargs):
    """Stand in for FLA's autotuning, which takes over a minute for each form of call."""
    return autotuner.fn.run(*args, **kwargs, **autotuner.configs[0].all_kwargs())


def k3_sized_call(function, name, device):
    call = make_call(*CALLS[name], device, torch.bfloat16, sizes=(128, 128), heads=(12, 12))
    if function == "chunk_kda" and call.get("lower_bound") == -5:
        call["safe_gate"] = True
    return call if function.endswith("kda") else per_head(call)[0]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "name"),
    [
        *(("chunk_kda", name) for name in CALLS if name.startswith(("dense", "packed", "neg"))),
        *(("fused_recurrent_kda", name) for name in CALLS if name != "no A_log"),
        *(("chunk_gated_delta_rule", name) for name in GDN_CALLS if "one token" not in name),
        *(("fused_recurrent_gated_delta_rule", name) for name in GDN_CALLS),
    ],
)
def test_matches_fla(function, name, monkeypatch):
    monkeypatch.setenv("FLA_FLASH_KDA", "0")
    monkeypatch.setenv("FLA_TRTLLM_KIMI", "0")
    theirs = flas(function)
    monkeypatch.setattr("triton.runtime.autotuner.Autotuner.run", run_first_config)
    call = k3_sized_call(function, name, "cuda")
    for got, expected in zip(getattr(fla, function)(**call), theirs(**call), strict=True):
        assert got.dtype == expected.dtype
        # Each side has its own rounding error.
        assert relative_error(got, expected) < 2**0.5 * TOLERANCE[torch.bfloat16]


@pytest.fixture
def registered(monkeypatch):
    """Our backend in copies of FLA's registries, which the test may add to."""
    backends = pytest.importorskip("fla.backends")
    for function in ("chunk_kda", "chunk_gated_delta_rule"):
        registry = backends._function_registries[inspect.unwrap(flas(function))]
        monkeypatch.setattr(registry, "_backends", dict(registry._backends))
    fla.register()
    fla.register()
    return backends


@pytest.mark.parametrize("function", ["chunk_kda", "chunk_gated_delta_rule"])
def test_flas_registry_gives_us_what_we_take_and_its_next_backend_the_rest(
    registered, function, monkeypatch, caplog
):
    theirs = flas(function)
    registered.register(theirs, priority=3)(lambda *args, **kwargs: "passed on")
    gdn, kda = per_head(make_call((2, 5), RAW))
    call = kda if function == "chunk_kda" else gdn
    for _ in range(2):
        assert relative_error(theirs(**call)[0], token_loop(kda)[0]) < 1e-5
        assert theirs(**call | {"v": call["v"].clone().requires_grad_()}) == "passed on"
    assert caplog.text.count("gradients are needed for v") == 1
    assert theirs(**call, return_intermediate_states=True) == "passed on"
    assert theirs(**call, a_newer_option=1) == "passed on"
    monkeypatch.setenv("FLA_TRTLLM_KIMI", "0")
    assert theirs(**call) == "passed on"


@pytest.mark.gpu
@pytest.mark.parametrize("function", ["chunk_kda", "chunk_gated_delta_rule"])
def test_training_goes_on_working_once_we_are_registered(registered, function, monkeypatch):
    monkeypatch.setattr("triton.runtime.autotuner.Autotuner.run", run_first_config)
    call = k3_sized_call(function, "dense, activated", "cuda")
    call["v"].requires_grad_()
    with record_tiers() as tiers:
        out, _ = flas(function)(**call)
        assert not tiers and out.grad_fn is not None
        with torch.no_grad():
            ours, _ = flas(function)(**call)
    assert list(tiers) == ["kda_prefill"]
    assert relative_error(ours, out) < 2**0.5 * TOLERANCE[torch.bfloat16]
