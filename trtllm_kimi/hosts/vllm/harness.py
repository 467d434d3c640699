"""Starting vLLM in this process and looking into its workers, for `bench vllm` and the tests.

A server never imports this module.
"""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from vllm import LLM, EngineArgs, SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from trtllm_kimi.ops.runtime import call_counts, loaded_kernels


def start(command_line: Sequence[str] = (), **arguments: Any) -> LLM:
    """Start an engine with vLLM's engine flags, then `LLM`'s keywords, and a `Probe`."""
    if command_line:
        parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
        parsed = parser.parse_args([*command_line, "--model", arguments["model"]])
        arguments = vars(EngineArgs.from_cli_args(parsed)) | arguments
    return LLM(**arguments | {"worker_extension_cls": f"{__name__}.Probe"})


def greedy(tokens: int, drafts: int | None = None, **options: Any) -> SamplingParams:
    """Ask for so many greedy tokens. `RaggedScheduler` gives the request at most `drafts`."""
    return SamplingParams(
        temperature=0.0,
        max_tokens=tokens,
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        extra_args={"drafts": drafts},
        **options,
    )


class RaggedScheduler(AsyncScheduler):
    """Cuts requests' drafts short, as a grammar or the token budget does now and then."""

    def schedule(self, throttle_prefills: bool = False) -> Any:
        for request in self.running:
            drafts = request.sampling_params.extra_args["drafts"]
            request.spec_token_ids = request.spec_token_ids[:drafts]
        return super().schedule(throttle_prefills)


class Probe:
    """vLLM adds these methods to its worker, where `LLM.collective_rpc` calls them by name."""

    model_runner: Any

    def kernel_use(self) -> dict[str, Any]:
        """Return the calls that each of our kernels took, and the builds that were loaded."""
        return {"calls": call_counts(), "builds": loaded_kernels()}

    @torch.inference_mode()
    def spread_routes(self) -> None:
        """Rescale dummy weights, whose router's bias would send all tokens to the same experts."""
        model = self.model_runner.get_model()
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_meta:
                continue
            if name.endswith(("norm.weight", "decode_norm_weight")):
                tensor.fill_(1.0)
            elif name.endswith(("conv1d.weight", "decode_conv1d_weight")):
                tensor.fill_(0.25)
            elif name.endswith("e_score_correction_bias"):
                tensor.zero_()
            elif name.endswith("embed_tokens.weight"):
                tensor.mul_(1000.0)

    def skip_experts(self, skip: bool) -> None:
        """Leave the experts out of eager steps, to fill a long context in half the time."""
        for module in self.model_runner.get_model().modules():
            if hasattr(module, "block_sparse_moe"):
                if skip:
                    module.block_sparse_moe.forward = torch.zeros_like
                else:
                    del module.block_sparse_moe.forward

    def await_gpu(self) -> None:
        torch.cuda.synchronize()

    def start_trace(self) -> None:
        torch.cuda.synchronize()
        self._trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._trace.start()

    def stop_trace(self) -> dict[str, list[tuple[int, int]]]:
        """Return when each kernel started and ended, in nanoseconds."""
        torch.cuda.synchronize()
        self._trace.stop()
        spans = collections.defaultdict(list)
        for event in self._trace.profiler.kineto_results.events():  # type: ignore[union-attr]
            if event.device_type() == torch.autograd.DeviceType.CUDA:
                spans[event.name()].append((event.start_ns(), event.end_ns()))
        return dict(spans)
