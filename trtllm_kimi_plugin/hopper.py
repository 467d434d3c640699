"""What the host needs in order to build K3 on Hopper, where it otherwise stops."""

from typing import Any

from trtllm_kimi.hosts.interface import require_attributes
from trtllm_kimi_plugin import experts
from trtllm_kimi_plugin.host import find, kimi_modeling

# The host has resolved AUTO to TRTLLM by now, and that has kernels for Blackwell only.
_REPLACEABLE_BACKENDS = ("TRTLLM", "CUTLASS")


def is_hopper() -> bool:
    """Tell whether the host chooses its kernels for SM90."""
    return bool(find("_utils", "get_sm_version")() == 90)


def refuse_blackwell_options(model_config: Any) -> None:
    """Raise `ValueError` for an option whose kernels the host has for Blackwell only.

    This must come before the model is built. After any error there, the host builds the model
    again with real memory, all of it on the CPU.
    """
    whole, layers = model_config.quant_config, model_config.quant_config_dict or {}
    formats = {each.quant_algo.name for each in (whole, *layers.values()) if each.quant_algo}
    needs = {
        "NVFP4 weights": any("NVFP4" in name for name in formats),
        "FP8 attention projections": "FP8_BLOCK_SCALES" in formats,
        "kv_cache_config.dtype nvfp4": getattr(whole.kv_cache_quant_algo, "name", "") == "NVFP4",
        f"moe_config.backend {model_config.moe_backend}": (
            model_config.moe_backend not in _REPLACEABLE_BACKENDS
        ),
        "Helix parallelism": model_config.mapping.has_cp_helix(),
    }
    if options := [option for option, is_needed in needs.items() if is_needed]:
        raise ValueError(
            f"Kimi K3 on Hopper cannot use {' or '.join(options)}: TensorRT-LLM needs Blackwell "
            "for that. The MXFP4 checkpoint runs here, with the default MoE backend and a "
            "bfloat16 or FP8 cache."
        )


def refuse_flash_mla(cache_manager: Any, reason: str) -> None:
    """Raise `ValueError` if FlashMLA, the host's MLA decode on Hopper, would misread this cache.

    It takes its page table from the first group of layers. In K3's cache those are the recurrent
    ones, which have no pages, so every request would attend to page 0 and nothing would fail.
    """
    if getattr(cache_manager, "ssm_layer_group_id", None) is not None:
        raise ValueError(
            "Kimi K3 on Hopper needs trtllm_kimi's MLA decode, because TensorRT-LLM's FlashMLA "
            f"reads the wrong pages of a hybrid cache. Ours cannot run: {reason}."
        )


def check() -> None:
    """Raise `HostMismatchError` unless `prepare` finds all that it changes."""
    experts.check_loading()
    require_attributes(kimi_modeling(), ("_FUSED_ATTN_RES_ENABLED",))


def prepare(model_config: Any) -> None:
    """Choose a format, a MoE backend and attention residuals that the host has on SM90."""
    check()
    experts.load_as_w4a16()
    frozen, model_config._frozen = model_config._frozen, False
    model_config.moe_backend = "CUTLASS"
    model_config._frozen = frozen
    kimi_modeling()._FUSED_ATTN_RES_ENABLED = False
