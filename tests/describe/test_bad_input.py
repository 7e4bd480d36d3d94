"""A refused call says why, and leaves `out` as it was."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import restride as rs
from tests.support.backends import POISON, Placed
from tests.support.tensors import counting, poisoned, raw

FLAT_BYTES = rs.Format("NCHW", "float32")
SIZES = {"N": 2, "C": 3, "H": 4, "W": 5}

# Each changes a good call, of a (2, 3, 4, 5) tensor from NCHW to NHWC.
REFUSALS = {
    "malformed layout": ({"dst": "NHW C4"}, ValueError, "character 6"),
    "layout of the wrong type": ({"dst": 4}, TypeError, "layout string"),
    "steps that do not tile": ({"dst": "NHWC 2c@1 2c@4"}, ValueError, "do not tile"),
    "too few axes": ({"src": "CHW"}, ValueError, r"shape \(2, 3, 4, 5\)"),
    "an axis lost": ({"dst": "HWC"}, ValueError, "must be 1, not 2"),
    "sizes against the array": ({"sizes": {"C": 4}}, ValueError, r"\(2, 3, 4, 5\)"),
    "sizes against a block": (
        {"x": counting(2, 1, 4, 5, 4), "src": "NCHW4c", "sizes": {"C": 5}},
        ValueError,
        r"\(2, 1, 4, 5, 4\)",
    ),
    "sizes of an unknown axis": ({"sizes": {"D": 1}}, ValueError, "names D"),
    "negative sizes": ({"sizes": {"C": -3}}, ValueError, "negative"),
    "fractional sizes": ({"sizes": {"C": 3.0}}, TypeError, "whole number"),
    "sizes as a tuple": ({"sizes": (2, 3, 4, 5)}, TypeError, "must map"),
    "short source": (
        {"x": np.zeros(479, "uint8"), "src": FLAT_BYTES, "sizes": SIZES},
        ValueError,
        "479 bytes.*480",
    ),
    "flat source with gaps": ({"x": counting(240)[::2], "sizes": SIZES}, ValueError, "contiguous"),
    "source of another dtype": ({"src": rs.Format("NCHW", "int32")}, TypeError, "float32.*int32"),
    "short out": ({"out": poisoned(119)}, ValueError, "too short"),
    "out of another shape": ({"out": poisoned(2, 5, 4, 3)}, ValueError, r"\(2, 5, 4, 3\)"),
    "out of another dtype": ({"dtype": "float16"}, TypeError, "float32.*float16"),
    "two dtypes": ({"dst": rs.Format("NHWC", "float32"), "dtype": "int8"}, TypeError, "int8.*float32"),
    "unknown dtype": ({"dtype": "float"}, TypeError, "choose from"),
    "cast of an opaque type": ({"x": np.ones((2, 3, 4, 5), "complex64")}, TypeError, "cannot cast"),
    "stride smaller than its row": (
        {"dst": rs.Format("NHWC", strides={"H": 56}), "out": poisoned(200)},
        ValueError,
        "56 bytes.*60",
    ),
    "mean of the wrong length": ({"mean": [1, 2]}, ValueError, "2 values, but C is 3"),
    "mean with no values": ({"mean": []}, ValueError, "0 values"),
    "mean as a matrix": ({"mean": np.ones((3, 3))}, ValueError, r"shape \(3, 3\)"),
    "mean as text": ({"mean": "0.5"}, TypeError, "must be a number"),
    "mean with no axis C": ({"src": "NKHW", "dst": "NHWK", "mean": [1, 2, 3]}, ValueError, "no axis C"),
    "std of zero": ({"std": [1, 0, 1]}, ValueError, "must not be 0"),
    "std that is zero in float32": ({"std": 1e-60}, ValueError, "must not be 0"),
    "unknown rounding": ({"rounding": "up"}, ValueError, "toward_zero"),
    "unknown tuning": ({"tune": "very hard"}, ValueError, "tune"),
    "unknown device": ({"device": "gpu"}, ValueError, "opencl"),
    "stream that is none": ({"stream": "fast"}, Exception, "stream"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals(backend, name):
    changes, built_in, message = REFUSALS[name]
    call = {"x": counting(2, 3, 4, 5), "src": "NCHW", "dst": "NHWC", "out": poisoned(2, 4, 5, 3)} | changes
    out = Placed(backend, call["out"])
    with pytest.raises(rs.Error, match=message) as refused:
        rs.convert(**call | {"x": backend.put(call["x"]), "out": out.array})
    assert isinstance(refused.value, built_in)
    assert (raw(out.read()) == POISON).all()


@pytest.mark.parametrize(
    "x",
    [None, 1.5, [[1, 2]], "text", np.array([[object()]]), np.zeros((2, 2), "S3")],
    ids=lambda x: str(getattr(x, "dtype", x)),
)
def test_what_is_no_array_of_plain_data(x):
    with pytest.raises(rs.ArgumentTypeError):
        rs.convert(x, "HW", "WH")
    with pytest.raises(rs.ArgumentTypeError):
        rs.permute(x, (1, 0))


def test_a_read_only_out():
    out = poisoned(3, 2)
    rs.convert(counting(2, 3), "HW", "WH", out=out.copy())
    out.flags.writeable = False
    with pytest.raises(rs.ArgumentError, match="read-only"):
        rs.convert(counting(2, 3), "HW", "WH", out=out)
    assert (raw(out) == POISON).all()


def test_a_scalar_is_no_place_for_a_result():
    with pytest.raises(rs.ArgumentError, match="read-only"):
        rs.convert(counting(), "", "", out=np.float32(0))


@pytest.mark.parametrize("strides", [(0, 4), (4, 4), (8, 2)])
def test_an_out_that_overlaps_itself(strides):
    memory = poisoned(6)
    with pytest.raises(rs.ArgumentError, match="overlaps itself"):
        rs.convert(counting(2, 3), "HW", "WH", out=as_strided(memory, (3, 2), strides))
    assert (raw(memory) == POISON).all()


@pytest.mark.parametrize("offset", [0, 4, 63])
def test_an_out_that_overlaps_x(backend, offset):
    contents, like = np.arange(128, dtype="uint8"), counting(4, 4)
    memory = backend.allocate(contents, True)
    x, apart, out = (backend.view(memory, start, like) for start in (0, 64, offset))
    plan = rs.plan(x, "HW", "WH", out=apart)
    for call in (lambda: plan(x, out=out), lambda: rs.convert(x, "HW", "WH", out=out)):
        with pytest.raises(rs.ArgumentError, match="overlaps x"):
            call()
    np.testing.assert_array_equal(backend.read_memory(memory, out), contents)


@pytest.mark.parametrize("axes", [(0,), (0, 0), (0, 2), (0, -3), (0, 1, 2), (0.0, 1.0), None, 1])
def test_axes_that_are_no_permutation(axes):
    with pytest.raises(rs.Error, match="axes"):
        rs.permute(counting(2, 3), axes)


def test_a_device_that_contradicts_out(gpu):
    with pytest.raises(rs.ArgumentError, match="out is on cpu"):
        rs.convert(counting(2, 3), "HW", "WH", out=poisoned(3, 2), device=gpu.device)
    with pytest.raises(rs.ArgumentError, match=f"out is on {gpu.name}"):
        rs.convert(counting(2, 3), "HW", "WH", out=gpu.put(poisoned(3, 2)), device="cpu")


def test_a_mean_on_a_device_that_takes_no_part(gpu):
    with pytest.raises(rs.DeviceError, match="mean is on"):
        rs.convert(counting(2, 3), "WC", "CW", mean=gpu.put(counting(3)))


def test_a_result_too_large_to_address():
    x = np.broadcast_to(np.uint8(0), (1 << 30, 1 << 30))
    with pytest.raises(rs.OutOfMemoryError, match="too large to address"):
        rs.convert(x, "HW", "HW", dtype="float64")


def test_a_result_too_large_to_allocate_and_the_next_call(backend):
    x = backend.put(counting(4, 4))
    with pytest.raises(rs.OutOfMemoryError, match="cannot allocate"):
        rs.convert(x, "HW", rs.Format("HW", strides={"H": 1 << 52}))
    np.testing.assert_array_equal(backend.get(rs.convert(x, "HW", "WH")), counting(4, 4).T)


@pytest.mark.parametrize("given", ["float32", "int8"])
@pytest.mark.slow("opencl")
def test_flat_bytes_as_out_do_not_say_which_dtype_is_meant(backend, given):
    x = np.array([[1, 2], [-3, 100]], given)
    source, out = backend.put(x), Placed(backend, poisoned(x.nbytes, dtype="uint8"))
    with pytest.raises(rs.ArgumentTypeError, match=f'dtype="{given}", or dtype="uint8"'):
        rs.convert(source, "HW", "WH", out=out.array)
    assert set(out.read().tolist()) == {POISON}
    rs.permute(source, (1, 0), out=out.array)
    assert out.read().tobytes() == x.T.tobytes()
    rs.convert(source, "HW", "WH", out=out.array, dtype="uint8")
    assert out.read()[:4].tolist() == [1, 0, 2, 100]


def test_flat_bytes_that_can_only_mean_uint8_are_a_cast():
    x = np.array([[1, 2], [-3, 300]], "float32")
    assert list(rs.convert(x, "HW", "WH", out=bytearray(5))) == [1, 0, 2, 255, 0]
    assert list(rs.convert(np.array([-3, 4], "int8"), "W", "W", out=bytearray(2))) == [0, 4]


def test_permute_does_not_cast_into_out():
    with pytest.raises(rs.ArgumentTypeError, match="out has dtype float16, but its format needs float32"):
        rs.permute(np.ones((2, 2), "float32"), (1, 0), out=np.empty((2, 2), "float16"))


def test_an_aligned_out_whose_open_extent_turns_1_does_not_overlap():
    """The strides of C and H are then equal. The fill keeps other tests' programs out of this one."""
    packed = rs.Format("ncnn.pack4", "float16", fill=77)
    for shape in [(5, 8, 1), (3, 2, 2), (70, 1, 70)]:
        sizes, x = dict(zip("CHW", shape, strict=True)), np.ones(shape, np.float16)
        out = np.zeros(packed.nbytes(sizes), np.uint8)
        rs.convert(x.ravel().view(np.uint8), rs.Format("CHW", "float16"), packed, sizes=sizes, out=out)
        assert (out.view(np.float16) == 1).sum() == x.size
