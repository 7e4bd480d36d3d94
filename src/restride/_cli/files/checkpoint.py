"""Repacking a quantised checkpoint: check every layer first, then write shard by shard and layer by layer."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._cli.files import safetensors
from restride._cli.files.convert import Progress
from restride._cli.files.kinds import opened
from restride._cli.files.model_folder import CONFIG, ModelFolder, check_vacant, staging
from restride._cli.files.quantization_config import AWQ_FILE, GPTQ_FILE, Survey, read_quantization
from restride._cli.files.region import Region
from restride._cli.files.replacing import check_room, unwritable
from restride._cli.files.tensors import FileTensor, Header, quoted
from restride._cli.files.transfer import copy_tensor
from restride._format.groups import MIDDLE_CODE
from restride._weights import G_IDX, QWEIGHT, QZEROS, SCALES, SCHEMES, Findings, examine, repack


class Outcome(NamedTuple):
    src: str
    layers: int
    copied_tensors: int
    nbytes: int
    left_out: Sequence[str]
    """Files of the input that the output has no copy of."""


class _Shard(NamedTuple):
    """What goes into one file of the output."""

    metadata: Mapping[str, str]
    copied: list[FileTensor]
    repacked: dict[str, dict[str, Header]]
    """By layer and key. A layer's tensors may be spread over several shards."""

    @property
    def headers(self) -> list[Header]:
        copies = (Header(each.name, each.dtype, each.shape, each.record) for each in self.copied)
        repacked = (header for layer in self.repacked.values() for header in layer.values())
        return sorted((*copies, *repacked), key=lambda header: header.name)


def repack_checkpoint(source: Path, target: Path, dst: str, stored_15: Any, progress: Progress) -> Outcome:
    folder = ModelFolder(source)
    if folder.contains(target):
        raise unwritable(target, "it is within the model's folder, which stays untouched; name another")
    check_vacant(target)
    others, left_out = folder.other_files()
    others = [name for name in others if name not in (CONFIG, GPTQ_FILE, AWQ_FILE)]

    with ExitStack() as inputs:
        checkpoint = _Checkpoint(folder, inputs, dst, stored_15)
        shards, configs = checkpoint.plan(progress)
        total = sum(header.nbytes for shard in shards.values() for header in shard.headers)
        with staging(target) as staged:
            check_room(staged / CONFIG, total + sum(folder.file(name).stat().st_size for name in others))
            done = 0
            for name, shard in shards.items():
                with _created(staged / name) as file:
                    for label, nbytes in checkpoint.write(shard, file):
                        done += nbytes
                        progress(label, done, total)
            for name in others:
                with folder.file(name).open("rb") as original, _created(staged / name) as file:
                    shutil.copyfileobj(original, file)
            for name, contents in (_index_file(folder, shards, total) | configs).items():
                with _created(staged / name) as file:
                    file.write(json.dumps(contents, indent=2).encode() + b"\n")
    copied = sum(len(shard.copied) for shard in shards.values())
    return Outcome(checkpoint.src.name, len(checkpoint.layers), copied, total, left_out)


