"""What scripts written for TensorRT-LLM's LLM API pass and read."""

import numpy as np
import pytest
import torch

from tests.serving import DEVICES, make_llm, output_ids, random_prompt, with_logits
from trtllm_kimi import LLM, CudaGraphConfig, KvCacheConfig, SamplingParams
from trtllm_kimi.executor.graphs import graph_shapes
from trtllm_kimi.executor.settings import LlmArgs
from trtllm_kimi.executor.stop_strings import StopStrings

PROMPT = [1, 2, 3]


@pytest.fixture(scope="module", params=[None, {}], ids=["plain", "speculating"])
def llm(model_dir, request):
    cache = {"enable_block_reuse": True}
    return make_llm(model_dir, cache=cache, max_num_tokens=12, speculative_config=request.param)


@pytest.fixture(scope="module")
def greedy(llm):
    """Six tokens, each of them printable ASCII."""
    return llm.generate(PROMPT, with_logits(6)).outputs[0]


def test_a_script_runs_as_it_is(model_dir, capsys):
    llm = LLM(
        model=model_dir,
        device="cpu",
        backend="pytorch",
        tensor_parallel_size=1,
        moe_expert_parallel_size=-1,
        env_overrides=None,
        enable_chunked_prefill=True,
        max_seq_len=64,
        max_batch_size=None,
        kv_cache_config=KvCacheConfig(mamba_ssm_cache_dtype="auto", enable_partial_reuse=False),
        cuda_graph_config=CudaGraphConfig(max_batch_size=8, enable_padding=True),
    )
    plain = llm.generate(PROMPT, SamplingParams(max_tokens=2))
    params = SamplingParams(max_tokens=2, n=1, top_k=0, repetition_penalty=1.0, pad_id=0, bad=[])
    prompt = {"prompt_token_ids": PROMPT}
    results = [llm.generate(prompt, params, lora_request=None)]
    assert capsys.readouterr().err == ""
    results += llm.generate([prompt, PROMPT], sampling_params=params, use_tqdm=True)
    assert "2/2" in capsys.readouterr().err
    assert results == [plain] * 3
    assert [(r.request_id, r.finished, r.outputs[0].index) for r in results] == [
        (count, True, 0) for count in (1, 2, 3)
    ]
    assert plain.outputs[0].length == 2


def test_graphs_end_at_their_own_max_batch_size():
    args = LlmArgs(device="cpu", cuda_graph_config=CudaGraphConfig(max_batch_size=12))
    shapes = graph_shapes(args.model_copy(update={"device": torch.device("cuda")}))
    assert [size for size, _ in shapes] == [1, 2, 4, 8, 12]


@pytest.mark.parametrize(
    ("owner", "fields", "message"),
    [
        (SamplingParams, {"n": 2}, "n=2 is not supported; only 1 is"),
        (SamplingParams, {"embedding_bias": torch.ones(3)}, "not supported; leave it unset"),
        (SamplingParams, {"temprature": 1}, "unknown option temprature; did you mean temperature"),
        (SamplingParams, {"stop": ""}, "at least 1 character"),
        (KvCacheConfig, {"host_cache_size": 1}, "host_cache_size=1 is not supported"),
        (LlmArgs, {"enable_chunked_prefill": False}, "not supported; only True is"),
        (LlmArgs, {"enable_energy_metrics": True}, "not supported; only False is"),
        (SamplingParams, {"bad_token_ids": [1]}, "not supported; leave it unset"),
        (LlmArgs, {"tensor_paralel_size": 1}, "did you mean tensor_parallel_size"),
    ],
)
def test_other_options_are_told_from_typos(owner, fields, message):
    with pytest.raises(ValueError, match=message):
        owner(**fields)


def test_other_calls_are_refused(llm):
    for prompt, options, message in (
        (PROMPT, {"lora_request": object()}, "lora_request=.* is not supported"),
        ({"prompt_token_ids": PROMPT, "multi_modal_data": {}}, {}, "prompt 0: .* not supported"),
        ({}, {}, "just one of prompt, prompt_token_ids, messages"),
        ({"prompt_token_ids": "1 2"}, {}, "must be a list"),
        (PROMPT, {"sampling_params": SamplingParams(end_id=258)}, "end id 258 is outside"),
    ):
        with pytest.raises(ValueError, match=message):
            llm.generate(prompt, **options)
    with pytest.raises(NotImplementedError, match="streaming are not supported"):
        llm.generate_async(PROMPT, streaming=True)


def test_end_id_ends_the_request_but_not_before_min_tokens(llm, greedy):
    end = greedy.token_ids[2]
    first = greedy.token_ids.index(end)
    params = [
        SamplingParams(max_tokens=first + 1, end_id=end, return_generation_logits=True, **fields)
        for fields in ({}, {"min_tokens": first}, {"ignore_eos": True}, {"min_tokens": first + 1})
    ]
    results = llm.generate([PROMPT] * 4, params)
    before, runner_up = greedy.token_ids[:first], greedy.generation_logits[first].topk(2).indices[1]
    assert output_ids(results) == [before, before, [*before, end], [*before, runner_up]]
    logits = results[3].outputs[0].generation_logits
    torch.testing.assert_close(logits, greedy.generation_logits[: first + 1], atol=1e-4, rtol=0)


