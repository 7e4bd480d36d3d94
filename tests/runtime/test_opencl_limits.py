"""On a device that can do less, a call gives the right result or a clear error, and the next call works."""

import contextlib
import re

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.backends import need
from tests.support.internals import narrowed
from tests.support.tensors import as_texture, counting, packed, sizes_of

X = counting(2, 7, 5, 9)
PHONE = {
    "max_image": (8192, 8192),
    "max_threads": 64,
    "shared_bytes": 16 << 10,
    "max_allocation": 256 << 20,
    "max_parameter_bytes": 1024,
    "svm": "",
    "float64": False,
    "exact_division": False,
    "subnormals": False,
    "shares_host_memory": True,
}


@contextlib.contextmanager
def refused(device, message, error=rs.DeviceError):
    with pytest.raises(error, match=message):
        yield
    oracle.assert_same(device.convert(X, "NCHW", "NCHW4c"), packed(X))


def test_an_image_too_wide_names_both_widths_and_the_buffer_layout(opencl):
    with narrowed(opencl, **PHONE) as phone, refused(phone, r"8194 x 1 .*8192 x 8192.*NHCW4c"):
        rs.convert(counting(1, 8, 1, 4097), "NCHW", "mnn.image", device=phone.queue)


def test_an_image_of_the_greatest_size_and_one_too_tall(opencl):
    with narrowed(opencl, max_image=(18, 10)) as device:
        oracle.assert_same(device.convert(X, "NCHW", "mnn.image").view("float32"), as_texture(X))
        with refused(device, "18 x 11"):
            device.convert(counting(1, 7, 11, 9), "NCHW", "mnn.image")


def test_a_missing_image_format(opencl):
    with narrowed(opencl, without_channels=["HALF_FLOAT"]) as device, refused(device, "HALF_FLOAT.*NHCW4c"):
        device.convert(X, "NCHW", "mnn.image", dtype="float16")


def test_no_images(opencl):
    with narrowed(opencl, max_image=(0, 0)) as device, refused(device, "no images.*NHCW4c"):
        device.convert(X, "NCHW", "mnn.image")


def test_no_svm(opencl):
    cl = need("pyopencl", "opencl")
    with narrowed(opencl, svm="") as device, refused(device, "no shared virtual memory"):
        rs.convert(cl.SVM(X.copy()), "NCHW", "NCHW4c", stream=device.queue)


def test_without_float64_it_is_moved_or_cast_on_the_host(opencl):
    x = X.astype("float64") / 3
    with narrowed(opencl, float64=False, shares_host_memory=False) as device:
        plan = rs.plan(device.put(x), "NCHW", "NCHW4c")
        assert not re.search(r"\bdouble", plan.source)
        oracle.assert_same(plan(device.put(x)).get(), packed(x))
        widened = rs.convert(X, "NCHW", "NCHW", dtype="float64", device=device.queue)
        oracle.assert_same(widened.get(), X.astype("float64"))
        with refused(device, "no float64"):
            device.convert(x, "NCHW", "NCHW", dtype="float32")


def test_without_exact_division_a_std_must_be_on_the_host(opencl):
    std = counting(7) + 2
    with narrowed(opencl, exact_division=False) as device:
        expected = oracle.convert_values(X, "float32", std=std[:, None, None])
        oracle.assert_same(device.convert(X, "NCHW", "NCHW", std=std), expected)
        with refused(device, "cannot divide exactly"):
            device.convert(X, "NCHW", "NCHW", std=device.put(std))


def test_without_subnormals_only_arithmetic_that_could_meet_them_is_refused(opencl):
    tiny = np.float32([1e-40, -1e-45, 1e-7, 1])
    with narrowed(opencl, subnormals=False, shares_host_memory=False) as device:
        oracle.assert_same(
            device.convert(tiny, "C", "C", dtype="bfloat16"), oracle.convert_values(tiny, "bfloat16")
        )
        oracle.assert_same(
            rs.convert(tiny, "C", "C", std=2, device=device.queue).get(), tiny * np.float32(0.5)
        )
        with refused(device, "subnormals"):
            device.convert(tiny, "C", "C", std=2)
        with refused(device, "subnormals"):
            device.convert(np.uint8([1]), "C", "C", std=3e38)


