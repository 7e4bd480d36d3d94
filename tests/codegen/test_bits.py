"""Elements that share bytes: their order, their casts and their padding."""

import ml_dtypes
import numpy as np
import pytest

import restride as rs
from tests.codegen.test_casts import inputs
from tests.support import oracle
from tests.support.oracle import NUMBERS, PACKED
from tests.support.tensors import poisoned, raw

pytestmark = pytest.mark.usefixtures("_affordable_kernels")


def every_code(name):
    """So many times over that there is a body, and a tail that ends inside a byte."""
    limits = ml_dtypes.iinfo(oracle.numpy_dtype(name))
    return np.resize(np.arange(limits.min, limits.max + 1), 333).astype(oracle.numpy_dtype(name))


def some(backend, name, others):
    return others[PACKED.index(name) * 5 % 7 :: 11] if backend.compiles_slowly else others


def stored(values, bitorder="little"):
    return oracle.pack_bits(values, bitorder) if values.dtype.name in PACKED else values


@pytest.mark.parametrize("given", PACKED)
def test_every_code_to_every_type(backend, given):
    x = every_code(given)
    for wanted in some(backend, given, NUMBERS + PACKED):
        result = backend.convert(stored(x), rs.Format("C", given), "C", dtype=wanted, sizes={"C": len(x)})
        oracle.assert_same(result, stored(oracle.convert_values(x, wanted)))


@pytest.mark.parametrize("wanted", PACKED)
def test_every_short_input_and_the_edges_of_long_ones(backend, wanted):
    cases = [*((name, "nearest") for name in NUMBERS), ("float32", "toward_zero"), ("float16", "toward_zero")]
    for given, rounding in some(backend, wanted, cases):
        result = backend.convert(inputs(given), "C", "C", dtype=wanted, rounding=rounding)
        oracle.assert_same(result, stored(oracle.convert_values(inputs(given), wanted, rounding=rounding)))


@pytest.mark.parametrize(
    ("layout", "bitorder", "word"),
    [("N", "little", 0x76543210), ("N 2n@1 4n@2", "little", 0x75316420), ("N", "big", 0x67452301)],
)
def test_nibble_order(backend, layout, bitorder, word):
    result = backend.convert(np.arange(8, dtype=np.uint8), "N", rs.Format(layout, "uint4", bitorder=bitorder))
    assert raw(result).view("<u4").tolist() == [word]


@pytest.mark.parametrize(("bitorder", "byte"), [("little", 0b11_10_01_00), ("big", 0b00_01_10_11)])
def test_the_order_of_2_bit_codes(bitorder, byte):
    assert rs.convert(np.arange(4), "N", rs.Format("N", "uint2", bitorder=bitorder)).tolist() == [byte]


def test_rows_may_start_inside_a_byte_and_spare_bits_are_zero(backend):
    x, fmt = np.arange(-7, 2, dtype=np.int8).reshape(3, 3), rs.Format("RC", "int4")
    out = backend.put(poisoned(5, dtype="uint8"))
    assert backend.get(rs.convert(backend.put(x), "RC", fmt, out=out)).tolist() == [
        0xA9,
        0xCB,
        0xED,
        0x0F,
        0x01,
    ]
    back = rs.convert(out, fmt, "CR", sizes={"R": 3, "C": 3}, dtype="int8")
    oracle.assert_same(backend.get(back), x.T.copy())


def test_aligned_rows_that_end_inside_a_byte_leave_their_gaps_alone(backend):
    x, out = np.arange(1, 7, dtype=np.uint8).reshape(2, 3), backend.put(poisoned(8, dtype="uint8"))
    rs.convert(backend.put(x), "RC", rs.Format("RC", "uint4", align={"R": 4}), out=out)
    assert backend.get(out).tolist() == [0x21, 0x03, 0xA5, 0xA5, 0x54, 0x06, 0xA5, 0xA5]


def test_arrays_of_ml_dtypes_hold_a_value_in_each_byte():
    x = every_code("int4")
    packed = rs.convert(x, "C", "C")
    oracle.assert_same(packed, stored(x))
    oracle.assert_same(rs.convert(packed, rs.Format("C", "int4"), "C", out=np.zeros_like(x)), x)


@pytest.mark.parametrize("storage", ["int8", "uint16", "int32", "uint64"])
def test_any_contiguous_integers_are_raw_storage(storage):
    x, fmt, sizes = every_code("uint4")[:64].reshape(2, 32), rs.Format("RC", "uint4"), {"R": 2, "C": 32}
    out = rs.convert(x.astype(np.uint8), "RC", fmt, out=np.zeros_like(stored(x).view(storage)))
    oracle.assert_same(out, stored(x).view(storage))
    oracle.assert_same(rs.convert(out, fmt, "RC", sizes=sizes, dtype="uint8"), x.astype(np.uint8))


@pytest.mark.parametrize(
    ("options", "padding"),
    [
        ({}, 0),
        ({"fill": 5}, 5),
        ({"quant": rs.Quant(1, 8)}, 8),
        ({"quant": rs.Quant(1, 8), "fill": 0}, 0),
        ({"quant": rs.Quant(np.ones(3), np.full(3, 8), {"C": 1})}, 0),
    ],
)
def test_padding_is_the_fill_else_a_single_zero_point_else_0(options, padding):
    result = rs.convert(
        np.ones(3, np.float32), "C", rs.Format("C8c", "uint4", **options), out=poisoned(4, dtype="uint8")
    )
    one = 9 if "quant" in options else 1
    assert result.tolist() == [one * 17, one | padding << 4, padding * 17, padding * 17]


def test_a_zero_point_on_the_device_is_the_fill(gpu):
    quant = rs.Quant(1, gpu.put(np.array(7, np.int32)))
    result = gpu.convert(np.ones(3, np.float32), "C", rs.Format("C8c", "uint4", quant=quant))
    assert raw(result).tolist() == [0x88, 0x78, 0x77, 0x77]
