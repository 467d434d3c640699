"""The host's K3 metadata, extended with our prefill plan so that a step builds it only once."""

import weakref
from typing import Any

import torch

from trtllm_kimi.hosts.interface import HostMismatchError, require_parameters
from trtllm_kimi.hosts.warmup import is_recording
from trtllm_kimi.ops.delta_rule.prefill import KdaPrefillPlan
from trtllm_kimi_plugin.host import KIMI_MODELING, combined, find

# The host hands its dispatch `cu_seqlens` but not the metadata, so the step is looked up here.
_latest: "weakref.ref[StepPlan] | None" = None


class StepPlan:
    """Mixed in ahead of the host's `KimiK3MambaMetadata`."""

    trtllm_kimi_plan: KdaPrefillPlan | None = None

    def prepare(self, attn_metadata: Any) -> None:
        """Let the host prepare the step, then plan its contexts from the lengths on the host."""
        global _latest
        self.trtllm_kimi_plan = None
        super().prepare(attn_metadata)  # type: ignore[misc]
        if lengths := attn_metadata.seq_lens[: attn_metadata.num_contexts].tolist():
            device = attn_metadata.seq_lens_cuda.device
            self.trtllm_kimi_plan = KdaPrefillPlan.build(lengths, device)
            _latest = weakref.ref(self)


def plan_for(cu_seqlens: torch.Tensor, tokens: int) -> KdaPrefillPlan | None:
    """Return the prepared plan if `cu_seqlens` is that step's; the op is right without one too."""
    # A recorded graph will be replayed with other lengths.
    if is_recording(cu_seqlens.device) or _latest is None or (step := _latest()) is None:
        return None
    plan = step.trtllm_kimi_plan
    if plan is None or len(plan.lengths) != len(cu_seqlens) - 1 or sum(plan.lengths) != tokens:
        return None
    offsets = (getattr(step, name, None) for name in ("query_start_loc_long", "kda_cu_seqlens"))
    address = cu_seqlens.data_ptr()
    return plan if any(t is not None and t.data_ptr() == address for t in offsets) else None


def metadata_class() -> type:
    """Return our subclass of the metadata class that the host's text model declares."""
    k3_metadata = find("_torch.modules.kimi_kda.kimi_k3_mamba_metadata", "KimiK3MambaMetadata")
    declared = find(KIMI_MODELING, "KimiLinearForCausalLM.mamba_metadata_cls")
    if not (isinstance(declared, type) and issubclass(declared, k3_metadata)):
        raise HostMismatchError(f"mamba_metadata_cls is {declared!r}, not a KimiK3MambaMetadata")
    require_parameters(getattr(declared, "prepare", None), ("attn_metadata",))
    return combined(StepPlan, declared)


def install(model: Any) -> None:
    """Declare our class on the top-level model, which is where the executor looks."""
    # On our subclass, because the host's wrapper may define a read-only property.
    type(model).mamba_metadata_cls = metadata_class()
