"""TensorRT-LLM's options that we do not have, and the values at which they ask for nothing new.

Every option also takes None, which leaves it unset there, and an empty list.
"""

import difflib
import numbers
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

Options = Mapping[str, tuple[str | float, ...]]


def _only_unset(names: str) -> dict[str, tuple[()]]:
    return dict.fromkeys(names.split(), ())


def _only(value: str | float, names: str) -> dict[str, tuple[str | float]]:
    return dict.fromkeys(names.split(), (value,))


SAMPLING: Options = {
    **_only(1, "n best_of repetition_penalty top_p_decay early_stopping"),
    **_only(
        0,
        """presence_penalty frequency_penalty length_penalty min_p no_repeat_ngram_size
        beam_search_diversity_rate prompt_ignore_length""",
    ),
    **_only(
        False,
        """use_beam_search include_stop_str_in_output apply_batched_logits_processor
        return_encoder_output return_perf_metrics logprobs_simple_format
        prompt_logprobs_simple_format""",
    ),
    **_only(
        True,
        """detokenize add_special_tokens skip_special_tokens spaces_between_special_tokens
        exclude_input_from_output""",
    ),
    **_only("raw", "logprobs_mode"),
    **_only_unset(
        """bad bad_token_ids embedding_bias logits_processor guided_decoding lookahead_config
        top_p_min top_p_reset_ids beam_width_array truncate_prompt_tokens
        additional_model_outputs"""
    ),
}

LLM: Options = {
    **_only(
        1,
        """tensor_parallel_size pipeline_parallel_size context_parallel_size max_beam_width
        stream_interval""",
    ),
    # -1 leaves the choice to TensorRT-LLM, which on one GPU has only 1.
    **{f"moe_{kind}_parallel_size": (1, -1) for kind in ("tensor", "expert", "cluster")},
    **_only(
        0,
        """num_postprocess_workers batch_wait_timeout_ms batch_wait_timeout_iters
        batch_wait_max_tokens_ratio perf_metrics_max_requests""",
    ),
    **_only(True, "enable_chunked_prefill disable_overlap_scheduler disable_flashinfer_sampling"),
    **_only(
        False,
        """enable_attention_dp enable_lm_head_tp_in_adp enable_lora enable_autotuner
        enable_min_latency enable_iter_perf_stats enable_iter_req_stats print_iter_log
        return_perf_metrics force_dynamic_quantization mm_encoder_only enable_energy_metrics
        enable_layerwise_nvtx_marker sampler_force_async_worker use_cute_dsl_blockscaling_mm
        use_cute_dsl_blockscaling_bmm""",
    ),
    **_only("auto", "tokenizer_mode load_format sampler_type"),
    **_only("pytorch", "backend"),
    # The tokenizer loads only if text needs it, and logits are gathered for whoever asks.
    **dict.fromkeys(("skip_tokenizer_init", "gather_generation_logits"), (False, True)),
    **_only_unset(
        """tokenizer custom_tokenizer revision tokenizer_revision model_kwargs max_input_len
        gpus_per_node cp_config pp_partition attention_dp_config allreduce_strategy moe_config
        attn_backend sparse_attention_config quant_config build_config torch_compile_config
        lora_config peft_cache_config scheduler_config cache_transceiver_config kv_connector_config
        guided_decoding_backend batched_logits_processor reasoning_parser checkpoint_loader
        checkpoint_format orchestrator_type decoding_config enable_tqdm env_overrides sleep_config
        nvfp4_gemm_config garbage_collection_gen0_threshold postprocess_tokenizer_dir max_stats_len
        iter_stats_max_iterations request_stats_max_iterations otlp_traces_endpoint
        layer_wise_benchmarks_config ray_placement_config ray_worker_extension_cls
        ray_worker_nsight_options"""
    ),
}

KV_CACHE: Options = {
    **_only(0, "host_cache_size event_buffer_max_size max_gpu_total_bytes sink_token_length"),
    **_only(False, "enable_partial_reuse use_uvm use_kv_cache_manager_v2"),
    **_only("auto", "mamba_ssm_cache_dtype"),
    **_only_unset(
        """max_attention_window onboard_blocks copy_on_partial_reuse cross_kv_cache_fraction
        secondary_offload_min_priority"""
    ),
}

CUDA_GRAPH: Options = {**_only(True, "enable_padding"), **_only(0, "max_batch_size")}

NGRAM: Options = {**_only(False, "is_use_oldest is_public_pool"), **_only(True, "is_keep_all")}

GENERATE: Options = _only_unset(
    """lora_request prompt_adapter_request kv_cache_retention_config disaggregated_params
    scheduling_params cache_salt"""
)

PROMPT: Options = _only_unset("multi_modal_data mm_processor_kwargs query query_token_ids")


def keep_ours(given: Mapping[str, Any], ours: Collection[str], foreign: Options) -> dict[str, Any]:
    """Return the entries of `given` that are ours, without those that ask for nothing.

    Raises:
        ValueError: An entry is foreign and asks for something, or its name is unknown.
    """
    kept = {}
    for name, value in given.items():
        is_plain = isinstance(value, str | numbers.Number)  # `in` would compare a tensor's items.
        is_unset = value is None or (isinstance(value, list | tuple) and not value)
        if name in foreign and (is_unset or (is_plain and value in foreign[name])):
            continue
        if name in ours:
            kept[name] = value
        elif name in foreign:
            instead = f"only {foreign[name][0]!r} is" if foreign[name] else "leave it unset"
            raise ValueError(f"{name}={reprlib.repr(value)} is not supported; {instead}")
        else:
            close = difflib.get_close_matches(str(name), [*ours, *foreign], n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise ValueError(f"unknown option {name}{hint}")
    return kept
