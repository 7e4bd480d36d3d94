import dataclasses
import random

import numpy as np
import pytest

import restride as rs
from tests.frames import reference
from tests.frames.reference import FORMATS, Picture, random_channels, random_picture
from tests.support import oracle
from tests.support.backends import POISON, Placed, need
from tests.support.cases import random_layout, schedules
from tests.support.seeds import for_seeds

COUNTS = {"rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4, "gray": 1, "y": 1}


def drawn(backend, picture, x, src, *, x_backend=None, **options):
    """The bytes of a picture's buffer after drawing into it."""
    memory = Placed(backend, picture.lay_out()[0])
    frame = picture.frame(memory.array)
    assert rs.to_frame((x_backend or backend).put(x), src, frame, **options) is frame
    return memory.read()


def assert_drawn(actual, picture, pixels, channels):
    """Each sample is the exact one rounded, either way if that is all but a tie, and no other byte has changed."""
    exact = picture.exact_parts(pixels, channels)
    lower, upper = (
        dataclasses.replace(
            picture, parts=picture.parts | {name: np.rint(part + doubt) for name, part in exact.items()}
        )
        for doubt in (-0.002, 0.002)
    )
    assert ((actual == lower.lay_out()[0]) | (actual == upper.lay_out()[0])).all()


def check_random_drawing(backend, cpu, seed, kind):
    draw, picture = random.Random(seed), random_picture(seed)
    channels = random_channels(draw, picture)
    mean, std = np.float32([[draw.uniform(50, 150), draw.uniform(40, 70)] for _ in range(COUNTS[channels])]).T
    values = np.random.default_rng(seed).normal(0, 1.2, (picture.height, picture.width, COUNTS[channels]))
    values = values.astype(draw.choice(["float32", "float16"]))
    layout = random_layout(draw, list("HWC"))
    if (
        np.prod(rs.Format(layout.text, pad=layout.pad).shape(dict(zip("HWC", values.shape, strict=True))))
        > 50_000
    ):
        layout = oracle.Layout.plain("CHW")
    options = {"channels": channels, "mean": mean, "std": std}
    with schedules(kind, seed):
        actual = drawn(
            backend,
            picture,
            layout.pack(values, "HWC", np.nan),
            rs.Format(layout.text, pad=layout.pad),
            **options,
        )
    assert_drawn(actual, picture, values.astype(np.float64) * std + mean, channels)
    np.testing.assert_array_equal(actual, drawn(cpu, picture, values, "HWC", **options))


@pytest.mark.parametrize("kind", ["default", "small tiles", "gather"])
@pytest.mark.slow("opencl")
def test_random_tensors_match_the_reference_with_the_same_bits_everywhere(backend, cpu, kind):
    # PoCL takes up to half a minute over one tiled kernel that draws, so those run under Oclgrind.
    count, used = (1, "gather") if backend.compiles_slowly else (10, kind)
    for_seeds(
        count, f"drawing {kind} {backend.name}", lambda seed: check_random_drawing(backend, cpu, seed, used)
    )


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.usefixtures("_affordable_kernels")
@pytest.mark.slow("opencl")
def test_every_pixel_format(backend, name):
    picture = Picture.random(0, name, 71, 5, matrix="bt709", slack=(3, 2, 1))
    pixels = np.random.default_rng(0).uniform(-20, 280, (3, 5, 71)).astype(np.float32)
    assert_drawn(
        drawn(backend, picture, pixels, "CHW"), picture, pixels.transpose(1, 2, 0).astype(float), "rgb"
    )


def test_values_are_rounded_and_clamped_and_alpha_is_opaque():
    x = np.float32([[[0.5, 1.5, 2.5], [-3, 300, np.nan], [np.inf, -np.inf, 254.5]]])
    memory = np.zeros((1, 3, 4), np.uint8)
    rs.to_frame(x, "HWC", rs.Frame(memory, "bgra", 3, 1))
    assert memory.tolist() == [[[2, 2, 0, 255], [0, 255, 0, 255], [254, 0, 255, 255]]]


@pytest.mark.usefixtures("_affordable_kernels")
def test_a_round_trip_through_a_normalised_tensor_keeps_every_byte(backend):
    picture, rules = (
        Picture.random(0, "rgb24", 40, 9),
        {"mean": [123.7, 116.3, 103.5], "std": [58.4, 57.1, 57.4]},
    )
    tensor = rs.from_frame(picture.on(backend), "NCHW4c", dtype="float16", **rules)
    memory = Placed(backend, np.zeros(40 * 9 * 3, np.uint8))
    rs.to_frame(tensor, "NCHW4c", picture.frame(memory.array), **rules)
    np.testing.assert_array_equal(memory.read(), picture.lay_out()[0])


def test_a_batch_goes_into_a_list_of_frames_from_a_quantised_tensor(backend):
    codes = np.random.default_rng(0).integers(-128, 128, (3, 4, 6), np.int8)
    memories = [Placed(backend, np.zeros((4, 6), np.uint8)) for _ in codes]
    frames = [rs.Frame(memory.array, "gray", 6, 4) for memory in memories]
    rs.to_frame(backend.put(codes), rs.Format("NHW", quant=rs.Quant(1, -128)), frames, channels="gray")
    np.testing.assert_array_equal([memory.read() for memory in memories], codes.astype(int) + 128)


@pytest.mark.usefixtures("_affordable_kernels")
def test_the_tensor_may_be_an_image(opencl):
    picture = Picture.random(0, "rgba", 9, 7)
    image = rs.from_frame(picture.on(opencl), "mnn.image", channels="rgba", dtype="float16")
    memory = Placed(opencl, np.zeros(9 * 7 * 4, np.uint8))
    rs.to_frame(image, "mnn.image", picture.frame(memory.array), channels="rgba")
    np.testing.assert_array_equal(memory.read(), picture.lay_out()[0])


@pytest.mark.usefixtures("_affordable_kernels")
def test_tensor_and_frame_may_be_on_different_devices(gpu, cpu):
    picture = Picture.random(0, "nv12", 10, 6, slack=(2, 2))
    x = np.random.default_rng(0).uniform(0, 255, (3, 6, 10)).astype(np.float16)
    expected = drawn(cpu, picture, x, "CHW")
    np.testing.assert_array_equal(drawn(gpu, picture, x, "CHW", x_backend=cpu), expected)
    np.testing.assert_array_equal(drawn(cpu, picture, x, "CHW", x_backend=gpu), expected)


@pytest.mark.usefixtures("_affordable_kernels")
@pytest.mark.slow("opencl")
def test_androids_interleaved_chroma_is_read_and_written(backend):
    picture = Picture.random(0, "nv21", 37, 7, slack=(3, 2))
    data, strides, (luma, chroma) = picture.lay_out()
    memory = Placed(backend, data)
    frame = rs.Frame.from_android(
        [memory.array] * 3, 37, 7, row_strides=[*strides, strides[1]], pixel_strides=(1, 2, 2),
        offsets=(luma, chroma + 1, chroma), matrix="bt601", range="limited",
    )  # fmt: skip
    for size in (None, (20, 9)):
        result = backend.get(rs.from_frame(frame, "CHW", size=size))
        np.testing.assert_allclose(result, reference.expected(picture, size=size), atol=0.01)
    pixels = np.random.default_rng(0).uniform(0, 255, (7, 37, 3)).astype(np.float32)
    rs.to_frame(backend.put(pixels), "HWC", frame)
    assert_drawn(memory.read(), picture, pixels.astype(float), "rgb")


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3, 0, 5), {}, "height is 0"),
        ((3, 4, 5), {"fit": "cover"}, "letterbox"),
        ((3, 4, 5), {"std": 0}, "std must not be 0"),
        ((1, 4, 4), {}, "C=3"),
        ((3, 4, 4), {"sizes": {"H": 5}}, "H=5"),
        ((1, 4, 4), {"channels": "y"}, "no luma plane"),
        ((3, 4, 4), {"std": 0}, "std must not be 0"),
        ((3, 4, 4), {"mean": [1, 2]}, "mean has 2 values"),
    ],
)
def test_a_refusal_leaves_the_frame_untouched(shape, options, message):
    memory = np.full((4, 4, 3), POISON, np.uint8)
    with pytest.raises(rs.ArgumentError, match=message):
        rs.to_frame(np.zeros(shape, np.float32), "CHW", rs.Frame(memory, "rgb24", 4, 4), **options)
    assert (memory == POISON).all()


