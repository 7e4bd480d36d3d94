import dataclasses
import random
import tracemalloc

import numpy as np
import pytest

import restride as rs
from tests.frames import reference
from tests.frames.reference import FORMATS, Picture, random_options, random_picture
from tests.frames.test_to_frame import check_random_drawing
from tests.frames.test_to_frame import test_every_pixel_format as draw_pixel_format
from tests.support import internals, oracle
from tests.support.backends import Cpu, OpenCl, Placed
from tests.support.cases import random_layout, schedules
from tests.support.seeds import for_seeds
from tests.support.tensors import as_texture, poisoned, raw

MEAN, STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() < 0.01


def check_random_frame(backend, cpu, seed, kind):
    """Close to the reference, and in a random format the very bits that the CPU's float32 planes convert to."""
    draw, picture = random.Random(seed), random_picture(seed)
    options = random_options(seed, picture)
    planes = rs.from_frame(picture.on(cpu, at_end=draw.random() < 0.5), "CHW", **options)
    assert_close(planes, reference.expected(picture, **options))

    layout, dtype = random_layout(draw, list("CHW")), draw.choice(["float32", "float16", "uint8", "bfloat16"])
    if (
        np.prod(rs.Format(layout.text, pad=layout.pad).shape(dict(zip("CHW", planes.shape, strict=True))))
        > 50_000
    ):
        layout = oracle.Layout.plain("HWC")
    mean = np.float32([draw.uniform(0, 99) for _ in planes])
    expected = layout.pack(oracle.convert_values(planes, dtype, mean=mean[:, None, None], std=0.7), "CHW", 0)
    out = Placed(backend, poisoned(*expected.shape, dtype=dtype))
    with schedules(kind, seed):
        frame = picture.on(backend, lead=draw.choice([0, 1]))
        rs.from_frame(
            frame, rs.Format(layout.text, pad=layout.pad), mean=mean, std=0.7, out=out.array, **options
        )
    oracle.assert_same(out.read(), expected)


@pytest.mark.parametrize("kind", ["default", "small tiles", "gather"])
def test_random_frames_match_the_reference_with_the_same_bits_everywhere(backend, cpu, kind):
    count = 3 if backend.compiles_slowly else 16
    for_seeds(
        count, f"frames {kind} {backend.name}", lambda seed: check_random_frame(backend, cpu, seed, kind)
    )


@pytest.mark.sanitizer
@pytest.mark.parametrize("size", [None, (45, 20)])
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.usefixtures("_affordable_kernels")
def test_every_pixel_format(backend, cpu, name, size):
    picture = Picture.random(0, name, 71, 13, matrix="bt709", slack=(3, 2, 1))
    result = backend.get(rs.from_frame(picture.on(backend), "CHW", size=size))
    assert_close(result, reference.expected(picture, size=size))
    oracle.assert_same(result, rs.from_frame(picture.on(cpu), "CHW", size=size))


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("layout", "dtype"),
    [("NCHW", "float16"), ("NHWC", "float16"), ("CNHW4c", "float32"), ("NH|CW8c", "uint8")],
)
@pytest.mark.parametrize("options", [{}, {"size": (32, 12), "fit": "letterbox"}, {"channels": "gray"}])
def test_rows_of_whole_words(gpu, cpu, layout, dtype, options):
    is_sampled = not options or layout == "NCHW"
    with schedules("default" if is_sampled or not gpu.compiles_slowly else "gather"):
        check_rows_of_whole_words(gpu, cpu, layout, dtype, options)


def check_rows_of_whole_words(gpu, cpu, layout, dtype, options):
    pictures, options = (
        [Picture.random(seed, "nv12", 16, 6) for seed in range(2)],
        {"mean": 3, "dtype": dtype, **options},
    )
    options["std"] = 2 if "channels" in options else STD
    expected = rs.from_frame([picture.on(cpu) for picture in pictures], layout, **options)
    result = rs.from_frame([picture.on(gpu) for picture in pictures], layout, **options)
    np.testing.assert_array_equal(raw(gpu.get(result)), raw(expected))


@pytest.mark.parametrize("level", ["baseline", "avx2"])
def test_older_processors_give_the_same_bits(cpu, level):
    picture = Picture.random(0, "nv12", 70, 9)
    for size in (None, (33, 21)):
        expected = rs.from_frame(picture.on(cpu), "CHW", size=size, dtype="float16")
        with internals.older_x86(level), schedules("default"):
            oracle.assert_same(rs.from_frame(picture.on(cpu), "CHW", size=size, dtype="float16"), expected)


