"""`restride convert` loses no values that it was not asked to lose."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from restride._cli.files import transfer
from tests.cli.samples import assert_equal, pixels, raw_tensors, safetensors_bytes

NEAR_ZERO = np.float32([0.02, -0.01, 0.03, 0.9])
NV12 = "a.yuv --pixel-format nv12 --matrix bt709 --range full"


@pytest.mark.parametrize(
    ("values", "line", "way_out"),
    [
        (np.float32([1, 65520]), "x.npy --dtype float16", "--saturate"),
        (np.float64([1, -1e39]), "x.npy --dtype float32", "--saturate"),
        (np.int64([1, 70000]), "x.npy --dtype float16", "--saturate"),
        (np.float32([np.nan, 500]), "x.bin --dtype float8_e4m3fn", "--saturate"),
        (np.float32([1, -np.inf]), "x.bin --dtype float8_e4m3fn", "holds infinity"),
        (np.float32([1, 1000]), "x.npy --dtype float16 --std 0.01", "--saturate"),
        (np.int32([1, 256]), "x.npy --dtype uint8", "uint8 holds 0 to 255"),
        (np.uint64([1, 2**63]), "x.npy --dtype int64", "--saturate"),
        (np.int8([1, 8]), "x.npy --dtype int4", "int4 holds -8 to 7"),
        (np.float32([9, np.nan]), "x.npy --dtype int8", "holds NaN"),
        (NEAR_ZERO, "x.npy --dtype int8", "quant=0.01"),
        (NEAR_ZERO, "x.npy --dtype int8 --saturate", "restride.weights.quantize"),
        (np.append(np.tile(NEAR_ZERO, 9), np.float32(120)), "x.npy --dtype int8", "quant="),
        (NEAR_ZERO / 500, "x.bin --dtype float8_e4m3fn", "quant="),
        (np.float32([0.25, 0.75]), "a.png", "--std 1/255"),
        (np.float32([0.25, 0.75]), "a.png --dtype uint16", "--std 1/65535"),
        (np.float32([0.25, 0.75]), "a.tif --dtype uint8", "--std 1/255"),
        (np.float32([0, 1]), "a.jpg", "--std 1/255"),
        (np.float32([-2.1, 2.6]), "a.png", "--saturate"),
        (np.float32([-2.1, 2.6]), "a.png --std 1/255", "--saturate"),
        (np.uint8([0, 255]), "a.png --mean 123 --std 58", "--saturate"),
        (np.float32([0, 255]), "a.png --std 1/255", "--saturate"),
        (np.int32([0, 1000]), "a.png", ".tif"),
        (np.int8([-100, 100]), "a.png", ".tif"),
        (np.float32([0.25, 0.75]), NV12, "--std 1/255"),
        (np.uint16([0, 1000]), NV12, "--std 257"),
    ],
)
def test_refuses_and_changes_no_file(restride, values, line, way_out):
    np.save("x.npy", values[None])
    before = Path("x.npy").read_bytes()
    layouts = "--from HW" if "nv12" in line else "--from HW --to HW"
    assert way_out in restride.refuses(f"convert x.npy {line} {layouts}")
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"x.npy": before}


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (np.float32([65519, -np.inf, 1e-9]), "--dtype float16", np.float16([65504, -np.inf, 0])),
        (np.float32([-0.4, 99.6, 255.4]), "--dtype uint8", np.uint8([0, 100, 255])),
        (np.float32([0, 1, 2]), "--dtype int8", np.int8([0, 1, 2])),
        (np.int64([0, 255]), "--dtype uint8", np.uint8([0, 255])),
        (np.float32([np.nan, 300]), "--dtype uint8 --saturate", np.uint8([0, 255])),
        (NEAR_ZERO, "--dtype int8 --rounding nearest", np.int8([0, 0, 0, 1])),
        (NEAR_ZERO, "--to 'C; dtype=int8; quant=0.005'", np.int8([4, -2, 6, 127])),
        (np.float32([]), "--dtype int8", np.int8([])),
    ],
)
def test_casts_what_fits_or_was_asked_for(restride, values, options, expected):
    np.save("x.npy", values)
    restride(f"convert x.npy x.npy --from C --to C {options}")
    assert_equal(np.load("x.npy"), expected)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [([0.2, 0.4, 17.7], "", [0, 0, 18]), ([-2.1, 0.75, 300], "--saturate", [0, 1, 255])],
)
def test_floats_on_the_scale_of_pixels_become_pixels(restride, values, options, expected):
    np.save("x.npy", np.float32([values]))
    restride(f"convert x.npy a.png --from HW {options}")
    assert pixels(restride, "a.png").ravel().tolist() == expected


def test_names_the_tensor_that_overflows(restride):
    header = {
        name: {"dtype": "BF16", "shape": [1], "data_offsets": [at, at + 2]}
        for name, at in (("small", 0), ("large", 2))
    }
    Path("m.safetensors").write_bytes(
        safetensors_bytes(header, np.array([1, 1e5], ml_dtypes.bfloat16).tobytes())
    )
    line = "convert m.safetensors m.safetensors --from C --to C --dtype float16"
    assert "tensor 'large'" in restride.refuses(line)
    restride(f"{line} --saturate")
    assert raw_tensors("m.safetensors")["large"] == ("F16", (1,), np.float16(65504).tobytes())


def test_looks_at_every_box_and_not_at_padding(restride, monkeypatch):
    monkeypatch.setattr(transfer, "BOX_BYTES", 200)
    x = np.ones((40, 1, 4), ">f4", order="F")
    x[..., 3] = 1e9
    line = "convert x.npy y.npy --from NC4c --size C=3 --to NC --dtype float16"
    np.save("x.npy", x)
    restride(line)
    assert_equal(np.load("y.npy"), np.ones((40, 3), "float16"))
    x[-1, 0, 2] = 1e9
    np.save("x.npy", x)
    assert "and 1e+09" in restride.refuses(line)
