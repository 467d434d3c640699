"""The package's logger, and warnings that every step would otherwise repeat."""

import functools
import logging

logger = logging.getLogger("trtllm_kimi")


@functools.cache
def warn_once(message: str) -> None:
    """Log a message the first time it comes. Each is remembered, so keep token counts out of it."""
    logger.warning(message)