def test_min_tokens_may_not_ban_the_whole_vocabulary(llm):
    all_but_the_end = range(257)
    with pytest.raises(ValueError, match=r"prompt 0: min_tokens \(1\) leaves no token to choose"):
        llm.generate(PROMPT, SamplingParams(min_tokens=1, stop_token_ids=all_but_the_end))
    params = [
        SamplingParams(stop_token_ids=all_but_the_end),
        with_logits(1, min_tokens=1, stop_token_ids=all_but_the_end),
    ]
    assert output_ids(llm.generate([PROMPT] * 2, params)) == [[], [257]]


def test_a_stop_string_ends_the_request_and_is_left_out(llm, greedy):
    pytest.importorskip("transformers")
    text = bytes(greedy.token_ids).decode()
    stop = text[2:4]
    at = text.index(stop)
    params = with_logits(6, stop=["never", stop], logprobs=0)
    cut = llm.generate(PROMPT, params).outputs[0]
    assert (cut.text, cut.token_ids) == (text[:at], greedy.token_ids[:at])
    assert (cut.finish_reason, cut.stop_reason) == ("stop", stop)
    assert len(cut.generation_logits) == len(cut.logprobs) == at
    late = llm.generate(PROMPT, with_logits(6, stop=stop, min_tokens=5)).outputs[0]
    assert (late.text, late.finish_reason) == (text, "length")


class Pieces:
    """A tokenizer whose ids are places in a list of byte strings."""

    def __init__(self, pieces):
        self.pieces = pieces

    def decode(self, ids, skip_special_tokens):
        return b"".join(self.pieces[i] for i in ids).decode(errors="replace").removeprefix(" ")


@pytest.mark.parametrize(
    ("pieces", "stops", "match"),
    [
        ([b"ab", b"c\n", b"\nd"], ["\n\n"], ("\n\n", "abc", 2)),
        ([b"a", b"xyz"], ["z", "y"], ("y", "ax", 2)),
        ([b"a", b"\xc3", b"\xa9"], ["é"], ("é", "a", 1)),
        ([b"\xc3", b"\xa9", b"", b" b"], [" b"], (" b", "é", 2)),
        ([b"a", b"b.\xc3"], ["."], (".", "ab", 2)),
    ],
    ids=["across tokens", "the earliest", "a split character", "a space", "an open character"],
)
def test_stop_strings_need_not_fall_on_tokens(pieces, stops, match):
    finder = StopStrings(stops, Pieces(pieces))
    found = [finder.find(np.arange(count + 1)) for count in range(len(pieces))]
    assert found == [None] * (len(pieces) - 1) + [match]


def test_a_special_token_may_be_a_stop_string(llm):
    pytest.importorskip("transformers")
    assert StopStrings(["[BOS]", "a"], llm.tokenizer).special_ids() == {256: "[BOS]"}


def test_text_and_chats_in_dictionaries(llm):
    pytest.importorskip("transformers")
    prompts = [{"prompt": "Hi"}, {"messages": [{"role": "user", "content": "Hi"}]}]
    text, chat = llm.generate(prompts, SamplingParams(max_tokens=1))
    assert (text.prompt, text.prompt_token_ids) == ("Hi", list(b"Hi"))
    assert chat.prompt_token_ids == [*b"user: Hi", 257, *b"assistant: "]
    assert chat.outputs[0].text == bytes(chat.outputs[0].token_ids).decode()
    with pytest.raises(ValueError, match="its user message is not valid Unicode"):
        llm.generate({"messages": [*prompts[1]["messages"], {"role": "user", "content": "\ud83d"}]})


@pytest.mark.parametrize("name", ["logprobs", "prompt_logprobs"])
def test_logprobs_may_be_a_flag(name):
    assert SamplingParams(**{name: False}) == SamplingParams()
    assert SamplingParams(**{name: True}) == SamplingParams(**{name: 1})


def assert_scores(entries, logits, tokens, top):
    for entry, row, token in zip(entries, logits.double(), tokens, strict=True):
        logprobs = row - row.exp().sum().log()
        assert token in entry and len(entry) == top + (entry[token].rank > top)
        assert sorted(score.rank for score in entry.values())[:top] == list(range(1, top + 1))
        for rival, score in entry.items():
            assert score.logprob == pytest.approx(logprobs[rival].item(), abs=1e-5)
            assert (row > row[rival]).sum() < score.rank <= (row >= row[rival]).sum()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("top", [0, 3])
def test_logprobs_score_the_token_that_follows(model_dir, device, top):
    llm = make_llm(model_dir, device, {"enable_block_reuse": True}, max_num_tokens=12)
    prompt, fields = random_prompt(20), {"temperature": 2, "seed": 0, "min_tokens": 2}
    params = with_logits(3, logprobs=top, prompt_logprobs=top, stop_token_ids=[0], **fields)
    full = llm.generate(prompt, params.model_copy(update={"return_context_logits": True}))
    completion, tokens = full.outputs[0], full.outputs[0].token_ids
    assert_scores(completion.prompt_logprobs, full.context_logits, prompt[1:] + tokens[:1], top)
    assert_scores(completion.logprobs, completion.generation_logits, tokens, top)
    chosen = completion.generation_logits.log_softmax(1)[range(3), tokens]
    assert completion.cumulative_logprob == pytest.approx(chosen.sum().item(), abs=1e-4)

    again = llm.generate(prompt, params)  # Its prefix is cached by now, but must be run again.
    assert (again.context_logits, len(again.outputs[0].prompt_logprobs)) == (None, len(prompt))
