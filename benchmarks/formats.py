"""Whole calls of `quantize` and `dequantize` in each scheme, beside a copy and the format's own library.

The libraries are called as the tests call them. Results are compared with theirs only on the CPU: on a GPU they round
some steps differently.
"""

import json
from functools import lru_cache, partial

import numpy as np
import pytest

import restride as rs
from benchmarks import integer_libraries
from benchmarks.benches import BENCHES
from benchmarks.devices import check
from benchmarks.streams.method import beside_copy
from tests.support.oracle import numpy_dtype
from tests.weights import formats, oracles
from tests.weights.reference import gptq_words

SHAPE = (11008, 4096)
_ON_THE_CPU_ONLY = ("mlx", "q", "iq", "mxfp4_gguf", "nvfp4_gguf", "matmulnbits")
_STATE = "weight.quant_state.bitsandbytes__nf4"


@lru_cache(maxsize=1)
def _weight(dtype):
    return np.resize(np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(numpy_dtype(dtype)), SHAPE)


def _check_values(result, expected):
    assert np.array_equal(result, expected), "restride gave a wrong result"


def _check_near(name, tensors, scheme, w):
    sample = np.float32(w[-64:])
    error = np.linalg.norm(rs.weights.dequantize(tensors, scheme, k=w.shape[1])[-64:] - sample)
    assert error < 0.15 * np.linalg.norm(sample), f"{name} gave a wrong result"


