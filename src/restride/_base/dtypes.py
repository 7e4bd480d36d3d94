"""The table of element types.

The table is our own because importing ml_dtypes is slow; it is imported only to hand out its arrays.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from restride._base.errors import ArgumentTypeError, FormatError
from restride._base.lazy import lazy
from restride._base.setting_up import imported


@dataclass(frozen=True)
class DType:
    """An element type. An opaque one (bool, complex, a record) can be moved but not cast."""

    name: str
    bits: int
    kind: Literal["float", "int", "uint", "opaque"]
    mantissa_bits: int = 0
    has_infinity: bool = True
    has_nan: bool = True
    has_sign: bool = True
    has_negative_zero: bool = True
    """AMD's "fnuz" types do not. That code is their only NaN, and their exponent has a bias of one more."""
    numpy_dtype: np.dtype[Any] | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)

    @lazy
    def size(self) -> int:
        """How far apart neighbouring elements lie.

        Offsets count bytes, or where several elements share a byte, elements. So a packed array is
        addressed as if each element had a byte to itself, and only its loads and stores know better.
        """
        return max(self.bits // 8, 1)

    @property
    def per_byte(self) -> int:
        return max(8 // self.bits, 1)

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def lowest(self) -> int:
        """The smallest value of an integer type."""
        return -(1 << self.bits - 1) if self.kind == "int" else 0

    @property
    def highest(self) -> int:
        """The largest value of an integer type."""
        return self.lowest + (1 << self.bits) - 1

    @property
    def exponent_bias(self) -> int:
        return (1 << self.bits - self.mantissa_bits - self.has_sign - 1) - self.has_negative_zero

    @property
    def largest_code(self) -> int:
        """The bits of a float type's largest finite value. The next are infinity, or NaN in a type that has none."""
        all_ones = (1 << self.bits - self.has_sign) - 1
        return all_ones - (
            1 << self.mantissa_bits if self.has_infinity else self.has_nan and self.has_negative_zero
        )

    @property
    def largest_float(self) -> float:
        exponent, fraction = divmod(self.largest_code, 1 << self.mantissa_bits)
        return math.ldexp(1 + fraction / (1 << self.mantissa_bits), exponent - self.exponent_bias)

    @property
    def needs_ml_dtypes(self) -> bool:
        return self.name == "bfloat16" or self.name.startswith("float8_") or self.bits < 8

    def to_numpy(self) -> np.dtype[Any]:
        return self._numpy

    @lazy
    def _numpy(self) -> np.dtype[Any]:
        if self.numpy_dtype is not None:
            return self.numpy_dtype
        if self.needs_ml_dtypes:
            return cast("np.dtype[Any]", np.dtype(getattr(imported("ml_dtypes"), self.name)))
        return np.dtype(self.name)

    def encode(self, value: complex) -> bytes:
        """The stored bytes of a fill value."""
        if self.is_integer:
            if not self._holds_integer(value):
                raise FormatError(
                    f"fill {value} is no value of {self}; give a whole number "
                    f"from {self.lowest} to {self.highest}"
                )
            return (int(value.real) % (1 << self.bits)).to_bytes(self.size, "little")
        try:
            with np.errstate(over="ignore"):
                stored = np.array(value if self.kind == "opaque" else float(value), self.to_numpy())  # type: ignore[arg-type]
        except (TypeError, ValueError, OverflowError):
            raise FormatError(f"fill {value} is no value of {self}") from None
        is_clamped = not self.has_nan and not abs(value) <= self.largest_float
        if self.kind == "float" and (is_clamped or (math.isfinite(value.real) and not math.isfinite(stored))):
            raise FormatError(f"fill {value} is beyond the range of {self}")
        return stored.tobytes()

    def _holds_integer(self, value: complex) -> bool:
        return not value.imag and self.lowest <= value.real <= self.highest and value.real % 1 == 0


class Packing(NamedTuple):
    """How an array's elements share bytes. ml_dtypes' 4- and 2-bit types do not: each value has its own."""

    per_byte: int = 1
    is_big: bool = False
    """The first element takes the high bits."""

    @property
    def shift(self) -> int:
        """Turns an offset into bytes."""
        return self.per_byte.bit_length() - 1

    def place(self, index: int) -> int:
        """Where an element comes among the bit fields of a little-endian word."""
        return index ^ self.per_byte - 1 if self.is_big else index


UNPACKED = Packing()


def unsigned(bits: int) -> DType:
    return DTYPES[f"uint{bits}"]


_UNCASTABLE_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz")

DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float64", 64, "float", mantissa_bits=52),
        DType("float32", 32, "float", mantissa_bits=23),
        DType("float16", 16, "float", mantissa_bits=10),
        DType("bfloat16", 16, "float", mantissa_bits=7),
        DType("float8_e4m3fn", 8, "float", mantissa_bits=3, has_infinity=False),
        DType("float8_e5m2", 8, "float", mantissa_bits=2),
        DType("float8_e4m3fnuz", 8, "float", mantissa_bits=3, has_infinity=False, has_negative_zero=False),
        DType("float8_e5m2fnuz", 8, "float", mantissa_bits=2, has_infinity=False, has_negative_zero=False),
        DType("float8_e8m0fnu", 8, "float", has_infinity=False, has_sign=False),
        DType("float4_e2m1fn", 4, "float", mantissa_bits=1, has_infinity=False, has_nan=False),
        *(DType(f"int{bits}", bits, "int") for bits in (2, 4, 8, 16, 32, 64)),
        *(DType(f"uint{bits}", bits, "uint") for bits in (2, 4, 8, 16, 32, 64)),
        DType("bool", 8, "opaque"),
        DType("complex64", 64, "opaque"),
        DType("complex128", 128, "opaque"),
        *(DType(f"float8_{variant}", 8, "opaque") for variant in _UNCASTABLE_FLOAT8),
    )
}
FLOAT64, FLOAT32, FLOAT16, BFLOAT16 = (DTYPES[name] for name in ("float64", "float32", "float16", "bfloat16"))
E4M3, E8M0, E2M1 = (DTYPES[name] for name in ("float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn"))
UINT8 = DTYPES["uint8"]

