"""Arrays and Pillow images as sources."""

import itertools

import numpy as np
import pytest
from PIL import Image

import restride as rs
from tests.frames.reference import Picture
from tests.frames.test_resizing import noise
from tests.support import internals, oracle
from tests.support.backends import need

WHOLE = noise(0, 12, 40, 4)
VIEWS = {
    "dense": WHOLE[..., :3].copy(),
    "a crop": WHOLE[..., :3].copy()[2:9, 3:38],
    "upside down": WHOLE[..., :3].copy()[::-1],
    "bgr": WHOLE[..., :3].copy()[..., ::-1],
    "rgb of rgba": WHOLE[..., :3],
    "bgr of rgba": WHOLE[..., 2::-1],
    "planes": WHOLE[..., :3].transpose(2, 0, 1).copy().transpose(1, 2, 0),
    "one row again and again": np.broadcast_to(WHOLE[0, :, :3].copy(), (5, 40, 3)),
    "one channel": WHOLE[..., 3],
}
COPIED = {
    "turned": np.rot90(WHOLE[..., :3]),
    "mirrored": WHOLE[:, ::-1, :3],
    "every third": WHOLE[::3, ::3, :3],
}


@pytest.mark.parametrize("name", [*VIEWS, *COPIED])
def test_any_strides(name):
    view = (VIEWS | COPIED)[name]
    plain = np.ascontiguousarray(np.broadcast_to(np.atleast_3d(view), (*view.shape[:2], 3)))
    with internals.launches() as launched:
        np.testing.assert_array_equal(rs.from_frame(view, "HWC"), plain)
    assert len(launched) == 1 + (name in COPIED)
    options = {"size": (17, 9), "antialias": True}
    oracle.assert_same(rs.from_frame(view, "CHW", **options), rs.from_frame(plain, "CHW", **options))


@pytest.mark.parametrize("dtype", ["uint16", ">u2", "float32", "float64", "float16", "int16", "bool"])
def test_other_dtypes_keep_their_values(dtype):
    values = (np.random.default_rng(0).uniform(0, 999, (5, 7)) * (dtype != "bool") + np.eye(5, 7)).astype(
        dtype
    )
    np.testing.assert_array_equal(rs.from_frame(values, "HW", channels="gray"), values.astype(np.float32))


def test_a_mean_below_1_is_no_mistake_for_floats():
    result = rs.from_frame(np.float32([[0.75]]), "HW", channels="gray", mean=0.5, std=0.25)
    assert result.tolist() == [[1]]


@pytest.mark.parametrize(
    "mode", ["1", "L", "LA", "P", "PA", "RGB", "RGBA", "RGBX", "CMYK", "YCbCr", "HSV", "I", "I;16", "F"]
)
def test_a_pillow_image_is_read_as_convert_gives_it(mode):
    image = (
        Image.fromarray(WHOLE)
        .convert("L" if mode == "I;16" else "RGB" if mode != "RGBA" else mode)
        .convert(mode)
    )
    np.testing.assert_array_equal(rs.from_frame(image, "HWC"), image.convert("RGB"))
    np.testing.assert_array_equal(rs.from_frame(image, "HWC", channels="rgba"), image.convert("RGBA"))


def test_the_result_is_of_the_sources_library():
    torch, jax = need("torch"), need("jax")
    expected = rs.from_frame(VIEWS["dense"], "CHW", size=(9, 9), antialias=True)
    planes = torch.from_numpy(VIEWS["dense"]).permute(2, 0, 1).contiguous()
    for source, kind in (
        (planes.permute(1, 2, 0), torch.Tensor),
        (jax.numpy.asarray(VIEWS["dense"]), jax.Array),
    ):
        boxes = torch.tensor([0.0, 0, 40, 12], requires_grad=True)
        result = rs.from_frame(source, "CHW", size=(9, 9), antialias=True, crop=boxes)
        assert isinstance(result, kind)
        oracle.assert_same(np.asarray(result), expected)


@pytest.mark.usefixtures("_affordable_kernels")
def test_a_list_may_mix_kinds_and_go_to_a_device(backend, cpu):
    sources = [VIEWS["dense"], Image.fromarray(VIEWS["a crop"]), rs.Frame(WHOLE[..., :3].copy()[:5], "rgb24")]
    expected = np.stack([rs.from_frame(each, "CHW", size=(9, 9), rotate=90) for each in sources])
    result = rs.from_frame(sources, "NCHW", size=(9, 9), rotate=90, device=backend.name)
    oracle.assert_same(backend.get(result), expected)


def test_a_list_may_not_mix_devices(gpu):
    for sources in (
        [VIEWS["dense"], gpu.put(VIEWS["dense"])],
        [gpu.put(VIEWS["dense"]), Image.fromarray(WHOLE)],
    ):
        with pytest.raises(rs.DeviceError, match="keep them together"):
            rs.from_frame(sources, "NCHW")


def test_a_turn_follows_the_frames_own(cpu):
    turns = list(itertools.product([0, 90, 180, 270], [False, True]))
    for (first, is_mirrored), (rotate, mirror) in itertools.product(turns, turns):
        picture = Picture.random(0, "rgb24", 5, 3, rotate=first, mirror=is_mirrored)
        expected = np.rot90(picture.pixels("rgb"), -rotate // 90)[:, :: -1 if mirror else 1]
        # A resampler takes the turn as data, so all of these share one kernel.
        result = rs.from_frame(picture.on(cpu), "HWC", rotate=rotate, mirror=mirror, antialias=True)
        np.testing.assert_array_equal(result, expected)


def test_out_may_not_overlap_any_picture_of_a_stack():
    memory = noise(0, 4, 6, 6, 3)
    with pytest.raises(rs.ArgumentError, match="overlaps"):
        rs.from_frame(memory[:2], "NHWC", out=memory[1:3])
    rs.from_frame(memory[::2], "NHWC", out=memory[1::2])
    np.testing.assert_array_equal(memory[::2], memory[1::2])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros((3, 8, 8), "u1"), "transposed view"),
        (np.zeros((8, 8), "i8"), "cast it to uint8"),
        (np.zeros((0, 8), "u1"), "height is 0"),
        ([np.zeros((2, 8, 8, 3), "u1")], "pass a stack alone"),
        ("cat.jpg", "expected an array"),
        (bytes(12), "wrap a buffer in Frame"),
    ],
)
def test_what_is_no_picture_is_refused(source, message):
    with pytest.raises(rs.Error, match=message):
        rs.from_frame(source, "NCHW")
