"""Which parts of a host's model become ours, and the line in which each rank says so."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from trtllm_kimi.hosts.interface import HostMismatchError
from trtllm_kimi.hosts.settings import OPS, Settings, is_proven, variable
from trtllm_kimi.log import logger, warn_once

OURS = "trtllm_kimi"


@dataclass(frozen=True)
class Host:
    """An inference server that has a plugin."""

    name: str
    checks_proven_gpus: bool  # Whether the self-check's `auto` is on for Hopper too.

    def leave(self, part: str, mismatch: Exception) -> None:
        """Say once why `part` stays the host's own; under the strict setting, raise instead."""
        if Settings.from_environment().strict:
            message = f"{part}: {mismatch} ({variable('strict')} makes this an error)"
            raise HostMismatchError(message) from mismatch
        warn_once(f"trtllm_kimi: leaving {part} to {self.name}: {mismatch}")

    def checks_kernels(self, device: torch.device) -> bool:
        """Tell whether warm-up compares the ops with their references on this device."""
        choice = Settings.from_environment().self_check
        if choice == "auto":
            return device.type == "cuda" and (self.checks_proven_gpus or not is_proven(device))
        return choice == "on"


class Activation:
    """Installs the parts of one model that the settings select, and remembers who serves each."""

    def __init__(self, host: Host) -> None:
        self._host, self._settings = host, Settings.from_environment()
        self.device = current_device()
        self._servers: dict[str, str] = {}

    def attempt(self, part: str, install: Callable[[], object]) -> bool:
        """Call `install`, unless `part` is an op that the settings leave to the host.

        `install` raises `HostMismatchError` before it changes anything, or not at all.

        Returns:
            Whether the part is ours.
        """
        reason = self._settings.refusal(part, self.device) if part in OPS else None
        if reason is None:
            try:
                install()
            except HostMismatchError as mismatch:
                self._host.leave(part, mismatch)
                reason = "interface mismatch"
        return self.record(part, reason)

    def record(self, part: str, reason: str | None) -> bool:
        """Note why `part` stays the host's or, with None, that it is ours. Returns the latter."""
        self._servers[part] = OURS if reason is None else f"host ({reason})"
        return reason is None

    def log(self, rank: object) -> None:
        """Log one line of who serves each part."""
        servers = ", ".join(f"{part}: {server}" for part, server in sorted(self._servers.items()))
        # At warning level, the lowest that a worker with no logging set up prints.
        logger.warning("trtllm_kimi plugin, rank %s: %s", rank, servers)


def current_device() -> torch.device:
    """Return this worker's device. It starts CUDA, so call it only where a model is built."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