@pytest.mark.parametrize("kind", ["offsets", "list", "android"])
def test_planes_that_overlap_are_read_but_not_written(backend, kind):
    memory, colour = Placed(backend, np.full(24, 128, np.uint8)), {"matrix": "bt601", "range": "full"}
    if kind == "android":
        frame = rs.Frame.from_android(
            [memory.array] * 3,
            4,
            4,
            row_strides=(4, 4, 4),
            pixel_strides=(1, 2, 2),
            offsets=(0, 16, 16),
            **colour,
        )
    else:
        data = memory.array if kind == "offsets" else [memory.array] * 3
        frame = rs.Frame(data, "yuv420p", 4, 4, offsets=(0, 16, 19), **colour)
    with pytest.raises(rs.ArgumentError, match="planes 1 and 2 of the frame overlap"):
        rs.to_frame(backend.put(np.zeros((3, 4, 4), np.float32)), "CHW", frame)
    assert (memory.read() == 128).all()
    with schedules("gather"):
        assert (backend.get(rs.from_frame(frame, "CHW")) == 128).all()


def test_two_mappings_of_one_file_are_the_same_memory(tmp_path):
    (path := tmp_path / "frames.raw").write_bytes(bytes(range(32)))

    def mapped(offset, mode="r+"):
        return np.memmap(path, np.uint8, mode, offset, (4, 4))

    def gray(offset, mode="r+"):
        return rs.Frame(mapped(offset, mode), "gray", 4, 4)

    with pytest.raises(rs.ArgumentError, match="tensor overlaps a frame"):
        rs.to_frame(mapped(0, "c"), "WH", gray(8), channels="y")
    with pytest.raises(rs.ArgumentError, match="tensor overlaps a frame"):
        rs.from_frame(gray(0, "c"), "WH", channels="y", out=mapped(8))
    with pytest.raises(rs.ArgumentError, match="frames 0 and 1 of the list overlap"):
        rs.to_frame(np.zeros((2, 4, 4), np.uint8), "NHW", [gray(0), gray(8)], channels="y")
    rs.to_frame(mapped(0, "r"), "HW", gray(16), channels="y").data.flush()
    assert path.read_bytes() == bytes(range(16)) * 2


