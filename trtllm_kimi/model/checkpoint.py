"""Reading a Hugging Face folder's safetensors, one tensor at a time."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from trtllm_kimi.json_files import read_object

TEXT_PREFIX = "language_model."
_SKIPPED_PREFIXES = ("vision_tower.", "mm_projector.")
_INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"


class Checkpoint:
    """The text model's tensors in a folder, named without K3's prefix.

    Opening reads and checks the header of every shard, so a missing or cut file is found
    before any memory is allocated.
    """

    def __init__(self, model_dir: Path) -> None:
        self._model_dir = model_dir
        self._shards: dict[Path, dict[str, str]] = {}  # path -> our name -> stored name
        for path, listed in _find_shards(model_dir).items():
            with _open_shard(path) as shard:
                stored = shard.keys()
            if absent := set(listed or ()).difference(stored):
                raise ValueError(f"{path} lacks {_name_some(absent)}, which the index puts there")
            self._shards[path] = {
                name.removeprefix(TEXT_PREFIX): name
                for name in listed or stored
                if not name.startswith(_SKIPPED_PREFIXES)
            }

    def check_names(self, expected: Collection[str]) -> None:
        """Raise unless the checkpoint holds exactly the `expected` tensors."""
        found = {name for names in self._shards.values() for name in names}
        if missing := set(expected) - found:
            raise ValueError(f"the checkpoint in {self._model_dir} lacks {_name_some(missing)}")
        if unexpected := found.difference(expected):
            raise ValueError(
                f"the checkpoint in {self._model_dir} holds {_name_some(unexpected)}, "
                "for which the model in its config.json has no place"
            )

    def load(self, loaders: Mapping[str, Callable[[torch.Tensor], None]]) -> None:
        """Pass each tensor to its loader, with a progress bar on a terminal."""
        total = sum(map(len, self._shards.values()))
        with tqdm(total=total, desc="Loading", unit=" tensors", disable=None, leave=False) as bar:
            for path, names in self._shards.items():
                with _open_shard(path) as shard:
                    for name, stored in names.items():
                        try:
                            loaders[name](shard.get_tensor(stored))
                        except ValueError as error:
                            raise ValueError(f"cannot load {stored} from {path}: {error}") from None
                        bar.update()


def _find_shards(model_dir: Path) -> dict[Path, list[str] | None]:
    """Return each shard with the tensors that the index puts in it, or None with no index."""
    index = model_dir / _INDEX
    if not index.is_file():
        if not (model_dir / SINGLE_FILE).is_file():
            raise FileNotFoundError(
                f"{model_dir} has neither {SINGLE_FILE} nor {_INDEX}; "
                "pickled weights (.bin, .pt) are never read"
            )
        return {model_dir / SINGLE_FILE: None}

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
        if not (model_dir / file).is_file():
            raise FileNotFoundError(f"{index} names the shard {file!r}, which is missing")
    return {model_dir / file: names for file, names in sorted(files.items())}


@contextlib.contextmanager
def _open_shard(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as shard:
            yield shard
    except SafetensorError as error:
        raise ValueError(f"{path} is cut short or is not a safetensors file: {error}") from None


def _name_some(names: Collection[str]) -> str:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return f"the tensor {min(names)}{more}"
