"""Finding TensorRT-LLM's private symbols, wherever its revision keeps them."""

from typing import Any

from trtllm_kimi.hosts.activation import Host
from trtllm_kimi.hosts.interface import HostMismatchError, find_symbol

TENSORRT_LLM = Host("TensorRT-LLM", checks_proven_gpus=False)

# Upstream moves its modules. Each is sought under the name on the left, then those on the right.
_OLDER_HOMES = {
    "_torch.attention.backends": ("_torch.attention_backend",),
    "_torch.pyexecutor.kv_cache": ("_torch.pyexecutor",),
}


def find(module: str, name: str) -> Any:
    """Return `tensorrt_llm.<module>.<name>`, where `name` may be dotted."""
    homes = [module]
    for home, older in _OLDER_HOMES.items():
        homes += [module.replace(home, old, 1) for old in older if module.startswith(home)]
    errors = []
    for home in homes:
        try:
            return find_symbol(f"tensorrt_llm.{home}", name)
        except HostMismatchError as error:
            errors.append(error)
    raise errors[0]