def test_planes_may_lie_side_by_side():
    """As in IMC2, where each row of chroma has one plane's and then the other's."""
    memory = np.zeros((6, 4), np.uint8)
    frame = rs.Frame(
        memory, "yuv420p", 4, 4, strides=(4, 4, 4), offsets=(0, 18, 16), matrix="bt601", range="full"
    )
    rs.to_frame(np.full((4, 4, 3), (255, 0, 0), np.float32), "HWC", frame)
    assert memory.tolist() == [[76] * 4] * 4 + [[255, 255, 85, 85]] * 2


def test_memory_that_has_become_read_only_is_refused():
    memory, x = np.zeros((2, 2), np.uint8), np.ones((2, 2), np.float32)
    frame = rs.to_frame(x, "HW", rs.Frame(memory, "gray", 2, 2), channels="y")
    memory.flags.writeable = False
    with pytest.raises(rs.ArgumentError, match="read-only"):
        rs.to_frame(x + 1, "HW", frame, channels="y")
    assert (memory == 1).all()


def test_a_jax_array_is_not_written():
    frame = rs.Frame(need("jax.numpy").zeros((2, 2), "uint8"), "gray", 2, 2)
    with pytest.raises(rs.ArgumentError, match="read-only"):
        rs.to_frame(np.ones((2, 2), np.float32), "HW", frame, channels="y")


def test_a_read_only_frame_is_refused():
    with pytest.raises(rs.ArgumentError, match="read-only"):
        rs.to_frame(np.zeros((2, 2), np.float32), "HW", rs.Frame(bytes(4), "gray", 2, 2), channels="gray")


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int16"])
@pytest.mark.parametrize(("name", "channels"), [("rgb24", "rgb"), ("rgb24", "bgr"), ("bgr24", "rgb")])
@pytest.mark.parametrize(
    "options", [{}, {"mean": [9, 20, 3], "std": [2, 3, 0.5]}], ids=["plain", "normalised"]
)
def test_one_packed_frame_gets_the_bytes_that_it_would_in_a_list(dtype, name, channels, options):
    values = np.random.default_rng(0).uniform(-20, 280, (3, 6, 70))
    values[0, 0, :6] = 0.5 + 1e-12, 1.5, 2.5, 254.5, *([0, 0] if dtype == "int16" else [np.nan, np.inf])
    x, memory = values.astype(dtype), np.full((3, 6, 75, 3), 7, np.uint8)
    alone, *listed = (rs.Frame(each[::-1, :70], name) for each in memory)
    rs.to_frame(x, "CHW", alone, channels=channels, **options)
    rs.to_frame(np.stack([x, x]), "NCHW", listed, channels=channels, **options)
    oracle.assert_same(memory[0], memory[1])
    assert (memory[0, :, 70:] == 7).all()
