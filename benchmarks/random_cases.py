"""Fresh conversions from a seed. Half are like those that engines make, and the others any permutation."""

import math
import random

from benchmarks.cases import Case, numpy_dtype, pieces

_BYTES = 512 << 20
_MOVES = [(name, name) for name in ("uint8", "int8", "float16", "bfloat16", "float32", "float32", "float64")]
_CASTS = [
    ("float32", "float16"), ("float32", "bfloat16"), ("float32", "uint8"), ("float16", "int8"),
    ("float16", "float32"), ("bfloat16", "float32"), ("uint8", "float16"), ("uint8", "float32"),
]  # fmt: skip


def random_case(seed, nbytes=_BYTES):
    """It reads and writes about `nbytes`. Padding, slices and gaps add at most 40% to either side."""
    draw = random.Random(seed)
    src_dtype, dst_dtype = draw.choice(_MOVES * 2 + _CASTS)
    elements = nbytes / (numpy_dtype(src_dtype).itemsize + numpy_dtype(dst_dtype).itemsize)
    draw_layouts = draw.choice([_like_an_engines, _any_permutation])
    is_sliced, has_gaps = draw.random() < 0.25, draw.random() < 0.15
    while True:
        src, dst, sizes = draw_layouts(draw, elements)
        src, dst = _with_block(draw, src), _with_block(draw, dst)
        case = Case(
            f"random{seed}", src, dst, sizes, src_dtype, dst_dtype, numpy_out=True,
            margins=_margins(draw, src) * is_sliced, out_margins=_margins(draw, dst) * has_gaps,
        )  # fmt: skip
        stored = max(math.prod(shape) for shape in (case.whole_shape, case.whole_out_shape))
        if src != dst and 0.7 * elements < math.prod(sizes.values()) <= stored < 1.4 * elements:
            return case


def _any_permutation(draw, elements):
    """Ranks 2 to 8, with extents from 2 up."""
    axes = "ABCDEFGH"[: draw.randint(2, 8)]
    shares = [draw.random() for _ in axes]
    extents = (max(2, round(elements ** (share / sum(shares)))) for share in shares)
    return axes, "".join(draw.sample(axes, len(axes))), dict(zip(axes, extents, strict=True))


def _like_an_engines(draw, elements):
    """Pictures with few channels, or activations on small planes that are mostly odd."""
    if draw.random() < 0.35:
        channels, height, width = (
            draw.choice([2, 3, 3, 3, 4, 6]),
            draw.randint(96, 1100),
            draw.randint(96, 2000),
        )
    else:
        channels = draw.choice([draw.randint(8, 1100), 8 * draw.randint(1, 128)])
        height = width = draw.choice([3, 5, 7, 7, 9, 13, 14, 17, 19, 26, 28, 35, 38, 56, 57, 75])
    sizes = {
        "N": max(round(elements / (channels * height * width)), 1),
        "C": channels,
        "H": height,
        "W": width,
    }
    return *draw.choices(["NCHW", "NHWC", "CNHW", "NHCW", "CHWN"], [8, 8, 1, 1, 1], k=2), sizes


def _with_block(draw, layout):
    axis = "C" if "N" in layout else draw.choice(layout)
    return layout + (f"{draw.choice([2, 4, 4, 8, 16, 32])}{axis.lower()}" if draw.random() < 0.3 else "")


def _margins(draw, layout):
    rank = len(pieces(layout))
    return tuple(
        (draw.randint(0, 3), draw.randint(0, 3)) if draw.random() < 1 / rank else (0, 0) for _ in range(rank)
    )
