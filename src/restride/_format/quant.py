"""`Quant`: what the codes of a quantised tensor stand for."""

from __future__ import annotations

import numbers
import re
from collections.abc import Hashable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np

from restride._base.arguments import MAX_BYTES, by_axis, read_integer, read_positive
from restride._base.errors import ArgumentTypeError, FormatError

_CODING = re.compile(r"(?<!\s)(\s+half_away)?(?:\s+within\s+(-?[0-9]{1,20}):(-?[0-9]{1,20}))?$")


class Coding(NamedTuple):
    """How a value becomes a code, where an engine departs from ONNX's QuantizeLinear."""

    half_away: bool = False
    limits: tuple[int, int] | None = None

    def __str__(self) -> str:
        """What follows the numbers in a quant's text."""
        return " half_away" * self.half_away + (" within {}:{}".format(*self.limits) if self.limits else "")


USUAL_CODING = Coding()


class Quant:
    """A code q stands for `(q - zero_point) * scale`.

    Args:
        scale: One number, or an array of any library, on the host or on the device, with one value for each block.
        zero_point: One whole number, or an integer array of the scales' shape. The default is the preset's, or 0.
        block: The extent of a block along each axis. `{"O": 1}` is a scale for each output channel, and
            `{"N": 1, "K": 32}` one for each 32 elements of a row. The arrays' dimensions follow this order,
            axes that it does not name share a scale, and a last block may be short.
        rounding: "nearest" divides by the scale and sends ties to even. "half_away" multiplies by the scale's
            inverse and sends ties away from zero, as ncnn does.
        limits: The lowest and the highest code to write, if those are not the dtype's.
    """

    __module__ = "restride"

    def __init__(
        self,
        scale: Any,
        zero_point: Any = None,
        block: Mapping[str, int] | None = None,
        *,
        rounding: Literal["nearest", "half_away"] = "nearest",
        limits: tuple[int, int] | None = None,
    ) -> None:
        if not isinstance(rounding, str) or rounding not in ("nearest", "half_away"):
            raise FormatError(f'the rounding of a Quant is {rounding!r}; choose "nearest" or "half_away"')
        is_usual = rounding == "nearest" and limits is None
        self._coding = USUAL_CODING if is_usual else Coding(rounding == "half_away", _read_limits(limits))
        self._scale = _number_or_array("scale", scale)
        self._zero_point = None if zero_point is None else _number_or_array("zero_point", zero_point)
        if isinstance(self._zero_point, float):
            if not self._zero_point.is_integer():
                raise FormatError(f"zero_point is {zero_point}, but must be a whole number")
            self._zero_point = int(self._zero_point)
        self._block = by_axis("block", block)
        for axis, extent in self._block.items():
            if type(extent) is not int or not 0 < extent < MAX_BYTES:
                self._block[axis] = read_positive(f"block of {axis}", extent)

    @property
    def scale(self) -> Any:
        return self._scale

    @property
    def zero_point(self) -> Any:
        return self._zero_point

    @property
    def block(self) -> Mapping[str, int]:
        return MappingProxyType(self._block)

    @property
    def rounding(self) -> Literal["nearest", "half_away"]:
        return "half_away" if self._coding.half_away else "nearest"

    @property
    def limits(self) -> tuple[int, int] | None:
        return self._coding.limits

    def __str__(self) -> str:
        """As in a format's text, which has no room for the values of arrays."""
        values = (self._scale,) if self._zero_point is None else (self._scale, self._zero_point)
        text = ":".join("array" if is_array(value) else repr(value).removesuffix(".0") for value in values)
        block = ",".join(f"{axis}:{extent}" for axis, extent in self._block.items())
        return (f"{text} per {block}" if has_arrays(self) and block else text) + str(self._coding)

    def __repr__(self) -> str:
        return f"<Quant {self}>"

    def __eq__(self, other: object) -> bool:
        """Arrays count as equal only if they are the same object."""
        if not isinstance(other, Quant) or str(self) != str(other):
            return False
        pairs = ((self._scale, other._scale), (self._zero_point, other._zero_point))
        return all(mine is theirs for mine, theirs in pairs if is_array(mine))

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        make = partial(Quant, rounding=self.rounding, limits=self.limits)
        return Quant if self._coding == USUAL_CODING else make, (self._scale, self._zero_point, self._block)


def coding_of(quant: Quant) -> Coding:
    return quant._coding


def with_values(quant: Quant, scale: Any, zero_point: Any) -> Quant:
    return Quant(scale, zero_point, quant._block, rounding=quant.rounding, limits=quant.limits)


def has_arrays(quant: Quant | None) -> bool:
    return quant is not None and (is_array(quant._scale) or is_array(quant._zero_point))


def key_without_arrays(quant: Quant) -> Hashable:
    scale, zero_point = quant._scale, quant._zero_point
    values = is_array(scale) or repr(scale), is_array(zero_point) or repr(zero_point)
    return values, quant._coding, *quant._block.items()


def quant_from_text(text: str) -> Quant:
    if "array" in text:
        raise FormatError("the text of a format does not hold its arrays of scales; pass the Format itself")
    values, coding = split_coding(text)
    scale, separator, zero_point = values.partition(":")
    return Quant(float(scale), int(zero_point) if separator else None, **coding)


def split_coding(text: str) -> tuple[str, dict[str, Any]]:
    """A quant's text without its last words, and the arguments of `Quant` that those stand for."""
    found = _CODING.search(text := text.strip())
    assert found
    return text[: found.start()], {
        "rounding": "half_away" if found[1] else "nearest",
        "limits": found[2] and (int(found[2]), int(found[3])),
    }


def is_array(value: object) -> bool:
    return not (value is None or isinstance(value, (int, float)))


def _read_limits(given: Any) -> tuple[int, int] | None:
    if given is None:
        return None
    try:
        lowest, highest = given
    except (TypeError, ValueError):
        raise FormatError(f"limits must be a pair of codes, such as (-127, 127), not {given!r}") from None
    limits = read_integer("the lower limit", lowest), read_integer("the upper limit", highest)
    if limits[0] >= limits[1]:
        raise FormatError(
            f"limits is {limits}, but the lowest code must come first and lie below the highest"
        )
    return limits


def _number_or_array(name: str, given: Any) -> Any:
    if type(given) in (int, float) or (hasattr(given, "ndim") and not isinstance(given, np.generic)):
        return given
    if isinstance(given, np.generic):
        given = given.item()
    if isinstance(given, numbers.Real):
        return int(given) if isinstance(given, numbers.Integral) else float(given)
    if given is None or isinstance(given, (str, bytes, numbers.Number, Mapping)):
        raise ArgumentTypeError(f"{name} must be a real number or an array, not {given!r}")
    return given
