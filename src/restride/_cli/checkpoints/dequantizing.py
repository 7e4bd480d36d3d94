"""Plain floats from a quantised checkpoint, or from a GGUF file."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from restride._api import permute
from restride._base.dtypes import FLOAT32, DType
from restride._base.errors import ArgumentError
from restride._cli.checkpoints.casting import casting
from restride._cli.checkpoints.checkpoint import mapped, naming, on_device, opened_checkpoint
from restride._cli.checkpoints.layers import Layers, StoredLayer
from restride._cli.checkpoints.methods import read_quantization
from restride._cli.checkpoints.names import is_gpt_oss_stack
from restride._cli.checkpoints.repacking import check_no_scaled_activation
from restride._cli.checkpoints.settings import files_with, model_dtype
from restride._cli.checkpoints.values import largest_magnitude
from restride._cli.checkpoints.writing import (
    Step,
    Written,
    check_target,
    computing,
    copying,
    size_of,
    write_checkpoint,
    write_shard,
)
from restride._cli.files import gguf
from restride._cli.files.casts import Cast
from restride._cli.files.convert import Progress
from restride._cli.files.replacing import check_room, replacing, unwritable
from restride._cli.files.tensors import FileTensor, Header
from restride._weights import Scheme, Stored15, dequantize

_CHANGE_THE_WEIGHTS = ("rotation", "adapter")


class Dequantized(NamedTuple):
    sources: Sequence[Scheme]
    layers: int
    dtype: DType
    written: Written
    has_quantised_activations: bool = False


def dequantize_checkpoint(
    source: Path, target: Path, wanted: DType | None, stored_15: Stored15, device: str, progress: Progress
) -> Dequantized:
    with opened_checkpoint(source, "dequantise") as checkpoint:
        folder, steps = checkpoint.folder, []
        check_target(folder, target)
        quantization = read_quantization(folder)
        if key := next((key for key in quantization.bound if key in _CHANGE_THE_WEIGHTS), None):
            raise folder.refusal(
                f"its configuration has the setting {key}, which a plain model's loader would not apply"
            )
        layers = Layers(checkpoint, quantization, stored_15)
        check_no_scaled_activation(quantization, layers.others, "")
        dtype = wanted or model_dtype(folder.required_config()) or FLOAT32
        for layer, found in layers.examined():
            progress(f"checking {layer.name}", 0, 1)
            compute = partial(_layer_values, layer, dtype, stored_15, device)
            if is_gpt_oss_stack(layer.name) and len(found.shape) == 3 and _is_gpt_oss(folder.config):
                experts, n, k = found.shape
                header, compute = Header(layer.name, dtype, (experts, k, n)), partial(_transposed, compute)
            else:
                header = Header(f"{layer.name}.weight", dtype, found.shape)
            steps.append(computing(layer.codes.name, {"weight": header}, compute))
        steps += _others(layers.others, wanted, device)
        written = write_checkpoint(checkpoint, target, steps, files_with(folder, None, wanted), progress)
    has_activations = bool(quantization.activations or layers.activation_scales)
    return Dequantized(quantization.schemes, len(layers), dtype, written, has_activations)


def dequantize_gguf(
    source: Path, target: Path, wanted: DType | None, device: str, progress: Progress
) -> Dequantized:
    if target.suffix.lower() != ".safetensors":
        raise unwritable(target, "the tensors of a .gguf file go into a .safetensors file")
    if os.path.lexists(target):
        raise unwritable(target, "it exists; remove it, or name another")
    dtype, done = wanted or FLOAT32, 0
    with gguf.opened_whole(source) as contents, replacing(target) as file:
        others = {tensor.name: tensor for tensor in contents.tensors}
        quantised, steps = [each for each in contents.tensors if isinstance(each, gguf.QuantisedTensor)], []
        for tensor in quantised:
            if tensor.scheme is None:
                raise ArgumentError(
                    f"{tensor.name} has the type {tensor.type_name}, which restride does not read"
                )
            del others[tensor.name]
            has_scale = "scale" in tensor.scheme.keys
            scale = others.pop(tensor.name.removesuffix(".weight") + ".scale", None) if has_scale else None
            header = Header(tensor.name, dtype, tensor.weight_shape)
            compute = partial(_gguf_values, tensor, tensor.scheme, scale, dtype, device)
            steps.append(computing(tensor.name, {"weight": header}, compute))
        steps += _others(list(others.values()), wanted, device)
        check_room(target, total := size_of(steps))
        for name, nbytes in write_shard(file, steps, {"format": "pt"}):
            done += nbytes
            progress(name, done, total)
    schemes = dict.fromkeys(tensor.scheme for tensor in quantised if tensor.scheme)
    return Dequantized(list(schemes), len(quantised), dtype, Written(total, (), ()))


def _is_gpt_oss(config: Mapping[str, Any] | None) -> bool:
    return bool(config and config.get("model_type") == "gpt_oss")


def _others(tensors: Sequence[FileTensor], dtype: DType | None, device: str) -> list[Step]:
    if not (dtype and tensors):
        return [*map(copying, tensors)]
    return casting(tensors, Cast(dtype, device=device), "give a wider --dtype")[0]


def _layer_values(layer: StoredLayer, dtype: DType, stored_15: Stored15, device: str) -> dict[str, Any]:
    with naming(layer.prefix):
        tensors = layer.arrays(device)
        values = dequantize(tensors, layer.scheme.name, dtype=dtype, k=layer.k, stored_15=stored_15)
    return _checked(values, layer.prefix + layer.scheme.scales.key, dtype)


def _transposed(compute: partial[dict[str, Any]]) -> dict[str, Any]:
    return {key: permute(values, (0, 2, 1)) for key, values in compute().items()}


def _gguf_values(
    tensor: FileTensor, scheme: Scheme, scale: FileTensor | None, dtype: DType, device: str
) -> dict[str, Any]:
    if not tensor.nbytes:
        return {"weight": np.empty(0, np.uint8)}
    # A scale is for the whole tensor, or there is one for each expert.
    is_stack = scale and math.prod(scale.shape) > 1 and len(tensor.shape) == 3
    blocks = mapped(tensor) if is_stack else mapped(tensor).reshape(-1, tensor.shape[-1])
    with naming(f"{tensor.name}: "):
        tensors = {"blocks": on_device(blocks, device), "scale": scale and mapped(scale)}
        values = dequantize(tensors, scheme.name, dtype=dtype)
    return _checked(values, tensor.name, dtype)


def _checked(values: Any, name: str, dtype: DType) -> dict[str, Any]:
    values = on_device(values, "cpu")
    if math.isnan(peak := largest_magnitude(values)):
        raise ArgumentError(f"{name} gives weights that are NaN; the layer is damaged")
    if math.isinf(peak):
        advice = "; give a wider --dtype" * (dtype.largest_float < FLOAT32.largest_float / 2)
        raise ArgumentError(f"{name} gives weights that {dtype} cannot hold{advice}")
    return {"weight": values}