def test_coordinates_stay_exact_at_4k(cpu):
    stripes = np.tile(np.arange(4096) % 2 * 255, (2, 1))
    picture = Picture("gray", 4096, 2, {"Y": stripes})
    options = {"channels": "gray", "size": (3001, 2)}
    assert_close(rs.from_frame(picture.on(cpu), "CHW", **options), reference.expected(picture, **options))


def test_shrinking_by_an_odd_factor_picks_the_middle_pixel(cpu):
    picture = Picture.random(0, "rgb24", 51, 15)
    assert_close(
        rs.from_frame(picture.on(cpu), "CHW", size=(17, 3)), reference.expected(picture, size=(17, 3))
    )


@pytest.mark.parametrize(("range_", "rgb"), [("limited", (254, 0, 0)), ("full", (238, 14, 14))])
@pytest.mark.usefixtures("_affordable_kernels")
def test_planes_with_different_strides(backend, range_, rgb):
    data = np.uint8([81, 81, 0, 0, 81, 81, 0, 0, 90, 240])
    frame = rs.Frame(backend.put(data), "nv12", 2, 2, strides=(4, 2), matrix="bt601", range=range_)
    assert backend.get(rs.from_frame(frame, "HWC", dtype="uint8")).tolist() == [[list(rgb)] * 2] * 2


@pytest.mark.usefixtures("_affordable_kernels")
def test_mean_and_std_follow_the_results_order(backend):
    frame = rs.Frame(backend.put(np.uint8([10, 20, 30])), "bgr24", 1, 1)
    result = rs.from_frame(frame, "HWC", std=(1, 1 / 2, 1 / 3), dtype="uint8")
    assert backend.get(result).ravel().tolist() == [30, 40, 30]


@pytest.mark.parametrize("layout", ["NCHW", "CNHW4c", "HWCN"])
@pytest.mark.usefixtures("_affordable_kernels")
def test_a_list_of_unlike_frames_becomes_n(backend, layout):
    pictures = [
        Picture.random(seed, "nv12", *size)
        for seed, size in enumerate([(20, 10), (20, 10), (33, 17), (20, 10)])
    ]
    options = {"size": (16, 16), "fit": "letterbox", "border": (1, 2, 3)}
    result = backend.get(rs.from_frame([picture.on(backend) for picture in pictures], layout, **options))
    planes = rs.convert(result, layout, "NCHW", sizes={"C": 3})
    assert_close(planes, np.stack([reference.expected(picture, **options) for picture in pictures]))


@pytest.mark.usefixtures("_affordable_kernels")
def test_more_frames_than_a_launch_takes_fill_blocks_of_n(backend):
    pictures = [Picture.random(seed, "gray", 5, 3) for seed in range(70)]
    memory = backend.put(np.concatenate([picture.lay_out()[0] for picture in pictures]))
    frames = [rs.Frame(memory, "gray", 5, 3, offsets=15 * index) for index in range(70)]
    fmt = rs.Format("NCHW8n", "uint8", pad={"N": (3, 0)}, fill=9)
    expected = rs.convert(np.uint8([picture.parts["Y"] for picture in pictures]), "NHW", fmt)
    oracle.assert_same(backend.get(rs.from_frame(frames, fmt, channels="y")), expected)


def test_unlike_frames_share_a_block_when_read_but_not_when_written(cpu):
    frames = [Picture.random(0, name, 4, 4).on(cpu) for name in ("gray", "rgb24")]
    x = rs.from_frame(frames, "NCHW2n")
    oracle.assert_same(x, rs.convert(rs.from_frame(frames, "NCHW"), "NCHW", "NCHW2n"))
    with pytest.raises(rs.ArgumentError, match="interleaves frames 2 at a time"):
        rs.to_frame(x, "NCHW2n", frames)


@pytest.mark.parametrize("dtype", ["int8", "uint4"])
@pytest.mark.usefixtures("_affordable_kernels")
def test_the_result_may_be_quantised(backend, cpu, dtype):
    picture = Picture.random(0, "nv12", 38, 6)
    fmt = rs.Format("NHWC", dtype, quant=rs.Quant(np.float32([0.2, 0.3, 0.4]), 3, {"C": 1}))
    expected = rs.convert(rs.from_frame(picture.on(cpu), "NCHW", mean=MEAN, std=STD), "NCHW", fmt)
    oracle.assert_same(backend.get(rs.from_frame(picture.on(backend), fmt, mean=MEAN, std=STD)), expected)


def test_the_result_may_be_an_image(opencl, cpu):
    pictures = [Picture.random(seed, "nv21", 19, 10) for seed in range(2)]
    planes = rs.from_frame([picture.on(cpu) for picture in pictures], "NCHW", dtype="float16")
    image = rs.from_frame([picture.on(opencl) for picture in pictures], "mnn.image", dtype="float16")
    assert image.shape == (19, 20)
    np.testing.assert_array_equal(raw(opencl.get(image)), raw(as_texture(planes)))


