"""`restride convert` on files of one tensor."""

import io
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from restride._cli.files import npy
from tests.cli.samples import assert_equal, counting, nchw4c, npy_bytes, raw_tensors
from tests.support.oracle import convert_values

X = counting(2, 3, 4, 5)


@pytest.fixture(autouse=True)
def _input(restride):
    np.save("x.npy", X)


def test_packs_casts_and_says_so(restride):
    said = restride("convert x.npy y.npy --from NCHW --to NCHW4c --dtype float16")
    assert_equal(np.load("y.npy"), nchw4c(X.astype("float16")))
    assert "x       NCHW float32 (2, 3, 4, 5)  NCHW4c float16 (2, 1, 4, 5, 4)\n" in said
    assert said.endswith("Converted 1 tensor; wrote 448 bytes to y.npy\n")


def test_padding_is_never_handed_back_as_data(restride):
    np.save("y.npy", nchw4c(X))
    assert "give --size C=..." in restride.refuses("convert y.npy z.npy --from NCHW4c --to NCHW")
    assert restride("convert y.npy z.npy --from NCHW4c --to NCHW --size C=3 --quiet") == ""
    assert_equal(np.load("z.npy"), X)


@pytest.mark.parametrize("middle", ["y.npy", "y.npz", "y.safetensors", "y.bin", "Y.NPY", "mes données é.Raw"])
def test_goes_through_every_kind_of_file_and_back(restride, middle):
    restride(f"convert x.npy '{middle}' --from NCHW --to NCHW4c")
    restride(f"convert '{middle}' z.npy --from NCHW4c --from-dtype float32 --size N=2,C=3,H=4,W=5 --to NCHW")
    assert_equal(np.load("z.npy"), X)


def test_runs_on_a_device(restride, gpu):
    restride(f"convert x.npy y.bin --from NCHW --to 'NH|CW4c' --dtype bfloat16 --device {gpu.name}")
    assert Path("y.bin").read_bytes() == nchw4c(X.astype(ml_dtypes.bfloat16)).tobytes()


def test_normalises(restride):
    restride("convert x.npy y.npy --from NCHW --to NHWC --mean 1,2,3 --std 7")
    assert_equal(np.load("y.npy"), convert_values(X.transpose(0, 2, 3, 1), "float32", mean=[1, 2, 3], std=7))


@pytest.mark.parametrize(
    ("options", "bits"),
    [("--saturate", [0x3C01, 0x7BFF]), ("--rounding toward_zero", [0x3C00, 0x7BFF])],
)
def test_rounds_and_saturates_as_asked(restride, options, bits):
    np.save("x.npy", np.array([1.0009, 70000], "float32"))
    restride(f"convert x.npy y.npy --from C --to C --dtype half {options}")
    assert np.load("y.npy").view("uint16").tolist() == bits


@pytest.mark.parametrize("saved", [np.asfortranarray(X), X.astype(">f4"), np.asfortranarray(X.astype(">f4"))])
def test_reads_fortran_order_and_big_endian(restride, saved):
    np.save("x.npy", saved)
    restride("convert x.npy y.npy --from NCHW --to NCHW4c")
    assert_equal(np.load("y.npy"), nchw4c(X))


@pytest.mark.parametrize(
    ("layout", "shape"), [("NCHW4c", (2, 1, 4, 5, 4)), ("NHWC4c", (2, 4, 5, 4)), ("NH|CW4c", (8, 5, 4))]
)
def test_reads_packed_arrays_in_fortran_order(restride, layout, shape):
    np.save("y.npy", np.asfortranarray(nchw4c(X).reshape(shape).astype(">f4")))
    restride(f"convert y.npy z.npy --from '{layout}' --to NCHW --size N=2 C=3 H=4 W=5")
    assert_equal(np.load("z.npy"), X)


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_reads_field_names_beyond_latin_1():
    dtype = np.dtype([("é名", "f4")])
    file = io.BytesIO()
    np.save(file, np.zeros(3, dtype))
    file.name = "x.npy"
    assert npy.read(file).tensors[0].dtype.to_numpy() == dtype


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_reads_every_version_of_npy(restride, version):
    with Path("x.npy").open("wb") as file:
        np.lib.format.write_array(file, X, version)
    restride("convert x.npy y.npy --from NCHW --to NCHW4c")
    assert_equal(np.load("y.npy"), nchw4c(X))


def test_reads_what_python_2_wrote(restride):
    header = "{'descr': '<f4', 'fortran_order': False, 'shape': (2L, 3L, 4L, 5L), }\n"
    Path("x.npy").write_bytes(npy_bytes(header, X.tobytes()))
    restride("convert x.npy y.npy --from NCHW --to NCHW4c")
    assert_equal(np.load("y.npy"), nchw4c(X))


