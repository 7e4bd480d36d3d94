"""The structures of XLA's foreign function interface, as far as we use them.

They follow jaxlib's `include/xla/ffi/api/c_api.h`. Within its major version 0, fields are only ever added at the end.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

_MAJOR_VERSION, _METADATA_EXTENSION = 0, 1
_INVALID_ARGUMENT, _INTERNAL = 3, 13


def _structure(name: str, **fields: Any) -> Any:
    """Each starts with its size, and with a list of extensions."""
    members = {"struct_size": c_size_t, "extension": c_void_p, **fields}
    return type(name, (ctypes.Structure,), {"_fields_": list(members.items())})


Buffer = _structure("Buffer", dtype=c_int, data=c_void_p)
Buffers = _structure("Buffers", size=c_int64, types=c_void_p, items=POINTER(POINTER(Buffer)))
Attributes = _structure("Attributes", size=c_int64, types=c_void_p, names=c_void_p, items=c_void_p)
StreamRequest = _structure("StreamRequest", context=c_void_p, stream=c_void_p)
_ErrorRequest = _structure("ErrorRequest", message=c_char_p, code=c_int)
_Version = _structure("Version", major=c_int, minor=c_int)
Api = _structure(
    "Api",
    version=_Version,
    internal=c_void_p,
    create_error=ctypes.CFUNCTYPE(c_void_p, POINTER(_ErrorRequest)),
    read_error=c_void_p,
    destroy_error=c_void_p,
    register_handler=c_void_p,
    get_stream=c_void_p,
)
Frame = _structure(
    "Frame",
    api=POINTER(Api),
    context=c_void_p,
    stage=c_int,
    arguments=Buffers,
    results=Buffers,
    attributes=Attributes,
)


class Scalar(ctypes.Structure):
    _fields_ = (("dtype", c_int), ("value", c_void_p))


class _Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("version", _Version), ("traits", ctypes.c_uint32))


class _Extension(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("type", c_int),
        ("next", c_void_p),
        ("metadata", POINTER(_Metadata)),
    )


def answers_metadata(frame: Any) -> bool:
    """XLA calls a handler once as it is registered, to ask for its version."""
    if (
        not frame.extension
        or (extension := _Extension.from_address(frame.extension)).type != _METADATA_EXTENSION
    ):
        return False
    # XLA drops old minor versions in time, so we give its own. The first one did not say what that was.
    metadata, minor = extension.metadata.contents, frame.api.contents.version.minor if frame.api else 1
    metadata.version, metadata.traits = _Version(ctypes.sizeof(_Version), None, _MAJOR_VERSION, minor), 0
    return True


def addresses(buffers: Any) -> list[int]:
    return [each.contents.data or 0 for each in buffers.items[: buffers.size]]


def new_error(frame: Any, message: str, *, is_ours: bool) -> int:
    """What a handler returns for XLA to raise. `is_ours` says that the fault is not the caller's."""
    text, code = message.encode(errors="replace"), _INTERNAL if is_ours else _INVALID_ARGUMENT
    return int(frame.api.contents.create_error(_ErrorRequest(ctypes.sizeof(_ErrorRequest), None, text, code)))
