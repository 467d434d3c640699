"""A step's device arrays, and the free list behind the caches."""

import numpy as np
import pytest
import torch

from trtllm_kimi.attention_backend import AttentionMetadata, KvCacheManager, PagedLatentCache


@pytest.fixture
def cache():
    return PagedLatentCache([0], 8, tokens_per_block=16, dtype=torch.float32, device="cpu")


@pytest.fixture
def metadata(cache):
    return AttentionMetadata(4, 32, 48, KvCacheManager(cache), "cpu")


def test_mixed_step_with_padding(metadata):
    pages = [np.array([5, 2], dtype=np.int32), [0], [7, 6, 3], []]
    metadata.prepare([3, 1, 2, 2], [15, 0, 31, 0], num_contexts=2, pages=pages)
    assert metadata.cache_rows.tolist() == [95, 32, 33, 0, 111, 48, -1, -1]
    assert metadata.kv_lens_cuda_runtime.tolist() == [18, 1, 33, 0]
    assert metadata.ctx_cu_seqlens.tolist() == [0, 3, 4]
    assert metadata.ctx_cu_kv_lens.tolist() == [0, 18, 19]
    assert metadata.kv_cache_block_offsets.shape == (1, 4, 2, 3)
    assert metadata.kv_cache_block_offsets[0, 2].tolist() == [[7, 6, 3]] * 2
    assert (metadata.num_ctx_tokens, metadata.num_tokens) == (4, 8)
    assert (metadata.num_generations, metadata.generation_seq_len_q) == (2, 2)


def test_arrays_of_one_step_show_the_next(metadata):
    token_ids = metadata.stage("token_ids", [4], capacity=32)
    metadata.prepare([1], [0], 0, pages=[[1]])
    lengths = metadata.kv_lens_cuda_runtime
    metadata.stage("another", [1, 2, 3], capacity=3)
    metadata.stage("token_ids", [9], capacity=32)
    metadata.prepare([1], [20], 0, pages=[[1, 2]])
    assert (token_ids.tolist(), lengths.tolist()) == ([9], [21])
    with pytest.raises(ValueError, match="another has 4 values but room for 3"):
        metadata.stage("another", [1, 2, 3, 4], capacity=3)


@pytest.mark.parametrize(
    ("new", "cached", "num_contexts", "pages", "message"),
    [
        ([1] * 5, [0] * 5, 0, [[0]] * 5, "1 to 4 requests"),
        ([33], [0], 1, [[0, 1, 2]], "32 tokens at most"),
        ([1, 2], [0, 0], 0, [[0], [1]], "generations must share one positive length"),
        ([1], [-1], 0, [[0]], "must not be negative"),
        ([1], [16], 0, [[0]], "row 0 would reach 17 tokens, but its pages hold 16"),
        ([1], [48], 0, [[0, 1, 2, 3]], "max_seq_len is 48"),
        ([1], [0], 1, [[]], "its pages hold 0"),
        ([1], [0], 0, [[8]], "page 8 is not among the cache's 8"),
        ([1], [0], 0, None, "pages must list the pages of 1 rows"),
    ],
)
def test_bad_step_is_refused_and_the_next_works(
    metadata, new, cached, num_contexts, pages, message
):
    with pytest.raises(ValueError, match=message):
        metadata.prepare(new, cached, num_contexts, pages=pages)
    metadata.prepare([1], [2], 0, pages=[[1]])
    assert metadata.cache_rows.tolist() == [18]


def test_pages_are_neither_lost_nor_freed_twice(cache):
    pages = cache.allocate(6)
    with pytest.raises(ValueError, match="cannot allocate 3 pages: 2 of 8 are free"):
        cache.allocate(3)
    cache.free(pages[:2])
    for twice in (pages[1:3], [pages[3]] * 2):
        with pytest.raises(ValueError, match="must be held, and listed once"):
            cache.free(twice)
    assert sorted(pages[2:] + cache.allocate(4)) == list(range(8))
    cache.free_all()
    assert cache.num_free == 8
