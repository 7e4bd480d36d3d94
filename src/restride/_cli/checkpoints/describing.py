"""The settings that tell a scheme's loaders of some layers, or a refusal if no settings could."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import restride
from restride._base.arithmetic import ceil_div
from restride._base.errors import ArgumentError
from restride._cli.checkpoints.methods import FORMAT_KEYS, skipping
from restride._cli.checkpoints.names import (
    HEAD,
    OUTSIDE_BLOCKS,
    ROUTERS,
    in_block,
    is_embedding,
    is_expert,
    is_gpt_oss_stack,
)
from restride._cli.checkpoints.settings import Settings
from restride._weights import COMPRESSED, WHOLE, Layer, Scheme

UNLOADED = "restride"
"""The quant_method of what no other library loads."""
_MISREAD_AS_EXPERTS = ("nvfp4_ct", "mxfp8", "fp8_block_ct", "gptq", "gptq_v2", "awq")


class Survey(NamedTuple):
    scheme: Scheme
    layers: Mapping[str, Layer]
    plain: Sequence[str]
    """The modules whose matrices stay floats."""
    is_symmetric: bool
    group: int | None
    """The size that was asked for, or that the input's settings gave."""
    activations: Settings | None = None
    is_composite: bool = False
    """The model has parts, such as a vision tower."""

    @property
    def skipped(self) -> list[str]:
        """An output head that shares the embeddings has no tensor."""
        return sorted({*self.plain, HEAD} - self.layers.keys())

    def group_size(self) -> int:
        """The one number that stands for the groups of all layers."""
        sizes = {layer.group for layer in self.layers.values()}
        for size in filter(None, (self.group, *(sizes if len(sizes) == 1 else ()), WHOLE, max(sizes))):
            if all(
                layer.group == (layer.k if size == WHOLE else min(size, layer.k))
                for layer in self.layers.values()
            ):
                return size
        name = min(self.layers, key=lambda name: self.layers[name].group)
        raise ArgumentError(
            f"{name} has groups of {min(sizes)} and other layers have {max(sizes)}, "
            f"but the configuration of {self.scheme.name} has one size for all"
        )


def describe(survey: Survey) -> Settings:
    method, layers = survey.scheme.method, survey.layers
    # mxfp4's loaders know only gpt-oss's experts, and only they and MLX's know a stack at all.
    if method == "mxfp4" and not all(map(is_gpt_oss_stack, layers)):
        method = UNLOADED
    if method not in ("mxfp4", "mlx") and any(layer.stack for layer in layers.values()):
        method = UNLOADED
    if method not in ("mlx", UNLOADED) and (name := next(filter(is_embedding, layers), None)):
        raise ArgumentError(
            f"{name} is a quantised embedding, but the loaders of {survey.scheme.name} take only linear layers"
        )
    # MLX has no name for its method.
    return ({} if method == "mlx" else {"quant_method": method}) | _WRITERS[method](survey)


def warning_about(survey: Survey) -> str | None:
    """Such a folder is right, and other engines load it, so it is not refused."""
    scheme = survey.scheme
    is_misread = scheme.name in _MISREAD_AS_EXPERTS or (
        scheme.method == COMPRESSED and not survey.is_symmetric
    )
    if not (is_misread and any(is_expert(name) and not layer.stack for name, layer in survey.layers.items())):
        return None
    return (
        f"transformers 5.27 misreads or refuses experts in {'asymmetric ' * (not survey.is_symmetric)}{scheme.name}, "
        "at least in some models; for that loader, choose symmetric ct_int4, fp8_channel, fp8_block or mxfp4_ct"
    )


def with_gptq_format(settings: Settings, scheme: Scheme) -> Settings:
    meta = settings.get("meta")
    is_vouched_for = isinstance(meta, dict) and "gptqmodel:" in str(meta.get("quantizer"))
    if scheme.zero_offset and settings.get("sym") is False and not is_vouched_for:
        raise ArgumentError("GPTQModel refuses gptq that is not symmetric, unless it wrote it; use gptq_v2")
    return settings | {key: scheme.name for key in FORMAT_KEYS if key in settings or key == FORMAT_KEYS[0]}


def _gptq(survey: Survey) -> Settings:
    """Its loaders take one list of blocks, and in each the same layers: all, unless there is a list of them."""
    places = {name: in_block(name) for name in survey.layers if name != HEAD}
    lists = Counter(place[0] for place in places.values() if place)
    blocks = max(lists, key=lists.__getitem__, default=None)
    for name, place in places.items():
        if not place or place[0] != blocks:
            raise ArgumentError(
                f"{name} would be quantised, but gptq's loaders look only in {blocks or 'numbered blocks'}"
            )
    quantised, others = set(filter(None, places.values())), []
    for name in survey.plain:
        if (place := in_block(name)) in quantised:
            raise ArgumentError(
                f"{name} is not quantised, though it is in other blocks, and gptq's loaders take all blocks alike"
            )
        others += [name] * bool(place and place[0] == blocks)
    settings = {"bits": 4, "group_size": survey.group_size(), "desc_act": False, "sym": survey.is_symmetric}
    listed = {"modules_in_block_to_quantize": [sorted(within for _, within in quantised)]} if others else {}
    return with_gptq_format(settings | listed | skipping(others) | _head(survey), survey.scheme)


