"""What a tensor's name says about its place in a model. No model's code is run, so there is nothing else to go by."""

from __future__ import annotations

import re
from collections.abc import Iterable

from restride._cli.checkpoints.checkpoint import is_model_float
from restride._cli.files.tensors import FileTensor, Header
from restride._weights import Layer, Scheme, specs_of

HEAD = "lm_head"
OUTSIDE_BLOCKS, ROUTERS = r"(?!(.*\.)?[0-9]+\.)", r".*\.(gate|router)$"
"""Patterns that hold whatever a loader calls a module."""

_IN_BLOCK = re.compile(r"((?:.*?\.)??)[0-9]+\.(.+)")
_EMBEDDING = re.compile(
    r"embed_(tokens|positions|in)\w*|\w*embeddings?|wte|wpe|shared|relative_attention_bias"
)
_NOT_LINEAR = re.compile(r"embed|norm|router|(^|\.)(gate|wg|\w*expert_gate|\w*head|classifier|ln\w*)$")
_GPT_OSS_STACK = re.compile(r".*\.experts\.(gate_up|down)_proj")
_FUSED_IN_ENGINES = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)


def in_block(layer: str) -> tuple[str, str] | None:
    """model.layers.7.mlp.up_proj is mlp.up_proj within the list model.layers."""
    match = _IN_BLOCK.fullmatch(layer)
    return (match[1].rstrip("."), match[2]) if match else None


def is_embedding(layer: str) -> bool:
    return bool(_EMBEDDING.fullmatch(layer.rpartition(".")[2]))


def is_linear(layer: str) -> bool:
    """For a layer whose weight is a matrix. Outside the numbered blocks, a head looks like any other."""
    place = in_block(layer)
    return bool(place and not _NOT_LINEAR.search(place[1]) and not is_embedding(layer))


def is_gpt_oss_stack(layer: str) -> bool:
    """As floats, these have no `.weight` in their names, and are [E, K, N]."""
    return bool(_GPT_OSS_STACK.fullmatch(layer))


def is_expert(layer: str) -> bool:
    """One of them, or their stack."""
    return bool(re.search(r"\.(experts|switch_mlp)\.", layer))


def is_stack(tensor: FileTensor) -> bool:
    return len(tensor.shape) == 3 and (is_expert(tensor.name) or "moe." in tensor.name)


def plain_layers(tensors: Iterable[FileTensor]) -> list[str]:
    """The modules whose weights are matrices of floats, or stacks of them."""
    return list(
        dict.fromkeys(
            tensor.name.rpartition(".")[0]
            for tensor in filter(is_model_float, tensors)
            if is_stack(tensor) or (len(tensor.shape) == 2 and tensor.name.endswith(".weight"))
        )
    )


def prefix_of(layer: str, scheme: Scheme) -> str:
    """What comes before the keys of its tensors."""
    return layer + ("_" if scheme.method == "mxfp4" else ".")


def headers_of(name: str, layer: Layer, scheme: Scheme) -> dict[str, Header]:
    """Those of a layer's tensors in a file, by key."""
    return {
        key: Header(prefix_of(name, scheme) + key, spec.dtype, spec.shape)
        for key, spec in specs_of(layer, scheme).items()
    }


def fused_with(layer: str) -> list[str]:
    """The layers, with this one, of which engines make one matrix."""
    parent, _, own = layer.rpartition(".")
    return [f"{parent}.{name}" for name in next((each for each in _FUSED_IN_ENGINES if own in each), [own])]
