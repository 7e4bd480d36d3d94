"""Quantising the linear layers of a checkpoint, by rounding to nearest."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride._api import permute
from restride._cli.checkpoints.checkpoint import (
    Checkpoint,
    is_model_float,
    mapped,
    naming,
    on_device,
    opened_checkpoint,
)
from restride._cli.checkpoints.describing import UNLOADED, Survey, describe, warning_about
from restride._cli.checkpoints.names import (
    fused_with,
    headers_of,
    is_expert,
    is_gpt_oss_stack,
    is_linear,
    is_stack,
    plain_layers,
)
from restride._cli.checkpoints.settings import SECTION, Settings, copies_of_settings, files_with, is_composite
from restride._cli.checkpoints.values import largest_magnitude, relative_error
from restride._cli.checkpoints.writing import Written, check_target, computing, copying, write_checkpoint
from restride._cli.files.convert import Progress
from restride._cli.files.selection import excluding
from restride._cli.files.tensors import FileTensor, quoted
from restride._describe.placement import ArraySpec
from restride._weights import Layer, QuantizeTask, Scheme, dequantize, has_overall_field, quantize_under

_TRANSPOSED_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
"""Their layers are Conv1D, which is [K, N]."""


class QuantizeRequest(NamedTuple):
    task: QuantizeTask
    excluded: Sequence[str]
    device: str
    measures_errors: bool


class Quantized(NamedTuple):
    layers: int
    nbytes_before: int
    errors: Mapping[str, float]
    plain_stacks: Sequence[str]
    settings: Settings
    written: Written
    warning: str | None


def quantize_checkpoint(
    source: Path, target: Path, request: QuantizeRequest, progress: Progress
) -> Quantized:
    task, scheme = request.task, request.task.scheme
    with opened_checkpoint(source, "quantise") as checkpoint:
        check_target(checkpoint.folder, target)
        weights = _weights(checkpoint, scheme, request.excluded)
        rounder, layers, steps = _Rounder(weights, request), {}, []
        for name, weight in weights.items():
            shape = weight.shape if weight.name != name else (weight.shape[0], *weight.shape[:0:-1])
            with naming(weight.name, "w"):
                layer = layers[name] = task.layer(ArraySpec.dense(shape, weight.dtype))
            headers = headers_of(name, layer, scheme)
            steps.append(computing(weight.name, headers, partial(rounder.quantized, name, layer)))

        taken = {weight.name for weight in weights.values()}
        others = [tensor for tensor in checkpoint.tensors.values() if tensor.name not in taken]
        survey = Survey(scheme, layers, plain_layers(others), task.is_symmetric, task.group)
        settings = describe(survey._replace(is_composite=is_composite(checkpoint.folder)))
        steps += map(copying, others)
        written = write_checkpoint(
            checkpoint, target, steps, files_with(checkpoint.folder, settings), progress
        )
    before = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    stacks = [tensor.name for tensor in others if is_stack(tensor)]
    return Quantized(len(layers), before, rounder.errors, stacks, settings, written, warning_about(survey))


def _weights(checkpoint: Checkpoint, scheme: Scheme, excluded: Sequence[str]) -> dict[str, FileTensor]:
    """Those to quantise, by the names of their layers."""
    folder, weights = checkpoint.folder, {}
    model_type = folder.required_config().get("model_type")
    if copies_of_settings(folder):
        raise folder.refusal(
            f"it has a {SECTION} already; `restride repack` changes the scheme without loss, "
            "and `restride dequantize` gives floats to quantise anew"
        )
    if model_type in _TRANSPOSED_MODELS:
        raise folder.refusal(
            f"a {model_type} keeps its weights transposed, in layers that loaders do not quantise"
        )
    for tensor in filter(is_model_float, excluding(list(checkpoint.tensors.values()), excluded)):
        name = tensor.name.removesuffix(".weight")
        if scheme.method == "mxfp4":
            is_taken = model_type == "gpt_oss" and is_stack(tensor) and is_gpt_oss_stack(tensor.name)
        else:
            takes_stack = is_stack(tensor) and is_expert(name) and scheme.method in ("mlx", UNLOADED)
            is_matrix = len(tensor.shape) == 2 or takes_stack
            is_taken = is_matrix and name != tensor.name and is_linear(name)
        if is_taken:
            weights[name] = tensor
    if not weights and scheme.method == "mxfp4":
        raise folder.refusal("mxfp4 is for the experts of gpt-oss, and it has none to quantise; use mxfp4_ct")
    if not weights:
        raise folder.refusal(
            f"it has no linear layer to quantise, such as {quoted('model.layers.0.mlp.up_proj')}"
        )
    return weights


class _Rounder:
    def __init__(self, weights: Mapping[str, FileTensor], request: QuantizeRequest) -> None:
        self._weights, self._request = weights, request
        self._peaks: dict[str, float] = {}
        self.errors: dict[str, float] = {}

    def quantized(self, name: str, layer: Layer) -> dict[str, Any]:
        (task, _, device, measures_errors), weight = self._request, self._weights[name]
        w = mapped(weight) if weight.name != name else permute(mapped(weight), (0, 2, 1))
        with naming(weight.name, "w"):
            tensors = quantize_under(on_device(w, device), task, self._shared_peak(name, layer))
        if measures_errors:
            self.errors[name] = relative_error(w, self._restored(tensors, layer, w))
        return tensors

    def _restored(self, tensors: Mapping[str, Any], layer: Layer, w: NDArray[Any]) -> NDArray[Any]:
        restored = dequantize(tensors, self._request.task.scheme.name, dtype=w.dtype, k=layer.k)
        return np.asarray(on_device(restored, "cpu"))

    def _shared_peak(self, name: str, layer: Layer) -> float | None:
        """An engine that fuses q, k and v has one global scale for them, so they must have been rounded with one."""
        fused = [each for each in fused_with(name) if each in self._weights]
        if not has_overall_field(self._request.task.scheme) or layer.stack or len(fused) < 2:
            return None
        for each in fused:
            if each not in self._peaks:
                self._peaks[each] = largest_magnitude(mapped(self._weights[each]))
        # A weight that is not finite is refused in its own turn.
        return max(filter(math.isfinite, map(self._peaks.__getitem__, fused)), default=None)
