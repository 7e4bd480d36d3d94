"""The presets of Marlin and of llama.cpp's interleaved q4_0, against the bytes that vLLM and ggml made."""

import numpy as np
import pytest

import restride as rs
from tests.support.tensors import raw, sizes_of
from tests.weights.formats import ARRAYS, input_of, tensors_of

pytestmark = pytest.mark.usefixtures("_affordable_kernels")


@pytest.mark.parametrize(
    ("preset", "axes", "plain", "stored"),
    [
        ("marlin.int4", "NK", "marlin4/codes", "marlin4/qweight"),
        ("marlin.int8", "NK", "marlin8/codes", "marlin8/qweight"),
        ("marlin.scales", "GN", "marlin4/plain_scales", "marlin4/scales"),
        ("marlin.channel_scales", "GN", "marlin8/plain_scales", "marlin8/scales"),
        ("marlin.zero_points", "GN", "marlin4/plain_zeros", "marlin4/qzeros"),
    ],
)
def test_marlin(cpu, preset, axes, plain, stored):
    plain, stored = ARRAYS[plain], raw(ARRAYS[stored])
    np.testing.assert_array_equal(raw(rs.convert(plain, axes, preset)), stored)
    fmt = rs.Format(preset, rs.Format(preset).dtype or plain.dtype)
    back = rs.convert(stored, fmt, axes, sizes=sizes_of(plain, axes), dtype=plain.dtype)
    np.testing.assert_array_equal(back, plain)


@pytest.mark.parametrize(("name", "rows"), [("q4_0_4x4", 4), ("q4_0_4x8", 4), ("q4_0_8x8", 8)])
def test_interleaved_q4_0(name, rows):
    sizes = sizes_of(input_of("q4_0"), "NK")
    records = tensors_of("q4_0")["blocks"].reshape(sizes["N"], -1, 18)
    nibbles = rs.Format("NK 16k@1 2k@16", "uint4", quant=rs.Quant(1, 8))
    fmt = rs.Format(f"ggml.{name}", quant=rs.Quant(1))
    scales = rs.convert(records[..., :2].view(np.float16)[..., 0], "NG", f"NG{rows}n")
    codes = rs.convert(records[..., 2:].copy(), nibbles, fmt, sizes=sizes)
    blocks = np.concatenate([scales.view(np.uint8), codes.reshape(*scales.shape[:2], -1)], -1)
    np.testing.assert_array_equal(raw(blocks), raw(tensors_of(name)["blocks"]))
    np.testing.assert_array_equal(raw(rs.convert(codes, fmt, nibbles, sizes=sizes)), raw(records[..., 2:]))
