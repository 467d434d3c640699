"""Running a step: prepare the metadata once, then call the model or replay a graph."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from trtllm_kimi.attention_backend.cache import KvCacheManager, PagedLatentCache
from trtllm_kimi.attention_backend.metadata import AttentionMetadata
from trtllm_kimi.executor.graphs import GenerationGraphs, graph_shapes
from trtllm_kimi.executor.settings import LlmArgs
from trtllm_kimi.executor.step import Row, Step
from trtllm_kimi.log import warn_once
from trtllm_kimi.mamba import RecurrentRows, RecurrentStateCache
from trtllm_kimi.model.decoder import KimiForCausalLM
from trtllm_kimi.ops.runtime.tiers import Tier, record_tiers


class ModelRunner:
    """The model, its metadata and its graphs. It knows rows, but no requests."""

    def __init__(
        self,
        args: LlmArgs,
        model: KimiForCausalLM,
        latent_cache: PagedLatentCache,
        recurrent_cache: RecurrentStateCache,
    ) -> None:
        self.model = model
        self.latent_cache = latent_cache
        self.recurrent_cache = recurrent_cache
        self.metadata = AttentionMetadata(
            args.max_running,
            args.max_num_tokens,
            args.max_cached_len,
            KvCacheManager(latent_cache, recurrent_cache),
            args.device,
            mamba_metadata_cls=model.mamba_metadata_cls,
        )
        self._args = args
        self._graphs: GenerationGraphs | None = None

    def run(self, step: Step, context_logit_rows: Sequence[int] = ()) -> tuple[torch.Tensor, str]:
        """Return logits, which the next step may overwrite, and the name of the path taken.

        The logits are those of the tokens `context_logit_rows`, then of every generation token.
        If they are more than `max_logit_rows`, they are on the CPU.
        """
        num_generation_tokens = sum(len(row.token_ids) for row in step.generations)
        batch_size = len(step.generations)
        if self._graphs and not step.contexts and (padded := self._graphs.padded_size(batch_size)):
            tokens = num_generation_tokens // batch_size
            self._prepare(Step([], step.generations + self.padding(padded - batch_size, tokens)))
            logits = self._graphs.replay((padded, tokens))
            return logits[:num_generation_tokens], f"{step.kind}, graph"

        first = sum(len(row.token_ids) for row in step.contexts)
        rows = [*context_logit_rows, *range(first, first + num_generation_tokens)]
        # A prompt's last token may be listed twice: to be returned, and to be sampled from.
        most_rows = self._args.max_num_tokens + self._args.max_running
        logit_rows = self.metadata.stage("logit_rows", rows, most_rows)
        hidden = self.model.model(self._prepare(step), self.metadata)
        return self._logits(hidden, logit_rows), f"{step.kind}, eager"

    def capture_graphs(self) -> None:
        """Capture every generation shape, on padding rows, which change no request's data."""
        if not (shapes := graph_shapes(self._args)):
            return
        # All run eagerly first, so that no workspace grows after a graph has taken its address.
        with record_tiers() as tiers:
            for shape in shapes:
                self.run(Step([], self.padding(*shape)))
        if references := [op for op in tiers if Tier.REFERENCE in tiers[op]]:
            warn_once(f"no CUDA graphs: the reference of {references[0]} cannot be captured")
            return
        graphs = GenerationGraphs(shapes, self.model.config.vocab_size, self._args)
        for shape in reversed(shapes):
            input_ids = self._prepare(Step([], self.padding(*shape)))
            graphs.capture(shape, functools.partial(self.model, input_ids, self.metadata))
        self._graphs = graphs

    def padding(self, count: int, tokens: int) -> list[Row]:
        """Return generation rows that own nothing: no pages, and the dummy slot."""
        slot, no_pages = self.recurrent_cache.dummy_slot, np.empty(0, dtype=np.int32)
        return [Row(np.zeros(tokens, dtype=np.int32), 0, slot, no_pages)] * count

    def _logits(self, hidden: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Apply the head. A whole step's logits would take gigabytes, so they go in slices."""
        head, most = self.model.lm_head, self._args.max_logit_rows
        if len(rows) <= most:
            return head(hidden.index_select(0, rows))
        logits = hidden.new_empty(len(rows), self.model.config.vocab_size, device="cpu")
        for target, part in zip(logits.split(most), rows.split(most), strict=True):
            target.copy_(head(hidden.index_select(0, part)))
        return logits

    def _prepare(self, step: Step) -> torch.Tensor:
        """Upload the step, and return its token ids on the device."""
        rows = step.rows
        token_ids = np.concatenate([row.token_ids for row in rows])
        input_ids = self.metadata.stage("input_ids", token_ids, self._args.max_num_tokens)
        reuses = self._args.kv_cache_config.enable_block_reuse
        # With speculation every generation is a verify, which commits the one before it.
        verifies = self._args.speculative_config is not None
        self.metadata.prepare(
            [len(row.token_ids) for row in rows],
            [row.num_cached for row in rows],
            len(step.contexts),
            pages=[row.pages for row in rows],
            recurrent_rows=RecurrentRows(
                slots=[row.slot for row in rows],
                source_slots=[row.source_slot for row in step.contexts] if reuses else None,
                snapshots=[row.snapshots for row in step.contexts] if reuses else None,
                num_accepted=[row.num_accepted for row in step.generations] if verifies else None,
            ),
        )
        return input_ids
