"""`LLM.generate`: limits, stops, sampling, text and bad input."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.serving import (
    DEVICES,
    assert_matches_solo_runs,
    assert_nothing_leaked,
    make_llm,
    output_ids,
    random_prompt,
    with_logits,
)
from trtllm_kimi import LLM, KvCacheConfig, NGramDecodingConfig, SamplingParams
from trtllm_kimi.executor.cross_check import solo_errors
from trtllm_kimi.model.config import read_config
from trtllm_kimi.model.random_checkpoint import SMALL, write_random_checkpoint


@pytest.fixture(scope="module")
def llm(model_dir):
    return make_llm(model_dir, max_seq_len=64, cache={"max_tokens": 48})


def test_import_loads_neither_torch_nor_the_executor():
    code = "import sys, trtllm_kimi; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_prompts_may_be_lists_arrays_or_tensors(llm):
    params = SamplingParams(max_tokens=2)
    expected = llm.generate([5, 6, 7], params).outputs[0].token_ids
    prompts = [(5, 6, 7), range(5, 8), np.array([5, 6, 7]), torch.tensor([5, 6, 7])]
    assert output_ids(llm.generate(prompts, params)) == [expected] * 4
    assert llm.generate([]) == []


def test_a_stop_id_ends_the_request_and_is_left_out(llm):
    full = llm.generate([1, 2, 3], with_logits(6)).outputs[0]
    assert (len(full.token_ids), full.finish_reason) == (6, "length")
    for stop in (full.token_ids[0], full.token_ids[3]):
        cut = llm.generate([1, 2, 3], with_logits(6, stop_token_ids=[stop])).outputs[0]
        count = full.token_ids.index(stop)
        assert cut.token_ids == full.token_ids[:count]
        assert (cut.finish_reason, cut.stop_reason) == ("stop", stop)
        assert torch.equal(cut.generation_logits, full.generation_logits[:count])


def test_the_end_id_comes_from_the_config(llm, model_copy):
    first, second = llm.generate([1, 2, 3], with_logits(2)).outputs[0].token_ids
    config = json.loads((model_copy / "config.json").read_text())
    config["text_config"]["eos_token_id"] = second
    (model_copy / "config.json").write_text(json.dumps(config))
    params = [SamplingParams(max_tokens=2, ignore_eos=ignore) for ignore in (False, True)]
    results = make_llm(model_copy).generate([[1, 2, 3]] * 2, params)
    assert output_ids(results) == [[first], [first, second]]


def test_generation_config_adds_end_ids(llm, model_copy):
    first, second = llm.generate([1, 2, 3], with_logits(2)).outputs[0].token_ids
    (model_copy / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, second]}))
    assert read_config(model_copy).eos_token_id == (257, 0, second)
    completion = make_llm(model_copy).generate([1, 2, 3]).outputs[0]
    assert (completion.token_ids, completion.stop_reason) == ([first], second)


def test_output_stops_at_max_seq_len(model_dir):
    result = make_llm(model_dir, max_seq_len=16).generate(random_prompt(13), with_logits(100))
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (3, "length")


def test_a_seed_fixes_the_sample_whatever_the_batch(llm):
    params = [with_logits(5, temperature=1, top_p=0.9, seed=seed) for seed in (1, 2, 1)]
    first, other, again = output_ids(llm.generate([[1, 2, 3]] * 3, params))
    assert first == again == llm.generate([1, 2, 3], params[0]).outputs[0].token_ids
    assert first != other


@pytest.mark.parametrize("device", DEVICES)
def test_requests_wait_for_pages_and_none_is_lost(model_dir, device):
    llm = make_llm(model_dir, device, max_num_tokens=24, cache={"max_tokens": 64})
    prompts = [random_prompt(length, length) for length in (30, 1, 40, 14, 3)]
    results = llm.generate(prompts, with_logits(4, temperature=1, seed=0))
    assert llm.stats.cache_waits > 0
    assert [result.prompt_token_ids for result in results] == prompts
    assert_nothing_leaked(llm._engine)
    assert_matches_solo_runs(llm, results)


@pytest.mark.gpu
def test_float32_on_the_gpu_matches_the_cpu(llm, model_dir):
    prompt, params = random_prompt(20), with_logits(4)
    on_gpu = make_llm(model_dir, "cuda", dtype="float32").generate(prompt, params)
    assert solo_errors(llm, on_gpu).max() < 1e-4


@pytest.mark.parametrize("kind", ["kda_layers", "full_attn_layers"])
def test_a_model_may_have_one_kind_of_layer(model_dir, tmp_path, kind):
    layers = {"kda_layers": [], "full_attn_layers": []} | {kind: [1]}
    section = read_config(model_dir).linear_attn_config.model_dump() | layers
    write_random_checkpoint(tmp_path, **SMALL, num_hidden_layers=1, linear_attn_config=section)
    llm = make_llm(tmp_path, cache={"enable_block_reuse": True}, speculative_config={})
    results = [llm.generate(random_prompt(18), with_logits(3)) for _ in range(2)]
    assert results[1].cached_tokens == 16
    assert_matches_solo_runs(llm, results)


def test_text_goes_through_the_folders_tokenizer(llm):
    pytest.importorskip("transformers")
    result = llm.generate("héllo", SamplingParams(max_tokens=3))
    assert (result.prompt, result.prompt_token_ids) == ("héllo", list("héllo".encode()))
    assert result.outputs[0].text == llm.tokenizer.decode(result.outputs[0].token_ids)
    assert llm.tokenizer.decode(result.prompt_token_ids) == "héllo"


def test_the_folders_code_runs_only_when_trusted(model_copy, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    marker = tmp_path / "ran"
    (model_copy / "custom.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n"
        f"open({str(marker)!r}, 'w').close()\n"
        "class Custom(PreTrainedTokenizerFast): pass\n"
    )
    config = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (model_copy / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="trust_remote_code"):
        make_llm(model_copy).generate("hi")
    assert not marker.exists()
    assert make_llm(model_copy, trust_remote_code=True).tokenizer.encode("hi") == [104, 105]
    assert marker.exists()


@pytest.mark.parametrize(
    ("prompt", "fields", "message"),
    [
        ([], {}, "it is empty"),
        ([1, 258], {}, "token id 258 is outside the vocabulary of 258"),
        ([-1], {}, "token id -1 is outside"),
        ([2**70], {}, "is outside the vocabulary"),
        ([1, 2.0], {}, "must be integers, got a float"),
        ([True], {}, "must be integers, got a bool"),
        (None, {}, "must be text or a list of token ids"),
        ([1] * 64, {}, r"64 tokens leave no room .* max_seq_len \(64\)"),
        ([1] * 40, {"max_tokens": 10}, "need 4 pages of 16 tokens, but the cache has 3"),
        (range(10**12), {}, "1000000000000 tokens leave no room"),
        ([1], {"stop_token_ids": [300]}, "stop id 300 is outside"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_runs(llm, monkeypatch, prompt, fields, message):
    monkeypatch.setattr(llm._engine, "run", lambda *_: pytest.fail("a request ran"))
    with pytest.raises(ValueError, match=f"prompt 1: .*{message}"):
        llm.generate([[1, 2], prompt], [SamplingParams(), SamplingParams(**fields)])


def test_an_empty_array_is_an_empty_prompt(llm):
    for empty in (np.array([], dtype=int), torch.tensor([]), range(0)):
        with pytest.raises(ValueError, match="prompt 0: it is empty"):
            llm.generate(empty)


def test_text_that_is_not_unicode_is_refused(llm):
    pytest.importorskip("transformers")
    with pytest.raises(ValueError, match=r"prompt 1: .* not valid Unicode text at character 1"):
        llm.generate(["fine", b"h\xe9".decode(errors="surrogateescape")])


def test_a_changed_copy_of_the_settings_is_checked_too(llm, model_dir):
    with pytest.raises(ValueError, match="temperature"):
        llm.generate([1], SamplingParams().model_copy(update={"temperature": -1}))
    with pytest.raises(ValueError, match=r"kv_cache_config\.max_tokens"):
        LLM(model_dir, kv_cache_config=KvCacheConfig().model_copy(update={"max_tokens": -1}))


def test_limits_may_be_huge_or_numpys(llm):
    plain = with_logits(2, temperature=1, seed=3)
    extreme = with_logits(np.int64(2), temperature=np.float32(1), seed=3, top_k=10**400)
    first, second = output_ids(llm.generate([[1, 2]] * 2, [plain, extreme]))
    assert first == second


def test_the_callers_autocast_changes_nothing(llm):
    expected = llm.generate([1, 2], with_logits(2)).outputs[0].generation_logits
    with torch.autocast("cpu"):
        got = llm.generate([1, 2], with_logits(2)).outputs[0].generation_logits
    assert torch.equal(got, expected)


@pytest.mark.parametrize("device", DEVICES)
def test_logits_that_are_not_finite_choose_no_token(model_dir, device):
    llm = make_llm(model_dir, device)
    head = llm._engine.runner.model.lm_head
    expected = output_ids(llm.generate([[1, 2, 3]], with_logits(1)))
    for value, temperature in itertools.product((torch.nan, torch.inf), (0, 1)):

        def spoil(module, inputs, logits, value=value):
            logits[1, 200] = value

        with head.register_forward_hook(spoil), pytest.raises(FloatingPointError, match="3 prompt"):
            llm.generate([[4], [1, 2, 3]], with_logits(1, temperature=temperature))
        assert_nothing_leaked(llm._engine)
    assert output_ids(llm.generate([[1, 2, 3]], with_logits(1))) == expected


def test_sampling_params_must_match_the_prompts(llm):
    with pytest.raises(ValueError, match="got 1 sampling_params for 2 prompts"):
        llm.generate([[1], [2]], [SamplingParams()])
    with pytest.raises(TypeError, match="must be SamplingParams, got dict"):
        llm.generate([[1]], {"max_tokens": 1})


@pytest.mark.parametrize(
    ("owner", "fields", "message"),
    [
        (SamplingParams, {"max_tokens": 0}, "max_tokens"),
        (SamplingParams, {"temperature": -1}, "temperature"),
        (SamplingParams, {"temperature": float("nan")}, "finite"),
        (SamplingParams, {"max_tokens": True}, "does not take a truth value"),
        (SamplingParams, {"temperature": np.True_}, "does not take a truth value"),
        (SamplingParams, {"stop_token_ids": [1, False]}, "does not take a truth value"),
        (KvCacheConfig, {"max_tokens": 10**400}, "less than or equal to 1073741824"),
        (KvCacheConfig, {"max_snapshot_bytes": 10**400}, "max_snapshot_bytes"),
        (SamplingParams, {"top_p": 0}, "top_p"),
        (SamplingParams, {"max_new_tokens": 3}, "max_new_tokens"),
        (KvCacheConfig, {"dtype": "int8"}, "'auto' or 'fp8'"),
        (KvCacheConfig, {"tokens_per_block": 0}, "tokens_per_block"),
        (KvCacheConfig, {"mamba_state_cache_interval": 100}, "multiple of tokens_per_block"),
        (NGramDecodingConfig, {"max_draft_len": 8}, "max_draft_len"),
    ],
)
def test_senseless_fields_are_refused(owner, fields, message):
    with pytest.raises(ValueError, match=message):
        owner(**fields)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "tpu"}, "must be 'cpu', 'cuda' or 'cuda:N'"),
        ({"device": "cuda:99"}, "cuda:99 was asked for"),
        ({"dtype": torch.float16}, "'bfloat16' or 'float32'"),
        ({"max_batch_size": 0}, "max_batch_size"),
        ({"max_seq_len": 2**31}, "less than or equal to 1073741824"),
        ({"max_num_tokens": 10**400}, "less than or equal to 1073741824"),
        (
            {"max_seq_len": 2**30, "max_batch_size": 2**20, "max_num_tokens": 2**20},
            r"page table 70,368\.74 GB.* available",
        ),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size=2 is not supported; only 1 is"),
        ({"max_num_tokens": 3, "speculative_config": {}}, "must exceed max_draft_len"),
        (
            {"device": "cpu", "kv_cache_config": {"max_tokens": 2**30}},
            r"latent pages 2,473\.90 GB\), but cpu has",
        ),
        (
            {"kv_cache_config": {"enable_block_reuse": True, "max_snapshot_bytes": 1000}},
            "max_snapshot_bytes is 1000, but one snapshot takes",
        ),
    ],
)
def test_senseless_settings_are_refused(model_dir, settings, message):
    with pytest.raises(ValueError, match=message):
        LLM(model_dir, **settings)


def test_a_closed_llm_says_so(model_dir):
    with make_llm(model_dir) as llm:
        pass
    with pytest.raises(RuntimeError, match="shut down"):
        llm.generate([1])
