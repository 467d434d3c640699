"""Running one recurrent layer, step by step, with its own cache."""

import torch

from trtllm_kimi.attention_backend.cache import KvCacheManager
from trtllm_kimi.attention_backend.metadata import AttentionMetadata
from trtllm_kimi.mamba import KimiK3MambaMetadata, RecurrentRows, RecurrentStateCache

# A whole layer's error. For bf16 this is the limit that goes with the golden checkpoints.
LAYER_LIMIT = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}


def loaded(mixer, weights):
    """Load every tensor, after checking that the names are the checkpoint's."""
    assert sorted(mixer.weight_names()) == sorted(weights)
    for name, tensor in weights.items():
        mixer.load_weight(name, tensor)
    return mixer


class Served:
    """A mixer with a cache of `capacity` slots."""

    def __init__(self, mixer, capacity=4, metadata_cls=KimiK3MambaMetadata):
        self.mixer = mixer
        self.like = {"dtype": mixer.out_weight.dtype, "device": mixer.out_weight.device}
        # A second layer comes first, so that the mixer's pools start partway into the cache.
        layers = [mixer.layer_idx + 1, mixer.layer_idx]
        self.cache = RecurrentStateCache(
            mixer.state_shape, layers, capacity, max_verify_tokens=4, **self.like
        )
        self.pools = self.cache.mamba_layer_cache(mixer.layer_idx)
        manager = KvCacheManager(None, self.cache)
        self.metadata = AttentionMetadata(8, 512, 1024, manager, self.like["device"], metadata_cls)

    def prepare(self, contexts=(), generations=(), **options):
        """Describe rows of (slot, cached tokens, new hidden states); return the packed input."""
        slots, cached, pieces = zip(*contexts, *generations, strict=True)
        rows = RecurrentRows(slots, **options)
        self.metadata.prepare(list(map(len, pieces)), cached, len(contexts), recurrent_rows=rows)
        return torch.cat(pieces).to(**self.like)

    def step(self, contexts=(), generations=(), **options):
        """Run such rows, and return each one's output."""
        out = self.mixer(self.prepare(contexts, generations, **options), self.metadata)
        return out.split(self.metadata.seq_lens)

    def run(self, x, cuts=()):
        """Prefill one request up to each cut in turn, then decode the rest."""
        pieces, start = [], 0
        for end in cuts or [len(x)]:
            pieces += self.step([(1, start, x[start:end])])
            start = end
        for position in range(start, len(x)):
            pieces += self.step([], [(1, position, x[[position]])])
        return torch.cat(pieces)
