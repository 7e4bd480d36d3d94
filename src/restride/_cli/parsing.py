"""Sizes and lists of numbers, as people type them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from restride._base.errors import ArgumentError

if TYPE_CHECKING:
    from restride._format.formats import Format

_WRAPPING = re.compile(r"""[][(){}'"]""")
_SEPARATORS = re.compile(r"[\s,;]+")
_NAMED_SIZE = re.compile(r"([A-Za-z])[=:]([0-9][0-9_]{0,30})")
_TIMES = "xX*\N{MULTIPLICATION SIGN}"
_SHAPE = re.compile(rf"[0-9]{{1,30}}(?:[\s,{_TIMES}]+[0-9]{{1,30}})*,?")

_NUMBER_WORD = re.compile(r"[-+\N{MINUS SIGN}[(]*[0-9.][-+0-9.eEf*/,;]*[])]?")
_SIZE_WORD = re.compile(r"[A-Za-z][=:][0-9][\w=:,]*|[0-9]+[]),]?")
_WHOLE_NUMBER = re.compile(r"[0-9][0-9_]{0,30}(?:\*[0-9][0-9_]{0,30}){0,8}")
_LIST_OPTIONS = {
    **dict.fromkeys(("--mean", "--std", "--border"), _NUMBER_WORD),
    **dict.fromkeys(("--size", "--sizes"), _SIZE_WORD),
    **dict.fromkeys(("--stride", "--strides", "--offset", "--offsets", "--crop", "--resize"), _WHOLE_NUMBER),
}


def with_lists_joined(arguments: Sequence[str]) -> list[str]:
    """Lets `--mean 1 2 3` and `--size H=2 W=3` go without quotes."""
    joined: list[str] = []
    for argument in arguments:
        word = _LIST_OPTIONS.get(joined[-2]) if len(joined) > 1 else None
        if word and word.fullmatch(argument):
            joined[-1] += f" {argument}"
        else:
            joined.append(argument)
    return joined


def read_sizes(texts: Sequence[str] | None, layout: Format | None) -> dict[str, int]:
    """A bare shape, such as 1x3x224x224, follows the axes of `layout`."""
    sizes: dict[str, int] = {}
    for text in texts or ():
        bare = _WRAPPING.sub("", text).strip()
        for axis, extent in _shape(bare, layout) if _SHAPE.fullmatch(bare) else _named_sizes(bare):
            if sizes.setdefault(axis, extent) != extent:
                raise ArgumentError(f"--size gives {axis} twice, as {sizes[axis]} and as {extent}")
    return sizes


def _named_sizes(text: str) -> list[tuple[str, int]]:
    words = _SEPARATORS.split(re.sub(r"\s*([=:])\s*", r"\1", text).strip(",; "))
    matches = list(filter(None, map(_NAMED_SIZE.fullmatch, words)))
    if len(matches) < len(words):
        raise ArgumentError(
            f"cannot read --size {text!r}; give axes and whole numbers, as in --size C=3,H=224"
        )
    return [(match[1].upper(), int(match[2].replace("_", ""))) for match in matches]


def _shape(text: str, layout: Format | None) -> list[tuple[str, int]]:
    extents = [int(number) for number in re.findall("[0-9]+", text)]
    axes = "".join(layout.axes) if layout else "NCHW"
    advice = f"name the axes, as in --size {','.join(f'{axis}=...' for axis in axes)}"
    # People think of a packed tensor in its logical order, which its layout does not show.
    if layout is None or layout.layout != axes or len(extents) != len(axes):
        raise ArgumentError(f"--size {text} does not say which number is which axis; {advice}")
    if axes.startswith("HW") and extents[0] != extents[1] and any(sign in text for sign in _TIMES):
        raise ArgumentError(f"--size {text} may have the width or the height first; {advice}")
    return list(zip(axes, extents, strict=True))


def read_integers(option: str, text: str | None, example: str, count: int = 0) -> list[int] | None:
    """Each may be a product, such as 2048*1088. A pair may be written as 640x480."""
    if text is None:
        return None
    bare = _WRAPPING.sub("", text).strip(",; ")
    words = _SEPARATORS.split(re.sub(f"[{_TIMES}]", ",", bare) if count == 2 else bare)
    if not all(map(_WHOLE_NUMBER.fullmatch, words)) or count not in (0, len(words)):
        raise ArgumentError(f"cannot read {option} {text!r}; write it as in {option} {example}")
    return [math.prod(map(int, word.replace("_", "").split("*"))) for word in words]


def read_numbers(option: str, text: str | None) -> tuple[float, ...] | None:
    """Each may be a product or a quotient, such as 0.485*255."""
    if text is None:
        return None
    bare = _WRAPPING.sub("", text).replace("\N{MINUS SIGN}", "-").strip(",; ")
    bare = re.sub(r"\s*([*/])\s*", r"\1", bare)
    has_other_separator = re.search(r"[0-9]\s+[-0-9]|;", bare)
    if re.search("[0-9],[0-9]", bare) and (has_other_separator or re.fullmatch("-?0,[0-9]+", bare)):
        raise ArgumentError(
            f"{option} {text!r} seems to have decimal commas; write a half as 0.5, and two numbers as '0, 5'"
        )
    try:
        numbers = tuple(map(_number, _SEPARATORS.split(bare)))
    except (ValueError, ZeroDivisionError):
        numbers = (math.nan,)
    if not all(map(math.isfinite, numbers)):
        raise ArgumentError(f"cannot read {option} {text!r}; give numbers, as in {option} 123.7,116.3,103.5")
    return numbers


def _number(text: str) -> float:
    # C writes 0.5f.
    first, *rest = (part.removesuffix("f") for part in re.split("([*/])", text))
    value = float(first)
    for operator, operand in zip(rest[::2], rest[1::2], strict=True):
        value = value * float(operand) if operator == "*" else value / float(operand)
    return value
