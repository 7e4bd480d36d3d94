"""A model's folder with its shards open, and its tensors as arrays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride._api import permute
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._cli.checkpoints.folder import ModelFolder
from restride._cli.files import safetensors
from restride._cli.files.kinds import opened
from restride._cli.files.tensors import Contents, FileTensor, quoted


class Checkpoint(NamedTuple):
    folder: ModelFolder
    shards: Mapping[str, Contents]
    tensors: Mapping[str, FileTensor]
    shard_of: Mapping[str, str]

    @property
    def unlisted(self) -> list[str]:
        """Tensors that a shard holds but the index does not, and which so are no part of the model."""
        names = (tensor.name for contents in self.shards.values() for tensor in contents.tensors)
        return [name for name in names if name not in self.tensors]


@contextmanager
def opened_checkpoint(path: Path, action: str) -> Iterator[Checkpoint]:
    folder = ModelFolder(path, action)
    with ExitStack() as stack:
        shards = {
            name: stack.enter_context(opened(folder.file(name), safetensors.read)) for name in folder.shards
        }
        tensors = {
            tensor.name: tensor
            for shard, contents in shards.items()
            for tensor in contents.tensors
            if not folder.index or folder.index.shard_of.get(tensor.name) == shard
        }
        shard_of = folder.index.shard_of if folder.index else dict.fromkeys(tensors, folder.shards[0])
        for name, shard in shard_of.items():
            if name not in tensors:
                raise folder.refusal(f"{quoted(name)} is missing from {shard!r}, where the index has it")
        yield Checkpoint(folder, shards, tensors, shard_of)


def is_model_float(tensor: FileTensor) -> bool:
    """Narrower floats are codes, which mean nothing without their scales."""
    return tensor.dtype.kind == "float" and tensor.dtype.bits >= 16


def mapped(tensor: FileTensor) -> NDArray[Any]:
    """Its pages leave memory with the array."""
    if tensor.dtype.bits < 8 or tensor.dtype.kind == "opaque":
        raise ArgumentTypeError(f"{tensor.name} has dtype {tensor.dtype}, which no scheme uses")
    with tensor.open() as region:
        return region.read(0, tensor.nbytes).view(tensor.dtype.to_numpy()).reshape(tensor.shape)


def on_device(array: Any, device: str) -> Any:
    if device == "cpu" and isinstance(array, np.ndarray):
        return array
    moved = permute(array, range(len(array.shape)), device=device)
    return np.asarray(moved) if device == "cpu" else moved


@contextmanager
def naming(prefix: str, key: str = "") -> Iterator[None]:
    """The messages of `restride.weights` start with a tensor's key. `prefix` goes before it, or replaces `key`."""
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        text = str(error).removeprefix(key).replace("give group=", "give --group ")
        raise type(error)(text if text.startswith(prefix) else prefix + text) from None