class _Rows:
    def __init__(self, device, with_libraries):
        self._bench, self._device = BENCHES[device](), device
        self._with_libraries = with_libraries and device != "opencl"

    def _put(self, values):
        if self._device == "cuda":
            return oracles.as_torch(values.copy()).cuda()
        return self._bench.put(values) if values.ndim else values

    def _get(self, array):
        return oracles.as_numpy(array) if self._device == "cuda" else self._bench.get(array)

    def _library(self, name, make_call):
        """Its call and that call's result, if it is installed and runs on this device."""
        if self._with_libraries and (self._device == "cpu" or not name.startswith(_ON_THE_CPU_ONLY)):
            try:
                return (call := make_call()), call()
            except pytest.skip.Exception:
                pass
        return None, None

    def _quantiser(self, name, w):
        prepare = integer_libraries.QUANTISERS.get(name) or partial(partial, oracles.QUANTISERS[name])
        return self._library(name, lambda: prepare(oracles.as_torch(w).to(self._device)))

    def _timed(self, call, arrays, library):
        seconds = beside_copy(self._bench, call, sum(each.nbytes for each in arrays))
        return seconds | ({"library": self._bench.whole_call(library)} if library else {})

    def _reading(self, scheme, tensors, expected, library=None):
        on_device = {key: each if key == _STATE else self._put(each) for key, each in tensors.items()}
        call = partial(
            rs.weights.dequantize,
            on_device,
            scheme,
            dtype=expected.dtype,
            k=expected.shape[1] if scheme == "matmulnbits" else None,
        )
        _check_values(self._get(call()), expected)
        return self._timed(call, [expected, *tensors.values()], library)

    def quantize(self, name, w):
        scheme = name.split()[0]
        call = partial(rs.weights.quantize, self._put(w), scheme, symmetric=name == scheme)
        tensors = {key: self._get(each) for key, each in call().items()}
        _check_near("restride", tensors, scheme, w)
        library, theirs = self._quantiser(name, w)
        if theirs and name in integer_libraries.QUANTISERS:
            _check_near(
                "the library", {key: oracles.as_numpy(each) for key, each in theirs.items()}, scheme, w
            )
        elif theirs and self._device == "cpu":
            for key, values in theirs[0].items():
                check("restride", tensors[key], oracles.as_numpy(values))
        return self._timed(call, [w, *tensors.values()], library)

    def dequantize(self, name, w):
        scheme = name.split()[0]
        tensors = rs.weights.quantize(w, scheme, symmetric=name == scheme)
        expected = rs.weights.dequantize(tensors, scheme, dtype=w.dtype)
        _, library = self._quantiser(name, w)[1] or (None, None)
        if library and self._device == "cpu":
            _check_values(expected, library().float().numpy().astype(w.dtype))
        return self._reading(scheme, tensors, expected, library)

    def _reading_integers(self, scheme, tensors, expected):
        def prepare():
            theirs = {key: oracles.as_torch(each).to(self._device) for key, each in tensors.items()}
            return integer_libraries.READERS[scheme](theirs)

        library, values = self._library(scheme, prepare)
        if library:
            _check_values(oracles.as_numpy(values), expected)
        return self._reading(scheme, tensors, expected, library)

    def integers(self, scheme, w):
        tensors = rs.weights.quantize(w, scheme)
        return self._reading_integers(
            scheme, tensors, rs.weights.dequantize(tensors, scheme, dtype=w.dtype, k=w.shape[1])
        )

    def records(self, scheme, w):
        """Those that ggml wrote, over and over."""
        blocks, values = formats.tensors_of(scheme)["blocks"], formats.values_of(scheme).astype(w.dtype)
        blocks = np.resize(blocks, (len(w), w.shape[1] * blocks.shape[1] // values.shape[1]))
        library, _ = self._library(scheme, lambda: partial(oracles.gguf_values, scheme, blocks))
        return self._reading(scheme, {"blocks": blocks}, np.resize(values, w.shape), library)

    def nf4(self, case, w):
        tensors = formats.tensors_of(case)
        state = json.loads(tensors[_STATE].tobytes()) | {"shape": w.shape, "dtype": w.dtype.name}
        tensors[_STATE] = np.frombuffer(json.dumps(state).encode(), np.uint8).copy()
        tensors["weight"] = np.random.default_rng(0).integers(0, 256, (w.size // 2, 1), np.uint8)
        for key, per in (("weight.absmax", 64), ("weight.nested_absmax", 64 * 256)):
            if key in tensors:
                tensors[key] = np.resize(tensors[key], w.size // per)
        expected = rs.weights.dequantize(tensors, "nf4", dtype=w.dtype)
        library, theirs = self._library(case, partial(oracles.bitsandbytes_reader, tensors, self._device))
        if library and self._device == "cpu":
            _check_values(expected, oracles.as_numpy(theirs))
        return self._reading("nf4", tensors, expected, library)

    def gptq(self, scheme, bits, w):
        rng, (n, k) = np.random.default_rng(0), w.shape
        codes, zeros = rng.integers(0, 1 << bits, (32, k)), rng.integers(1, 1 << bits, (32, k // 128))
        tensors = {
            "qweight": np.tile(gptq_words(codes, bits).T, n // 32).copy(),
            "qzeros": np.tile(gptq_words(zeros.T - (scheme == "gptq"), bits), n // 32),
            "scales": np.full((k // 128, n), 1 / 64, np.float16),
            "g_idx": np.arange(k, dtype=np.int32) // 128,
        }
        values = ((codes - zeros.repeat(128, 1)) / 64).astype(w.dtype)
        # GPTQModel turns gptq into gptq_v2 as it loads a checkpoint, so it has only the one reader.
        reading = self._reading if scheme == "gptq" else self._reading_integers
        return reading(scheme, tensors, np.resize(values, w.shape))


def rows(device, is_wanted, with_libraries):
    measures = _Rows(device, with_libraries)
    jobs = {
        **{f"quantize {name}": partial(measures.quantize, name) for name in oracles.QUANTISERS},
        **{f"dequantize {name}": partial(measures.dequantize, name) for name in oracles.QUANTISERS},
        **{
            f"dequantize {case.replace('_double', ' double')}": partial(
                measures.nf4 if case.startswith("nf4") else measures.records, case
            )
            for case in formats.READ_ONLY
        },
    }
    # Their scales are float16. They come last, since GPTQModel patches transformers.
    integer_jobs = {
        **{f"quantize {name}": partial(measures.quantize, name) for name in integer_libraries.QUANTISERS},
        **{f"dequantize {name}": partial(measures.integers, name) for name in integer_libraries.READERS},
        **{
            f"dequantize {scheme} {bits}-bit": partial(measures.gptq, scheme, bits)
            for bits in (2, 3, 8)
            for scheme in ("gptq", "gptq_v2")
        },
    }
    for dtype, listed in (("bfloat16", jobs), ("float16", jobs | integer_jobs)):
        for job, measure in listed.items():
            if is_wanted(name := f"{job}, {dtype}"):
                yield name, measure(_weight(dtype))
