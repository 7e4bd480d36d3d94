"""The formats' own libraries, run on weights of each float type."""

import numpy as np
import pytest

import restride as rs
from tests.support.backends import need
from tests.support.oracle import numpy_dtype
from tests.weights.oracles import QUANTISERS, as_numpy, as_torch, bitsandbytes, gguf_values
from tests.weights.reference import assert_tensors, weight

pytestmark = pytest.mark.slow
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])


def awkward(dtype, scale):
    """Rows of many sizes, some of one sign."""
    w = weight(256, 512)
    w[1] = -0.0
    w[8], w[9] = abs(w[8]) + 1, -abs(w[9]) - 1
    w[128:] *= 2.0 ** np.linspace(-24, 3, 128)[:, None]
    return as_torch((w * scale + np.float32(-0.0)).astype(weight(dtype=dtype).dtype))


def check_values(tensors, scheme, expected):
    result = rs.weights.dequantize(tensors, scheme, dtype=expected.dtype)
    np.testing.assert_array_equal(result.float().numpy(), expected.float().numpy())


@each_dtype
@pytest.mark.parametrize("scale", [1, 0.013])
@pytest.mark.parametrize("name", QUANTISERS)
def test_the_same_bytes_and_values(name, scale, dtype):
    w, scheme = awkward(dtype, scale), name.split()[0]
    if scheme in ("q4_1", "q5_1"):
        # They store a group's minimum, and ggml and NumPy differ on which of two zeros that is.
        w[2:] += 0
    expected, values = QUANTISERS[name](w.clone())
    tensors = rs.weights.quantize(w, scheme, symmetric=name == scheme)
    assert_tensors(tensors, {key: as_numpy(each) for key, each in expected.items()}, as_numpy)
    check_values(expected, scheme, values())


@pytest.mark.parametrize("name", ["ct_int4", "ct_int4 asymmetric"])
def test_groups_that_share_a_byte(backend, name):
    w = weight(16, 120, "bfloat16")
    expected, _ = QUANTISERS[name](as_torch(w.copy()), group_size=5)
    tensors = rs.weights.quantize(backend.put(w), "ct_int4", group=5, symmetric=" " not in name)
    assert_tensors(tensors, {key: as_numpy(each) for key, each in expected.items()}, backend.get)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["fp8_channel", "ct_int4", "ct_int4 asymmetric"])
def test_quotients_of_random_bits_round_alike(backend, name, dtype):
    """Those are found without dividing. Each row has magnitudes up to its own limit, from the subnormals on."""
    rng, infinity = np.random.default_rng(0), 0x7C00 if dtype == "float16" else 0x7F80
    limits = np.linspace(2, infinity - 0x400, 1024).astype(int)[:, None]
    below = np.where(rng.random((1024, 512)) < 0.1, limits, np.minimum(limits, infinity // 10))
    bits = limits - rng.integers(0, below) | rng.integers(0, 2, below.shape) << 15
    w = bits.astype(np.uint16).view(numpy_dtype(dtype))
    expected, _ = QUANTISERS[name](as_torch(w.copy()))
    tensors = rs.weights.quantize(backend.put(w), name.split()[0], symmetric=" " not in name)
    assert_tensors(tensors, {key: as_numpy(each) for key, each in expected.items()}, backend.get)


@each_dtype
@pytest.mark.parametrize("is_double", [False, True])
@pytest.mark.parametrize("shape", [(256, 512), (33, 70), (3, 16, 64)])
def test_bitsandbytes(shape, is_double, dtype):
    w = awkward(dtype, 1).flatten()[-np.prod(shape) :].reshape(shape)
    tensors, values = bitsandbytes(w, is_double=is_double)
    check_values(tensors, "nf4", values())


@pytest.mark.parametrize("scheme", ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "nvfp4_gguf"])
def test_gguf_reads_random_bytes_alike(scheme):
    gguf = need("gguf")
    kind = gguf.GGMLQuantizationType[scheme.removesuffix("_gguf").upper()]
    blocks = np.random.default_rng(0).integers(0, 256, (64, 8 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(
            rs.weights.dequantize({"blocks": blocks}, scheme), gguf_values(scheme, blocks)
        )
