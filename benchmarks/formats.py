"""Whole calls of `quantize` and `dequantize` in each scheme, beside a copy and the format's own library.

The libraries are called as the tests call them. Every result is checked.
"""

import json
from functools import lru_cache, partial

import numpy as np
import pytest

import restride as rs
from benchmarks.benches import BENCHES
from benchmarks.devices import check
from benchmarks.streams.method import beside_copy
from tests.support.oracle import numpy_dtype
from tests.weights import formats, oracles
from tests.weights.reference import gptq_words

SHAPE = (11008, 4096)
DTYPES = ("bfloat16", "float16")
_ON_THE_CPU_ONLY = ("mlx", "q4", "q5", "q8", "mxfp4_gguf")
_STATE = "weight.quant_state.bitsandbytes__nf4"


def _put(bench, values):
    if bench.device == "cuda":
        return oracles.as_torch(values.copy()).cuda()
    return bench.put(values) if values.ndim else values


def _get(bench, array):
    return oracles.as_numpy(array) if bench.device == "cuda" else bench.get(array)


@lru_cache(maxsize=1)
def _weight(shape, dtype):
    return np.resize(np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(numpy_dtype(dtype)), shape)


def _library(bench, name, w):
    """Its call, if it is installed and runs on this device."""
    if bench.device == "opencl" or (bench.device != "cpu" and name.startswith(_ON_THE_CPU_ONLY)):
        return None
    call = partial(oracles.QUANTISERS[name], oracles.as_torch(w).to(bench.device))
    try:
        return call, *call()
    except pytest.skip.Exception:
        return None


def _timed(bench, call, arrays, library):
    seconds = beside_copy(bench, call, sum(each.nbytes for each in arrays))
    return seconds | ({"library": bench.whole_call(library)} if library else {})


def _quantize(bench, name, w):
    scheme = name.split()[0]
    call = partial(rs.weights.quantize, _put(bench, w), scheme, symmetric=name == scheme)
    tensors = {key: _get(bench, each) for key, each in call().items()}
    sample = np.float32(w[-64:])
    error = np.linalg.norm(rs.weights.dequantize(tensors, scheme)[-64:] - sample)
    assert error < 0.15 * np.linalg.norm(sample), "restride gave a wrong result"
    library, theirs, _ = _library(bench, name, w) or (None, {}, None)
    # On a GPU, PyTorch multiplies by the inverse of a constant that it divides by on a CPU.
    for key in theirs if bench.device == "cpu" else ():
        check("restride", tensors[key], oracles.as_numpy(theirs[key]))
    return _timed(bench, call, [w, *tensors.values()], library)


def _dequantize(bench, scheme, tensors, expected, library=None):
    on_device = {key: each if key == _STATE else _put(bench, each) for key, each in tensors.items()}
    call = partial(rs.weights.dequantize, on_device, scheme, dtype=expected.dtype)
    assert np.array_equal(_get(bench, call()), expected), "restride gave a wrong result"
    return _timed(bench, call, [expected, *tensors.values()], library)


def _dequantize_written(bench, name, w):
    scheme = name.split()[0]
    tensors = rs.weights.quantize(w, scheme, symmetric=name == scheme)
    expected = rs.weights.dequantize(tensors, scheme, dtype=w.dtype)
    *_, library = _library(bench, name, w) or [None]
    if library and bench.device == "cpu":
        theirs = library().float().numpy().astype(w.dtype)
        assert np.array_equal(expected, theirs), "restride gave a wrong result"
    return _dequantize(bench, scheme, tensors, expected, library)


def _dequantize_records(bench, scheme, w):
    """The library's own records, over and over."""
    blocks, values = formats.tensors_of(scheme)["blocks"], formats.values_of(scheme).astype(w.dtype)
    blocks = np.resize(blocks, (len(w), w.shape[1] * blocks.shape[1] // values.shape[1]))
    try:
        library = partial(oracles.gguf_values, scheme, blocks) if bench.device == "cpu" else None
        library and library()
    except pytest.skip.Exception:
        library = None
    return _dequantize(bench, scheme, {"blocks": blocks}, np.resize(values, w.shape), library)


def _dequantize_nf4(bench, w, *, is_double):
    rng, tensors = np.random.default_rng(0), formats.tensors_of("nf4_double" if is_double else "nf4")
    state = json.loads(tensors[_STATE].tobytes()) | {"shape": w.shape, "dtype": w.dtype.name}
    tensors[_STATE] = np.frombuffer(json.dumps(state).encode(), np.uint8).copy()
    tensors["weight"] = rng.integers(0, 256, (w.size // 2, 1), np.uint8)
    tensors["weight.absmax"] = np.resize(tensors["weight.absmax"], w.size // 64)
    if is_double:
        tensors["weight.nested_absmax"] = np.resize(tensors["weight.nested_absmax"], w.size // 64 // 256)
    expected = rs.weights.dequantize(tensors, "nf4", dtype=w.dtype)
    try:
        library = oracles.bitsandbytes_reader(tensors, bench.device) if bench.device != "opencl" else None
    except pytest.skip.Exception:
        library = None
    if library:
        assert np.array_equal(expected, oracles.as_numpy(library())), "restride gave a wrong result"
    return _dequantize(bench, "nf4", tensors, expected, library)


def _dequantize_gptq(bench, bits, w):
    rng, (n, k) = np.random.default_rng(0), w.shape
    codes, zeros = rng.integers(0, 1 << bits, (32, k)), rng.integers(0, 1 << bits, (32, k // 128))
    tensors = {
        "qweight": np.tile(gptq_words(codes, bits).T, n // 32).copy(),
        "qzeros": np.tile(gptq_words(zeros.T, bits), n // 32),
        "scales": np.full((k // 128, n), 1 / 64, np.float16),
    }
    values = ((codes - zeros.repeat(128, 1)) / 64).astype(w.dtype)
    return _dequantize(bench, "gptq_v2", tensors, np.resize(values, w.shape))


def rows(device, is_wanted, shape=SHAPE):
    bench = BENCHES[device]()
    jobs = {
        **{f"quantize {name}": partial(_quantize, bench, name) for name in oracles.QUANTISERS},
        **{f"dequantize {name}": partial(_dequantize_written, bench, name) for name in oracles.QUANTISERS},
        **{
            f"dequantize {name}": partial(_dequantize_records, bench, name)
            for name in formats.READ_ONLY
            if "blocks" in formats.META[name]["dtypes"]
        },
        "dequantize nf4": partial(_dequantize_nf4, bench, is_double=False),
        "dequantize nf4 double": partial(_dequantize_nf4, bench, is_double=True),
        **{f"dequantize gptq {bits}-bit": partial(_dequantize_gptq, bench, bits) for bits in (2, 3, 8)},
    }
    for dtype in DTYPES:
        for job, measure in jobs.items():
            if is_wanted(name := f"{job}, {dtype}"):
                yield name, measure(_weight(shape, dtype))
