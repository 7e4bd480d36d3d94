"""What a header says about formats and values, and the options that would ask for them again."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from restride._base.dtypes import DType
from restride._describe.nest import DST, SRC
from restride._describe.rule import DST_SCALE, DST_ZERO_POINT, SRC_SCALE, SRC_ZERO_POINT, Rule, spoken_name
from restride._export.text import Parameter
from restride._format.formats import Format, read_sizes
from restride._format.notation import Piece
from restride._format.pixels import Pixels
from restride._format.quant import Quant, coding_of
from restride._format.storage import Storage
from restride._frames import Form
from restride._plan import Options

_C_TYPES = {"float32": "float", "float64": "double"}


def extent_parameter(axis: str, forced: int | None) -> Parameter:
    about = (
        f"the extent of {axis}, without padding"
        if forced is None
        else f"the extent of {axis}, which must be {forced}"
    )
    return Parameter("int64_t", axis.lower(), about)


def array_parameter(name: str, dtype: DType, block: Mapping[str, int]) -> Parameter:
    pointee = _C_TYPES.get(dtype.name) or (f"{dtype}_t" if dtype.is_integer else "void")
    shape = "".join(f"[{_blocks(axis, extent)}]" for axis, extent in block.items())
    return Parameter(
        f"const {pointee} *", name, f"{dtype}{shape}: the {spoken_name(name).replace('_', ' ')} of each block"
    )


def _blocks(extent: str, size: int) -> str:
    return extent if size == 1 else f"ceil({extent} / {size})"


def about_format(fmt: Storage) -> str:
    def extent(piece: Piece) -> str:
        padding = sum(fmt.sides(piece.axis))
        padded = f"({piece.axis} + {padding})" if padding else piece.axis
        return str(piece.size or _blocks(padded, piece.step))

    name = f"{fmt.preset.name}, which is {fmt.layout}" if fmt.preset else fmt.layout
    sentences = [f"{name}: {fmt.element}{''.join(f'[{extent(piece)}]' for piece in fmt.layout.pieces)}."]
    sentences += [
        f"{axis} is padded by {before} before and {after} after." for axis, (before, after) in fmt.pad.items()
    ]
    sentences += [f"The stride of {axis} is rounded up to {size} bytes." for axis, size in fmt.align.items()]
    sentences += [f"The stride of {axis} is {size} bytes." for axis, size in fmt.strides.items()]
    if fmt.packing.per_byte > 1:
        sentences.append(
            f"The first element of a byte is in its {'high' if fmt.packing.is_big else 'low'} bits."
        )
    return " ".join(sentences)


def about_padding(rule: Rule, dst: Storage) -> str:
    fill = "the zero point" if rule.has(DST_ZERO_POINT) and dst.fill is None else dst.fill or 0
    is_padded = bool(dst.pad or dst.layout.blocked_axes)
    sentences = [f"Padding holds {fill}."] * is_padded + [
        "Gaps between strides are not written."
    ] * dst.has_gaps
    return "".join(f" {each}" for each in sentences)


def about_values(rule: Rule, options: Options, formats: Mapping[str, Format], arrays: Container[str]) -> str:
    if rule.keeps_values:
        return "The bits are moved as they are."

    def operand(name: str, side: str) -> str:
        quant = formats[side].quant
        assert quant is not None
        return name if name in arrays else _numbers(getattr(quant, spoken_name(name)) or 0)

    steps = [f"subtract {operand(SRC_ZERO_POINT, SRC)}"] if rule.has(SRC_ZERO_POINT) else []
    steps += [f"multiply by {operand(SRC_SCALE, SRC)}"] if rule.has(SRC_SCALE) else []
    steps += [] if options.mean is None else [f"subtract the mean ({_numbers(options.mean, ', ')})"]
    steps += [] if options.std is None else [f"multiply by 1 / std ({_numbers(options.std, ', ')})"]
    scaling = "multiply by 1 /" if rule.coding.half_away and not rule.is_wide else "divide by"
    steps += [f"{scaling} {operand(DST_SCALE, DST)}"] if rule.has(DST_SCALE) else []
    sentences = [f"In float{64 if rule.is_wide else 32}, rounding each step: {', '.join(steps)}."] * bool(
        steps
    )
    ties = "away from zero" if rule.coding.half_away else "to even"
    rounding = "toward zero" if rule.toward_zero else f"to nearest, ties {ties}"
    limits = rule.coding.limits and "between {} and {}".format(*rule.coding.limits)
    if rule.dst.is_integer:
        added = f" add {operand(DST_ZERO_POINT, DST)}," if rule.has(DST_ZERO_POINT) else ""
        sentences.append(f"Round {rounding},{added} and clamp {limits or f'to {rule.dst}'}. NaN counts as 0.")
    elif limits:
        sentences.append(f"Clamp {limits}, and cast to {rule.dst}, rounding {rounding}.")
    else:
        beyond = (
            "the largest value"
            if rule.saturate or rule.toward_zero
            else "infinity"
            if rule.dst.has_infinity
            else "NaN"
        )
        sentences.append(f"Cast to {rule.dst}, rounding {rounding}. Overflow gives {beyond}.")
    return " ".join(sentences)


def _numbers(values: Any, separator: str = ",") -> str:
    return separator.join(repr(each).removesuffix(".0") for each in np.ravel(np.asarray(values)).tolist())


def quant_text(quant: Quant, arrays: Sequence[DType | None]) -> str:
    """As --quant takes it: a dtype stands for an array that is a parameter."""
    values = zip(arrays, (quant.scale, quant.zero_point), strict=True)
    text = ":".join(str(dtype or _numbers(value)) for dtype, value in values if value is not None)
    block = ",".join(f"{axis}:{extent}" for axis, extent in quant.block.items())
    return text + f" per {block}" * any(arrays) + str(coding_of(quant))


def format_options(layout: str, dtype: str, quant: str, fmt: Storage, quant_text: str) -> list[str]:
    return [
        layout,
        str(replace(fmt, dtype=None)),
        dtype,
        str(fmt.element),
        *[quant, quant_text] * bool(quant_text),
    ]


def value_options(options: Options) -> list[str]:
    sizes = ",".join(f"{axis}={extent}" for axis, extent in read_sizes(options.sizes or {}).items())
    words = ["--size", sizes] * bool(sizes)
    for name, values in (("--mean", options.mean), ("--std", options.std)):
        words += [] if values is None else [list_option(name, values)]
    return (
        words
        + ["--rounding", options.rounding] * (options.rounding != "nearest")
        + ["--saturate"] * bool(options.saturate)
    )


def list_option(name: str, values: Any) -> str:
    text = _numbers(values)
    # A lone "0,1" would be taken for a decimal comma.
    return f"{name}={'0.0' + text[1:] if text.startswith('0,') else text}"


def about_frame(form: Form) -> str:
    colour = [f"matrix {form.matrix}"] * bool(form.matrix) + [f"{form.range} range"] * bool(form.range)
    rotate, mirror = form.orientation
    steps = [f"turned clockwise by {rotate} degrees"] * bool(rotate) + ["mirrored"] * mirror
    upright = f" It is upright once it is {' and then '.join(steps)}." * bool(steps)
    return f"{', '.join([f'A frame in {form.pixel_format}', *colour])}.{upright}"


def about_levels(pixels: Pixels) -> str:
    return "Pixels are float32, " + ("with the samples' own values." if pixels.is_data else "from 0 to 255.")


def frame_options(form: Form) -> list[str]:
    given = {"--matrix": form.matrix, "--range": form.range, "--rotate": form.orientation.rotate}
    words = [word for option, value in given.items() if value for word in (option, str(value))]
    return ["--pixel-format", form.pixel_format, *words, *["--mirror"] * form.orientation.mirror]
