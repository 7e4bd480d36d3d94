"""Repacking a checkpoint. Its configuration, shapes and zero points are checked before anything is written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from restride._base.dtypes import FLOAT32
from restride._base.errors import ArgumentError
from restride._cli.checkpoints.checkpoint import mapped, naming, opened_checkpoint
from restride._cli.checkpoints.describing import Survey, describe, warning_about, with_gptq_format
from restride._cli.checkpoints.layers import Layers, StoredLayer
from restride._cli.checkpoints.methods import (
    CACHE,
    FP8_ACTIVATIONS,
    NVFP4_ACTIVATIONS,
    Quantization,
    read_quantization,
)
from restride._cli.checkpoints.names import headers_of, plain_layers
from restride._cli.checkpoints.settings import Settings, files_with, is_composite
from restride._cli.checkpoints.values import is_finite
from restride._cli.checkpoints.writing import (
    Step,
    Written,
    check_target,
    computing,
    copying,
    write_checkpoint,
)
from restride._cli.files.convert import Progress
from restride._cli.files.tensors import FileTensor, Header, quoted
from restride._weights import COMPRESSED, Layer, Scheme, Stored15, examine, gather, read_examined

_NVFP4_INPUTS = {"nvfp4_modelopt": "input_scale", "nvfp4_ct": "input_global_scale"}
"""One is the inverse of the other."""


class Repacked(NamedTuple):
    sources: Sequence[Scheme]
    layers: int
    copied: int
    settings: Settings
    written: Written
    warning: str | None


def repack_checkpoint(
    source: Path, target: Path, dst: Scheme, stored_15: Stored15, device: str, progress: Progress
) -> Repacked:
    if not dst.hold:
        raise ArgumentError(f"nothing can be repacked to {dst.name}, which holds no other scheme's values")
    with opened_checkpoint(source, "repack") as checkpoint:
        folder = checkpoint.folder
        check_target(folder, target)
        quantization = read_quantization(folder)
        _check_bound_settings(quantization, dst)
        layers = Layers(checkpoint, quantization, stored_15)
        check_no_scaled_activation(quantization, layers.others, dst.method)
        activations, steps = _activations(quantization, layers.activation_scales, dst)

        is_symmetric = True
        for layer, found in layers.examined():
            progress(f"checking {layer.name}", 0, 1)
            # All layers have zero points if any has, so this takes a round of its own.
            if not (is_symmetric := found.is_symmetric):
                break
        results = {}
        for layer, found in layers.examined():
            with naming(layer.prefix):
                result = results[layer.name] = found.repacked(dst, is_symmetric=is_symmetric)
            compute = partial(_repacked, layer, dst, result, stored_15, device)
            steps.append(computing(layer.codes.name, headers_of(layer.name, result, dst), compute))

        group = quantization.claims[0].group
        plain = plain_layers(layers.others)
        survey = Survey(dst, results, plain, is_symmetric, group, activations, is_composite(folder))
        settings = _settings(quantization, survey)
        steps += map(copying, layers.others)
        written = write_checkpoint(checkpoint, target, steps, files_with(folder, settings), progress)
    return Repacked(
        quantization.schemes, len(layers), len(layers.others), settings, written, warning_about(survey)
    )


def check_no_scaled_activation(quantization: Quantization, others: Sequence[FileTensor], method: str) -> None:
    for tensor in others if quantization.method == "awq" != method else ():
        if tensor.name.endswith(".scales"):
            raise ArgumentError(
                f"{quoted(tensor.name)} has no qweight; if it scales an activation, only awq's loaders would apply it"
            )


def _repacked(
    layer: StoredLayer, dst: Scheme, result: Layer, stored_15: Stored15, device: str
) -> dict[str, Any]:
    with naming(layer.prefix):
        for tensor in layer.scheme.tensors:
            if tensor.key in layer.tensors and not is_finite(
                mapped(layer.tensors[tensor.key]), tensor.fields
            ):
                raise ArgumentError(f"{tensor.key} holds a NaN or an infinity; the layer is damaged")
        given = gather(layer.arrays(device), layer.scheme)
        return read_examined(given, examine(given, layer.k, stored_15), dst, result)


def _check_bound_settings(quantization: Quantization, dst: Scheme) -> None:
    for key in quantization.bound:
        if quantization.method != dst.method or key == "config_groups" or dst.method == "modelopt":
            raise ArgumentError(
                f"the configuration has the setting {key}, whose meaning cannot be carried over to {dst.name}"
            )


def _settings(quantization: Quantization, survey: Survey) -> Settings:
    old, dst = quantization.settings, survey.scheme
    if quantization.method == dst.method and dst.method in ("gptq", "awq"):
        return old if dst in quantization.schemes else with_gptq_format(old, dst)
    # A module that is listed may have no matrix of its own, or be known to the loader by another name.
    listed = old.get("modules_to_not_convert") if dst.method == "awq" else None
    names = [name for name in listed if isinstance(name, str)] if isinstance(listed, list) else []
    settings = describe(survey._replace(plain=list(dict.fromkeys([*names, *survey.plain]))))
    return settings | ({CACHE: old[CACHE]} if CACHE in quantization.bound else {})


def _activations(
    quantization: Quantization, scales: Sequence[FileTensor], dst: Scheme
) -> tuple[Settings | None, list[Step]]:
    """How `dst` says what the input does to activations, and the steps that write their scales."""
    src, activations = quantization.schemes[0], quantization.activations
    if {src.name, dst.name} == _NVFP4_INPUTS.keys() and scales:
        old, new = _NVFP4_INPUTS[src.name], _NVFP4_INPUTS[dst.name]
        if all(
            tensor.name.endswith(old) and tensor.dtype == FLOAT32 and tensor.nbytes == 4 for tensor in scales
        ):
            shape = (1,) if dst.method == COMPRESSED else ()
            headers = [Header(tensor.name.removesuffix(old) + new, FLOAT32, shape) for tensor in scales]
            return NVFP4_ACTIVATIONS, [
                computing(tensor.name, {new: header}, partial(_inverted, tensor, new))
                for tensor, header in zip(scales, headers, strict=True)
            ]
    has_same_codes = all(scheme.levels == dst.levels for scheme in quantization.schemes)
    is_like_fp8_block = activations and all(
        activations.get(key) == each for key, each in FP8_ACTIVATIONS.items()
    )
    if (
        not (activations or scales)
        or src is dst
        or (
            dst.method == COMPRESSED and has_same_codes and (activations or quantization.method == COMPRESSED)
        )
        or (dst.method == "fp8" and is_like_fp8_block and not scales)
    ):
        return activations, [*map(copying, scales)]
    what = quoted(scales[0].name) if scales else "the setting input_activations"
    raise ArgumentError(
        f"{what} tells how activations are quantised, which cannot be carried over to {dst.name}"
    )


def _inverted(scale: FileTensor, key: str) -> Mapping[str, Any]:
    with np.errstate(all="ignore"):
        inverse = 1 / mapped(scale).reshape(1)
    if not 0 < inverse[0] < np.inf:
        raise ArgumentError(f"{scale.name} is {mapped(scale).item()}, which has no positive inverse")
    return {key: inverse}
