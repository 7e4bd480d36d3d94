"""Other engines' layouts, by the names that those engines give them."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any, NamedTuple

from restride._base.dtypes import DType
from restride._base.errors import ArgumentTypeError, FormatError


class Preset(NamedTuple):
    name: str
    layout: str
    about: str
    dtype: str | None = None
    align: Mapping[str, int] = {}
    texel: int | None = None
    bitorder: str | None = None
    zero_point: int | None = None
    unit_axes: str = ""
    """Axes for which the engine has no layout beyond extent 1."""
    holds_codes: bool = False
    """The elements are quantised codes, so a plain cast from floats would be a mistake."""
    dtypes: tuple[str, ...] = ()
    """If the engine defines it only for some."""
    other_layouts: Mapping[int, str] = {}
    """For types of so many bits, if those have another."""

    @property
    def refuses_some_tensors(self) -> bool:
        return bool(self.unit_axes or self.holds_codes or self.dtypes)

    def layout_for(self, dtype: DType | None) -> str:
        return self.other_layouts.get(dtype.bits, self.layout) if dtype else self.layout

    def holds(self, dtype: DType) -> bool:
        return dtype.name in self.dtypes if self.dtypes else not (self.other_layouts and dtype.bits < 8)

    def check_holds(self, dtype: DType) -> None:
        if not self.holds(dtype):
            defined = " or ".join(self.dtypes) or "types of 8 bits or more"
            raise ArgumentTypeError(
                f"{self.name} is defined for {defined}, not {dtype}; give such a dtype, "
                f"or write the layout out, as in {self.layout!r}"
            )


_INT8_CODES: dict[str, Any] = {"dtype": "int8", "holds_codes": True}
_INT4_CODES: dict[str, Any] = {"dtype": "uint4", "bitorder": "big", "zero_point": 8, "holds_codes": True}
_UINT4_CODES: dict[str, Any] = {"dtype": "uint4", "holds_codes": True}
_CUDNN_CODES: dict[str, Any] = {**_INT8_CODES, "dtypes": ("int8", "uint8")}
# TensorRT's versions differ in what they allow, so each of its presets takes what any of them does.
_HALVES, _HALF_OR_INT8 = ("float16", "bfloat16"), ("float16", "int8")
_CACHED_BYTES = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "int8", "uint8")

_TABLE = (
    Preset("mnn.NC4HW4", "CNHW4c", "activations; the batch is inside the channel block"),
    Preset("mnn.C4NHW4", "CNHW4c", "the CUDA back end's name for NC4HW4"),
    Preset("mnn.NC8HW8", "CNHW8c", "what the CPU back end holds on AVX2, though it says NC4HW4"),
    Preset("mnn.NC16HW16", "NCHW16c", "OpenCL subgroup buffers; takes pad on W"),
    Preset("mnn.NHWC8", "NHWC8c", "CUDA device tensors"),
    Preset("mnn.NHWC16", "NHWC16c", "CUDA device tensors of int8"),
    Preset("mnn.image", "NH|CW4c", "activations in an OpenCL image"),
    Preset("mnn.argument", "|C4c", "biases in an image of one row"),
    Preset("mnn.conv", "IOHW4o", "filter buffer"),
    Preset("mnn.conv_padded", "I4iOHW4o", "filter buffer of float convolutions"),
    Preset("mnn.conv_image", "OHW|I4o", "filter image"),
    Preset("mnn.conv_image_padded", "OHW|I4i4o", "filter image with padded inputs"),
    Preset("mnn.depthwise", "HWIO4o", "depthwise filter buffer; O is the channel", unit_axes="I"),
    Preset("mnn.depthwise_image", "OI|HW4o", "depthwise filter image; O is the channel", unit_axes="I"),
    Preset("mnn.conv1x1_image", "OHW|I4i", "1 x 1 filter image"),
    Preset("mnn.conv_int8", "IOHW4o", "quantised filter buffer", **_INT8_CODES),
    Preset("mnn.conv_int4", "IOHW4o", "4-bit filter buffer", **_INT4_CODES),
    Preset("mnn.conv1x1_int8", "OIHW4i8o", "quantised 1 x 1 filter buffer", **_INT8_CODES),
    Preset("mnn.conv1x1_int4", "OIHW4i8o", "4-bit 1 x 1 filter buffer", **_INT4_CODES),
    Preset("mnn.conv1x1_int8_image", "O|IHW2i8o", "quantised 1 x 1 filter image", texel=16, **_INT8_CODES),
    Preset("mnn.conv1x1_int4_image", "O|IHW4i8o", "4-bit 1 x 1 filter image", texel=32, **_INT4_CODES),
    Preset("paddle.image", "NH|CW4c", "activations in an OpenCL image"),
    Preset("paddle.folder", "N|C4c", "image of a vector or a matrix"),
    Preset("paddle.nblock", "OHW|I4i4o", "filter image"),
    Preset("paddle.nwblock", "IH|OW4o", "filter image"),
    Preset("paddle.dwblock", "IH|OW4o", "depthwise filter image", unit_axes="I"),
    Preset("paddle.n2block", "OHW|I2o4i4o", "filter image, eight outputs a row"),
    Preset("paddle.nblock_group", "GOHW|I4i4o", "grouped filter image"),
    Preset("ncnn.pack1", "CHW", "3-D Mat", align={"C": 16}),
    Preset("ncnn.pack4", "CHW4c", "3-D Mat with elempack 4", align={"C": 16}),
    Preset("ncnn.pack8", "CHW8c", "3-D Mat with elempack 8", align={"C": 16}),
    Preset("ncnn.pack16", "CHW16c", "3-D Mat with elempack 16", align={"C": 16}),
    Preset("trt.LINEAR", "NCHW", "row-major planes"),
    Preset("trt.HWC", "NHWC", "channels last"),
    Preset("trt.HWC8", "NHWC8c", "channels last, padded to 8", dtypes=_HALVES),
    Preset("trt.HWC16", "NHWC16c", "channels last, padded to 16", dtypes=(*_HALF_OR_INT8, "float8_e4m3fn")),
    Preset("trt.DHWC8", "NDHWC8c", "volumes with channels last, padded to 8", dtypes=_HALVES),
    Preset("trt.CHW2", "NCHW2c", "vectors of 2 channels", dtypes=_HALVES),
    Preset("trt.CHW4", "NCHW4c", "vectors of 4 channels", dtypes=_HALF_OR_INT8),
    Preset("trt.CHW16", "NCHW16c", "vectors of 16 channels", dtypes=("float16",)),
    Preset("trt.CHW32", "NCHW32c", "vectors of 32 channels", dtypes=("float32", *_HALF_OR_INT8)),
    Preset("trt.CDHW32", "NCDHW32c", "volumes in vectors of 32 channels", dtypes=_HALF_OR_INT8),
    Preset(
        "trt.DLA_LINEAR",
        "NCHW",
        "planes whose rows start every 64 bytes",
        align={"H": 64},
        dtypes=_HALF_OR_INT8,
    ),
    Preset("cudnn.INT8x4", "NCHW4c", "vectors of 4 channels", **_CUDNN_CODES),
    Preset("cudnn.INT8x32", "NCHW32c", "vectors of 32 channels", **_CUDNN_CODES),
    Preset("cublas.COL32", "CR32c", "a matrix in strips of 32 columns"),
    Preset("cublas.block_scales", "RC 32r@1 4r@32 4c", "the 128 x 4 swizzle of block scales"),
    Preset("tflite.PHWC4", "NCHW4c", "GPU delegate activations"),
    Preset("tflite.PHWO4I4", "OHWI4o4i", "GPU delegate filters"),
    Preset("ascend.NC1HWC0", "NCHW16c", "activations", "float16", other_layouts={8: "NCHW32c"}),
    Preset("ascend.FRACTAL_Z", "IHWO16o16i", "filters", "float16", other_layouts={8: "IHWO16o32i"}),
    Preset("ascend.FRACTAL_NZ", "KM16m16k", "matrices", "float16", other_layouts={8: "KM16m32k"}),
    Preset("marlin.int4", "KN 8n@1 4k@2 4n@16 2k@1 2n@8 2k@8", "4-bit weights", **_UINT4_CODES),
    Preset("marlin.int8", "KN 8n@1 4k@2 4n@16 2n@8 2k@1 2k@8", "8-bit weights", "uint8", holds_codes=True),
    Preset("marlin.scales", "GN 8n@1 8n@8", "the scales of G groups"),
    Preset("marlin.channel_scales", "GN 4n@2 4n@8 2n@1", "scales, if a row is one group", unit_axes="G"),
    Preset("marlin.zero_points", "GN 8n@1 2n@8 4n@16", "4-bit zero points", **_UINT4_CODES),
    Preset(
        "vllm.paged_key",
        "THD16t8d",
        "PagedAttention's keys, in pages of 16 tokens and runs of 16 bytes",
        dtypes=("float32", *_HALVES, *_CACHED_BYTES),
        other_layouts={8: "THD16t16d", 32: "THD16t4d"},
    ),
    Preset("vllm.paged_value", "THD16t", "PagedAttention's values, in pages of 16 tokens"),
    Preset("vllm.flash", "T16tHD", "FlashAttention's keys or values, in pages of 16 tokens"),
    Preset("flashinfer.NHD", "T16tHD", "keys or values, in pages of 16 tokens"),
    Preset("flashinfer.HND", "TH16tD", "keys or values, in pages of 16 tokens"),
    Preset("flashinfer.NHD_kv", "TK16tHD", "keys (K=0) and values (K=1) in one array"),
    Preset("flashinfer.HND_kv", "TKH16tD", "keys (K=0) and values (K=1) in one array"),
    *(
        Preset(
            f"ggml.q4_0_{rows}x{run}",
            f"NK {16 // run}k@{run} {rows}n {run}k@1 2k@16",
            f"the codes of {rows} rows of q4_0, interleaved in runs of {run} bytes",
            "int4",
            holds_codes=True,
        )
        for rows, run in ((4, 4), (4, 8), (8, 8))
    ),
)
PRESETS = {preset.name.lower(): preset for preset in _TABLE}

# What else a bare name can mean, besides the presets that carry it.
_OTHER_MEANINGS = {
    "nc4hw4": ("NCHW4c (the batch outside the channel block, as tflite.PHWC4 and trt.CHW4)",),
    "nhwc8": ("trt.HWC8 (NHWC8c)", "NCHW8c (whole planes of 8 channels)"),
    "nc1hwc0": ("NCHW32c (Ascend's int8 tensors)", "NCHW8c (other NPUs choose their own C0)"),
}


def find_preset(name: str) -> Preset | None:
    """The preset of this name, or None for text that can only be a layout."""
    key = name.strip().lower()
    if key in PRESETS:
        return PRESETS[key]
    if "." in key:
        close = difflib.get_close_matches(key[:64], PRESETS)
        hint = " or ".join(PRESETS[match].name for match in close)
        raise FormatError(f"there is no preset {name[:64]!r}" + (f"; did you mean {hint}?" if hint else ""))
    if key[-1:].isdigit():
        _refuse_bare_name(name, key)
    return None


def _refuse_bare_name(name: str, key: str) -> None:
    meanings = [
        f"{preset.name} ({preset.layout})" for full, preset in PRESETS.items() if full.endswith(f".{key}")
    ]
    if meanings:
        choices = ", ".join((*meanings, *_OTHER_MEANINGS.get(key, ())))
        raise FormatError(f"the bytes of {name!r} depend on the engine; say which you mean: {choices}")
