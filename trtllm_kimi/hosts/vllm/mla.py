"""The attention backend `TRTLLM_KIMI_MLA`: our decode, with vLLM's context attention."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf, max_decode_query_len

from trtllm_kimi.hosts.vllm import MLA_BACKEND, mla_step, support
from trtllm_kimi.hosts.warmup import warm_mla
from trtllm_kimi.ops.mla.latent import FP8


class MlaBackend(MLACommonBackend):
    """What vLLM asks before it picks a backend."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(support.MLA_CACHES)

    @staticmethod
    def get_name() -> str:
        return MLA_BACKEND

    @staticmethod
    def get_builder_cls() -> type["MlaBuilder"]:
        return MlaBuilder

    @staticmethod
    def get_impl_cls() -> type["MlaImpl"]:
        return MlaImpl

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [576]

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False

    @classmethod
    def validate_configuration(cls, *args: Any, **kwargs: Any) -> list[str]:
        reasons = super().validate_configuration(*args, **kwargs)
        config = get_current_vllm_config_or_none()
        ours = None if config is None else support.mla_refusal(config)
        return reasons if ours is None else [*reasons, ours]


@dataclass
class MlaDecodeMetadata(MLACommonDecodeMetadata):
    """Adds how the step's queries divide among its requests."""

    chains: mla_step.Chains


class MlaBuilder(MLACommonMetadataBuilder):
    """Sends decodes, drafts and short extensions to our kernel."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = mla_step.LONGEST_CHAIN

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # Context parallelism lowers the threshold to 1, and gathers the other ranks' heads.
        self._lengths = max_decode_query_len(vllm_config), self.reorder_batch_threshold
        heads = self.num_heads * self.dcp_world_size
        dtype = FP8 if kv_cache_spec.dtype.itemsize == 1 else kv_cache_spec.dtype
        cache = torch.empty(0, self.page_size, 576, dtype=dtype, device=device)
        for length, ragged in mla_step.chain_forms(*self._lengths):
            q = cache.new_empty(0, length, heads, 576)
            warm_mla(support.VLLM, q, cache, ragged=ragged, lse=self.dcp_world_size > 1)

    def _build_decode(
        self,
        block_table_tensor: torch.Tensor,
        seq_lens_device: torch.Tensor,
        max_seq_len: int,
        query_start_loc_cpu: torch.Tensor,
        query_start_loc_device: torch.Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        dcp_tot_seq_lens_device: torch.Tensor | None,
    ) -> MlaDecodeMetadata:
        return MlaDecodeMetadata(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=dcp_tot_seq_lens_device,
            chains=mla_step.choose_chains(
                query_start_loc_cpu, query_start_loc_device, num_decode_tokens, *self._lengths
            ),
        )


class MlaImpl(MLACommonImpl):
    """One layer's attention."""

    can_return_lse_for_decode = True
    supports_dcp = True
    supports_pcp = False

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: Any,
        layer: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        return mla_step.attend(
            torch.cat(q, dim=-1) if isinstance(q, tuple) else q,
            kv_c_and_k_pe_cache,
            attn_metadata.decode,
            layer,
            self.scale,
            self.need_to_return_lse_for_decode,
        )
