"""Fails if serving needs a Triton variant, or more memory, that warm-up did not.

It runs under `tests.cross_compile`, with a model's folder as its argument. The real launchers
choose their variants, but nothing is compiled or launched, so the logits mean nothing.
"""

import sys
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton import knobs

from tests.serving import make_llm, random_prompt
from trtllm_kimi import SamplingParams
from trtllm_kimi.executor.warmup import warm_up


class Usage(TorchDispatchMode):
    """The variants launched inside the block, and the most bytes that its tensors held at once."""

    def __init__(self):
        super().__init__()
        self.variants = set()
        self.live_bytes = self.peak_bytes = 0
        knobs.runtime.jit_cache_hook = self._note_variant

    def _note_variant(self, fn, key, **_):
        self.variants.add((fn.name, key))
        return True  # Triton then skips the kernel, and asks again at its next launch.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        aliases = any(returned.alias_info for returned in func._schema.returns)
        if not aliases and func is not torch.ops.aten._unsafe_view.default:
            for tensor in result if isinstance(result, tuple | list) else [result]:
                if isinstance(tensor, torch.Tensor):
                    storage = tensor.untyped_storage()
                    self._add(storage.nbytes())
                    weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


def main(model_dir):
    # A batch so large that `mla_decode` merges it with other tiles than a single row.
    llm = make_llm(
        model_dir,
        dtype="bfloat16",
        max_batch_size=40,
        max_num_tokens=400,
        max_seq_len=150,
        cache={"dtype": "fp8", "enable_block_reuse": True, "mamba_state_cache_interval": 16},
        speculative_config={},
    )
    runner = llm._engine.runner
    runner.model.lm_head.register_forward_hook(lambda *call: call[-1].zero_())
    with Usage() as warm:
        warm_up(llm.args, runner)
    # What warm-up keeps, such as MLA's workspace, is still there.
    with Usage() as serving:
        params = SamplingParams(max_tokens=3, temperature=1, seed=0, ignore_eos=True)
        for lengths in ([1], [16], [149], [1, 17, 64], [2] * 37 + [149] * 6, range(1, 150, 10)):
            llm.generate([random_prompt(n, i % 7) for i, n in enumerate(lengths)], params)
    assert serving.variants, "no launch was seen"
    assert serving.variants <= warm.variants, serving.variants - warm.variants
    assert warm.live_bytes + serving.peak_bytes <= warm.peak_bytes
    assert serving.live_bytes == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
