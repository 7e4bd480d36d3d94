"""DLPack capsules, read and written through ctypes."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from restride._base.dtypes import DTYPES, DType
from restride._base.errors import ArgumentTypeError
from restride._describe.placement import ArraySpec
from restride._runtime.host import array_at

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13

_VERSION = (1, 1)
_READ_ONLY, _IS_COPY, _IS_PADDED = 1, 2, 4
_CODES = {
    "int": 0,
    "uint": 1,
    "float": 2,
    "bfloat": 4,
    "complex": 5,
    "bool": 6,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Borrowed(NamedTuple):
    capsule: object
    """Left unconsumed, so that its own destructor gives the memory back."""
    spec: ArraySpec
    address: int
    is_writable: bool


def borrow(array: Any, stream: int | None) -> Borrowed:
    """The array's memory, made ready for work on `stream`."""
    try:
        try:
            capsule = array.__dlpack__(stream=stream, max_version=_VERSION)
        except TypeError:
            capsule = array.__dlpack__(stream=stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentTypeError(f"cannot read this {type(array).__name__} through DLPack: {error}") from error
    tensor, flags = _open(capsule)
    dtype = _dtype_of(tensor, flags)
    if not tensor.data and all(tensor.shape[: tensor.ndim]):
        raise ArgumentTypeError(f"this {type(array).__name__} has elements, but its DLPack data is null")
    spec = ArraySpec.dense([tensor.shape[index] for index in range(tensor.ndim)], dtype)
    if tensor.strides:
        spec = spec._replace(
            strides=tuple(tensor.strides[index] * dtype.size for index in range(tensor.ndim))
        )
    return Borrowed(
        capsule, spec, tensor.data + tensor.byte_offset, is_writable=not flags & (_READ_ONLY | _IS_COPY)
    )


def lend(
    owner: object, spec: ArraySpec, address: int, device: tuple[int, int], max_version: tuple[int, int] | None
) -> object:
    """A capsule for any dtype on any device.

    It is NumPy's capsule for a stand-in array, with those two rewritten. Consumers call the deleter from any
    thread and during shut-down, which NumPy's compiled one survives and a Python callback would not.
    """
    code = _code(spec.dtype)
    if code is None:
        raise BufferError(f"DLPack has no type for {spec.dtype}")
    stand_in = array_at(
        address, spec.shape, spec.strides, "<c16" if spec.dtype.size == 16 else f"<u{spec.dtype.size}", owner
    )
    try:
        capsule = stand_in.__dlpack__(max_version=max_version)
    except TypeError:
        capsule = stand_in.__dlpack__()
    tensor, _ = _open(capsule)
    tensor.data, tensor.code, (tensor.device_type, tensor.device_id) = address, code, device
    return capsule


def _code(dtype: DType) -> int | None:
    return _CODES.get(dtype.name, _CODES.get(dtype.name.removesuffix(str(dtype.bits))))


_DTYPES_BY_CODE = {(_code(dtype), dtype.bits): dtype for dtype in DTYPES.values()}


def _dtype_of(tensor: _Tensor, flags: int) -> DType:
    dtype = _DTYPES_BY_CODE.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise ArgumentTypeError(
            f"DLPack type {tensor.code} of {tensor.lanes} x {tensor.bits} bits is not supported"
        )
    # An array of such a dtype has a byte for each value, which in DLPack is the exception.
    if dtype.bits < 8 and not flags & _IS_PADDED:
        raise ArgumentTypeError(
            f"a DLPack tensor of packed {dtype} is not supported; pass its bytes, and give the dtype in a Format"
        )
    return dtype


def _open(capsule: object) -> tuple[_Tensor, int]:
    if type(capsule).__name__ != "PyCapsule":
        raise ArgumentTypeError(f"__dlpack__ gave a {type(capsule).__name__}, not a capsule")
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    if name == b"dltensor_versioned":
        managed = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
        if managed.major == _VERSION[0]:
            return managed.tensor, managed.flags
    raise ArgumentTypeError(
        f"__dlpack__ gave a capsule {name!r} that is not an unused one of version {_VERSION[0]}"
    )
