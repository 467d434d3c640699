"""What the tests do inside a real vLLM. Each function runs in a process of its own."""

import json
import shutil
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file

from trtllm_kimi.bench.hosts.vllm.process import new_process

VOCABULARY = 512
BLOCK_END = 1536  # of a block of the goldens, with either cache
ENGINE = {
    "skip_tokenizer_init": True,
    "language_model_only": True,
    "logprobs_mode": "raw_logits",
    "max_logprobs": VOCABULARY,
    "max_model_len": 4096,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 512,
    # Several engines share the GPU.
    "kv_cache_memory_bytes": 256 << 20,
    "gpu_memory_utilization": 0.005,
    "compilation_config": {
        "prefill_cudagraph_capture_token_sizes": [16, 96],
        "decode_cudagraph_capture_request_sizes": [2, 8],
    },
    "disable_log_stats": False,
}
DRAFTS = {
    "scheduler_cls": "trtllm_kimi.hosts.vllm.harness.RaggedScheduler",
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1},
}


def in_new_process(work, *arguments, plugin, variables=()):
    with new_process(plugin, dict(variables)) as process:
        return process.submit(work, *arguments).result()


def copy_golden(golden, folder, **changes):
    """Copy a golden checkpoint without its `auto_map`, which names code that it does not have."""
    config = json.loads((golden / "config.json").read_text(encoding="utf-8"))
    text = config.get("text_config", config)
    text.update(changes)
    for each in (config, text):
        each.pop("auto_map", None)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    shutil.copy(golden / "model.safetensors", folder)
    return folder


def golden_cases(golden):
    """Return each case's prompt, its 16 greedy tokens, and the logits that chose them."""
    tensors = load_file(golden / "expected.safetensors")
    names = ("input_ids", "greedy_ids", "logits")
    cases = [[tensors[f"case{i}.{name}"] for name in names] for i in range(6)]
    return [(prompt.tolist(), ids.tolist(), logits[-16:]) for prompt, ids, logits in cases]


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    rows: list = field(default_factory=list)
    cached: int = 0

    @property
    def logits(self):
        return torch.tensor(self.rows)


class Session:
    """An engine, and what our kernels have done in it since its warm-up."""

    def __init__(self, folder, arguments, change=None):
        from trtllm_kimi.hosts.vllm import harness

        self.llm = harness.start(model=str(folder), **ENGINE | arguments)
        self._greedy, self._count = harness.greedy, 0
        if change:
            self.llm.apply_model(change)
        [self._warm] = self.llm.collective_rpc("kernel_use")

    def serve(self, prompts, tokens, every=0, preempt_at=(), forced=None):
        """Admit a prompt every so many steps, which mixes prefills with the others' decodes."""
        engine, waiting, answers, step = self.llm.llm_engine, list(prompts), {}, 0
        while waiting or engine.has_unfinished_requests():
            while waiting and step >= every * len(answers):
                self._count += 1
                options = {"allowed_token_ids": [forced]} if forced else {}
                params = self._greedy(tokens, 3 - len(answers) % 4, logprobs=VOCABULARY, **options)
                engine.add_request(str(self._count), {"prompt_token_ids": waiting.pop(0)}, params)
                answers[str(self._count)] = Answer()
            if step in preempt_at:
                assert self.llm.reset_prefix_cache(reset_running_requests=True)
            for output in engine.step() if engine.has_unfinished_requests() else ():
                answer, [new] = answers[output.request_id], output.outputs
                answer.tokens += new.token_ids
                answer.rows += [[row[i].logprob for i in range(VOCABULARY)] for row in new.logprobs]
                answer.cached = output.num_cached_tokens
            step += 1
        return list(answers.values())

    def report(self, **answers):
        [used] = self.llm.collective_rpc("kernel_use")
        counters = {m.name: m.value for m in self.llm.get_metrics() if hasattr(m, "value")}
        return {
            **answers,
            **kernel_use_between(self._warm, used),
            "preemptions": counters["vllm:num_preemptions"],
            "drafts": counters.get("vllm:spec_decode_num_draft_tokens", 0),
            "drafts kept": counters.get("vllm:spec_decode_num_accepted_tokens", 0),
        }