class _Checkpoint:
    """The input, with its shards open."""

    def __init__(self, folder: ModelFolder, stack: ExitStack, dst: str, stored_15: Any) -> None:
        self._folder, self._stored_15 = folder, stored_15
        self._quantization = read_quantization(folder)
        self.src, self._dst = SCHEMES[self._quantization.scheme], SCHEMES[dst]
        self._shards = {
            name: stack.enter_context(opened(folder.file(name), safetensors.read)) for name in folder.shards
        }
        self._tensors = {each.name: each for contents in self._shards.values() for each in contents.tensors}
        self._shard_of = self._locate()
        parts = (name.rpartition(".") for name in self._tensors)
        self.layers = dict.fromkeys(
            layer for layer, _, key in parts if layer and key in (QWEIGHT, QZEROS, G_IDX)
        )
        if not self.layers:
            raise self._folder.refusal(f"none of its tensors is a layer's {QWEIGHT}")

    def _locate(self) -> dict[str, str]:
        shard_of: dict[str, str] = {}
        for shard, contents in self._shards.items():
            for tensor in contents.tensors:
                if shard_of.setdefault(tensor.name, shard) != shard:
                    raise self._folder.refusal(
                        f"{quoted(tensor.name)} is in both {shard_of[tensor.name]!r} and {shard!r}"
                    )
        for name, shard in self._folder.index.shard_of.items() if self._folder.index else ():
            if shard_of.get(name) != shard:
                raise self._folder.refusal(
                    f"{quoted(name)} is missing from {shard!r}, where the index has it"
                )
        return shard_of

    def plan(self, progress: Progress) -> tuple[dict[str, _Shard], dict[str, dict[str, Any]]]:
        """The shards and the configuration files to write. Whatever is refused is refused here."""
        shards = {name: _Shard(contents.metadata, [], {}) for name, contents in self._shards.items()}
        unquantised = []
        for name, tensor in self._tensors.items():
            module, _, key = name.rpartition(".")
            if module in self.layers and key in self.src.keys:
                continue
            if key == SCALES and self.src.name == "awq" != self._dst.name:
                raise self._folder.refusal(
                    f"{quoted(name)} has no qweight; if it scales an activation, only awq's loaders would apply it"
                )
            if key == "weight" and len(tensor.shape) == 2 and module not in self.layers:
                unquantised.append(module)
            shards[self._shard_of[name]].copied.append(tensor)

        is_symmetric = True
        for name in self.layers:
            progress(f"checking {name}", 0, 1)
            layer, zero_points, _ = self._checked(name)
            is_symmetric &= bool((zero_points == MIDDLE_CODE).all())
            for key, spec in layer.specs(self._dst).items():
                shard = shards[self._shard_of.get(f"{name}.{key}") or self._shard_of[f"{name}.{QWEIGHT}"]]
                shard.repacked.setdefault(name, {})[key] = Header(f"{name}.{key}", spec.dtype, spec.shape)
        configs = self._quantization.files_for(self._dst.name, Survey(self.layers, unquantised, is_symmetric))
        return {name: shard for name, shard in shards.items() if shard.headers}, configs

    def write(self, shard: _Shard, file: IO[bytes]) -> Iterator[tuple[str, int]]:
        """Yields a name and the bytes written for it, piece by piece."""
        regions = {
            header.name: region for header, region in safetensors.write(file, shard.headers, shard.metadata)
        }
        for tensor in shard.copied:
            yield from ((tensor.name, nbytes) for nbytes in copy_tensor(tensor, regions[tensor.name]))
        for name, headers in shard.repacked.items():
            self._write_layer(name, {key: regions[header.name] for key, header in headers.items()})
            yield name, sum(header.nbytes for header in headers.values())

    def _write_layer(self, name: str, regions: Mapping[str, Region]) -> None:
        tensors = repack(self._read(name), self.src.name, self._dst.name, stored_15=self._stored_15)
        for key, region in regions.items():
            region.write(0, tensors[key].reshape(-1).view(np.uint8))

    def _read(self, name: str) -> dict[str, Any]:
        tensors = (self._tensors.get(f"{name}.{key}") for key in self.src.keys)
        return {key: self._mapped(each) for key, each in zip(self.src.keys, tensors, strict=True) if each}

    def _checked(self, name: str) -> Findings:
        try:
            layer, _, order = found = examine(self._read(name), self.src, self._dst, None, self._stored_15)
        except (ArgumentError, ArgumentTypeError) as error:
            # These messages start with a tensor's key.
            raise type(error)(f"{name}.{error}") from None
        expected = self._quantization.group_size(layer.k, self._dst.name)
        if order is None and expected not in (None, layer.group):
            raise self._folder.refusal(
                f"{name}.{SCALES} has groups of {layer.group}, but the configuration says {expected}"
            )
        return found

    def _mapped(self, tensor: FileTensor) -> Any:
        if tensor.dtype.kind == "opaque":
            raise ArgumentTypeError(
                f"{tensor.name.rpartition('.')[2]} has dtype {tensor.dtype}, which no scheme uses"
            )
        with tensor.open() as region:
            return region.read(0, tensor.nbytes).view(tensor.dtype.to_numpy()).reshape(tensor.shape)


def _index_file(folder: ModelFolder, shards: Mapping[str, _Shard], total: int) -> dict[str, dict[str, Any]]:
    if folder.index is None:
        return {}
    name, contents = folder.index
    metadata = contents["metadata"] if isinstance(contents.get("metadata"), dict) else {}
    shard_of = sorted((header.name, file) for file, shard in shards.items() for header in shard.headers)
    return {name: contents | {"metadata": metadata | {"total_size": total}, "weight_map": dict(shard_of)}}


@contextmanager
def _created(path: Path) -> Iterator[IO[bytes]]:
    """A new file, which is on the disk before its folder gets a name that says so."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
