"""`Format`, its options and the presets."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.backends import POISON, Placed
from tests.support.tensors import counting, packed, poisoned, raw, sizes_of

FORMATS = [
    rs.Format("NCHW"),
    rs.Format("mnn.NC16HW16", "float16", pad={"W": (1, 2)}, fill=-1.5),
    rs.Format("CHW4c", "uint8", align={"C": 16}, strides={"H": 2048}),
    rs.Format("mnn.conv1x1_int8_image"),
    rs.Format("mnn.depthwise"),
    rs.Format("KN 2n@1 4n@2", "float32", fill=float("nan")),
    rs.Format("C4c", "complex64", fill=1 + 2j),
    rs.Format(""),
]


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_a_format_survives_text_pickle_and_copy(fmt):
    for again in (rs.Format(str(fmt)), pickle.loads(pickle.dumps(fmt)), copy.deepcopy(fmt)):
        assert (again, hash(again)) == (fmt, hash(fmt))
        assert (again.layout, again.dtype, again.pad, again.align) == (
            fmt.layout,
            fmt.dtype,
            fmt.pad,
            fmt.align,
        )


def test_formats_that_differ_are_unequal():
    assert len(set(FORMATS)) == len(FORMATS)
    assert rs.Format("C4c", "float32", fill=0.0) != rs.Format("C4c", "float32", fill=-0.0)


def test_options_left_out_keep_the_presets_and_mappings_merge():
    assert rs.Format("MNN.Conv1x1_Int8_Image").texel == 16
    assert rs.Format("ascend.NC1HWC0").dtype == "float16"
    assert rs.Format("ascend.NC1HWC0", "float32").dtype == "float32"
    assert rs.Format("ncnn.pack4", align={"h": 8}).align == {"C": 16, "H": 8}
    assert rs.Format("ncnn.pack4", align={"C": 64}).align == {"C": 64}


@pytest.mark.parametrize("dtype", ["bfloat16", "BF16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)])
def test_ways_to_name_a_dtype(dtype):
    assert rs.Format("C", dtype).dtype == "bfloat16"


@pytest.mark.parametrize(
    ("preset", "layout"),
    {
        "mnn.NC8HW8": "CNHW8c",
        "ncnn.pack1": "CHW; align=C:16",
        "ncnn.pack4": "CHW4c; align=C:16",
        "ncnn.pack8": "CHW8c; align=C:16",
        "ncnn.pack16": "CHW16c; align=C:16",
        "trt.LINEAR": "NCHW",
        "trt.HWC": "NHWC",
        "trt.HWC8": "NHWC8c",
        "trt.HWC16": "NHWC16c",
        "trt.DHWC8": "NDHWC8c",
        **{f"trt.CHW{block}": f"NCHW{block}c" for block in (2, 4, 16, 32)},
        "trt.CDHW32": "NCDHW32c",
        "trt.DLA_LINEAR": "NCHW; align=H:64",
        "cudnn.INT8x4": "NCHW4c; dtype=int8",
        "cudnn.INT8x32": "NCHW32c; dtype=int8",
        "cublas.COL32": "CR32c",
        "cublas.block_scales": "RC 32r@1 4r@32 4c",
        "tflite.PHWC4": "NCHW4c",
        "tflite.PHWO4I4": "OHWI4o4i",
        "ascend.NC1HWC0": "NCHW16c; dtype=float16",
        "ascend.FRACTAL_Z": "IHWO16o16i; dtype=float16",
        "ascend.FRACTAL_NZ": "KM16m16k; dtype=float16",
    }.items(),
)
def test_presets_that_have_no_golden_bytes(preset, layout):
    named, written = rs.Format(preset), rs.Format(layout)
    assert (named.layout, named.dtype, named.align) == (written.layout, written.dtype, written.align)


@pytest.mark.parametrize("preset", ["mnn.depthwise", "mnn.depthwise_image", "paddle.dwblock"])
def test_depthwise_presets_refuse_a_multiplier(preset):
    with pytest.raises(rs.ArgumentError, match="I > 1"):
        rs.convert(counting(4, 2, 3, 3), "OIHW", preset)


def test_a_quantised_preset_refuses_plain_floats():
    with pytest.raises(rs.ArgumentTypeError, match="quant"):
        rs.convert(counting(4, 2, 3, 3), "OIHW", "mnn.conv_int8")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"pad": {"D": (1, 1)}}, "does not have"),
        ({"pad": {"W": 1}}, "pair"),
        ({"pad": {"W": (-1, 0)}}, "negative"),
        ({"pad": [1, 1]}, "must map"),
        ({"align": {"C": 0}}, "at least 1"),
        ({"align": {"C": 1.5}}, "whole number"),
        ({"align": {"C": 4, "c": 8}}, "twice"),
        ({"strides": {"H": 6}, "dtype": "float32"}, "whole number of float32"),
        ({"texel": 16}, "no bar"),
        ({"fill": 256, "dtype": "uint8"}, "0 to 255"),
        ({"fill": 0.5, "dtype": "int32"}, "whole number"),
        ({"fill": 1e6, "dtype": "float16"}, "beyond the range"),
        ({"fill": "zero"}, "must be a number"),
        ({"dtype": "float24"}, "unknown dtype"),
        ({"dtype": object}, "plain data"),
    ],
)
def test_bad_options(options, problem):
    with pytest.raises(rs.Error, match=problem):
        rs.Format("CHW", **options)


def test_methods_say_what_they_lack():
    with pytest.raises(rs.ArgumentTypeError, match="has no dtype"):
        rs.Format("HW").nbytes({"H": 2, "W": 3})
    with pytest.raises(rs.ArgumentError, match="no value for W"):
        rs.Format("HW").shape({"H": 2})
    with pytest.raises(rs.ArgumentError, match="outside axis W"):
        rs.Format("HW").offset({"H": 0, "W": 3}, {"H": 2, "W": 3})
    with pytest.raises(rs.ArgumentError, match="whole number of texels"):
        rs.Format("H|W").shape({"H": 2, "W": 3})


def test_slower_pieces_follow_from_a_stride():
    fmt, sizes = rs.Format("CHW", "float16", strides={"H": 10}, align={"C": 16}), {"C": 2, "H": 3, "W": 4}
    assert (fmt.nbytes(sizes), fmt.shape(sizes)) == (64, (32,))
    assert fmt.offset({"C": 1, "H": 2, "W": 3}, sizes) == 16 + 2 * 5 + 3


def test_pad_comes_before_blocking_and_holds_the_fill(backend):
    fmt = rs.Format("W4w", pad={"W": (1, 2)}, fill=-1)
    stored = backend.convert(counting(3), "W", fmt)
    assert stored.tolist() == [[-1, 1, 2, 3], [-1, -1, -1, -1]]
    assert backend.convert(stored, fmt, "W", sizes={"W": 3}).tolist() == [1, 2, 3]


def test_fill_is_a_stored_value_that_no_rule_touches(backend):
    result = backend.convert(counting(3), "C", rs.Format("C4c", fill=7), mean=1, std=0.5)
    assert result.tolist() == [[0, 2, 4, 7]]


def test_gaps_are_zero_in_a_new_result_and_untouched_in_out(backend):
    fmt, x = rs.Format("HW4w", "uint8", strides={"H": 6}), counting(2, 3, dtype="uint8")
    assert backend.convert(x, "HW", fmt).tolist() == [1, 2, 3, 0, 0, 0, 4, 5, 6, 0, 0, 0]
    out = Placed(backend, poisoned(14, dtype="uint8"))
    rs.convert(backend.put(x), "HW", fmt, out=out.array)
    assert out.read().tolist() == [1, 2, 3, 0, POISON, POISON, 4, 5, 6, 0, *[POISON] * 4]


def test_a_source_may_end_right_after_its_last_element(backend):
    fmt, short = rs.Format("HW", "uint8", strides={"H": 5}), counting(8, dtype="uint8")
    assert backend.convert(short, fmt, "HW", sizes={"H": 2, "W": 3}).tolist() == [[1, 2, 3], [6, 7, 8]]


@pytest.mark.parametrize(("given", "wanted"), [(3, 4), (4, 3), (4, 16), (16, 4), (6, 4), (5, 7)])
def test_any_block_converts_to_any_other(cpu, given, wanted):
    x = counting(2, 37, 2, 3)
    result = cpu.convert(packed(x, given), f"NCHW{given}c", f"NCHW{wanted}c", sizes=sizes_of(x))
    oracle.assert_same(result, packed(x, wanted))


def test_a_texture_has_the_bytes_of_its_layout_without_the_bar():
    x = counting(2, 5, 3, 7)
    np.testing.assert_array_equal(raw(rs.convert(x, "NCHW", "NH|CW4c")), raw(rs.convert(x, "NCHW", "NHCW4c")))
