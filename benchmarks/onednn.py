"""oneDNN 3's reorder as a peer. DNNL_LIB names its library, such as libdnnl.so.3 of conda-forge's onednn."""

import ctypes
import functools
import os

from benchmarks.cases import pieces

_TYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "int32": 4, "int8": 5, "uint8": 6}
_CPU, _IN_ORDER, _FROM, _TO, _IMPLEMENTATION = 1, 1, 1, 17, 8
_Dims = ctypes.c_int64 * 12


class _Argument(ctypes.Structure):
    _fields_ = (("index", ctypes.c_int), ("memory", ctypes.c_void_p))


class _Library:
    def __init__(self, path):
        self.calls = _open(path)
        self.calls.dnnl_fmt_tag2str.restype = ctypes.c_char_p
        self.tags = {self.calls.dnnl_fmt_tag2str(number).decode(): number for number in range(2, 2000)}
        self.engine = self.create("engine_create", _CPU, ctypes.c_size_t(0))
        self.stream = self.create("stream_create", self.engine, _IN_ORDER)

    def create(self, function, *arguments):
        handle = ctypes.c_void_p()
        if status := getattr(self.calls, f"dnnl_{function}")(ctypes.byref(handle), *arguments):
            raise NotImplementedError(f"dnnl_{function} gave status {status}")
        return handle

    def describe(self, case, layout, dtype, array):
        """Blocked layouts go by oneDNN's names for them, in which the logical axes are a, b, c and so on."""
        axes = list(case.sizes)
        head = (len(axes), _Dims(*case.sizes.values()), _TYPES[dtype])
        blocked = {axis for axis, size in pieces(layout) if size}
        if not blocked:
            strides = (array.strides[layout.index(axis)] // array.itemsize for axis in axes)
            return self.create("memory_desc_create_with_strides", *head, _Dims(*strides))
        letters = [(size, axis in blocked, "abcdefgh"[axes.index(axis)]) for axis, size in pieces(layout)]
        tag = "".join(
            f"{size}{letter}" if size else letter.upper() if is_blocked else letter
            for size, is_blocked, letter in letters
        )
        if tag not in self.tags or not array.flags.c_contiguous:
            raise NotImplementedError(f"oneDNN has no {tag}")
        return self.create("memory_desc_create_with_tag", *head, self.tags[tag])


def _open(path):
    try:
        return ctypes.CDLL(path)
    except OSError:
        # It may need a newer C++ library than this process has loaded, and so a namespace of its own.
        dlmopen = ctypes.CDLL(None).dlmopen
        dlmopen.restype = ctypes.c_void_p
        if handle := dlmopen(ctypes.c_long(-1), os.fsencode(path), os.RTLD_NOW):
            return ctypes.CDLL(path, handle=handle)
        raise


@functools.cache
def _library():
    if "DNNL_LIB" not in os.environ:
        raise ImportError("DNNL_LIB is not set")
    return _Library(os.environ["DNNL_LIB"])


def onednn_peer(case, x, out):
    """Raises NotImplementedError where oneDNN has only its reference code, as beating that shows nothing."""
    dnnl = _library()
    if case.mean or not {case.src_dtype, case.dst_dtype} <= _TYPES.keys():
        raise NotImplementedError("not a reorder")
    given, wanted = (
        dnnl.describe(case, case.src, case.src_dtype, x),
        dnnl.describe(case, case.dst, case.dst_dtype, out),
    )
    description = dnnl.create("reorder_primitive_desc_create", given, dnnl.engine, wanted, dnnl.engine, None)
    implementation = ctypes.c_char_p()
    dnnl.calls.dnnl_primitive_desc_query(description, _IMPLEMENTATION, 0, ctypes.byref(implementation))
    if implementation.value.startswith(b"simple"):
        raise NotImplementedError(implementation.value.decode())

    reorder = dnnl.create("primitive_create", description)
    sides = ((_FROM, given, x), (_TO, wanted, out))
    arguments = (_Argument * 2)(
        *(
            (index, dnnl.create("memory_create", side, dnnl.engine, ctypes.c_void_p(array.ctypes.data)))
            for index, side, array in sides
        )
    )

    def run():
        dnnl.calls.dnnl_primitive_execute(reorder, dnnl.stream, 2, arguments)
        dnnl.calls.dnnl_stream_wait(dnnl.stream)

    return run
