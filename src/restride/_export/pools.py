"""The seeded values from which a self-test draws its inputs."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from restride._base.dtypes import UINT8, DType
from restride._describe.rule import SIDES, ZERO_POINTS

POOL_LENGTH = 127
_SPECIAL = (0.0, -0.0, 0.5, 1.5, 2.5, -0.5, 127.5, 255.5, 65520.0, 6e-8, 1e-40, np.inf, -np.inf, np.nan)


def pool_of(name: str, dtype: DType = UINT8, codes: DType = UINT8) -> Any:
    """For the array of this name. `codes` is the dtype that a zero point belongs to."""
    # Unlike NumPy's generators, this one promises the same numbers in every version.
    draw = random.Random(name).random
    uniform = np.array([draw() for _ in range(POOL_LENGTH)])
    if name in ZERO_POINTS:
        lowest, highest = max(dtype.lowest, codes.lowest, -100), min(dtype.highest, codes.highest, 100)
        return (lowest + uniform * (highest - lowest)).astype(dtype.to_numpy())
    if name in SIDES:
        return (dtype.is_integer + 0.25 + 4 * uniform).astype(dtype.to_numpy())
    pool = np.array([draw() * 256 for _ in range(POOL_LENGTH * dtype.size)]).astype(np.uint8)
    if dtype.kind == "opaque" or dtype.bits <= 8:
        return pool.view(f"V{dtype.size}")
    ordinary = [*(_SPECIAL if dtype.kind == "float" else ()), *(300 * uniform - 100 * (dtype.kind != "uint"))]
    with np.errstate(all="ignore"):
        pool.view(dtype.to_numpy())[: POOL_LENGTH * 2 // 3] = ordinary[: POOL_LENGTH * 2 // 3]
    return pool.view(f"V{dtype.size}")


def drawn(pool: bytes, element_bytes: int, nbytes: int) -> Any:
    """As `draw` in the self-test does it."""
    mixed = np.arange(-(-nbytes // element_bytes), dtype=np.uint32) * np.uint32(0x9E3779B1)
    mixed = (mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B)
    return np.frombuffer(pool, f"V{element_bytes}")[(mixed >> 8) % POOL_LENGTH].view(np.uint8)[:nbytes]
