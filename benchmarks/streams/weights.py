"""The weight functions on a float16 layer, and `convert` with new scales, each beside a copy."""

import itertools
from functools import lru_cache, partial

import numpy as np

import restride as rs
from benchmarks.streams import schemes
from benchmarks.streams.method import beside_copy, check_close

SHAPES = ((11008, 4096), (11008, 8192))
_KINDS = {scheme: (scheme, True) for scheme in schemes.GROUPS} | {"gptq asymmetric": ("gptq", False)}
_REPACKS = (("gptq", "awq"), ("awq", "gptq_v2"), ("q4_0", "matmulnbits"))
_BLOCK = 128
_ARRAYS_OF_SCALES = 4096
"""More than a row makes calls."""

_check = partial(check_close, "restride", tolerance=0)


@lru_cache(maxsize=1)
def _layer(bench, shape):
    """The weight on the device, the outputs that are checked, and their weights."""
    values = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(np.float16)
    host, outputs = np.resize(values, shape), schemes.sampled_outputs(shape[0])
    return bench.put(host), outputs, np.float32(host[outputs])


def _nbytes(tensors):
    return sum(each.nbytes for each in tensors.values())


def _decoded(bench, tensors, scheme, outputs):
    return schemes.decoded({key: bench.get(each) for key, each in tensors.items()}, scheme, outputs)


def _quantize(bench, shape, scheme, symmetric):
    w, outputs, sample = _layer(bench, shape)
    call = partial(rs.weights.quantize, w, scheme, symmetric=symmetric)
    tensors = call()
    _check(_decoded(bench, tensors, scheme, outputs), schemes.rounded(sample, scheme, symmetric))
    return beside_copy(bench, call, w.nbytes + _nbytes(tensors))


def _dequantize(bench, shape, scheme, symmetric):
    w, outputs, _ = _layer(bench, shape)
    tensors = rs.weights.quantize(w, scheme, symmetric=symmetric)
    k = shape[1] if scheme == "matmulnbits" else None
    call = partial(rs.weights.dequantize, tensors, scheme, dtype="float16", k=k)
    _check(bench.get(call())[outputs], np.float16(_decoded(bench, tensors, scheme, outputs)))
    return beside_copy(bench, call, _nbytes(tensors) + w.nbytes)


def _repack(bench, shape, src, dst):
    w, outputs, _ = _layer(bench, shape)
    tensors = rs.weights.quantize(w, src)
    call = partial(rs.weights.repack, tensors, src, dst)
    result = call()
    _check(_decoded(bench, result, dst, outputs), _decoded(bench, tensors, src, outputs))
    return beside_copy(bench, call, _nbytes(tensors) + _nbytes(result))


def _new_scales(bench, shape, dtype, zero_point, scale_dtype):
    w, outputs, sample = _layer(bench, shape)
    n, groups, step = shape[0], shape[1] // _BLOCK, bench.alignment // np.dtype(scale_dtype).itemsize
    # Windows on one buffer differ in address and values, and take next to no memory.
    values = np.random.default_rng(0).uniform(0.006, 0.009, n * groups + _ARRAYS_OF_SCALES * step)
    buffer = bench.put(values.astype(scale_dtype))
    starts = range(0, _ARRAYS_OF_SCALES * step, step)
    upcoming = itertools.cycle([buffer[start : start + n * groups].reshape((n, groups)) for start in starts])

    def convert(scales):
        quant = rs.Quant(scales, zero_point, block={"N": 1, "K": _BLOCK})
        return rs.convert(w, "NK", rs.Format("NK", dtype, quant=quant))

    convert(next(upcoming))
    scales = next(upcoming)
    codes = bench.get(convert(scales))
    steps = np.rint(sample / np.float32(bench.get(scales)[outputs]).repeat(_BLOCK, axis=1))
    if dtype == "uint4":
        _check(schemes.nibbles(codes[outputs]), (steps + zero_point).clip(0, 15))
    else:
        _check(codes[outputs], steps)
    return beside_copy(bench, lambda: convert(next(upcoming)), w.nbytes + scales.nbytes + codes.nbytes)


def rows(bench):
    jobs = {
        **{f"quantize {name}": (_quantize, kind) for name, kind in _KINDS.items()},
        **{f"dequantize {name}": (_dequantize, kind) for name, kind in _KINDS.items()},
        **{f"repack {src} to {dst}": (_repack, (src, dst)) for src, dst in _REPACKS},
        "new scales to uint4": (_new_scales, ("uint4", 8, "float16")),
        "new scales to int8": (_new_scales, ("int8", None, "float32")),
    }
    return {
        f"{name}, K={shape[1]}": partial(measure, bench, shape, *arguments)
        for shape in SHAPES
        for name, (measure, arguments) in jobs.items()
    }
