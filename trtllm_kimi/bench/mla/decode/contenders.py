"""MLA decode, ours and the peers', on an `MlaProblem`. Only the peers may plan untimed."""

import dataclasses
import importlib
from collections.abc import Sequence

import torch

from trtllm_kimi.bench import peers
from trtllm_kimi.bench.comparison import Call, Contender, Unavailable
from trtllm_kimi.bench.mla.decode.problem import SOFTMAX_SCALE, MlaProblem
from trtllm_kimi.ops import mla_decode
from trtllm_kimi.ops.mla.latent import LATENT_DIM, ROW_DIM
from trtllm_kimi.ops.runtime.tiers import capability, multiprocessor_count

_FLASHINFER_WORKSPACE_BYTES = 128 << 20
_FLASH_ATTENTION_SPLITS = 32  # vLLM's limit in steps that CUDA graphs can hold


def ours(problem: MlaProblem) -> Call:
    """Each call allocates its scratch, as FlashMLA's do, so a graph's calls share that memory."""
    arguments = problem._asdict()
    return lambda: (mla_decode(**arguments, bmm1_scale=SOFTMAX_SCALE),)


def apart(contender: Contender) -> Contender:
    """Put a tiny ordinary kernel before each call, so that it cannot overlap the previous one."""

    def prepare(problem: MlaProblem) -> Call:
        attend, divider = contender.prepare(problem), torch.zeros(1, device=problem.q.device)

        def call() -> Sequence[torch.Tensor]:
            divider.neg_()
            return attend()

        return call

    return dataclasses.replace(contender, prepare=prepare)


def _require_hopper(problem: MlaProblem) -> None:
    if capability(problem.q.device) != (9, 0):
        raise Unavailable("it runs on Hopper only")


def _flash_mla_fp8(problem: MlaProblem) -> Call:
    _require_hopper(problem)
    ops = peers.vllm_ops("_flashmla_extension_C")
    q, kv_cache, block_table, seq_lens = problem[:4]
    _, tokens, heads, _ = q.shape
    plan = ops.get_mla_decoding_metadata_dense_fp8(seq_lens, tokens * heads, 1)
    one = torch.ones(1, device=q.device)
    step = q, kv_cache.unsqueeze(2), LATENT_DIM, seq_lens, block_table, SOFTMAX_SCALE, tokens > 1
    return lambda: ops.fwd_kvcache_mla_fp8(*step, *plan, one, one)[:1]


def _flash_mla_bf16(problem: MlaProblem) -> Call:
    """On an FP8 problem it reads the same values from a bf16 cache, at twice the bytes."""
    _require_hopper(problem)
    decode = peers.vllm_ops("_flashmla_C").dense_decode_fwd
    q, kv_cache = problem.q.bfloat16(), problem.kv_cache.bfloat16().unsqueeze(2)
    causal = q.shape[1] > 1
    step = q, kv_cache, LATENT_DIM, problem.seq_lens, problem.block_table, SOFTMAX_SCALE, causal
    plan = decode(*step, None, None, None)[2:]
    return lambda: decode(*step, *plan, None)[:1]


def _flash_attention_bf16(problem: MlaProblem) -> Call:
    """FlashAttention-3 as vLLM's default MLA backend calls it, also on a bf16 cache."""
    _require_hopper(problem)
    ops = peers.vllm_ops("vllm_flash_attn/_vllm_fa3_C", "_vllm_fa3_C")
    q, kv_cache, block_table, seq_lens, cu_seqlens, longest = problem
    if cu_seqlens is None:
        longest = q.shape[1]
        cu_seqlens = longest * torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    q_latent, q_rope = q.flatten(0, -3).bfloat16().tensor_split([LATENT_DIM], -1)
    latent, rope = kv_cache.bfloat16().unsqueeze(2).tensor_split([LATENT_DIM], -1)
    sizes, window = (longest, int(seq_lens.max())), (-1, -1)
    plan = ops.get_scheduler_metadata(
        len(seq_lens), *sizes, q.shape[-2], 1, ROW_DIM - LATENT_DIM, LATENT_DIM, torch.bfloat16,
        seq_lens, cu_seqlens, *[None] * 4, kv_cache.shape[1], 0, True, *window, False,
        _FLASH_ATTENTION_SPLITS, None, 0,
    )  # fmt: skip
    arguments = (
        q_rope, rope, latent, None, None, q_latent, None, cu_seqlens, *[None] * 3, seq_lens,
        *sizes, block_table, *[None] * 8, SOFTMAX_SCALE, True, *window, 0.0, True, plan,
        _FLASH_ATTENTION_SPLITS, None, 0, None, 1, 0, None,
    )  # fmt: skip
    return lambda: ops.fwd(*arguments)[:1]


def _flashinfer_bf16(problem: MlaProblem) -> Call:
    """Its fa3 backend, also on a bf16 cache. nvcc builds it at the first call."""
    _require_hopper(problem)
    mla = importlib.import_module("flashinfer.mla")
    q, kv_cache, block_table, seq_lens = problem[:4]
    batch, tokens, heads, _ = q.shape
    workspace = torch.empty(_FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=q.device)
    wrapper = mla.BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
    starts = tokens * torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    wrapper.plan(
        metadata=mla.MLAPlanMetadata.dense(starts, block_table, seq_lens),
        num_heads=heads,
        head_dim_ckv=LATENT_DIM,
        head_dim_kpe=ROW_DIM - LATENT_DIM,
        page_size=kv_cache.shape[1],
        causal=tokens > 1,
        sm_scale=SOFTMAX_SCALE,
        q_data_type=torch.bfloat16,
        kv_data_type=torch.bfloat16,
    )
    q, kv_cache = q.flatten(0, 1).bfloat16(), kv_cache.bfloat16()
    return lambda: (wrapper.run(query=q, kv_cache=kv_cache),)


def _vllm_triton(problem: MlaProblem) -> Call:
    """It takes a bf16 query, one token a request."""
    decode = peers.vllm_kernels("v1/attention/ops/triton_decode_attention.py").decode_attention_fwd
    q, kv_cache = problem.q.squeeze(1).bfloat16(), problem.kv_cache.unsqueeze(2)
    batch, heads, _ = q.shape
    # As vLLM's backend chooses: a power of two, for 512 rows each, and at most two an SM.
    wanted = max(int(problem.seq_lens.max()) // 512, 1)
    splits = min(1 << (wanted - 1).bit_length(), 2 * multiprocessor_count(q.device))
    out = q.new_empty(batch, heads, LATENT_DIM)
    log_sums = torch.empty(batch, heads, device=q.device)
    partials = torch.empty(batch, heads, splits, LATENT_DIM + 1, device=q.device)
    one = torch.ones((), device=q.device)
    arguments = (
        q, kv_cache, kv_cache[..., :LATENT_DIM], out, log_sums, problem.block_table,
        problem.seq_lens, partials, splits, SOFTMAX_SCALE, kv_cache.shape[1],
    )  # fmt: skip

    def call() -> tuple[torch.Tensor]:
        decode(*arguments, k_scale=one, v_scale=one, is_mla=True)
        return (out,)

    return call


FLASH_MLA_FP8 = Contender("FlashMLA FP8", _flash_mla_fp8)
FLASH_MLA_BF16 = Contender("FlashMLA bf16", _flash_mla_bf16)
FLASH_ATTENTION_BF16 = Contender("FA3 bf16", _flash_attention_bf16)
FLASHINFER_BF16 = Contender("FlashInfer bf16", _flashinfer_bf16)
VLLM_TRITON = Contender("vLLM Triton", _vllm_triton)
