"""Arrays of libraries that restride does not know: DLPack, `__array_interface__` and the buffer protocol."""

import array
import ctypes
import gc
import mmap
import weakref

import numpy as np
import pytest
from PIL import Image

import restride as rs
from tests.support import oracle
from tests.support.backends import POISON
from tests.support.capsules import pointer_in
from tests.support.tensors import counting, poisoned, raw

needs_versioned_dlpack = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy exports DLPack 1 only from 2.1"
)


class Exported:
    """Nothing but DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class ExportedTheOldWay(Exported):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


class Rewritten(ExportedTheOldWay):
    """With 64-bit words of the DLTensor changed, which gives what NumPy itself never exports."""

    DATA, TYPE, STRIDES, BYTE_OFFSET = 0, 2, 4, 5

    def __init__(self, array, changes):
        super().__init__(array)
        self._changes = changes

    def __dlpack__(self, stream=None):
        capsule = super().__dlpack__(stream)
        words = (ctypes.c_uint64 * 6).from_address(pointer_in(capsule, b"dltensor"))
        for index, value in self._changes.items():
            words[index] = value
        return capsule


@pytest.mark.parametrize("wrap", [Exported, ExportedTheOldWay, memoryview])
def test_a_strided_source_and_out_are_used_in_place(wrap):
    x, memory = counting(6, 10)[::-2, 1::3], poisoned(3, 6, dtype="float64")
    result = rs.convert(wrap(x), "HW", "WH")
    assert type(result) is np.ndarray
    oracle.assert_same(result, x.T)
    out = wrap(memory[:, ::2])
    assert rs.convert(wrap(x), "HW", "WH", out=out) is out
    oracle.assert_same(memory[:, ::2], x.T.astype("float64"))
    assert (raw(memory[:, 1::2]) == POISON).all()


def test_dlpack_byte_offset_and_null_strides():
    x = counting(3, 4)
    changes = {Rewritten.DATA: x.ctypes.data - 40, Rewritten.BYTE_OFFSET: 40, Rewritten.STRIDES: 0}
    oracle.assert_same(rs.convert(Rewritten(x, changes), "HW", "WH"), x.T)


def test_dlpack_types_that_numpy_cannot_export():
    x = counting(3, 4, dtype="bfloat16")

    def typed(code, bits, lanes):
        return Rewritten(x.view("uint16"), {Rewritten.TYPE: 2 | code << 32 | bits << 40 | lanes << 48})

    oracle.assert_same(rs.convert(typed(4, 16, 1), "HW", "WH"), x.T)
    with pytest.raises(rs.ArgumentTypeError, match="2 x 8 bits"):
        rs.convert(typed(1, 8, 2), "HW", "WH")


def test_packed_dlpack_types_are_refused_and_not_read_past_their_end():
    uint4 = Rewritten(np.zeros(8, np.uint8), {Rewritten.TYPE: 1 | 1 << 32 | 4 << 40 | 1 << 48})
    with pytest.raises(rs.ArgumentTypeError, match="packed uint4"):
        rs.convert(uint4, "C", "C", dtype="uint8")


@needs_versioned_dlpack
def test_padded_dlpack_types_have_a_byte_for_each_value():
    class Padded(Exported):
        FLAGS, TYPE = 3, 6

        def __dlpack__(self, **options):
            capsule = super().__dlpack__(**options)
            words = (ctypes.c_uint64 * 7).from_address(pointer_in(capsule, b"dltensor_versioned"))
            words[self.FLAGS], words[self.TYPE] = 4, 1 | 1 << 32 | 4 << 40 | 1 << 48
            return capsule

    assert rs.convert(Padded(np.uint8([1, 2, 3, 4])), "C", "C").tolist() == [0x21, 0x43]


def test_dlpack_data_may_be_null_only_without_elements():
    assert rs.convert(Rewritten(counting(0, 3), {Rewritten.DATA: 0}), "HW", "WH").shape == (3, 0)
    with pytest.raises(rs.ArgumentTypeError, match="null"):
        rs.convert(Rewritten(counting(2, 3), {Rewritten.DATA: 0}), "HW", "WH")


@needs_versioned_dlpack
def test_dlpacks_read_only_flag():
    x = counting(3, 3)
    x.flags.writeable = False
    oracle.assert_same(rs.convert(Exported(x), "HW", "WH"), x.T)
    with pytest.raises(rs.ArgumentError, match="read-only"):
        rs.convert(counting(3, 3), "HW", "WH", out=Exported(x))


def test_dlpack_memory_is_given_back():
    x = counting(3, 4)
    rs.convert(Exported(x), "HW", "WH")
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_dlpack_on_a_device_out_of_reach():
    class OnMetal(Exported):
        def __dlpack_device__(self):
            return 8, 0

    with pytest.raises(rs.DeviceError, match="device type 8"):
        rs.convert(OnMetal(counting(2)), "C", "C")


@pytest.mark.parametrize(
    "members",
    [
        {"__dlpack__": lambda self, **_: "no capsule", "__dlpack_device__": lambda self: (1, 0)},
        {"__dlpack__": lambda self: None, "__dlpack_device__": lambda self: (1, 0)},
        {"__dlpack__": lambda self, **_: None},
        {"__cuda_array_interface__": {"shape": (2,), "version": 3}},
        {
            "__cuda_array_interface__": {
                "shape": (2,),
                "typestr": "<f4",
                "data": (8, False),
                "strides": (4, 4),
            }
        },
        {"__cuda_array_interface__": {"shape": (-2,), "typestr": "<f4", "data": (8, False)}},
        {"__cuda_array_interface__": {"shape": (2,), "typestr": "<f4", "data": (0, False)}},
        {"__cuda_array_interface__": {"shape": (2,), "typestr": "<f4", "data": (8, False), "mask": [1]}},
        {"__array_interface__": {"version": 3}},
    ],
)
def test_a_broken_protocol_is_refused(members):
    with pytest.raises(rs.ArgumentTypeError):
        rs.convert(type("Broken", (), members)(), "C", "C")


def test_bytes_in_and_any_writable_buffer_out():
    x = counting(2, 3)
    src, dst, sizes = rs.Format("HW", "float32"), rs.Format("WH", "float32"), {"H": 2, "W": 3}
    for out in (bytearray(24), mmap.mmap(-1, 24), array.array("f", [0] * 6), (ctypes.c_float * 2 * 3)()):
        assert rs.convert(x.tobytes(), src, dst, sizes=sizes, out=out) is out
        assert bytes(out) == x.T.tobytes()
    with pytest.raises(rs.ArgumentError, match="read-only"):
        rs.convert(x, src, dst, out=bytes(24))


def test_a_picture_is_a_source_but_no_destination():
    pixels = counting(4, 5, 3, dtype="uint8")
    picture = Image.fromarray(pixels)
    oracle.assert_same(rs.convert(picture, "HWC", "CHW"), pixels.transpose(2, 0, 1))
    with pytest.raises(rs.ArgumentError, match="read-only"):
        rs.convert(pixels, "HWC", "HWC", out=picture)


def test_a_numpy_scalar_is_a_tensor_of_rank_zero():
    assert rs.convert(np.float32(2.5), "", "C4c", dtype="int8").tolist() == [[2, 0, 0, 0]]


def test_a_masked_array_is_not_stripped_of_its_mask_in_silence():
    with pytest.raises(rs.ArgumentTypeError, match="mask"):
        rs.convert(np.ma.masked_equal(counting(2, 2), 1), "HW", "WH")


def test_a_foreign_source_goes_to_a_device(gpu):
    x = counting(3, 4)
    oracle.assert_same(gpu.get(rs.convert(Exported(x), "HW", "WH", device=gpu.device)), x.T)