@pytest.mark.usefixtures("_affordable_kernels")
def test_frames_and_results_cross_devices(gpu, cpu):
    picture = Picture.random(0, "yuv420p", 21, 9, slack=(3, 1, 2))
    expected = rs.from_frame(picture.on(cpu), "NCHW4c", dtype="float16")
    oracle.assert_same(
        gpu.get(rs.from_frame(picture.on(cpu), "NCHW4c", dtype="float16", device=gpu.device)), expected
    )
    oracle.assert_same(rs.from_frame(picture.on(gpu), "NCHW4c", dtype="float16", device="cpu"), expected)
    out = poisoned(*expected.shape, dtype="float16")
    assert rs.from_frame(picture.on(gpu), "NCHW4c", out=out) is out
    oracle.assert_same(out, expected)

    photo = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)[::-1, 2:9]
    on_gpu = rs.from_frame(rs.Frame(photo, "rgb24", 7, 9), "HWC", dtype="uint8", device=gpu.device)
    oracle.assert_same(gpu.get(on_gpu), photo)


def test_a_moving_crop_compiles_nothing_new(cpu):
    picture = Picture.random(0, "nv12", 64, 48)
    frame = picture.on(cpu)
    rs.from_frame(frame, "CHW", crop=(0, 0, 9, 9), size=(8, 8))
    with internals.lowerings() as made:
        for crop in [(1, 2, 30, 20), (7, 0, 11, 47)]:
            assert_close(
                rs.from_frame(frame, "CHW", crop=crop, size=(8, 8)),
                reference.expected(picture, crop=crop, size=(8, 8)),
            )
    assert not made


@pytest.mark.parametrize(
    ("frame_size", "size", "placement"),
    [
        ((1920, 1080), (640, 640), (1 / 3, 0, 140)),
        ((30, 70), (20, 35), (0.5, 2, 0)),
        ((4, 4), (8, 8), (2, 0, 0)),
    ],
)
def test_letterbox_maps_points_back(frame_size, size, placement):
    frame = rs.Frame(np.full(frame_size[::-1], 200, np.uint8), "gray", *frame_size)
    assert rs.letterbox(frame, size) == pytest.approx(placement)
    rows, columns = np.nonzero(rs.from_frame(frame, "HW", channels="y", size=size, fit="letterbox"))
    scale, x, y = rs.letterbox(frame, size)
    corners = (np.array([[columns.min(), rows.min()], [columns.max() + 1, rows.max() + 1]]) - (x, y)) / scale
    np.testing.assert_allclose(corners, [(0, 0), frame_size])


def test_out_may_not_overlap_the_frame():
    memory = np.zeros(64, np.uint8)
    with pytest.raises(rs.ArgumentError, match="overlaps"):
        rs.from_frame(rs.Frame(memory, "gray", 4, 4), "HW", channels="y", out=memory[8:24].reshape(4, 4))


def test_luma_needs_no_matrix_but_colour_does(cpu):
    picture = dataclasses.replace(Picture.random(0, "nv12", 4, 4), matrix=None, range=None)
    assert_close(rs.from_frame(picture.on(cpu), "CHW", channels="y"), picture.parts["Y"][None])
    with pytest.raises(rs.ArgumentError, match="does not say its matrix and range"):
        rs.from_frame(picture.on(cpu), "CHW")


def read_and_draw_under_the_simulator():
    simulator, cpu = OpenCl("opencl"), Cpu("cpu")
    for seed, kind in enumerate(["default", "small tiles", "gather"]):
        check_random_frame(simulator, cpu, seed, kind)
        check_random_drawing(simulator, cpu, seed, kind)
    check_rows_of_whole_words(simulator, cpu, "NCHW", "float16", {})
    for name in FORMATS:
        test_every_pixel_format(simulator, cpu, name, None)
        draw_pixel_format(simulator, name)


def test_oclgrind_finds_no_race_and_no_stray_access(oclgrind_log):
    assert oclgrind_log(read_and_draw_under_the_simulator) == ""


def test_no_frame_is_allocated_on_the_way():
    frame, out = (
        rs.Frame(bytes(1920 * 1620), "nv12", 1920, 1080, matrix="bt709", range="full"),
        poisoned(3, 1080, 1920),
    )
    rs.from_frame(frame, "CHW", out=out)
    tracemalloc.start()
    try:
        rs.from_frame(frame, "CHW", out=out)
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()
