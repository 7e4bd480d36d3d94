"""The matrices of warps. They are given from the frame to the result, and kernels need them the other way."""

from __future__ import annotations

from typing import Any

import numpy as np

from restride._base.errors import ArgumentError
from restride._frames.geometry import numbers_on_host

_SINGULAR = 1e-12
"""Of the determinant, beside the terms that cancel in it. This does not depend on the units of either side."""
_TINY, _HUGE = 2.0**-60, 2.0**60
"""Between these, no product in a kernel is subnormal or infinite."""
_NEXT, _LAST = [1, 2, 0], [2, 0, 1]


def read_inverses(given: Any) -> tuple[Any, bool]:
    """As float32 rows of nine, and whether any has perspective."""
    matrices = numbers_on_host("transform", given)
    if matrices.shape != (0,) and (
        matrices.ndim not in (2, 3) or matrices.shape[-2:] not in ((2, 3), (3, 3))
    ):
        raise ArgumentError(
            f"transform has shape {matrices.shape}, but must be 2 x 3 or 3 x 3, or a list of those"
        )
    rows = matrices.shape[-2] if matrices.size else 3
    square = np.zeros((matrices.size // (3 * rows), 3, 3))
    square[:, 2, 2], square[:, :rows] = 1, matrices.reshape(-1, rows, 3)
    _refuse(square, ~np.isfinite(square).all((1, 2)), "is not finite")
    with np.errstate(all="ignore"):
        below, above = square[:, _NEXT], square[:, _LAST]
        falling, rising = below[..., _NEXT] * above[..., _LAST], below[..., _LAST] * above[..., _NEXT]
        cofactors = falling - rising
        determinants = (square[:, 0] * cofactors[:, 0]).sum(1)
        terms = (abs(square[:, 0]) * (abs(falling[:, 0]) + abs(rising[:, 0]))).sum(1)
        # Any multiple of the inverse gives the same points. This one's last row is (0, 0, 1) if the matrix is affine.
        depths = cofactors[..., 2]
        largest = np.take_along_axis(depths, abs(depths).argmax(1)[:, None], 1)
        inverses = (cofactors.swapaxes(1, 2) / largest[..., None]).reshape(-1, 9)
        is_regular = (abs(determinants) > _SINGULAR * terms) & (abs(inverses) < _HUGE).all(1)
    _refuse(square, ~is_regular, "is singular, so it cannot be undone")
    return np.where(abs(inverses) < _TINY, 0, inverses).astype(np.float32), bool(square[:, 2, :2].any())


def _refuse(matrices: Any, are_bad: Any, problem: str) -> None:
    if are_bad.any():
        index = are_bad.argmax()
        which = f"matrix {index} of transform" if len(matrices) > 1 else "transform"
        raise ArgumentError(f"{which} {problem}: {matrices[index].tolist()}")
