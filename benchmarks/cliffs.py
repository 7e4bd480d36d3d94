"""Repeated calls beside NumPy's and PyTorch's copies: odd strides, broadcasts and gaps, from 1 kB to 100 MB."""

import math
import random
import time
import warnings
from functools import partial

import numpy as np

import restride as rs
from benchmarks.devices import check, if_installed
from benchmarks.timing import in_turns, wall_clock

_SETTLING_SECONDS = 0.3
_DTYPES = [
    *((name, name) for name in ("uint8", "uint8", "float16", "float32", "float32", "float64")),
    ("uint8", "float32"), ("float32", "float16"), ("float64", "float32"), ("int16", "float32"),
]  # fmt: skip


def _strided(draw, shape, dtype, *, may_repeat):
    """A view with its dimensions in any order, each of them whole, sliced, stepped, reversed or broadcast."""
    kinds = ["whole"] * 8 + ["sliced", "sliced", "stepped", "reversed"] + ["broadcast"] * 2 * may_repeat
    order = draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.4 else range(len(shape))
    stored, index = [], []
    for extent in (shape[axis] for axis in order):
        kind, step = draw.choice(kinds), draw.choice([2, 3])
        length, part = {
            "sliced": (extent + step, slice(1, extent + 1)),
            "stepped": (extent * step, slice(None, None, step)),
            "reversed": (extent, slice(None, None, -1)),
            "broadcast": (1, slice(None)),
        }.get(kind, (extent, slice(None)))
        stored.append(length)
        index.append(part)
    whole = np.resize(np.arange(127).astype(dtype), stored)
    view = whole[tuple(index)].transpose(np.argsort(order))
    return view if view.shape == shape else np.broadcast_to(view, shape)


def random_arrays(seed):
    draw = random.Random(seed)
    src_dtype, dst_dtype = draw.choice(_DTYPES)
    elements = 10 ** draw.uniform(3, 8) / (np.dtype(src_dtype).itemsize + np.dtype(dst_dtype).itemsize)
    shares = [draw.random() for _ in range(draw.randint(1, 4))]
    shape = tuple(max(2, round(elements ** (share / sum(shares)))) for share in shares)
    x = _strided(draw, shape, src_dtype, may_repeat=True)
    return x, _strided(draw, shape, dst_dtype, may_repeat=False) if draw.random() < 0.5 else np.ones(
        shape, dst_dtype
    )


def _known():
    size = (2160, 3840)
    yield "a plane into a channel", np.ones(size, "f4"), np.zeros((*size, 3), "f4")[..., 0]
    yield "RGB into RGBA", np.ones((*size, 3), "u1"), np.zeros((*size, 4), "u1")[..., :3]
    yield "a broadcast scalar", np.broadcast_to(np.uint8(7), size), np.zeros(size, "u1")
    yield (
        "a broadcast column",
        np.broadcast_to(np.arange(size[0]).astype("u1")[:, None], size),
        np.zeros(size, "u1"),
    )


def _after_a_rest(call):
    """PyTorch's threads spin for some milliseconds after its turn, and would take a core from the next one's."""
    time.sleep(0.05)
    return wall_clock(call, rounds=3)


def _timed(x, out):
    axes = "ABCD"[: x.ndim]
    calls = {
        "restride": partial(rs.convert, x, axes, axes, out=out),
        "numpy": partial(np.copyto, out, x, "unsafe"),
    }
    with if_installed():
        import torch

        if min(*x.strides, *out.strides) >= 0:
            # It warns that it has no read-only tensors.
            with warnings.catch_warnings(action="ignore"):
                calls["torch"] = partial(torch.from_numpy(out).copy_, torch.from_numpy(x))
    check("restride", calls["restride"](), x.astype(out.dtype, order="C"))
    # A shape that follows others of its kind gets a kernel of its own only once it has repeated for a while.
    settled = time.perf_counter() + _SETTLING_SECONDS
    while time.perf_counter() < settled:
        calls["restride"]()
    return in_turns({name: partial(_after_a_rest, call) for name, call in calls.items()})


def rows(seeds, is_wanted):
    yield from ((name, _timed(x, out)) for name, x, out in _known() if is_wanted(name))
    for seed in filter(lambda seed: is_wanted(f"seed {seed}"), seeds):
        x, out = random_arrays(seed)
        yield f"seed {seed}, {math.prod(x.shape):,} elements", _timed(x, out)
