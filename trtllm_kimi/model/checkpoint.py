"""Reading a Hugging Face folder's safetensors, one tensor at a time."""

import contextlib
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from trtllm_kimi.json_files import read_object
from trtllm_kimi.model.config import ModelConfig
from trtllm_kimi.model.tensor_names import our_names, split_stored

_INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_LFS_POINTER = b"version https://git-lfs"
_NAN_SCALE = 255

Loaders = Mapping[str, Callable[[torch.Tensor], None]]


class Checkpoint:
    """The text model's tensors in a folder, under our names.

    Opening reads and checks the header of every shard, so a missing or cut file, or a config with
    other counts of layers or experts, is found before any model is built.
    """

    def __init__(self, model_dir: Path, config: ModelConfig) -> None:
        self._model_dir = model_dir
        self._shards: dict[Path, dict[str, list[str]]] = {}  # Each file's stored names, to ours.
        self._names: dict[str, str] = {}  # Ours, to the stored ones.
        for path, listed in _find_shards(model_dir).items():
            with _open_shard(path) as shard:
                present = shard.keys()
            if absent := set(listed or ()).difference(present):
                raise ValueError(f"{path} lacks {_name_some(absent)}, which the index puts there")
            named = ((stored, our_names(stored, config)) for stored in listed or present)
            self._shards[path] = {stored: names for stored, names in named if names}
            for stored, names in self._shards[path].items():
                for name in names:
                    if (first := self._names.setdefault(name, stored)) != stored:
                        raise ValueError(
                            f"the checkpoint in {model_dir} holds the tensor {name} twice, "
                            f"as {first} and as {stored}"
                        )
        self._check_count("num_hidden_layers", config.num_hidden_layers, r"layers\.(\d+)\.")
        if config.first_k_dense_replace < config.num_hidden_layers:
            self._check_count("num_experts", config.num_experts, r"\.experts\.(\d+)\.")

    def check(self, meta_loaders: Loaders) -> None:
        """Raise unless the names, shapes and dtypes suit a model that is on the meta device.

        Tensors are memory-mapped and a copy to that device does nothing, so no weight is read.
        """
        if missing := meta_loaders.keys() - self._names.keys():
            raise ValueError(f"the checkpoint in {self._model_dir} lacks {_name_some(missing)}")
        if unexpected := {self._names[name] for name in self._names.keys() - meta_loaders.keys()}:
            raise ValueError(
                f"the checkpoint in {self._model_dir} holds {_name_some(unexpected)}, "
                "for which the model in its config.json has no place"
            )
        self._visit("Checking", lambda name, tensor: meta_loaders[name](tensor))

    def load(self, loaders: Loaders) -> None:
        """Pass each tensor to its loader, once `check` has accepted them."""
        self._visit("Loading", lambda name, tensor: loaders[name](_check_finite(name, tensor)))

    def _check_count(self, key: str, configured: int, pattern: str) -> None:
        found = {match[1] for match in map(re.compile(pattern).search, self._names) if match}
        if len(found) < configured:
            raise ValueError(
                f"{key} is {configured} in config.json, but the checkpoint in {self._model_dir} "
                f"has tensors for {len(found)}"
            )

    def _visit(self, title: str, use: Callable[[str, torch.Tensor], None]) -> None:
        """Call `use` on each tensor, with a progress bar on a terminal."""
        total = len(self._names)
        with tqdm(total=total, desc=title, unit=" tensors", disable=None, leave=False) as bar:
            for path, tensors in self._shards.items():
                with _open_shard(path) as shard:
                    for stored, names in tensors.items():
                        parts = split_stored(stored, shard.get_tensor(stored), len(names))
                        try:
                            for name, part in zip(names, parts, strict=True):
                                use(name, part)
                        except ValueError as error:
                            raise ValueError(f"cannot load {stored} from {path}: {error}") from None
                        bar.update(len(names))


def _check_finite(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if name.endswith(".weight_scale") and tensor.max() == _NAN_SCALE:
        raise ValueError(f"it holds the MXFP4 scale {_NAN_SCALE}, which means NaN")
    # The extremes show a NaN too, in one pass and with no temporary.
    if tensor.is_floating_point() and not all(map(math.isfinite, tensor.aminmax())):
        raise ValueError("it holds NaN or infinity")
    return tensor


def _find_shards(model_dir: Path) -> dict[Path, list[str] | None]:
    """Return each shard with the tensors that the index puts in it, or the one file with None."""
    index, single = model_dir / _INDEX, model_dir / SINGLE_FILE
    files = _read_index(index) if index.is_file() else {}
    missing = [file for file in files if not (model_dir / file).is_file()]
    # When transformers saves one file over shards, it deletes those and leaves their index.
    if single.is_file() and len(missing) == len(files):
        return {single: None}
    if not index.is_file():
        raise FileNotFoundError(
            f"{model_dir} has neither {SINGLE_FILE} nor {_INDEX}; "
            "pickled weights (.bin, .pt) are never read"
        )
    if missing:
        raise FileNotFoundError(f"{index} names the shard {missing[0]!r}, which is missing")
    return {model_dir / file: names for file, names in sorted(files.items())}


def _read_index(index: Path) -> dict[str, list[str]]:
    """Return the tensors of each file that the index names."""
    weight_map = read_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(f, str) for f in weight_map.values()):
        raise ValueError(f"{index} needs a weight_map from tensor names to file names")
    files: dict[str, list[str]] = {}
    for name, file in weight_map.items():
        files.setdefault(file, []).append(name)
    for file in files:
        # Judge the name, not the resolved path: Hugging Face's cache is made of outward symlinks.
        if PurePath(file).anchor or ".." in PurePath(file).parts:
            raise ValueError(f"{index} points outside its folder, to {file!r}")
    return files


@contextlib.contextmanager
def _open_shard(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer; fetch the weights with `git lfs pull`")
    try:
        with safe_open(path, framework="pt") as shard:
            yield shard
    except SafetensorError as error:
        raise ValueError(f"{path} is cut short or is not a safetensors file: {error}") from None


def _name_some(names: Collection[str]) -> str:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return f"the tensor {min(names)}{more}"
