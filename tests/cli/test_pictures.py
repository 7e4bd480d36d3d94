"""Pictures in and out, as people save them."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from imagecodecs import png_decode
from PIL import Image, ImageOps

from tests.cli.samples import assert_equal, nchw4c, noise, pixels
from tests.support.backends import need
from tests.support.oracle import convert_values

RGB = noise(5, 7, 3)


def save_16_bit_png(name, samples, **more_chunks):
    """Pillow writes only grey ones."""

    def chunk(kind, body):
        return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    height, width, channels = samples.shape
    rows = samples.astype(">u2").view("uint8").reshape(height, -1)
    above = np.vstack([np.zeros_like(rows[:1]), rows[:-1]])
    up_filtered = b"".join(b"\2" + row.tobytes() for row in rows - above)
    header = width.to_bytes(4) + height.to_bytes(4) + bytes([16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0])
    more = b"".join(chunk(kind.encode(), body) for kind, body in more_chunks.items())
    chunks = chunk(b"IHDR", header) + more + chunk(b"IDAT", zlib.compress(up_filtered)) + chunk(b"IEND", b"")
    Path(name).write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def test_a_photograph_becomes_an_engines_input(restride):
    photo = need("skimage.data", "examples").astronaut()
    Image.fromarray(photo).save("Été 2024.PNG")
    restride(
        "convert 'Été 2024.PNG' input.bin --to NCHW4c --dtype float16 --mean 123.675 116.28 103.53 --std 58,57,57.5"
    )
    values = convert_values(photo, "float16", mean=[123.675, 116.28, 103.53], std=[58, 57, 57.5])
    assert Path("input.bin").read_bytes() == nchw4c(values.transpose(2, 0, 1)[None]).tobytes()


def test_refuses_a_mean_that_was_meant_for_0_to_1(restride):
    Image.fromarray(RGB).save("a.png")
    assert "you may have meant 0.485*255" in restride.refuses(
        "convert a.png x.npy --to CHW --mean 0.485,0.456,0.406"
    )
    Image.fromarray(np.uint8([[0, 1]])).save("mask.png")
    assert pixels(restride, "mask.png", "--from 'HWC; quant=1' --mean 0.5 --std 0.5").ravel().tolist() == [
        -1,
        1,
    ]


@pytest.mark.parametrize(
    ("suffix", "channels", "dtype"),
    [
        *(("png", channels, "uint8") for channels in (1, 2, 3, 4)),
        *((suffix, 3, "uint8") for suffix in ("bmp", "tif", "webp", "ppm")),
        ("png", 1, "uint16"),
        ("tiff", 1, "uint16"),
    ],
)
def test_writes_and_reads_without_loss(restride, suffix, channels, dtype):
    expected = noise(5, 7, channels, dtype=dtype)
    np.save("x.npy", expected.transpose(2, 0, 1)[None])
    restride(f"convert x.npy a.{suffix} --from NCHW")
    with Image.open(f"a.{suffix}") as written:
        assert np.array_equal(np.atleast_3d(written), expected)
    assert_equal(pixels(restride, f"a.{suffix}"), expected)


def test_floats_become_bytes_by_the_usual_rule(restride):
    np.save("x.npy", np.array([[-1, 0, 0.25, 1, 2]], "float32"))
    restride("convert x.npy a.png --from HW --std 1/255")
    assert pixels(restride, "a.png").ravel().tolist() == [0, 0, 64, 255, 255]


def test_writes_jpeg(restride):
    np.save("x.npy", np.full((8, 8, 3), (200, 100, 50), "uint8"))
    restride("convert x.npy a.JPG --from HWC")
    assert abs(pixels(restride, "a.JPG") - np.int16([200, 100, 50])).max() <= 2


@pytest.mark.parametrize("name", ["a.png", "a.gif", "a.bmp"])
def test_looks_up_a_palette(restride, name):
    palette, indices = noise(256, 3), noise(5, 7)
    image = Image.fromarray(indices)
    image.putpalette(palette.tobytes())
    image.save(name)
    assert_equal(pixels(restride, name), palette[indices])


def test_a_transparent_palette_entry_gives_alpha(restride):
    image = Image.fromarray(np.uint8([[0, 1]]))
    image.putpalette([10, 20, 30, 40, 50, 60])
    image.save("a.png", transparency=1)
    assert pixels(restride, "a.png").tolist() == [[[10, 20, 30, 255], [40, 50, 60, 0]]]


def test_black_and_white_is_0_and_255(restride):
    Image.fromarray(np.array([[False, True]])).save("a.png")
    assert pixels(restride, "a.png").tolist() == [[[0], [255]]]


def test_cmyk_becomes_rgb(restride):
    Image.new("CMYK", (1, 1), (255, 0, 0, 0)).save("a.tif")
    assert pixels(restride, "a.tif").tolist() == [[[0, 255, 255]]]


@pytest.mark.parametrize(("channels", "kept"), [(1, [0, 0, 0]), (2, [0, 0, 0]), (4, [0, 1, 2])])
def test_size_c_3_gives_rgb(restride, channels, kept):
    stored = noise(5, 7, channels)
    Image.fromarray(stored.squeeze()).save("a.png")
    assert_equal(pixels(restride, "a.png", "--size C=3"), stored[..., kept])


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_keeps_all_16_bits_of_a_png(restride, channels):
    samples = noise(5, 7, channels, dtype="uint16")
    save_16_bit_png("a.png", samples)
    assert_equal(pixels(restride, "a.png"), samples)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_a_transparent_colour_becomes_alpha(restride, channels, dtype):
    samples = np.array([[[7] * channels, [9] * channels]], dtype)
    if dtype == "uint16":
        save_16_bit_png("a.png", samples, tRNS=b"\0\7" * channels)
    else:
        Image.fromarray(samples if channels > 1 else samples[..., 0]).save(
            "a.png", transparency=(7, 7, 7) if channels > 1 else 7
        )
    restride("convert a.png a.png")
    expected = np.dstack([samples, np.array([[0, np.iinfo(dtype).max]], dtype)])
    assert_equal(png_decode(Path("a.png").read_bytes()), expected)


def test_a_transparent_grey_of_a_gif_becomes_alpha(restride):
    Image.fromarray(np.arange(256, dtype="uint8")[None]).save("a.gif", transparency=7, optimize=False)
    assert pixels(restride, "a.gif")[0, 6:9, -1].tolist() == [255, 0, 255]


def test_16_bits_stay_where_the_output_has_them(restride):
    colour = noise(5, 7, 3, dtype="uint16")
    save_16_bit_png("a.png", colour)
    restride("convert a.png b.tif")
    restride("convert b.tif c.png")
    assert_equal(png_decode(Path("c.png").read_bytes()), colour)
    save_16_bit_png("grey.png", np.uint16([[[1], [60000]]]))
    restride("convert grey.png a.pgm")
    assert Path("a.pgm").read_bytes() == b"P5\n2 1\n65535\n\0\1" + (60000).to_bytes(2)
    assert "--std 257" in restride.refuses("convert grey.png a.bmp")
    restride("convert grey.png a.bmp --std 257")
    assert pixels(restride, "a.bmp").ravel().tolist() == [0, 233]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_turns_16_bit_colour_upright(restride, orientation):
    image, samples = Image.fromarray(RGB), RGB.astype("uint16")
    image.getexif()[0x0112] = orientation
    save_16_bit_png("a.png", samples, eXIf=image.getexif().tobytes()[6:])
    tifffile.imwrite("a.tif", samples, extratags=[(0x0112, "H", 1, orientation)])
    for name in ("a.png", "a.tif"):
        assert_equal(pixels(restride, name), np.asarray(ImageOps.exif_transpose(image), "uint16"))


@pytest.mark.parametrize(
    "options", [{"byteorder": "<"}, {"byteorder": ">"}, {"compression": "zlib"}, {"compression": "lzw"}]
)
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_keeps_all_16_bits_of_a_tiff(restride, options, channels):
    samples = noise(5, 7, channels, dtype="uint16")
    tifffile.imwrite("a.tif", samples.squeeze(), **options)
    assert_equal(pixels(restride, "a.tif"), samples)


def test_refuses_16_bit_colour_that_would_lose_bits(restride):
    Path("a.ppm").write_bytes(b"P6 1 1 65535\n" + bytes(6))
    tifffile.imwrite("cmyk.tif", noise(5, 7, 4, dtype="uint16"), photometric="separated")
    for name in ("a.ppm", "cmyk.tif"):
        assert "without loss" in restride.refuses(f"convert {name} x.npy --to HWC")


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"ImageLength": 50}, "it is damaged"),
        ({"StripByteCounts": 0}, "it is damaged"),
        ({"ImageLength": 60_000, "ImageWidth": 60_000}, "exceeds limit"),
    ],
)
def test_refuses_a_16_bit_tiff_that_claims_more_pixels_than_it_has(restride, tags, message):
    tifffile.imwrite("a.tif", noise(5, 7, 3, dtype="uint16"), compression="zlib", metadata=None)
    with tifffile.TiffFile("a.tif", mode="r+b") as tiff:
        for name, value in tags.items():
            tiff.pages.first.tags[name].overwrite(value)
    assert message in restride.refuses("convert a.tif x.npy --to HWC")


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
def test_turns_a_picture_upright(restride, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(RGB).save(f"plain-{name}")
    Image.fromarray(RGB).save(name, exif=exif)
    assert_equal(pixels(restride, name), np.rot90(pixels(restride, f"plain-{name}"), -1))


def test_turns_a_jpeg_upright_whose_other_tags_are_malformed(restride):
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    Image.fromarray(RGB).save("plain.jpg")
    Image.fromarray(RGB).save("a.jpg", exif=exif)
    assert_equal(pixels(restride, "a.jpg"), np.rot90(pixels(restride, "plain.jpg"), -1))


def test_goes_by_content_when_the_extension_names_another_picture(restride):
    Image.fromarray(RGB).save("a.jpg", "PNG")
    assert_equal(pixels(restride, "a.jpg", "--from NHWC"), RGB)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.png x.npy --from CHW --to HWC", "the file says that it is HWC"),
        ("a.png b.png --to CHW", "is not one picture"),
        ("a.png b.png --dtype float32", "float32 with C = 3, but PNG takes uint8"),
        ("a.png b.gif", "the extension must be one of"),
        ("film.gif x.npy --to HWC", "several frames"),
        ("batch.npy b.png --from NHWC --to NHWC", "is not one picture"),
        ("batch.npy b.png --from NHWC", "its extent must be 1, not 2"),
    ],
)
def test_refusals(restride, line, message):
    Image.fromarray(RGB).save("a.png")
    Image.fromarray(RGB).save("film.gif", save_all=True, append_images=[Image.fromarray(~RGB)])
    np.save("batch.npy", np.stack([RGB, RGB]))
    assert message in restride.refuses(f"convert {line}")


def test_a_pgm_file_is_grey(restride):
    np.save("grey.npy", np.full((2, 2, 1), 7, "uint8"))
    np.save("colour.npy", np.full((2, 2, 3), 7, "uint8"))
    restride("convert grey.npy a.pgm --from HWC")
    assert "PGM takes uint8 with C = 1" in restride.refuses("convert colour.npy a.pgm --from HWC")
    assert Path("a.pgm").read_bytes() == b"P5\n2 2\n255\n" + bytes([7] * 4)
