"""Refusing a conversion that would lose values which it was not asked to lose.

`convert` clamps, overflows and rounds without a word, as a cast does. A file may be the only copy, so the
command first reads the values as they stand before the cast, and sees whether the result can hold them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride._base.dtypes import DTYPES, FLOAT32, FLOAT64, UINT8, DType
from restride._base.errors import ArgumentError
from restride._cli.files.tensors import FileTensor
from restride._cli.files.transfer import Change, converted_boxes
from restride._format.formats import Format, declared_quant, storage_of

_CHUNK = 1 << 18
"""Elements that NumPy looks at together, so that its temporaries stay in the cache."""
_FEWEST_STEPS = 4
"""Values that are typically no more steps from 0 than this do not survive rounding."""


class _Span(NamedTuple):
    low: float
    high: float
    """Of the finite values and 0."""
    has_nan: bool
    has_infinity: bool

    def __str__(self) -> str:
        return f"its values lie between {self.low:.7g} and {self.high:.7g}"


class Inspection:
    """One tensor's conversion. `levels` is the dtype of the pixels, if the result is a picture or frames."""

    def __init__(
        self, tensor: FileTensor, change: Change, levels: DType | None, beside: IO[bytes], advice: str = ""
    ) -> None:
        """`advice` is for a command that lacks `convert`'s options."""
        self._tensor, self._change, self._beside, self._advice = tensor, change, beside, advice
        self._src, self._dst = storage_of(change.src).element, levels or storage_of(change.dst).element
        self._is_picture = levels is not None and levels.is_integer
        self._normalises = bool(change.options.mean or change.options.std)
        self._computes = self._normalises or change.src.quant is not None

    def refuse_losses(self, *, may_round: bool) -> None:
        self._check_units()
        src, dst, change = self._tensor.frame_levels or self._src, self._dst, self._change
        if not self._computes and not change.dst.quant and _holds_range(dst, src):
            return
        if not self._normalises and (src, change.src.quant) == (dst, change.dst.quant):
            return
        # For pixels, this is how to say that the values are on the right scale as they are.
        if change.options.saturate and (may_round or self._is_picture):
            return
        span = _span(self._values())
        if not change.options.saturate:
            self._check_special_values(span)
        # A scale says which range to keep, and how finely.
        if declared_quant(change.dst):
            return
        if not may_round and self._is_too_fine(span):
            raise ArgumentError(
                f"{span}, and rounding to {dst} would leave little of them; {self._advice or self._scaling()}"
            )
        if not change.options.saturate:
            self._check_range(span)

    def _check_units(self) -> None:
        """Models publish their mean and std for pixels from 0 to 1."""
        mean = self._change.options.mean
        frame_levels = self._tensor.frame_levels
        is_bytes = (frame_levels or self._src) == UINT8 and not self._change.src.quant
        if is_bytes and mean and all(0 < value < 1 for value in mean):
            literally = f'; to use them as they are, give --from "{self._change.src.layout}; quant=1"'
            raise ArgumentError(
                "--mean and --std are in the source's units, here 0 to 255; "
                f"you may have meant {mean[0]:g}*255{'' if frame_levels else literally}"
            )

    def _check_special_values(self, span: _Span) -> None:
        if span.has_nan and (self._dst.is_integer or not self._dst.has_nan):
            raise ArgumentError(f"it holds NaN, which {self._dst} lacks; give --saturate to write 0 for it")
        if span.has_infinity and (self._dst.is_integer or not self._dst.has_infinity):
            raise ArgumentError(f"it holds infinity, which {self._dst} lacks; give --saturate to clamp it")
        if not self._dst.has_sign and any((chunk <= 0).any() for chunk in self._values()):
            raise ArgumentError(
                f"it holds 0 or a negative value, which {self._dst} lacks; give --saturate to clamp it"
            )

    def _check_range(self, span: _Span) -> None:
        dst, quant = self._dst, self._change.dst.quant
        truncates = self._change.options.rounding == "toward_zero"
        if dst.is_integer:
            zero_point = quant.zero_point if quant else 0
            low, high = dst.lowest - zero_point, dst.highest - zero_point
            # Pixels that were scaled as asked may overshoot, as a network's do.
            slack = high - low if self._is_picture and self._normalises else 0
            whole = math.trunc if truncates else round
            fits = low - slack <= whole(span.low) and whole(span.high) <= high + slack
            limits = f"{low:,} to {high:,}"
        else:
            # Less than half a step beyond the largest value rounds to it; toward zero, everything does.
            half_step = math.ldexp(1, math.frexp(dst.largest_float)[1] - dst.mantissa_bits - 2)
            fits = truncates or max(-span.low, span.high) < dst.largest_float + half_step
            limits = f"at most {dst.largest_float:g}"
        if not fits:
            advice = (
                self._scaling() if self._is_picture else "give a wider --dtype, or --saturate to clamp them"
            )
            raise ArgumentError(f"{span}, but {dst} holds {limits}; {self._advice or advice}")

    def _is_too_fine(self, span: _Span) -> bool:
        dst, peak = self._dst, max(-span.low, span.high)
        if self._src.is_integer and not self._computes:
            return False
        if self._is_picture and dst.is_integer and not self._normalises and 0 < peak <= 1:
            return True
        step = 1 if dst.is_integer else math.ldexp(1, 1 - dst.exponent_bias - dst.mantissa_bits)
        # A float's steps grow with its values, so only the largest tells.
        if not dst.is_integer and peak >= _FEWEST_STEPS * step:
            return False
        # Dark pixels are still pixels.
        if self._is_picture and peak >= _FEWEST_STEPS**2:
            return False
        total, count, has_fractions = 0.0, 0, False
        for chunk in self._values():
            steps = np.abs(chunk[np.isfinite(chunk)], dtype=np.float64) / step
            total += float(np.minimum(steps, _FEWEST_STEPS**2).sum())
            count += int(np.count_nonzero(steps))
            has_fractions = has_fractions or bool((steps != np.rint(steps)).any())
        return has_fractions and total < _FEWEST_STEPS * count

    def _scaling(self) -> str:
        if not self._is_picture and self._dst.kind == "float" and self._dst.bits >= 16:
            return "give a wider --dtype, or --rounding nearest to round them as they are"
        if not self._is_picture:
            return (
                f'give a scale, as in --to "{self._change.dst.layout}; quant=0.01", let restride.weights.quantize '
                "find scales in Python, or give --rounding nearest to round them as they are"
            )
        example = f"--std 1/{self._dst.highest} for 0 to 1"
        if self._src.name == "uint16":
            example = "--std 257 for 16 bits"
        return (
            f"scale them with --mean and --std ({example}), give --saturate to round and clamp them as they are, "
            "or write a .tif without --dtype"
        )

    def _values(self) -> Iterator[NDArray[Any]]:
        """As they stand before the cast, without padding, in a dtype that NumPy is quick with."""
        src, change = self._src, self._change
        if src.is_integer and not self._computes:
            wide = src if src.bits >= 8 else DTYPES["int8"]
        else:
            wide = FLOAT64 if src.bits == 64 else FLOAT32
        plain = Change(
            change.src,
            Format("".join(change.src.axes), wide),
            {axis: change.sizes[axis] for axis in change.src.axes},
            change.options._replace(rounding="nearest", saturate=False),
        )
        for _, data in converted_boxes(self._tensor, plain, self._beside):
            values = data.view(wide.to_numpy())
            for start in range(0, values.size, _CHUNK):
                yield values[start : start + _CHUNK].copy()
            del data, values  # before the next box is made; a view instead of a copy would keep them too


def _holds_range(dst: DType, src: DType) -> bool:
    """Whether no value of `src` is too large or too small for `dst`."""
    if src == dst or "opaque" in (src.kind, dst.kind):
        return True
    if not dst.has_sign:
        return False
    if dst.is_integer:
        return src.is_integer and dst.lowest <= src.lowest and src.highest <= dst.highest
    return (src.highest if src.is_integer else src.largest_float) <= dst.largest_float and (
        src.is_integer or src.bits < dst.bits
    )


def _span(chunks: Iterator[NDArray[Any]]) -> _Span:
    low, high, has_nan, has_infinity = 0.0, 0.0, False, False
    for chunk in chunks:
        ends = chunk.min(), chunk.max()
        if not np.isfinite(ends).all():
            has_nan |= bool(np.isnan(chunk).any())
            has_infinity |= bool(np.isinf(chunk).any())
            finite = chunk[np.isfinite(chunk)]
            ends = finite.min(initial=0), finite.max(initial=0)
        low, high = min(low, ends[0].item()), max(high, ends[1].item())
    return _Span(low, high, has_nan, has_infinity)
