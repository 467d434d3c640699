"""The host's pools: recurrent states with interleaved layers, and V1 and V2 latent pages."""

import ctypes
import enum
from dataclasses import dataclass
from types import SimpleNamespace

import torch

FP8 = torch.float8_e4m3fn
ROW = 576


class QuantMode(enum.IntFlag):
    INT8_KV_CACHE = 64
    FP8_KV_CACHE = 128
    NVFP4_KV_CACHE = 2048

    def has_int8_kv_cache(self):
        return QuantMode.INT8_KV_CACHE in self

    def has_fp4_kv_cache(self):
        return QuantMode.NVFP4_KV_CACHE in self


class DataType(enum.Enum):
    HALF, BF16, FP8 = range(3)


@dataclass
class MambaLayerCache:
    conv: torch.Tensor
    temporal: torch.Tensor


class _Manager:
    """Every pool starts as NaN, so reading what no request wrote shows."""

    def __init__(self, config, slots, blocks):
        self.blocks, self.layers = blocks, config.mla_layers
        self.tokens_per_block = config.tokens_per_block
        self.dtype = DataType.FP8 if config.fp8 else DataType.BF16
        device, heads = config.device, config.kda_heads

        def interleaved(shape, dtype):
            shape = (slots, config.kda_layers, *shape)
            return torch.full(shape, torch.nan, dtype=dtype, device=device)

        self._conv = interleaved((3 * heads * 128, 3), config.dtype)
        self._temporal = interleaved((heads, 128, 128), config.state_dtype)
        self.dummy_slot = slots - 1
        self._conv[-1], self._temporal[-1] = 0, 0
        shape = (blocks * self.layers, self.tokens_per_block, ROW)
        pages = torch.full(shape, torch.nan, device=device)
        self.pages = pages.to(FP8 if config.fp8 else torch.bfloat16)

    def mamba_layer_cache(self, layer_idx):
        return MambaLayerCache(self._conv[:, layer_idx], self._temporal[:, layer_idx])

    def rows(self, layer, page_ids):
        """Return a copy of the rows that these ids address for a layer."""
        pages = self.pages.view(torch.uint8)[page_ids.long() + self.first_page(layer)]
        return pages.view(self.pages.dtype).flatten(-3, -2)

    def pool_pointers_and_mapping(self):
        pointers = torch.tensor([[self.pages.data_ptr(), 0]])
        return pointers, torch.tensor([[0, self.first_page(i)] for i in range(self.layers)])


class KVCacheManager(_Manager):
    """V1: a block holds one page for each layer, so ids step by the number of layers."""

    num_pools = 1

    def page_id(self, block):
        return block * self.layers

    def first_page(self, layer):
        return layer

    def extent(self, layer):
        return len(self.pages) - layer


class KVCacheManagerV2(_Manager):
    """V2: a layer's pages are adjacent, and on a GPU the extent passes the mapped memory."""

    enable_swa_scratch_reuse = False

    def page_id(self, block):
        return block

    def first_page(self, layer):
        return layer * self.blocks

    def extent(self, layer):
        return 2**21 if self.pages.is_cuda else self.blocks


class MambaHybridCacheManagerV2(KVCacheManagerV2):
    """K3's default [00458fc2]. The real FlashMLA cannot read it, though the double's fallback can.

    `prepare_flash_mla` takes its page ids from layer group 0 and turns invalid ones into page 0
    [00458fc2]. That group holds the recurrent states [#75670826885, #68306593294], which have no
    page ids [#56110144456]. `attentionOp.cpp` gives FlashMLA this table [#57623691929].
    """

    ssm_layer_group_id = 0


class ResourceManagerType(enum.Enum):
    KV_CACHE_MANAGER = enum.auto()


class ResourceManager:
    """What the engine's `warmup` is given [00458fc2]."""

    def __init__(self, resource_managers):
        self.get_resource_manager = resource_managers.get


def build_trtllm_gen_kv_cache_metadata(
    host_kv_cache_pool_pointers, host_kv_cache_pool_mapping, kv_cache_block_offsets, layer_idx,
    num_kv_heads, tokens_per_block, head_dim, kv_factor, total_num_blocks, kv_cache_quant_mode,
    batch_start, batch_size, dtype, /,
):  # fmt: skip
    """Wrap the layer's base address, as the native function does: the tensor owns no memory."""
    assert kv_factor == 1
    dtype = FP8 if kv_cache_quant_mode & QuantMode.FP8_KV_CACHE else dtype
    pool, layer_in_pool = host_kv_cache_pool_mapping[layer_idx].tolist()
    page_bytes = num_kv_heads * tokens_per_block * head_dim * dtype.itemsize
    address = int(host_kv_cache_pool_pointers[pool, 0]) + layer_in_pool * page_bytes
    memory = _wrap(address, total_num_blocks * page_bytes, kv_cache_block_offsets.device)
    pages = memory.view(dtype).view(total_num_blocks, num_kv_heads, tokens_per_block, head_dim)
    return pages, kv_cache_block_offsets[pool, batch_start : batch_start + batch_size], None


def _wrap(address, size, device):
    if device.type == "cpu":
        return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


SYMBOLS = {
    "_torch.pyexecutor.resource_manager": {
        "KVCacheManager": KVCacheManager,
        "ResourceManagerType": ResourceManagerType,
    },
    "_torch.pyexecutor.kv_cache.kv_cache_manager_v2": {"KVCacheManagerV2": KVCacheManagerV2},
    "_torch.pyexecutor.kv_cache.mamba_cache_manager.common": {"MambaLayerCache": MambaLayerCache},
    "bindings": {"DataType": DataType},
    "bindings.internal": {
        "thop": SimpleNamespace(
            build_trtllm_gen_kv_cache_metadata=build_trtllm_gen_kv_cache_metadata
        )
    },
}
