"""Subclasses of the host's two Kimi architectures, which install our ops as they are built.

Registering a model is the only way into the host's MPI workers: they are sent the name of each
registered class's module, and import it.
"""

from collections.abc import Callable
from typing import Any

from trtllm_kimi.hosts.activation import OURS, Activation, current_device
from trtllm_kimi.hosts.interface import HostMismatchError, require_parameters
from trtllm_kimi.hosts.settings import Settings
from trtllm_kimi_plugin import fmha, kda, metadata
from trtllm_kimi_plugin.host import TENSORRT_LLM, find

_UTILS = "_torch.models.modeling_utils"
_VISION = "_torch.models.modeling_kimi_k3_vl"
_TEXT_MODEL = "KimiLinearForCausalLM"
_VISION_MODEL = "KimiK3ForConditionalGeneration"
_HOMES = {_TEXT_MODEL: "_torch.models.modeling_kimi_linear", _VISION_MODEL: _VISION}
_OP_CHECKS = {
    "kda_prefill": kda.check_prefill,
    "kda_decode": kda.check_decode,
    "mla_decode": fmha.check,
}


def register() -> None:
    """Put our subclass of each architecture in the host's registry. Touches no GPU."""
    for architecture in _HOMES:
        try:
            base, *registrations = _find_architecture(architecture)
        except HostMismatchError as mismatch:
            TENSORRT_LLM.leave(architecture, mismatch)
            continue
        globals()[architecture] = model = _subclass(base)  # Where pickle looks for it.
        for registration in registrations:
            registration(model)


def report() -> list[tuple[str, str]]:
    """Say what building a model here would activate, without building one."""
    settings, device = Settings.from_environment(), current_device()
    verdicts = {name: _mismatch(_find_architecture, name) or "registered" for name in _HOMES}
    for op in _OP_CHECKS:
        mismatch, refusal = _mismatch(_OP_CHECKS[op]), settings.refusal(op, device)
        verdicts[op] = mismatch or (f"host (interface matches; {refusal})" if refusal else OURS)
    verdicts["step plan"] = _mismatch(metadata.metadata_class) or "interface matches"
    return [(f"TensorRT-LLM {part}", verdict) for part, verdict in verdicts.items()]


def _mismatch(check: Callable[..., object], *arguments: str) -> str | None:
    try:
        check(*arguments)
    except HostMismatchError as mismatch:
        return f"host ({mismatch})"
    return None


def _find_architecture(architecture: str) -> tuple[Any, ...]:
    """Return the host's class, then the steps that register a subclass in its place."""
    base = find(_HOMES[architecture], architecture)
    require_parameters(base.__init__, ("model_config",), known=("args", "kwargs"))
    register_model = find(_UTILS, "register_auto_model")
    require_parameters(register_model, ("name",))
    if architecture == _TEXT_MODEL:
        return base, register_model(architecture)

    register_encoder = find(_UTILS, "register_vision_encoder")
    require_parameters(register_encoder, ("vision_encoder_cls",), known=("vlm_base_model",))
    encoder = find(_VISION, "KimiK3VisionModel")
    # Keyed by exact class. Copying the entry keeps the host's own placeholder settings.
    processors = find(
        "inputs.registry", "INPUT_PROCESSOR_REGISTRY._input_processors_cls_by_model_type"
    )
    if base not in processors:
        raise HostMismatchError(f"no input processor is registered for {architecture}")

    def register_processor(model: type) -> None:
        processors[model] = processors[base]

    return base, register_model(architecture), register_encoder(encoder), register_processor


def _subclass(base: Any) -> type:
    class Model(base):
        def __init__(self, model_config: Any, *args: Any, **kwargs: Any) -> None:
            activation = Activation(TENSORRT_LLM)
            # Each attention layer lists its FMHA libraries as it is built.
            if not activation.attempt("mla_decode", fmha.enable):
                fmha.withdraw()
            super().__init__(model_config, *args, **kwargs)
            # The mixers exist now, perhaps on the meta device, and have no weights yet.
            activation.attempt("kda_decode", lambda: kda.install_decode(self))
            if activation.attempt("kda_prefill", lambda: kda.install_prefill(self)):
                activation.attempt("step plan", lambda: metadata.install(self))
            activation.log(getattr(getattr(model_config, "mapping", None), "rank", "?"))

    Model.__name__ = Model.__qualname__ = base.__name__
    return Model