@pytest.mark.parametrize(("threads", "shared_bytes"), [(1, 32 << 10), (24, 32 << 10), (256, 512), (256, 0)])
def test_small_work_groups_and_little_local_memory(opencl, threads, shared_bytes):
    x = counting(2, 37, 15, 19)
    with narrowed(opencl, max_threads=threads, shared_bytes=shared_bytes) as device:
        plan = rs.plan(device.put(x), "NCHW", "NHWC")
        oracle.assert_same(plan(device.put(x)).get(), x.transpose(0, 2, 3, 1))
    assert int(re.search(r"reqd_work_group_size\((\d+)", plan.source)[1]) <= threads
    assert 16 * sum(map(int, re.findall(r"__local uint4 \w+\[(\d+)\]", plan.source))) <= shared_bytes


def test_little_room_for_arguments(opencl):
    with narrowed(opencl, max_parameter_bytes=64) as device, pytest.raises(rs.DeviceError, match="takes 64"):
        device.convert(X, "NCHW", "NHWC")


@pytest.mark.parametrize("dst", ["NCHW4c", "mnn.image"])
def test_running_out_of_memory(opencl, dst):
    with narrowed(opencl, max_allocation=1 << 16) as device, refused(device, "65,536", rs.OutOfMemoryError):
        rs.convert(counting(1, 4, 100, 100), "NCHW", dst, device=device.queue)


def test_a_phone_takes_a_photo_into_a_half_image_and_gives_it_back(opencl):
    photo = counting(33, 47, 3, dtype="uint8")
    rules = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}
    expected = oracle.convert_values(photo, "float16", **rules).transpose(2, 0, 1)[None]
    with narrowed(opencl, **PHONE) as phone:
        for x in (photo, phone.put(photo)):
            image = rs.convert(x, "HWC", "mnn.image", dtype="float16", device=phone.queue, **rules)
            oracle.assert_same(phone.get(image).view("float16"), as_texture(expected))
        back = rs.convert(image, "mnn.image", "NCHW", sizes=sizes_of(expected), dtype="float32", device="cpu")
    oracle.assert_same(back, expected.astype("float32"))


@pytest.mark.parametrize(("lack", "dtype"), [("half_subnormals", "float16"), ("subnormals", "float32")])
def test_subnormals_reach_an_image_without_the_functions_that_may_flush_them(opencl, lack, dtype):
    x = np.arange(X.size).astype(f"u{np.dtype(dtype).itemsize}").view(dtype).reshape(X.shape)
    with narrowed(opencl, **{lack: False}) as device:
        there = rs.plan(device.put(x), "NCHW", "mnn.image")
        image = there(device.put(x))
        back = rs.plan(image, "mnn.image", "NCHW", sizes=sizes_of(x), stream=device.queue)
        oracle.assert_same(device.get(image).view(dtype), as_texture(x))
        oracle.assert_same(back(image).get(), x)
    assert "image2d_t" not in there.source + back.source


def test_an_embedded_profile_casts_halves_in_integers(opencl):
    x = np.float32([6e-8, -3e-6, 6.1e-5, 1])
    with narrowed(opencl, half_subnormals=False) as device:
        plan = rs.plan(device.put(x), "C", "C", dtype="float16")
        oracle.assert_same(plan(device.put(x)).get(), x.astype("float16"))
    assert "vstore_half" not in plan.source


def test_memory_of_the_callers_context_needs_the_callers_queue(opencl):
    with narrowed(opencl) as device:
        fmt, memories = rs.Format("C", "float32"), (device.put(X).base_data, device.image(as_texture(X)))
        for memory, src in zip(memories, (fmt, "H|WC"), strict=True):
            with pytest.raises(rs.ArgumentError, match="pass that as stream"):
                rs.convert(
                    memory, src, src, sizes={"C": X.size} if src is fmt else {"H": 10, "W": 18, "C": 4}
                )
        result = rs.convert(memories[0], fmt, fmt, sizes={"C": X.size}, stream=device.queue)
        oracle.assert_same(result.get(), X.ravel())
