"""Finding a host's private symbols, and checking them before anything relies on them."""

import inspect
import operator
from collections.abc import Collection
from importlib import import_module
from typing import Any


class HostMismatchError(RuntimeError):
    """The host, or the model that it builds, differs from what a plugin was written for."""


def find_symbol(module: str, name: str) -> Any:
    """Return `name`, which may be dotted, from `module`."""
    try:
        return operator.attrgetter(name)(import_module(module))
    except (ImportError, AttributeError, OSError) as error:
        raise HostMismatchError(f"cannot import {name} from {module}: {error}") from error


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


def require_overrides(subclass: type) -> None:
    """Check that each method which `subclass` overrides takes the parameters of the host's."""
    ours = [each for each in subclass.__mro__ if each.__module__ == subclass.__module__]
    hosts = [each for each in subclass.__mro__ if each not in ours]
    for name in {name for each in ours for name in vars(each)} - {"__init__"}:
        method = getattr(subclass, name)
        original = next((getattr(each, name) for each in hosts if name in vars(each)), None)
        if inspect.isroutine(method) and original is not None:
            parameters = inspect.signature(method).parameters
            if not any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values()):
                require_parameters(original, parameters.keys() - {"self"})
