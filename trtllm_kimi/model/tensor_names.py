"""From the names that tools give a checkpoint's tensors to Moonshot's, which are ours."""

import re

import torch

from trtllm_kimi.model.config import ModelConfig

TEXT_PREFIX = "language_model."

_VISION = re.compile(r"(model\.)?(vision_tower|mm_projector|multi_modal_projector)\.")
_PREFIX = re.compile(
    r"^(model\.)?language_model\.(?=model\.|lm_head\.)|(?<=^model\.)language_model\."
)
_FEED_FORWARD = re.compile(r"(model\.layers\.([0-9]{1,9}))\.(?:mlp|block_sparse_moe)\.(.*)")
_EXPERT = re.compile(r"(?<=[0-9]\.)(gate|up|down)_proj(?=\.)")
_MATRICES = {"gate": "w1", "up": "w3", "down": "w2"}
_STACKED = {"experts.gate_up_proj": ("w1", "w3"), "experts.down_proj": ("w2",)}


def our_names(stored: str, config: ModelConfig) -> list[str]:
    """Return the tensors that a stored one holds: none, one, or several that were joined."""
    name = stored.replace("_orig_mod.", "")  # torch.compile's wrapper, of the model or a part.
    if _VISION.match(name):
        return []
    name = _PREFIX.sub("", name).replace(".forget_gate.", ".")
    if name.endswith(".self_attn.conv1d.weight"):
        return [name.replace(".conv1d.", f".{part}_conv1d.") for part in "qkv"]
    if not (match := _FEED_FORWARD.fullmatch(name)):
        return [name]
    # transformers gives dense and sparse layers one name: either, depending on how it saves.
    layer, index, rest = match.groups()
    module = "mlp" if int(index) < config.first_k_dense_replace else "block_sparse_moe"
    if rest in _STACKED:
        experts = (f"{layer}.{module}.experts.{e}" for e in range(config.num_experts))
        return [f"{expert}.{matrix}.weight" for expert in experts for matrix in _STACKED[rest]]
    return [f"{layer}.{module}.{_EXPERT.sub(lambda found: _MATRICES[found[1]], rest)}"]


def split_stored(stored: str, tensor: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    """Return views of the `count` tensors that `our_names` lists. Their shapes are unchecked."""
    if tensor.dtype == torch.float8_e8m0fnu:  # The bytes of MXFP4 scales, under their own dtype.
        tensor = tensor.view(torch.uint8)
    if stored.endswith(tuple(_STACKED)) and tensor.dim() == 3:
        tensor = tensor.flatten(0, 1)
    return torch.atleast_1d(tensor).tensor_split(count)
