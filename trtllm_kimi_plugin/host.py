"""Finding TensorRT-LLM's private symbols, and checking them before anything relies on them."""

import importlib
import inspect
from collections.abc import Collection
from typing import Any

from trtllm_kimi.log import warn_once
from trtllm_kimi_plugin.settings import Settings, variable

# Upstream moves its modules. Each is sought under the name on the left, then those on the right.
_OLDER_HOMES = {
    "_torch.attention.backends": ("_torch.attention_backend",),
    "_torch.pyexecutor.kv_cache": ("_torch.pyexecutor",),
}


class HostMismatchError(RuntimeError):
    """The installed TensorRT-LLM differs from the interface that the plugin was written for."""


def find(module: str, name: str) -> Any:
    """Return `tensorrt_llm.<module>.<name>`, where `name` may be dotted."""
    homes = [module]
    for home, older in _OLDER_HOMES.items():
        homes += [module.replace(home, old, 1) for old in older if module.startswith(home)]
    errors = []
    for home in homes:
        try:
            found = importlib.import_module(f"tensorrt_llm.{home}")
            for part in name.split("."):
                found = getattr(found, part)
        except (ImportError, AttributeError, OSError) as error:
            errors.append(error)
        else:
            return found
    raise HostMismatchError(f"cannot import {name} from tensorrt_llm.{module}: {errors[0]}")


def require_attributes(owner: object, names: Collection[str]) -> None:
    """Check that an object has these attributes, or that a dataclass has these fields."""
    fields = getattr(owner, "__dataclass_fields__", ())
    if missing := [name for name in names if name not in fields and not hasattr(owner, name)]:
        label = getattr(owner, "__name__", type(owner).__name__)
        raise HostMismatchError(f"{label} lacks {', '.join(missing)}")


def require_parameters(function: Any, needed: Collection[str], known: Collection[str] = ()) -> None:
    """Check that `function` has the `needed` parameters, and none but those and the `known`.

    An unknown parameter may ask for work, such as a state snapshot, that we would silently skip.
    """
    label = getattr(function, "__qualname__", repr(function))
    try:
        parameters = set(inspect.signature(function).parameters) - {"self"}
    except (TypeError, ValueError) as error:
        raise HostMismatchError(f"cannot read the signature of {label}: {error}") from error
    if missing := sorted(set(needed) - parameters):
        raise HostMismatchError(f"{label} lacks the parameters {', '.join(missing)}")
    if unknown := sorted(parameters - {*needed, *known}):
        raise HostMismatchError(f"{label} has the unknown parameters {', '.join(unknown)}")


def leave_to_host(part: str, mismatch: Exception) -> None:
    """Say once why `part` stays the host's own; under the strict setting, raise instead."""
    if Settings.from_environment().strict:
        message = f"{part}: {mismatch} ({variable('strict')} makes this an error)"
        raise HostMismatchError(message) from mismatch
    warn_once(f"trtllm_kimi: leaving {part} to TensorRT-LLM: {mismatch}")
