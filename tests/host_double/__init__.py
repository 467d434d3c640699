"""A small stand-in for TensorRT-LLM, with its names, signatures, call order and buffer layouts.

It shows that the plugin fits the interface as we read it, not that it runs inside the real host.
The double's own kernels are plain PyTorch and share no code with ours.
Beside a fact, `[hex]` is an upstream commit, and `[#n]` a file version of unknown commit.
"""

import contextlib
import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType

from tests.host_double import attention, cache, kda, kda_branches, models, moe


@dataclass(frozen=True)
class Revision:
    """The ways in which the upstream revisions that the plugin supports differ."""

    normalises_qk: bool = True
    plus_prepends: bool = False  # Otherwise "+name" in TLLM_FMHA_LIBS keeps the registry's order.
    has_private_hooks: bool = True
    backends: str = "_torch.attention.backends"
    engine: str = "ModelEngine"  # [00458fc2]
    mixer: type = kda.Mixer
    sm: int = 90


OLDER = Revision(
    normalises_qk=False,
    has_private_hooks=False,
    backends="_torch.attention_backend",
    engine="PyTorchModelEngine",  # [#57370286222]
)
NEWER = Revision(plus_prepends=True)
SNAPSHOTS = Revision(mixer=kda_branches.SnapshotMixer)
CONV_HOOK = Revision(mixer=kda_branches.ConvHookMixer, normalises_qk=False)
BLACKWELL = Revision(sm=100)


def symbols(revision):
    """Return fresh host classes and registries, by module and name."""
    table = {
        **cache.SYMBOLS,
        **moe.SYMBOLS,
        **kda.symbols(revision),
        **attention.symbols(revision),
        "_utils": {"get_sm_version": lambda: revision.sm},
        "quantization.mode": {"QuantMode": cache.QuantMode, "QuantAlgo": moe.QuantAlgo},
    }
    table |= models.symbols(table, revision)
    return {f"tensorrt_llm.{module}": names for module, names in table.items()}


@contextlib.contextmanager
def installed(revision=NEWER):
    """Make `tensorrt_llm` the double, and the plugin not yet imported, inside the block."""

    def unload():
        packages = ("tensorrt_llm", "trtllm_kimi_plugin")
        return {n: sys.modules.pop(n) for n in list(sys.modules) if n.split(".")[0] in packages}

    real = unload()
    for name, members in symbols(revision).items():
        vars(_package(name)).update(members)
    try:
        yield
    finally:
        unload()
        sys.modules.update(real)


def _package(name):
    if name not in sys.modules:
        sys.modules[name] = module = ModuleType(name)
        module.__path__ = []
        module.__spec__ = ModuleSpec(name, loader=None, is_package=True)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(_package(parent), child, module)
    return sys.modules[name]
