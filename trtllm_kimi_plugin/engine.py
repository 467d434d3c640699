"""A look at the cache before the host's warm-up, which has no hooks, and a report after it."""

import functools
from typing import Any

from trtllm_kimi.hosts.interface import HostMismatchError, require_attributes
from trtllm_kimi.hosts.settings import variable
from trtllm_kimi.hosts.usage import log_usage
from trtllm_kimi_plugin import hopper
from trtllm_kimi_plugin.host import TENSORRT_LLM, find

_MODULE = "_torch.pyexecutor.model_engine"
_MARK = "reports_trtllm_kimi_kernels"
_WHY_NOT_OURS = f"{variable('mla_decode')} is off, or the log names an interface mismatch"


def check() -> None:
    """Raise `HostMismatchError` unless the host's engine has a warm-up to follow."""
    require_attributes(_engine_class(), ("warmup",))


def require_cache_check() -> None:
    """Raise `ValueError` if the warm-up cannot be wrapped, and so would let any cache through."""
    try:
        check()
    except HostMismatchError as mismatch:
        raise ValueError(
            f"Kimi K3 on Hopper needs trtllm_kimi's MLA decode, but {_WHY_NOT_OURS}. "
            f"Whether FlashMLA can read the cache cannot be checked: {mismatch}"
        ) from mismatch


def wrap_warm_up(rank: int) -> None:
    """Wrap the warm-up of this worker's engines, once."""
    try:
        check()
    except HostMismatchError as mismatch:
        TENSORRT_LLM.leave("the kernel report", mismatch)
        return
    engine_class = _engine_class()
    hosts_warmup = engine_class.warmup
    if hasattr(hosts_warmup, _MARK):
        return

    @functools.wraps(hosts_warmup)
    def warmup(engine: Any, resource_manager: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resource_manager is not None and getattr(engine.model, "is_k3_on_flash_mla", False):
            kind = find("_torch.pyexecutor.resource_manager", "ResourceManagerType")
            cache_manager = resource_manager.get_resource_manager(kind.KV_CACHE_MANAGER)
            hopper.refuse_flash_mla(cache_manager, _WHY_NOT_OURS)
        result = hosts_warmup(engine, resource_manager, *args, **kwargs)
        log_usage(rank)
        return result

    setattr(warmup, _MARK, True)
    engine_class.warmup = warmup


def _engine_class() -> Any:
    # A host with both names has `ModelEngine` as an abstract base, whose warm-up never runs.
    try:
        return find(_MODULE, "PyTorchModelEngine")
    except HostMismatchError:
        return find(_MODULE, "ModelEngine")