@pytest.mark.parametrize(("shape", "src", "dst"), [((), "", "C"), ((0, 3), "NC", "CN"), ((1, 1), "NC", "CN")])
def test_takes_scalars_and_empty_arrays(restride, shape, src, dst):
    np.save("x.npy", counting(*shape))
    restride(f"convert x.npy y.npy --from '{src}' --to {dst}")
    assert_equal(np.load("y.npy"), np.atleast_1d(counting(*shape).T))


@pytest.mark.parametrize(
    ("name", "code"), [("bfloat16", "BF16"), ("float8_e4m3fn", "F8_E4M3"), ("float8_e5m2", "F8_E5M2")]
)
def test_carries_the_dtypes_that_numpy_lacks(restride, name, code):
    small = X.astype(getattr(ml_dtypes, name))
    restride(f"convert x.npy y.safetensors --from NCHW --to NCHW4c --dtype {name}")
    assert raw_tensors("y.safetensors") == {"x": (code, (2, 1, 4, 5, 4), nchw4c(small).tobytes())}
    restride("convert y.safetensors z.npy --to NCHW")
    assert_equal(np.load("z.npy").view(small.dtype), small)

    assert "--from-dtype" in restride.refuses("convert z.npy w.npy --from NCHW --to NCHW --dtype float32")
    np.save("numpy.npy", small)
    for source in ("z.npy", "numpy.npy"):
        restride(f"convert {source} w.npy --from NCHW --to NCHW --from-dtype {name} --dtype float32")
        assert_equal(np.load("w.npy"), small.astype("float32"))


@pytest.mark.parametrize("middle", ["y.npy", "y.bin", "y.safetensors"])
def test_packs_nibbles(restride, middle):
    np.save("x.npy", np.int8([[-8, -1, 0], [1, 2, 3], [4, 5, 7]]))
    restride(f"convert x.npy {middle} --from NK --to KN --dtype int4")
    assert Path(middle).read_bytes().endswith(bytes.fromhex("18 f4 52 30 07"))
    restride(f"convert {middle} z.npy --from KN --from-dtype int4 --size N=3,K=3 --to NK --dtype int8")
    assert_equal(np.load("z.npy"), np.load("x.npy"))


def test_records_a_scale_and_a_presets_zero_point(restride):
    weights = np.float32([-4, -0.5, 3.5]).reshape(3, 1, 1, 1)
    np.save("x.npy", weights)
    assert "quant" in restride.refuses("convert x.npy y.safetensors --from OIHW --to mnn.conv_int4")
    restride("convert x.npy y.safetensors --from OIHW --to 'mnn.conv_int4; quant=0.5'")
    assert raw_tensors("y.safetensors") == {"x": ("U8", (1, 1, 1, 1, 2), b"\x07\xf8")}
    restride("convert y.safetensors z.npy --to OIHW")
    assert_equal(np.load("z.npy"), weights)


def test_records_an_engines_rounding_and_limits(restride):
    np.save("x.npy", np.float32([-99, 0.25, 1.25]))
    restride("convert x.npy y.safetensors --from C --to 'C; dtype=int8; quant=0.5 half_away within -127:127'")
    assert raw_tensors("y.safetensors") == {"x": ("I8", (3,), b"\x81\x01\x03")}
    assert "quant=0.5 half_away within -127:127" in restride("info y.safetensors")
    restride("convert y.safetensors z.npy --to C")
    assert np.load("z.npy").tolist() == [-63.5, 0.5, 1.5]


def test_recorded_codes_may_be_given_a_scale(restride):
    restride("convert x.npy y.safetensors --from NCHW --to NCHW4c --dtype int8")
    restride("convert y.safetensors z.npy --from 'NCHW4c; quant=0.5' --to NCHW")
    assert_equal(np.load("z.npy"), X / 2)


def test_a_raw_file_may_leave_one_extent_to_its_length(restride):
    X.tofile("x.bin")
    restride("convert x.bin y.safetensors --from 'NCHW; dtype=float32' --size C=3,H=4,W=5 --to NCHW4c")
    assert_equal(load_file("y.safetensors")["x"], nchw4c(X))


@pytest.mark.parametrize("size", ["H=3,W=5", "W=5"])
def test_a_raw_file_may_end_with_a_short_row(restride, size):
    rows = counting(3, 8, dtype="uint8")
    Path("x.bin").write_bytes(rows.tobytes()[:-3])
    restride(f"convert x.bin y.npy --from 'HW; strides=H:8' --from-dtype uint8 --size {size} --to HW")
    assert_equal(np.load("y.npy"), rows[:, :5])


