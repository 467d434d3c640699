"""The host's model registry and the architectures that the plugin extends."""

import importlib
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

from tests.host_double import modeling, moe


class KimiK3VisionModel: ...


class KimiK3InputProcessor: ...


class KimiK25VisionModel: ...


class _AbstractEngine:
    """Where the engine is `PyTorchModelEngine`, this is `ModelEngine` [#57370286222]."""

    def warmup(self, resource_manager): ...


class _Engine(_AbstractEngine):
    """The executor calls `warmup` once the model is loaded [00458fc2]."""

    def __init__(self, engine):
        self.engine, self.model = engine, engine.model

    def warmup(self, resource_manager=None):
        self.engine.step({0: 4})
        return self.engine.step({1: 1}, (0,))


class _Registry:
    def __init__(self):
        self.models, self.encoders, self.external = {}, {}, {}

    def register_auto_model(self, name):
        def decorate(cls):
            self.models[name] = cls
            return cls

        return decorate

    def register_vision_encoder(self, vision_encoder_cls, vlm_base_model=None):
        def decorate(cls):
            assert cls in self.models.values(), "register_auto_model must come first"
            self.encoders[cls] = vision_encoder_cls
            return cls

        return decorate

    def get_registered_model_class(self, model_arch):
        if model_arch in self.external:
            importlib.import_module(self.external[model_arch])
        return self.models.get(model_arch)

    def export_external_model_modules(self):
        modules = {arch: cls.__module__ for arch, cls in self.models.items()}
        return {arch: module for arch, module in modules.items() if module != __name__}

    def register_external_model_modules(self, arch_to_module):
        self.external = dict(arch_to_module)


def import_custom_module_from_dir(custom_module_path):
    sys.path.insert(0, str(Path(custom_module_path).parent))
    return importlib.import_module(Path(custom_module_path).name)


def symbols(table, revision):
    registry = _Registry()
    mixer = table["_torch.modules.kimi_kda.kimi_kda_mixer"]["KimiKDALinearAttention"]
    attention = table[f"{revision.backends}.trtllm"]["TrtllmAttention"]
    metadata = table["_torch.modules.kimi_kda.kimi_k3_mamba_metadata"]["KimiK3MambaMetadata"]

    @registry.register_auto_model("KimiLinearForCausalLM")
    class KimiLinearForCausalLM(nn.Module):
        """Its layers stand side by side, each fed by the engine, so that errors do not mix."""

        mamba_metadata_cls = metadata

        def __init__(self, model_config):
            super().__init__()
            config = model_config.pretrained_config
            self.mixers = nn.ModuleList(mixer(config, i) for i in range(config.kda_layers))
            layers = range(config.mla_layers)
            self.attentions = [attention(i, config) for i in layers]
            layers = range(config.moe_layers)
            self.moes = nn.ModuleList(
                moe.KimiK3MoERuntime(model_config, revision.sm) for _ in layers
            )

        def load_weights(self, generator):
            for name, weight in self.mixers.named_parameters():
                values = torch.randn(weight.shape, generator=generator) / 2
                weight.data.copy_(values - 4 if name.endswith("dt_bias") else values)
            for layer in self.mixers:
                layer.finalize_decode_weights()

    @registry.register_vision_encoder(KimiK3VisionModel)
    @registry.register_auto_model("KimiK3ForConditionalGeneration")
    class KimiK3ForConditionalGeneration(nn.Module):
        def __init__(self, model_config, *args, **kwargs):
            if "llm" in getattr(self, "_modules", ()):  # The host may call this twice.
                return
            super().__init__()
            # The built-in class, not the registry's.
            self.llm = KimiLinearForCausalLM(model_config)

        @property
        def mamba_metadata_cls(self):
            return self.llm.mamba_metadata_cls

    @registry.register_auto_model("DeepseekV3ForCausalLM")
    class DeepseekV3ForCausalLM(nn.Module):
        """Dense MLA [#3518086746]."""

        mixers = ()

        def __init__(self, model_config):
            super().__init__()
            config = model_config.pretrained_config
            self.attentions = [attention(i, config) for i in range(config.mla_layers)]

        def load_weights(self, generator): ...

    @registry.register_vision_encoder(KimiK25VisionModel)
    @registry.register_auto_model("KimiK25ForConditionalGeneration")
    class KimiK25ForConditionalGeneration(nn.Module):
        """Builds the built-in text class [#52174280659]."""

        def __init__(self, model_config, *args, **kwargs):
            super().__init__()
            self.llm = DeepseekV3ForCausalLM(model_config)

    processors = {
        KimiK3ForConditionalGeneration: KimiK3InputProcessor,
        KimiK25ForConditionalGeneration: type("KimiK25InputProcessor", (), {}),
    }
    functions = [name for name in vars(_Registry) if not name.startswith("_")]
    return {
        "_torch.models.modeling_utils": {
            "MODEL_CLASS_VISION_ENCODER_MAPPING": registry.encoders,
            **{name: getattr(registry, name) for name in functions},
        },
        "_torch.models.modeling_kimi_linear": {
            "KimiLinearForCausalLM": KimiLinearForCausalLM,
            **modeling.SYMBOLS,
            **moe.modeling_symbols(),
        },
        "_torch.models.modeling_deepseekv3": {"DeepseekV3ForCausalLM": DeepseekV3ForCausalLM},
        "_torch.models.modeling_kimi_k25": {
            "KimiK25ForConditionalGeneration": KimiK25ForConditionalGeneration,
            "KimiK25VisionModel": KimiK25VisionModel,
        },
        "_torch.pyexecutor.model_engine": {
            "ModelEngine": type("ModelEngine", (_AbstractEngine,), {}),
            revision.engine: type(revision.engine, (_Engine,), {}),
        },
        "_torch.models.modeling_kimi_k3_vl": {
            "KimiK3ForConditionalGeneration": KimiK3ForConditionalGeneration,
            "KimiK3VisionModel": KimiK3VisionModel,
            "KimiK3InputProcessor": KimiK3InputProcessor,
        },
        "inputs.registry": {
            "INPUT_PROCESSOR_REGISTRY": SimpleNamespace(
                _input_processors_cls_by_model_type=processors
            )
        },
        "tools.importlib_utils": {"import_custom_module_from_dir": import_custom_module_from_dir},
    }
