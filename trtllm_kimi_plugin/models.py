"""Subclasses of the host's architectures, which install our ops as they are built.

Registering a model is the only way into the host's MPI workers: they are sent the name of each
registered class's module, and import it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from trtllm_kimi.hosts.activation import OURS, Activation, current_device
from trtllm_kimi.hosts.interface import HostMismatchError, require_parameters
from trtllm_kimi.hosts.settings import Settings
from trtllm_kimi_plugin import (
    engine,
    experts,
    fmha,
    hopper,
    kda_decode,
    kda_prefill,
    metadata,
    residuals,
)
from trtllm_kimi_plugin.host import TENSORRT_LLM, find


class _Architecture(NamedTuple):
    module: str
    is_k3: bool  # The others have dense MLA, and get our MLA decode alone.
    vision_encoder: str | None = None


# A vision model builds its text model from the built-in class, so each needs its own entry.
_ARCHITECTURES = {
    "KimiLinearForCausalLM": _Architecture("modeling_kimi_linear", True),
    "KimiK3ForConditionalGeneration": _Architecture(
        "modeling_kimi_k3_vl", True, "KimiK3VisionModel"
    ),
    "DeepseekV3ForCausalLM": _Architecture("modeling_deepseekv3", False),
    "KimiK25ForConditionalGeneration": _Architecture(
        "modeling_kimi_k25", False, "KimiK25VisionModel"
    ),
}
_UTILS = "_torch.models.modeling_utils"
_OP_CHECKS = {
    "kda_prefill": kda_prefill.check,
    "kda_decode": kda_decode.check,
    "mla_decode": fmha.check,
    "experts": experts.check,
    "attention_residual": residuals.check,
}
_OTHER_CHECKS: dict[str, Callable[[], object]] = {
    "step plan": metadata.metadata_class,
    "K3 on Hopper": hopper.check,
    "kernel report": engine.check,
}


def register() -> None:
    """Put our subclass of each architecture in the host's registry. Touches no GPU."""
    for name, architecture in _ARCHITECTURES.items():
        try:
            base, *registrations = _find_architecture(name)
        except HostMismatchError as mismatch:
            TENSORRT_LLM.leave(name, mismatch)
            continue
        globals()[name] = model = _subclass(base, architecture.is_k3)  # Where pickle looks for it.
        for registration in registrations:
            registration(model)


def report() -> list[tuple[str, str]]:
    """Say what building a model here would activate, without building one."""
    settings, device = Settings.from_environment(), current_device()
    verdicts = {
        name: _mismatch(_find_architecture, name) or "registered" for name in _ARCHITECTURES
    }
    for op, check in _OP_CHECKS.items():
        mismatch, refusal = _mismatch(check), settings.refusal(op, device)
        verdicts[op] = mismatch or (f"host (interface matches; {refusal})" if refusal else OURS)
    for part, check_part in _OTHER_CHECKS.items():
        verdicts[part] = _mismatch(check_part) or "interface matches"
    return [(f"TensorRT-LLM {part}", verdict) for part, verdict in verdicts.items()]


def _mismatch(check: Callable[..., object], *arguments: str) -> str | None:
    try:
        check(*arguments)
    except HostMismatchError as mismatch:
        return f"host ({mismatch})"
    return None


def _find_architecture(name: str) -> tuple[Any, ...]:
    """Return the host's class, then the steps that register a subclass in its place."""
    architecture = _ARCHITECTURES[name]
    home = f"_torch.models.{architecture.module}"
    base = find(home, name)
    require_parameters(base.__init__, ("model_config",), known=("args", "kwargs"))
    register_model = find(_UTILS, "register_auto_model")
    require_parameters(register_model, ("name",))
    if architecture.is_k3:
        find("_utils", "get_sm_version")
    if architecture.vision_encoder is None:
        return base, register_model(name)

    register_encoder = find(_UTILS, "register_vision_encoder")
    require_parameters(register_encoder, ("vision_encoder_cls",), known=("vlm_base_model",))
    encoder = find(home, architecture.vision_encoder)
    # Keyed by exact class. Copying the entry keeps the host's own placeholder settings.
    processors = find(
        "inputs.registry", "INPUT_PROCESSOR_REGISTRY._input_processors_cls_by_model_type"
    )
    if base not in processors:
        raise HostMismatchError(f"no input processor is registered for {name}")

    def register_processor(model: type) -> None:
        processors[model] = processors[base]

    return base, register_model(name), register_encoder(encoder), register_processor


def _subclass(base: Any, is_k3: bool) -> type:
    class Model(base):
        def __init__(self, model_config: Any, *args: Any, **kwargs: Any) -> None:
            activation, rank = Activation(TENSORRT_LLM), model_config.mapping.rank
            if is_k3:
                _before_k3(activation, model_config)
            # Each attention layer lists its FMHA libraries as it is built.
            if not (has_our_mla := activation.attempt("mla_decode", fmha.enable)):
                fmha.withdraw()
            if on_flash_mla := is_k3 and hopper.is_hopper() and not has_our_mla:
                engine.require_cache_check()
            super().__init__(model_config, *args, **kwargs)
            if is_k3:
                _after_k3(activation, self)
            # Whether that is safe depends on the cache manager, which is built after the model.
            self.is_k3_on_flash_mla = on_flash_mla
            engine.wrap_warm_up(rank)
            activation.log(rank)

    Model.__name__ = Model.__qualname__ = base.__name__
    return Model


def _before_k3(activation: Activation, model_config: Any) -> None:
    if hopper.is_hopper():
        hopper.refuse_blackwell_options(model_config)
        activation.attempt("K3 on Hopper", lambda: hopper.prepare(model_config))
    if not activation.attempt("attention_residual", residuals.install):
        residuals.withdraw()


def _after_k3(activation: Activation, model: Any) -> None:
    """The layers exist now, perhaps on the meta device, and have no weights yet."""
    activation.attempt("experts", lambda: experts.install(model))
    activation.attempt("kda_decode", lambda: kda_decode.install(model))
    if activation.attempt("kda_prefill", lambda: kda_prefill.install(model)):
        activation.attempt("step plan", lambda: metadata.install(model))
        if kda_prefill.has_stage_hooks():
            activation.attempt("prefill conv and norm", lambda: kda_prefill.install_stages(model))
