"""The plugins' `TRTLLM_KIMI_*` variables, which a host passes on to its workers."""

import os
from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trtllm_kimi.ops.runtime.tiers import capability

Switch = Literal["auto", "on", "off"]
OPS = ("kda_prefill", "kda_decode", "kda_verify", "mla_decode", "experts", "attention_residual")


def variable(setting: str) -> str:
    """Return the name of a setting's environment variable."""
    return f"TRTLLM_KIMI_{setting.upper()}"


def is_proven(device: torch.device) -> bool:
    """Tell whether our kernels have been run and measured on this kind of GPU."""
    return capability(device) == (9, 0)


class Settings(BaseModel):
    """For an op, `auto` is on for Hopper and off elsewhere."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kda_prefill: Switch = Field("auto", description="Use our KDA prefill.")
    kda_decode: Switch = Field("auto", description="Use our fused KDA decode.")
    kda_verify: Switch = Field("auto", description="Use our KDA verify, in vLLM.")
    mla_decode: Switch = Field("auto", description="Use our MLA decode.")
    experts: Switch = Field("auto", description="Use our MXFP4 routed experts.")
    experts_fp8: bool = Field(False, description="Let them round large steps' inputs to FP8.")
    attention_residual: Switch = Field("auto", description="Use ours, in TensorRT-LLM.")
    self_check: Switch = Field("auto", description="Compare each op with its reference in warm-up.")
    strict: bool = Field(False, description="Raise where the host's interface does not match.")

    @classmethod
    def from_environment(cls) -> "Settings":
        """Read the variables now: a worker's `env_overrides` may arrive after the import."""
        values = {name: os.environ.get(variable(name), "").strip() for name in cls.model_fields}
        try:
            return cls.model_validate({name: v.lower() for name, v in values.items() if v})
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            raise ValueError(f"{variable(name)}={values[name]}: {fault['msg']}") from None

    def refusal(self, op: str, device: torch.device) -> str | None:
        """Say why the host keeps `op` on this device, or return None if ours is selected."""
        choice = getattr(self, op)
        if choice == "off":
            return f"{variable(op)}=off"
        if choice == "auto" and not is_proven(device):
            return f"ours is measured on Hopper only; {variable(op)}=on selects it"
        return None
