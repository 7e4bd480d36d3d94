"""The options in a format's text, as in "NCHW16c; dtype=float16; pad=W:1:1; align=C:16"."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from restride._base.errors import FormatError
from restride._format.quant import quant_from_text


def options_to_text(options: Mapping[str, Any]) -> str:
    return "".join(f"; {name}={_spell(value)}" for name, value in options.items() if value not in (None, {}))


def _spell(value: object) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{axis}:{_spell(entry)}" for axis, entry in value.items())
    if isinstance(value, tuple):
        return ":".join(map(str, value))
    return str(value)


def options_from_text(text: str) -> dict[str, Any]:
    options = {}
    for option in filter(str.strip, text.split(";")):
        name, _, value = (part.strip() for part in option.partition("="))
        if name not in _READERS or name in options:
            raise FormatError(
                f"unknown or repeated format option {name[:64]!r}; the options are {', '.join(_READERS)}"
            )
        read, example = _READERS[name]
        try:
            options[name] = read(value)
        except FormatError:
            raise
        except ValueError:
            raise FormatError(
                f"cannot read {option.strip()[:64]!r}; write it as in {name}={example}"
            ) from None
    return options


def _number(text: str) -> complex:
    try:
        return int(text)
    except ValueError:
        return complex(text)


def _per_axis(text: str) -> dict[str, int | tuple[int, ...]]:
    values: dict[str, int | tuple[int, ...]] = {}
    for entry in text.split(","):
        axis, first, *rest = entry.split(":")
        values[axis.strip()] = tuple(map(int, (first, *rest))) if rest else int(first)
    return values


_READERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "dtype": (str, "float16"),
    "fill": (_number, "-1.5"),
    "pad": (_per_axis, "H:1:1,W:0:2"),
    "align": (_per_axis, "C:16"),
    "strides": (_per_axis, "H:2048"),
    "bitorder": (str, "big"),
    "texel": (int, "16"),
    "quant": (quant_from_text, "0.25:8, or quant=0.25 half_away within -127:127"),
}
