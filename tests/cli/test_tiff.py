"""TIFF's sample formats and photometric readings."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.cli.samples import assert_equal, counting, noise, pixels

INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
RGB = noise(5, 7, 3)


@pytest.mark.parametrize(
    "options", [{}, {"byteorder": ">", "compression": "zlib"}], ids=["plain", "big deflated"]
)
@pytest.mark.parametrize("dtype", [*INTEGERS, "float16", "float32", "float64"])
def test_every_sample_format_is_read_and_kept(restride, dtype, options):
    values = [0.25, 0.75, -1234.5] if "float" in dtype else [1, np.iinfo(dtype).min + 28, np.iinfo(dtype).max]
    for shape, photometric in (((2, 3), "minisblack"), ((1, 2, 3), "rgb")):
        samples = np.array([values, values[::-1]], dtype).reshape(shape)
        tifffile.imwrite("a.tif", samples, photometric=photometric, **options)
        assert_equal(pixels(restride, "a.tif"), np.atleast_3d(samples))
        restride("convert a.tif a.tif")
        assert_equal(tifffile.imread("a.tif"), samples)


@pytest.mark.parametrize("channels", [2, 3, 4, 7])
def test_planes_become_channels(restride, channels):
    planes = counting(channels, 5, 6)
    tifffile.imwrite("a.tif", planes, photometric="minisblack", planarconfig="separate")
    restride("convert a.tif a.tif")
    assert_equal(tifffile.imread("a.tif"), planes.transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("samples", "options", "shown"),
    [
        (np.uint8([0, 200]), {"photometric": "miniswhite"}, np.uint8([255, 55])),
        (np.uint16([0, 200]), {"photometric": "miniswhite"}, np.uint16([65535, 65335])),
        (np.int8([-128, 100]), {"photometric": "miniswhite"}, np.int8([127, -101])),
        (np.array([False, True]), {"photometric": "miniswhite"}, np.uint8([255, 0])),
        (np.array([False, True]), {"photometric": "minisblack"}, np.uint8([0, 255])),
        (np.uint8([[50, 0, 10, 51]]), {"extrasamples": ["assocalpha"]}, np.uint8([250, 0, 50, 51])),
        (np.uint16([[9, 0, 1, 13107]]), {"extrasamples": ["assocalpha"]}, np.uint16([45, 0, 5, 13107])),
        (np.float32([[1, 0, 2, 0.5]]), {"extrasamples": ["assocalpha"]}, np.float32([2, 0, 4, 0.5])),
        (np.uint8([[1, 2, 3, 4]]), {"extrasamples": ["unspecified"]}, np.uint8([1, 2, 3, 4])),
    ],
)
def test_photometric_readings(restride, samples, options, shown):
    tifffile.imwrite("a.tif", samples[None], **{"photometric": "rgb"} | options)
    assert_equal(pixels(restride, "a.tif").ravel(), shown)


def test_four_bits_fill_a_byte(restride):
    tifffile.imwrite("a.tif", np.uint8([[0x0F], [0x15]]), metadata=None)
    with tifffile.TiffFile("a.tif", mode="r+b") as tiff:
        tiff.pages.first.tags["BitsPerSample"].overwrite(4)
        tiff.pages.first.tags["ImageWidth"].overwrite(2)
    assert pixels(restride, "a.tif").ravel().tolist() == [0, 255, 17, 85]


@pytest.mark.parametrize(("dtype", "factor"), [("uint8", 1), ("uint8", 256), ("uint8", 257), ("uint16", 1)])
def test_looks_up_a_palette(restride, dtype, factor):
    palette, indices = noise(256, 3, dtype=dtype), noise(5, 7)
    tifffile.imwrite("a.tif", indices, photometric="palette", colormap=palette.T.astype("uint16") * factor)
    assert_equal(pixels(restride, "a.tif"), palette[indices])


@pytest.mark.parametrize(("mode", "compression"), [("CMYK", None), ("YCbCr", "jpeg"), ("1", "group4")])
def test_other_colours_are_turned_upright_once(restride, mode, compression):
    image = Image.fromarray(RGB).convert(mode)
    image.save("plain.tif", compression=compression)
    image.save("a.tif", compression=compression, tiffinfo={0x0112: 6})
    with Image.open("plain.tif") as plain:
        expected = np.atleast_3d(plain.convert("L" if mode == "1" else "RGB"))
    assert_equal(pixels(restride, "a.tif"), np.rot90(expected, -1))


@pytest.mark.parametrize("steps", [(1, 2, 4), (4, 1)])
def test_reduced_copies_are_passed_over(restride, steps):
    with tifffile.TiffWriter("a.tif") as tiff:
        for step in steps:
            tiff.write(RGB[::step, ::step], photometric="rgb", subfiletype=int(step > 1), metadata=None)
    assert_equal(pixels(restride, "a.tif"), RGB)


def test_dtypes_that_tiff_lacks_are_widened(restride):
    np.save("x.npy", np.float32([[0.25, 1e5]]))
    restride("convert x.npy x.safetensors --from HW --to HW --dtype bfloat16")
    restride("convert x.safetensors a.tif")
    assert_equal(tifffile.imread("a.tif"), np.float32([[0.25, 99840]]))


@pytest.mark.parametrize(
    ("samples", "options", "cause"),
    [
        (noise(2, 5, 7), {}, "several frames"),
        (noise(2, 5, 7), {"imagej": True, "truncate": True}, "several frames"),
        (counting(5, 7), {"photometric": "miniswhite"}, "floats have no black"),
        (noise(5, 7), {"photometric": "cfa"}, "interpretation is CFA"),
        (noise(5, 7, 5), {"photometric": "separated", "extrasamples": [2]}, "CMYK with further channels"),
    ],
)
def test_a_refusal_gives_its_true_cause(restride, samples, options, cause):
    tifffile.imwrite("a.tif", samples, **options)
    assert cause in restride.refuses("convert a.tif x.npy --to HWC")
