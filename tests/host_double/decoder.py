"""A checkpoint's tokens through the double: its mixers, attention, residuals and experts.

The order of a layer is that of `KimiLinearDecoderLayer.forward` [00458fc2]. Projections, context
attention, routing and the dense FFNs, which stay the host's, are plain PyTorch here.
"""

import json
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.host_double.attention import attend
from tests.host_double.engine import PADDING, Config, Engine
from tests.host_double.modeling import modeling, rms_norm
from tests.host_double.moe import situ


class Decoder(Engine):
    """Request r's tokens are `self.tokens[r]`. For Kimi Linear, only `attention` applies."""

    def __init__(self, folder, **options):
        config = json.loads((folder / "config.json").read_text())
        self.text = text = SimpleNamespace(**config.get("text_config", config))
        linear, self.tokens = text.linear_attn_config, {}
        self.kda_layers = [layer - 1 for layer in linear["kda_layers"]]
        self.mla_layers = [layer - 1 for layer in linear["full_attn_layers"]]
        tensors = load_file(folder / "model.safetensors", device=str(options.get("device", "cpu")))
        self.weights = {name.removeprefix("language_model."): t for name, t in tensors.items()}
        options |= {"architecture": config["architectures"][0], "q_scaling": 1.0}
        options |= {"kda_layers": len(self.kda_layers), "kda_heads": linear["num_heads"]}
        options |= {"mla_layers": len(self.mla_layers), "mla_heads": text.num_attention_heads}
        options["gate_lower_bound"] = linear.get("gate_lower_bound")
        options["full_rank_gate"] = linear.get("use_full_rank_gate", False)
        if latent_size := getattr(text, "routed_expert_hidden_size", None):
            options["moe_layers"] = text.num_hidden_layers - text.first_k_dense_replace
            options |= {"experts": text.num_experts, "expert_size": text.moe_intermediate_size}
            options["latent_size"] = latent_size
        super().__init__(Config(**options))

    def load_weights(self):
        for layer, mixer in zip(self.kda_layers, self.text_model.mixers, strict=True):
            name = f"model.layers.{layer}.self_attn"
            convs = [self._weight(f"{name}.{section}_conv1d")[:, 0] for section in "qkv"]
            mixer.conv_weight.data.copy_(torch.cat(convs))
            mixer.A_log.data.copy_(self.weights[f"{name}.A_log"].flatten()[: mixer.num_heads])
            mixer.dt_bias.data.copy_(self.weights[f"{name}.dt_bias"])
            mixer.o_norm.weight.data.copy_(self._weight(f"{name}.o_norm"))
            mixer.finalize_decode_weights()
        for layer, moe in enumerate(self.text_model.moes, self.text.first_k_dense_replace):
            moe.load(self.weights, f"model.layers.{layer}.block_sparse_moe.experts")

    @torch.inference_mode()
    def step(self, contexts=None, generations=()):
        """Return the logits of the step's tokens, contexts first."""
        ids = []
        for request, count in (*(contexts or {}).items(), *((each, 1) for each in generations)):
            start = 0 if request is PADDING else self.cached[request]
            ids += self.tokens.get(request, range(256))[start : start + count]
        self.prepare(contexts, generations)
        host, total = modeling(), self._weight("model.embed_tokens")[ids]
        bank, blocks = total.new_full((self.text.num_hidden_layers, *total.shape), torch.nan), 0
        for layer in range(self.text.num_hidden_layers):
            name = f"model.layers.{layer}"
            before = self._mix_modules(f"{name}.self_attention_res", f"{name}.input_layernorm")
            after = self._mix_modules(f"{name}.mlp_res", f"{name}.post_attention_layernorm")
            if blocks:
                x = host._apply_attn_res_and_rmsnorm(total, bank[:blocks], *before)
            else:
                x = self._norm(total, f"{name}.input_layernorm")
            x = self.attention(layer, x)
            if layer % self.text.attn_res_block_size == 0:
                bank[blocks], blocks, total = total, blocks + 1, x
                x = host._apply_attn_res_and_rmsnorm(total, bank[:blocks], *after)
            else:
                total, x = host._apply_attn_res_add_and_rmsnorm(total, x, bank[:blocks], *after)
            is_dense = layer < self.text.first_k_dense_replace
            total = total + (self._ffn(x, f"{name}.mlp") if is_dense else self._moe(layer, x))
        last = self._mix_modules("model.output_attn_res", "model.norm")
        return self._linear(
            host._apply_attn_res_and_rmsnorm(total, bank[:blocks], *last), "lm_head"
        )

    @torch.inference_mode()
    def attention(self, layer, x):
        """Run a layer's `self_attn` on the prepared step."""
        name = f"model.layers.{layer}.self_attn"
        core = self._kda(layer, x, name) if layer in self.kda_layers else self._mla(layer, x, name)
        return self._linear(core, f"{name}.o_proj")

    def _kda(self, layer, x, name):
        gate = ("g_proj",) if self.config.full_rank_gate else ("g_a_proj", "g_b_proj")
        paths = (("q_proj",), ("k_proj",), ("v_proj",), gate, ("f_a_proj", "f_b_proj"), ("b_proj",))
        parts = [self._linear(x, *(f"{name}.{each}" for each in path)) for path in paths]
        projected = torch.cat(parts, dim=1)
        width = projected.shape[1]
        projected = F.pad(projected, (0, -width % 16))[:, :width]
        return self.text_model.mixers[self.kda_layers.index(layer)](projected, self.metadata)

    def _mla(self, layer, x, name):
        index, metadata = self.mla_layers.index(layer), self.metadata
        attention, heads = self.text_model.attentions[index], self.config.mla_heads
        if self.text.q_lora_rank:
            q = self._norm(self._linear(x, f"{name}.q_a_proj"), f"{name}.q_a_layernorm")
            q = self._linear(q, f"{name}.q_b_proj")
        else:
            q = self._linear(x, f"{name}.q_proj")
        latent, shared = self._linear(x, f"{name}.kv_a_proj_with_mqa").split((512, 64), dim=1)
        rows = torch.cat([self._norm(latent, f"{name}.kv_a_layernorm"), shared], dim=1)
        self.write_rows(index, rows)
        keys, values = self._weight(f"{name}.kv_b_proj").view(heads, 256, 512).chunk(2, dim=1)
        q, q_shared = q.unflatten(1, (heads, 192)).split((128, 64), dim=2)
        q = torch.cat([torch.einsum("thd,hdc->thc", q, keys), q_shared], dim=2)
        split = metadata.num_ctx_tokens
        contexts = q[:split].split(metadata.seq_lens[: metadata.num_contexts].tolist())
        outputs = [attend(attention, each, metadata, row) for row, each in enumerate(contexts)]
        if metadata.num_generations:
            outputs.append(attention.forward(q[split:].flatten(1).bfloat16(), metadata))
        out = torch.cat([each.to(x.dtype) for each in outputs]).unflatten(1, (heads, 512))
        out = torch.einsum("thc,hdc->thd", out, values).flatten(1)
        has_gate = getattr(self.text, "mla_use_output_gate", False)
        return out * self._linear(x, f"{name}.g_proj").sigmoid() if has_gate else out

    def _moe(self, layer, x):
        name = f"model.layers.{layer}.block_sparse_moe"
        scores = F.linear(x.float(), self.weights[f"{name}.gate.weight"].float()).sigmoid()
        biased = scores + self.weights[f"{name}.gate.e_score_correction_bias"]
        ids = biased.topk(self.text.num_experts_per_token).indices
        chosen = scores.gather(1, ids)
        moe = self.text_model.moes[layer - self.text.first_k_dense_replace]
        latent = self._linear(x, f"{name}.routed_expert_down_proj")
        latent = moe(latent, ids, chosen / chosen.sum(1, keepdim=True))
        latent = self._norm(latent, f"{name}.routed_expert_norm")
        routed = self._linear(latent, f"{name}.routed_expert_up_proj")
        return routed + self._ffn(x, f"{name}.shared_experts")

    def _ffn(self, x, name):
        gate, up = (self._linear(x, f"{name}.{half}_proj").float() for half in ("gate", "up"))
        return self._linear(situ(gate, up).to(x.dtype), f"{name}.down_proj")

    def _mix_modules(self, name, output_norm):
        eps = self.text.rms_norm_eps
        return (
            SimpleNamespace(weight=self._weight(f"{name}_proj")),
            SimpleNamespace(weight=self._weight(f"{name}_norm"), eps=eps),
            SimpleNamespace(weight=self._weight(output_norm), variance_epsilon=eps),
        )

    def _norm(self, x, name):
        return rms_norm(x, self._weight(name), self.text.rms_norm_eps)

    def _linear(self, x, *names):
        for name in names:
            x = F.linear(x, self._weight(name))
        return x

    def _weight(self, name):
        return self.weights[f"{name}.weight"].to(self.config.dtype)
