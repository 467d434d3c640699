"""Drafts for speculation, looked up in the request's own tokens."""

import numpy as np

from trtllm_kimi.executor.settings import NGramDecodingConfig


def draft_tokens(tokens: np.ndarray, config: NGramDecodingConfig) -> np.ndarray | None:
    """Return what followed the latest earlier copy of the longest matching suffix, or None.

    The draft is always `max_draft_len` long: a match near the end is taken for a cycle.
    """
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    if len(ends) == 0:
        return None
    for back in range(1, min(config.max_matching_ngram_size, len(tokens))):
        longer = ends[ends >= back]
        longer = longer[tokens[longer - back] == tokens[-1 - back]]
        if len(longer) == 0:
            break
        ends = longer
    start = ends[-1] + 1
    return np.resize(tokens[start : start + config.max_draft_len], config.max_draft_len)