def test_gaps_are_written_as_zeros(restride):
    np.save("x.npy", counting(2, 3, 3))
    restride("convert x.npy y.bin --from CHW --to ncnn.pack1")
    assert np.fromfile("y.bin", "float32").tolist() == [*range(1, 10), 0, 0, 0, *range(10, 19), 0, 0, 0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x.npy y.npy --to NCHW", "'x.npy': its layout is not recorded; give it with --from"),
        ("x.npy y.npy --from NCHW", "give the layout to convert to"),
        ("x.npy y.npy --from HWC --to CHW", "has shape (2, 3, 4, 5), but HWC"),
        ("x.npy y.npy --from NCHW --to CHW", "its extent must be 1, not 2"),
        ("x.npy y.npy --from NCHW --to NHWC --size C=4", "NCHW at C=4 has shape"),
        ("x.npy y.npy --from NCHW --to NHWC --size Q=4", "names Q"),
        ("x.npy y.npy --from 'NH|CW4c' --to NCHW --size N=1,C=4,H=6,W=5", "has (6, 5, 4)"),
        ("x.npy y.npy --from NCHW --to NC4HW4", "say which you mean: mnn.NC4HW4"),
        ("x.npy y.npy --from NCHW --to NHWC --dtype float17", "unknown dtype"),
        ("x.npy y.npy --from NCHW --to NHWC --from-dtype int32", "it holds float32, not int32"),
        ("x.npy y.npy --from NCHW --to NHWC --mean 1,2", "mean has 2 values, but C is 3"),
        ("x.npy y.npy --from NCHW --to NHWC --std 0", "std must not be 0"),
        ("x.npy y.npy --from NCHW --to NHWC --device tpu", "unknown device"),
        ("x.npy y.npy --from NCHW --to NHWC --device cuda:999", "CUDA"),
        ("x.npy y.npy --from NCHW --to 'NHWC; pad=W:0:10000000000000'", "but the disk has"),
        ("x.npy y.txt --from NCHW --to NHWC", "cannot write 'y.txt': the extension must be one of .npy"),
        ("x.npy no/y.npy --from NCHW --to NHWC", "there is no folder"),
        ("x.bin y.npy --from NCHW --to NHWC", "--from-dtype float32"),
        ("x.bin y.npy --from NCHW --to NHWC --from-dtype f32 --size C=3", "give --size N=...,H=...,W=..."),
        ("x.bin y.npy --from NCHW --to NHWC --from-dtype f16 --size 2x3x4x5", "has 480 bytes, but"),
        ("x.bin y.npy --from NCHW --to NHWC --from-dtype f64 --size 2x3x4x5", "takes 960"),
        ("x.bin y.npy --from NCHW --to NHWC --from-dtype f32 --size C=3,H=4,W=7", "has 480 bytes, but"),
    ],
)
def test_refuses_with_one_line_and_writes_nothing(restride, line, message):
    X.tofile("x.bin")
    assert message.lower() in restride.refuses(f"convert {line}").lower()
    assert sorted(path.name for path in Path().iterdir()) == ["x.bin", "x.npy"]


@pytest.mark.parametrize(
    ("line", "pointer"),
    [
        ("convert x.npy y.npy --from NCHW --to q4_0", "restride.weights.quantize"),
        ("convert x.npy y.npy --from NCHW --to AWQ", "`restride repack MODEL_DIR OUT_DIR --to awq`"),
        ("convert x.npy y.bin --from NCHW --to nv12", "--pixel-format nv12"),
        ("convert model y.npy --to NK", "`restride repack`"),
        ("convert a.yuv y.png", "--pixel-format"),
        ("explain NK Q4_K_M --size N=1,K=32", "restride.weights.quantize"),
        ("tune gptq NK --size N=1,K=32", "restride repack"),
        ("formats gguf", "restride.weights.quantize"),
        ("formats nv12", "--pixel-format nv12"),
        ("show dump.bin", "`restride identify dump.bin --like REFERENCE`"),
        ("show model/config.json", "restride identify"),
        ("show NCHW --match x", "--match picks a tensor of a .safetensors file"),
    ],
)
def test_points_to_what_takes_a_name(restride, line, pointer):
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    assert pointer in restride.refuses(line)


def test_points_at_the_bad_character_of_a_layout(restride):
    status, _, err = restride.run("convert x.npy y.npy --from NCHW --to NC?W")
    assert (status, err.splitlines()[1:]) == (1, ["  NC?W", "    ^"])


def test_says_how_to_save_small_values_that_take_a_byte_each(restride):
    np.save("x.npy", np.ones((2, 2), ml_dtypes.int4))
    line = "convert x.npy y.npy --from HW --from-dtype int4 --to WH --dtype int8"
    assert "save these values as int8" in restride.refuses(line)