# "i8", "u8" and "f8" are left out on purpose: NumPy counts them in bytes, everyone else in bits.
_ALIASES = {
    **dict.fromkeys(("double", "fp64", "f64"), "float64"),
    **dict.fromkeys(("single", "fp32", "f32"), "float32"),
    **dict.fromkeys(("half", "fp16", "f16"), "float16"),
    "bf16": "bfloat16",
}


def as_dtype(given: object) -> DType:
    """Read a name, or a NumPy, ml_dtypes, JAX or PyTorch dtype."""
    if isinstance(given, DType):
        return given
    if isinstance(given, str):
        return _from_name(given)
    if type(given).__module__ == "torch":
        return _from_name(str(given).removeprefix("torch."))
    try:
        dtype = np.dtype(given)  # type: ignore[call-overload]
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{given!r} is not a dtype; give a name such as 'float16'") from None
    return _from_numpy(dtype)


def _from_name(given: str) -> DType:
    name = given.strip().lower()
    if dtype := DTYPES.get(_ALIASES.get(name, name)):
        return dtype
    castable = ", ".join(dtype.name for dtype in DTYPES.values() if dtype.kind != "opaque")
    raise ArgumentTypeError(f"unknown dtype {given!r}; choose from {castable}")


@lru_cache(maxsize=64)
def _name_of(dtype: np.dtype[Any]) -> str:
    """NumPy takes microseconds to spell it."""
    return dtype.name


def _from_numpy(dtype: np.dtype[Any]) -> DType:
    if known := DTYPES.get(_name_of(dtype)):
        return known
    if dtype.hasobject or dtype.kind == "T" or dtype.itemsize not in (1, 2, 4, 8, 16):
        raise ArgumentTypeError(
            f"cannot move elements of dtype {dtype}: they must be plain data of 1, 2, 4, 8 or 16 bytes"
        )
    return DType(str(dtype), dtype.itemsize * 8, "opaque", numpy_dtype=dtype)