def _awq(survey: Survey) -> Settings:
    """Its loaders take every linear layer for quantised but the head and those that are listed."""
    skipped = [name for name in survey.plain if name != HEAD and not is_embedding(name)]
    return {
        "bits": 4, "group_size": survey.group_size(), "version": "gemm", "zero_point": True,
        "modules_to_not_convert": skipped or None, **skipping(filter(in_block, skipped)), **_head(survey),
    }  # fmt: skip


def _head(survey: Survey) -> Settings:
    return {HEAD: True} if HEAD in survey.layers else {}


def _fp8(survey: Survey) -> Settings:
    size = survey.scheme.block_rows
    for name, layer in survey.layers.items():
        for extent in (layer.n, layer.k):
            # transformers divides an extent by the number of scales, and objects only if that leaves a remainder.
            if extent > size and extent % size and not extent % ceil_div(extent, size):
                raise ArgumentError(
                    f"{name} is {layer.n} x {layer.k}, and transformers would take its blocks of {size} "
                    f"for {extent // ceil_div(extent, size)}; use fp8_channel or fp8_block_ct"
                )
    return {
        "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [size, size],
        "modules_to_not_convert": survey.skipped,
    }  # fmt: skip


def _compressed_tensors(survey: Survey) -> Settings:
    weights = {**survey.scheme.settings, "symmetric": survey.is_symmetric, "dynamic": False}
    format_ = weights.pop("format")
    if weights["strategy"].endswith("group"):
        size = survey.group_size()
        weights |= {"strategy": "channel"} if size == WHOLE else {"group_size": size}
    group = {
        "targets": ["Linear"],
        "format": format_,
        "weights": weights,
        "input_activations": survey.activations,
    }
    return {
        "format": format_, "quantization_status": "compressed", "config_groups": {"group_0": group},
        "ignore": survey.skipped + _kinds(survey) + _endings(survey),
    }  # fmt: skip


def _kinds(survey: Survey) -> list[str]:
    """For the layers whose names no tensor tells: a head that shares the embeddings, and a router that is renamed."""
    is_needed = {
        OUTSIDE_BLOCKS: HEAD not in survey.plain,
        ROUTERS: any(re.match(ROUTERS, name) for name in survey.plain),
    }
    return [
        f"re:{pattern}"
        for pattern in filter(is_needed.get, is_needed)
        if not any(re.match(pattern, name) for name in survey.layers)
    ]


def _endings(survey: Survey) -> list[str]:
    """transformers renames the parts of a model as it loads them, so only the end of a name is sure to match."""
    patterns = []
    for name in survey.plain if survey.is_composite else ():
        parts = name.split(".")
        endings = (".".join(parts[at:]) for at in reversed(range(len(parts))))
        unique = (each for each in endings if not any(layer.endswith(each) for layer in survey.layers))
        if not is_embedding(name) and (ending := next(unique, None)):
            patterns.append(f"re:.*{re.escape(ending)}$")
    return list(dict.fromkeys(patterns))


def _mxfp4(survey: Survey) -> Settings:
    return {"modules_to_not_convert": survey.skipped}


def _modelopt(survey: Survey) -> Settings:
    producer = {"name": "restride", "version": restride.__version__}
    return {
        "quant_algo": "NVFP4",
        "group_size": survey.group_size(),
        "ignore": survey.skipped,
        "producer": producer,
    }


def _mlx(survey: Survey) -> Settings:
    """Its loaders take a layer for quantised if it has scales."""
    [(usual, _)] = Counter(layer.group for layer in survey.layers.values()).most_common(1)
    settings = {"group_size": usual, **survey.scheme.settings}
    return settings | {
        name: settings | {"group_size": layer.group}
        for name, layer in survey.layers.items()
        if layer.group != usual
    }


def _unloaded(survey: Survey) -> Settings:
    inputs = {name: layer.k for name, layer in survey.layers.items()}
    settings = {"scheme": survey.scheme.name, "modules_to_not_convert": survey.skipped}
    return settings | ({"in_features": inputs} if survey.scheme.pads_k else {})


_WRITERS: dict[str, Callable[[Survey], Settings]] = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    COMPRESSED: _compressed_tensors,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "mlx": _mlx,
    UNLOADED: _unloaded,
}
