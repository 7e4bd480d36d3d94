import numpy as np
import pytest

import restride as rs
from tests.frames.reference import Picture
from tests.frames.test_resizing import noise
from tests.support import internals, oracle
from tests.support.backends import need
from tests.support.tensors import poisoned


def matrices(count, *, has_perspective):
    rng, made = np.random.default_rng(0), []
    for angle, scale in zip(rng.uniform(-3, 3, count), rng.uniform(0.5, 2, count), strict=True):
        cos, sin = scale * np.cos(angle), scale * np.sin(angle)
        tilt = rng.uniform(-0.004, 0.004, 2) * has_perspective
        made.append([[cos, -sin, 20 - 25 * cos + 20 * sin], [sin, cos, 15 - 25 * sin - 20 * cos], [*tilt, 1]])
    return np.array(made)[:, : 2 + has_perspective]


def cubic(x):
    x = abs(x)
    return np.where(x < 1, 1.25 * x**3 - 2.25 * x**2 + 1, -0.75 * (x - 1) * (x - 2) ** 2)


def in_float64(pixels, matrix, size, interpolation, border):
    """With the places that it sampled."""
    grid = np.stack([*np.meshgrid(*map(np.arange, size)), np.ones(size[::-1])], -1)
    found = grid @ np.linalg.inv(np.vstack([matrix, [0, 0, 1]])[:3]).T
    x, y = np.moveaxis(found[..., :2] / found[..., 2:], -1, 0)

    def at(columns, rows):
        is_inside = (columns >= 0) & (columns < pixels.shape[1]) & (rows >= 0) & (rows < len(pixels))
        return np.where(
            is_inside[..., None],
            pixels[(rows * is_inside).astype(int), (columns * is_inside).astype(int)],
            border,
        )

    if interpolation == "nearest":
        return at(np.rint(x), np.rint(y)), (x, y)
    weight, steps = (cubic, range(-1, 3)) if interpolation == "bicubic" else (lambda x: 1 - abs(x), range(2))
    taps = [(np.floor(x) + across, np.floor(y) + down) for across in steps for down in steps]
    return sum(at(u, v) * (weight(u - x) * weight(v - y))[..., None] for u, v in taps).clip(0, 255), (x, y)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("interpolation", "has_perspective", "name", "rotate"),
    [
        ("bilinear", False, "rgb24", 0),
        ("nearest", True, "nv12", 270),
        pytest.param("bicubic", True, "bgra", 180, marks=pytest.mark.slow),
        pytest.param("bilinear", True, "yuv420p10le", 90, marks=pytest.mark.slow),
    ],
)
def test_warps_match_float64_with_the_same_bits_everywhere(
    backend, cpu, interpolation, has_perspective, name, rotate
):
    picture, each = (
        Picture.random(0, name, 53, 41, rotate=rotate),
        matrices(6, has_perspective=has_perspective),
    )
    options = {"size": (37, 30), "interpolation": interpolation, "border": (7, 8, 9)}
    frame = picture.on(backend)
    with internals.launches() as launched:
        result = backend.get(rs.from_frame(frame, "NHWC", transform=each, **options))
    assert len(launched) == 1
    for warped, matrix in zip(result, each, strict=True):
        expected, places = in_float64(picture.pixels("rgb"), matrix, **options)
        is_clear = np.all([abs(each % 1 - 0.5) > 1e-4 for each in places], 0)
        np.testing.assert_allclose(warped[is_clear], expected[is_clear], atol=0.02)
    oracle.assert_same(result, rs.from_frame(picture.on(cpu), "NHWC", transform=each, **options))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("has_perspective", [False, True])
def test_the_distance_from_opencv(interpolation, has_perspective):
    cv2, pixels = need("cv2"), noise(0, 41, 53, 3)
    warp = cv2.warpPerspective if has_perspective else cv2.warpAffine
    flags = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}[interpolation]
    for matrix in matrices(6, has_perspective=has_perspective):
        ours = rs.from_frame(
            pixels, "HWC", transform=matrix, size=(37, 30), interpolation=interpolation, border=5
        )
        theirs = warp(pixels, matrix, (37, 30), flags=flags, borderValue=(5, 5, 5))
        # Before version 5, OpenCV rounds places to 1/32 of a pixel.
        assert abs(ours - theirs).max() < (0.52 if int(cv2.__version__[0]) >= 5 else 10)


def test_the_identity_copies_and_matrices_may_be_on_the_device(backend):
    pixels = noise(0, 2, 9, 21, 3)
    result = rs.from_frame(backend.put(pixels), "NHWC", transform=backend.put(np.eye(2, 3, dtype="f4")))
    np.testing.assert_array_equal(backend.get(result), pixels)


def test_any_multiple_of_a_perspective_is_the_same_and_its_horizon_is_border():
    pixels, matrix = noise(0, 9, 21, 3), np.linalg.inv([[1, 0, 0], [0, 1, 0], [-0.25, 0, 1]])
    result = rs.from_frame(pixels, "HWC", transform=matrix, border=3)
    assert (result[:, 4] == 3).all()
    for factor in (2.0**-40, -(2.0**40)):
        oracle.assert_same(rs.from_frame(pixels, "HWC", transform=matrix * factor, border=3), result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": [[1, 2, 0], [2, 4, 0]]}, "singular"),
        ({"transform": [[0.1, 0.3, 0], [0.3, 0.9, 5]]}, "singular"),
        ({"transform": np.zeros((3, 3))}, "singular"),
        ({"transform": [np.eye(3), np.full((3, 3), np.inf)]}, "matrix 1 of transform is not finite"),
        ({"transform": [[1, 0, np.nan], [0, 1, 0]]}, "not finite"),
        ({"transform": np.eye(2)}, "2 x 3 or 3 x 3"),
        ({"crop": (0, 0, 2, 2)}, "leave out crop"),
        ({"fit": "cover"}, "leave out fit"),
        ({"antialias": True}, "leave out antialias"),
        ({"interpolation": "lanczos"}, "with a transform"),
    ],
)
def test_bad_warps_are_refused_before_anything_is_written(options, message):
    out = poisoned(1, 3, 4, 4)
    with pytest.raises(rs.Error, match=message):
        rs.from_frame(noise(0, 4, 4, 3), "NCHW", **{"transform": np.eye(3), "out": out, **options})
    oracle.assert_same(out, poisoned(1, 3, 4, 4))
