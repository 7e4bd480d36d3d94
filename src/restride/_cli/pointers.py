"""Where to turn with a name that is no layout, but that another command or option takes."""

from __future__ import annotations

import re

from restride._base.errors import ArgumentError, FormatError
from restride._format.formats import Format
from restride._format.pixel_formats import pixel_format_name

_CHECKPOINTS = ("gptq", "gptq_v2", "awq")
_BLOCK_SCHEME = re.compile(
    r"gg(uf|ml)(\..*)?|i?q[1-8]_\w+|matmulnbits|(fp8|ct)_\w+|(mx|nv)fp[48]\w*|mlx[48]|nf4"
)


def read_format(text: str) -> Format:
    # gptq and awq would pass for axes.
    if text.strip().lower() in _CHECKPOINTS:
        refuse_other_name(text)
    try:
        return Format(text)
    except FormatError:
        refuse_other_name(text)
        raise


def refuse_other_name(text: str) -> None:
    name = text.strip().lower()
    if name in _CHECKPOINTS:
        raise ArgumentError(
            f"{name} is a scheme of quantised weights, not a layout; `restride repack MODEL_DIR OUT_DIR --to {name}` "
            "converts a quantised checkpoint, and `restride quantize` or restride.weights.quantize packs floats"
        )
    if _BLOCK_SCHEME.fullmatch(name):
        raise ArgumentError(
            f"{name} stands for quantised weights with their scales, not for a layout; see `restride quantize` "
            "and `restride dequantize`, or in Python restride.weights.quantize"
        )
    try:
        pixel_format_name(name)
    except ArgumentError:
        return
    raise ArgumentError(
        f"{name} is a pixel format, not a layout; use `restride convert --pixel-format {name}`"
    )
