"""The host's model loader and step preparation, driving seeded inputs through every layer."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch

from tests.host_double.attention import CACHE_SCALE, TrtllmAttentionMetadata
from tests.host_double.cache import ROW, KVCacheManager

SLOTS = 8
PADDING = None  # In place of a request: a graph's padding row.


@dataclass(frozen=True)
class Config:
    architecture: str = "KimiK3ForConditionalGeneration"
    device: torch.device | str = "cpu"
    dtype: torch.dtype = torch.float32
    kda_layers: int = 0
    kda_heads: int = 1
    head_dim: int = 128
    gate_lower_bound: float | None = -5.0
    full_rank_gate: bool = True
    state_dtype: torch.dtype = torch.float32
    indexed_decode: bool = True
    mla_layers: int = 0
    mla_heads: int = 6
    fp8: bool = True
    manager: type = KVCacheManager
    tokens_per_block: int = 64
    max_blocks: int = 3
    q_scaling: float = 1.25
    drafts: int = 0
    max_tokens: int = 1024
    moe_layers: int = 0
    experts: int = 8
    latent_size: int = 128
    expert_size: int = 64
    situ_betas: tuple[float, float] = (4.0, 25.0)


@dataclass(frozen=True)
class Mapping:
    rank: int = 0
    moe_tp_size: int = 1
    moe_tp_rank: int = 0
    moe_ep_size: int = 1
    moe_ep_rank: int = 0
    helix: bool = False

    def has_cp_helix(self):
        return self.helix


@dataclass(frozen=True)
class QuantConfig:
    quant_algo: Any = None
    kv_cache_quant_algo: Any = None


@dataclass
class ModelConfig:
    """For K3, AUTO has already become TRTLLM; fields are read-only while frozen [00458fc2]."""

    pretrained_config: Config
    mapping: Mapping = field(default_factory=Mapping)
    quant_config: QuantConfig = field(default_factory=QuantConfig)
    quant_config_dict: Any = None
    moe_backend: str = "TRTLLM"
    _frozen: bool = True

    def __setattr__(self, name, value):
        if vars(self).get("_frozen") and name != "_frozen":
            raise AttributeError(f"{name} is frozen")
        super().__setattr__(name, value)


def construct(config, **settings):
    """Build the registered class on the meta device, as the host's loader does."""
    from tensorrt_llm._torch.models.modeling_utils import get_registered_model_class

    with torch.device("meta"):
        return get_registered_model_class(config.architecture)(ModelConfig(config, **settings))


class Engine:
    """Request r owns state slot r, and blocks in an order unlike its tokens'."""

    def __init__(self, config):
        self.config, self.random = config, torch.Generator().manual_seed(0)
        self.model = construct(config).to_empty(device=config.device)
        self.text_model = getattr(self.model, "llm", self.model)
        self.load_weights()
        self.manager = config.manager(config, SLOTS, SLOTS * config.max_blocks)
        self.cached = [0] * SLOTS
        pointers, mapping = self.manager.pool_pointers_and_mapping()
        int32 = {"dtype": torch.int32, "device": config.device}
        mamba_class = getattr(self.model, "mamba_metadata_cls", None)
        self.metadata = TrtllmAttentionMetadata(
            kv_cache_manager=self.manager,
            max_num_requests=SLOTS,
            max_seq_len=config.max_blocks * config.tokens_per_block,
            tokens_per_block=config.tokens_per_block,
            kv_cache_block_offsets=torch.full((1, SLOTS, 2, config.max_blocks), -1, **int32),
            host_kv_cache_pool_pointers=pointers,
            host_kv_cache_pool_mapping=mapping,
            kv_lens_cuda_runtime=torch.zeros(SLOTS, **int32),
            mamba_metadata=mamba_class and mamba_class(SLOTS, 128, max_num_tokens=1024),
            # On Hopper a linear chain sets both [#72147120916].
            is_spec_decoding_enabled=config.drafts > 0,
            use_spec_decoding=config.drafts > 0,
        )

    def load_weights(self):
        self.text_model.load_weights(self.random)

    def step(self, contexts=None, generations=()):
        """Run `{request: new tokens}`, and a token and drafts for each generating request."""
        return self.run(self.prepare(contexts, generations))

    def prepare(self, contexts=None, generations=()):
        """Fill the metadata in place, append the latent rows, and return the layers' inputs."""
        contexts, metadata, config = contexts or {}, self.metadata, self.config
        dummy = self.manager.dummy_slot
        slots = [dummy if request is PADDING else request for request in (*contexts, *generations)]
        lengths = [*contexts.values(), *[1 + config.drafts] * len(generations)]
        metadata.state_slots = slots
        metadata.seq_lens = torch.tensor(lengths, dtype=torch.int32)
        metadata.seq_lens_cuda = metadata.seq_lens.to(config.device)
        metadata.num_contexts, metadata.num_generations = len(contexts), len(generations)
        metadata.num_ctx_tokens = sum(contexts.values())
        cached = [self.cached[slot] for slot in slots]
        metadata.kv_cache_params = SimpleNamespace(num_cached_tokens_per_seq=cached)
        if metadata.mamba_metadata:
            metadata.mamba_metadata.prepare(metadata)
        self._new_rows = []
        for row, (slot, start, length) in enumerate(zip(slots, cached, lengths, strict=True)):
            self._allocate(row, slot, start, start + length)
            self.cached[slot] = 0 if slot == dummy else start + length
        for layer in range(config.mla_layers):
            self.write_rows(layer, self._randn(sum(lengths), ROW))
        # The rows of the host's merged projection are whole multiples of 16 columns.
        width = config.kda_heads * (5 * 128 + 1)
        projected = self._randn(sum(lengths), -(-width // 16) * 16).to(config.dtype)[:, :width]
        queries = self._randn(sum(lengths[len(contexts) :]), config.mla_heads * ROW)
        return projected, queries.bfloat16()

    def write_rows(self, layer, rows):
        """Store the latent rows of the prepared step's tokens."""
        manager = self.manager
        pages, offsets = torch.cat(self._new_rows, dim=1)
        stored = (rows / (CACHE_SCALE if self.config.fp8 else 1)).to(manager.pages.dtype)
        pool = manager.pages.view(torch.uint8)
        pool[pages + manager.first_page(layer), offsets] = stored.view(torch.uint8)

    @torch.inference_mode()
    def run(self, inputs):
        """Return each KDA layer's output, then each MLA layer's for the generation rows."""
        (projected, queries), model = inputs, self.text_model
        outputs = [mixer(projected, self.metadata) for mixer in model.mixers]
        if len(queries):
            outputs += [attention.forward(queries, self.metadata) for attention in model.attentions]
        return outputs

    def _randn(self, *shape):
        return torch.randn(shape, generator=self.random).to(self.config.device)

    def _allocate(self, row, slot, start, end):
        manager, page_size = self.manager, self.config.tokens_per_block
        blocks = manager.blocks - 1 - slot - SLOTS * torch.arange(-(-end // page_size))
        ids = manager.page_id(blocks)
        table = self.metadata.kv_cache_block_offsets[0, row]
        table.fill_(-1)[0, : len(ids)] = ids
        self.metadata.kv_lens_cuda_runtime[row] = end
        positions = torch.arange(start, end)
        self._new_rows.append(torch.stack([ids[positions // page_size], positions % page_size]))