def kernel_use_between(before, after):
    served = {
        op: {name for name, n in counts.items() if n > before["calls"].get(op, {}).get(name, 0)}
        for op, counts in after["calls"].items()
    }
    return {
        "served by": {op: names for op, names in served.items() if names},
        "built late": sorted(set(after["builds"]) - set(before["builds"])),
    }


@torch.inference_mode()
def set_scales(model):
    """No Kimi checkpoint has query and cache scales, so set all that vLLM's loading would."""
    layers = [layer for layer in model.modules() if hasattr(layer, "_k_scale_inv")]
    assert layers
    for layer in layers:
        for name, value in (("q", 0.3), ("k", 0.06)):
            getattr(layer, f"_{name}_scale").fill_(value)
            getattr(layer, f"_{name}_scale_inv").fill_(1 / value)
            setattr(layer, f"_{name}_scale_float", value)


@torch.inference_mode()
def move_experts(model):
    """Store MXFP4 experts in another order, as under expert parallelism only `expert_map` tells."""
    for layer in model.modules():
        if hasattr(layer, "w13_weight_scale"):
            for name in ("w13_weight", "w13_weight_scale", "w2_weight", "w2_weight_scale"):
                weights = getattr(layer, name)
                assert weights.untyped_storage().nbytes() == weights.nbytes, "a second copy is kept"
                weights.copy_(weights.roll(3, 0))
            layer._expert_map = torch.arange(8, dtype=torch.int32, device="cuda").roll(-3)


def run_goldens(folder, arguments, prompts, change=None):
    session = Session(folder, arguments, change)
    together = session.serve(prompts, 16)
    assert session.llm.reset_prefix_cache()
    return session.report(together=together, staggered=session.serve(prompts, 16, every=2))


def run_long_prompts(folder, arguments, change=None):
    """One token is forced, so that every run sees the same text and n-gram drafts are kept."""
    session = Session(folder, arguments, change)
    random = torch.randint(256, (4, 1800), generator=torch.Generator().manual_seed(0)).tolist()
    # 1,536 is a block's end with either cache. The last prompt decodes across one.
    first = [random[0][:1600], random[1][:1700], random[2][:1530]]
    again = [random[0][:1536] + random[3][:40], random[1][:1536] + random[3][:264], first[2]]
    cold = session.serve(first, 24, every=3, forced=7)
    again[2] = again[2] + cold[2].tokens[:16]
    hit = session.serve(again, 24, every=1, forced=7)
    assert session.llm.reset_prefix_cache()
    preempted = session.serve(first, 24, every=3, preempt_at=(2, 9, 20), forced=7)
    return session.report(cold=cold, hit=hit, preempted=preempted)


def run_across_a_block(folder, arguments):
    """Generate past a block's end, which each request meets at another place in its chain."""
    # By default vLLM keeps no state from a generation.
    session = Session(folder, arguments | {"prefix_cache_retention_interval": BLOCK_END})
    random = torch.randint(8, 256, (8, BLOCK_END), generator=torch.Generator().manual_seed(0))
    # The n-gram drafts are right where a prompt has a run of the forced token, and wrong elsewhere.
    random[:4, 100:104], random[4:, 100:102] = 7, 7
    prompts = [row[: -2 - index % 5].tolist() for index, row in enumerate(random)]
    cold = session.serve(prompts, 16, forced=7)
    longer = [prompt + [7] * (BLOCK_END + 2 - len(prompt)) for prompt in prompts]
    hit = session.serve(longer, 8, every=1, forced=7)
    assert session.llm.reset_prefix_cache()
    preempted = session.serve(prompts[:3], 16, preempt_at=(12,), forced=7)
    return session.report(cold=cold, hit=hit, preempted=preempted)


def run_deepseek(folder, arguments):
    session = Session(folder, arguments | {"enforce_eager": True})
    random = torch.randint(256, (600,), generator=torch.Generator().manual_seed(0)).tolist()
    prompts = [random[:n] for n in (1, 600, 40, 200)]
    return session.report(answers=session.serve(prompts, 8, every=2, forced=7))
