"""The quantised layers of a checkpoint, each checked against its tensors and the configuration."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._cli.checkpoints.checkpoint import Checkpoint, is_model_float, mapped, naming, on_device
from restride._cli.checkpoints.methods import Claim, Quantization
from restride._cli.checkpoints.names import prefix_of
from restride._cli.files.tensors import FileTensor, quoted
from restride._weights import COMPRESSED, G_IDX, WHOLE, Findings, Scheme, Stored15, examine, gather

_OF_ACTIVATIONS = {
    f"{place}_{kind}"
    for place in ("input", "output", "q", "k", "v", "kv")
    for kind in ("scale", "global_scale", "zero_point")
}
_METHODS_WITH_ACTIVATIONS = (COMPRESSED, "fp8", "modelopt")


class StoredLayer(NamedTuple):
    name: str
    scheme: Scheme
    tensors: Mapping[str, FileTensor]
    """By key."""
    k: int | None

    @property
    def prefix(self) -> str:
        return prefix_of(self.name, self.scheme)

    @property
    def codes(self) -> FileTensor:
        return self.tensors[self.scheme.codes.key]

    def arrays(self, device: str = "cpu") -> dict[str, Any]:
        """The device that has the codes does the work, and fetches the rest."""
        return {
            key: on_device(mapped(tensor), device if key == self.scheme.codes.key else "cpu")
            for key, tensor in self.tensors.items()
        }


class Layers:
    def __init__(self, checkpoint: Checkpoint, quantization: Quantization, stored_15: Stored15) -> None:
        self._quantization, self._stored_15 = quantization, stored_15
        found = (
            _layer_of(tensor, scheme)
            for tensor in checkpoint.tensors.values()
            for scheme in quantization.schemes
        )
        self._members: dict[str, list[FileTensor]] = {name: [] for name in found if name}
        if not self._members:
            key = quantization.schemes[0].codes.key
            raise checkpoint.folder.refusal(f"none of its tensors is a quantised layer's {key}")
        self.activation_scales: list[FileTensor] = []
        self.others: list[FileTensor] = []
        """The tensors that belong to no quantised layer."""
        for tensor in checkpoint.tensors.values():
            if (
                quantization.method in _METHODS_WITH_ACTIVATIONS
                and tensor.name.rpartition(".")[2] in _OF_ACTIVATIONS
            ):
                self.activation_scales.append(tensor)
            else:
                self._members.get(self._owner(tensor.name), self.others).append(tensor)

    def __len__(self) -> int:
        return len(self._members)

    def examined(self) -> Iterator[tuple[StoredLayer, Findings]]:
        for name in self._members:
            own, errors = self._quantization.by_layer.get(name), []
            for claim in [own] if own else self._quantization.claims:
                try:
                    result = self._examined(name, claim)
                    break
                except (ArgumentError, ArgumentTypeError) as error:
                    errors.append(error)
            else:
                raise errors[0]
            yield result

    def _owner(self, name: str) -> str:
        prefixes = (name[:at] for at, character in enumerate(name) if character in "._")
        for layer in filter(self._members.__contains__, prefixes):
            if (
                name.startswith(prefix_of(layer, self._quantization.schemes[0]))
                and name[len(layer) + 1 :] != "bias"
            ):
                return layer
        return ""

    def _examined(self, name: str, claim: Claim) -> tuple[StoredLayer, Findings]:
        tensors = {tensor.name[len(name) + 1 :]: tensor for tensor in self._members[name]}
        layer = StoredLayer(
            name, claim.scheme, tensors, self._quantization.settings.get("in_features", {}).get(name)
        )
        with naming(layer.prefix):
            if type(layer.k) not in (int, type(None)):
                raise ArgumentError(
                    f"{claim.scheme.codes.key} has in_features {quoted(layer.k)}; expected a number"
                )
            found = examine(gather(layer.arrays(), claim.scheme), layer.k, self._stored_15)
            if stray := next((key for key in tensors if key not in found.scheme.keys), None):
                raise ArgumentError(
                    f"{stray} is no tensor of {claim.scheme.name}, and may change what the layer computes"
                )
            _check_claim(claim, found)
        return layer, found


def _layer_of(tensor: FileTensor, scheme: Scheme) -> str | None:
    """Any of its tensors tells of a layer, so that one without codes is noticed. Some keys are too common for that."""
    common = ("scale", "scales") if scheme.method in ("gptq", "awq") else ("scale",)
    for key in scheme.keys:
        if key not in common and not (key == "weight" and is_model_float(tensor)):
            suffix = prefix_of("", scheme) + key
            if tensor.name.endswith(suffix):
                return tensor.name.removesuffix(suffix)
    return None


def _check_claim(claim: Claim, found: Findings) -> None:
    scheme, layer = found.scheme, found.layer
    if claim.bits not in (None, scheme.code_bits):
        raise ArgumentError(
            f"{scheme.codes.key} has {scheme.code_bits}-bit codes, but the configuration has bits {claim.bits}"
        )
    if claim.group and found.order is None:
        expected = layer.k if claim.group == WHOLE else min(claim.group, layer.k)
        if expected != layer.group:
            raise ArgumentError(
                f"{scheme.scales.key} has groups of {layer.group}, but the configuration says {expected}"
            )
    if claim.has_order and G_IDX in layer.absent and layer.groups > 1:
        raise ArgumentError(f"{G_IDX} is missing, though the configuration has desc_act")
    zeros = scheme.holders.get("zero")
    if zeros and zeros.key in layer.absent and claim.is_symmetric is False:
        raise ArgumentError(f"{zeros.key} is missing, though the configuration says that it is not symmetric")
    if zeros and claim.is_symmetric and found.zero_points is not None and not found.is_symmetric:
        problem = (
            f"{zeros.key} has zero points off the middle, but the configuration says that it is symmetric"
        )
        other, error = ("gptq_v2", 1) if scheme.zero_offset else ("gptq", -1)
        if scheme.method == "gptq" and (found.zero_points == (1 << scheme.code_bits - 1) + error).all():
            problem += f"; it looks like {other}, and if so its checkpoint_format must say that"
        raise ArgumentError(problem)
