"""A tensor that is converted box by box comes out as if it had been converted whole."""

from pathlib import Path

import numpy as np
import pytest

import restride as rs
from restride._cli.files import region, transfer
from restride._cli.files.boxes import cut_into_boxes
from tests.cli.samples import assert_equal, counting, nchw4c

SIZES = {"N": 3, "C": 11, "H": 5, "W": 7}
FORMATS = [
    "NCHW",
    "WHCN",
    "CNHW4c",
    "NHWC3c",
    "C4cNHW2n",
    "NH|CW4c",
    "NC 2c@1 4c@2 HW",
    "NCHW4c; pad=W:1:2,C:9:6; fill=7",
    "NCHW; align=H:16,C:64",
    "NHWC; strides=H:200; pad=N:2:0",
]


def assembled(elements, src, dst, max_bytes):
    """Boxes moved by NumPy, at the offsets that their formats give. Each element has a byte to itself."""
    src_per_byte, dst_per_byte = (2 if fmt.dtype == "uint4" else 1 for fmt in (src, dst))
    source = elements.reshape(-1, src_per_byte)
    result = np.zeros((dst.nbytes(SIZES), dst_per_byte), "uint8")
    writes = np.zeros(len(result), int)
    for box in cut_into_boxes(src, dst, SIZES, max_bytes):
        gathered = np.zeros((box.reads.buffer_bytes, src_per_byte), "uint8")
        scattered = np.zeros((box.writes.buffer_bytes, dst_per_byte), "uint8")
        for in_buffer, offset in box.reads.offsets:
            gathered[in_buffer:][: box.reads.length] = source[offset:][: box.reads.length]
        scattered.flat[offsets(box.dst, box.sizes)] = gathered.flat[offsets(box.src, box.sizes)]
        for in_buffer, offset in box.writes.offsets:
            result[offset:][: box.writes.length] = scattered[in_buffer:][: box.writes.length]
            writes[offset:][: box.writes.length] += 1
    assert writes.max() == 1
    return result.ravel()


def offsets(fmt, sizes):
    """Of every element, as the sum of what each axis adds."""
    if 0 in sizes.values():
        return np.zeros(0, int)
    zero = dict.fromkeys(sizes, 0)
    first = fmt.offset(zero, sizes)
    added = [[fmt.offset(zero | {axis: i}, sizes) - first for i in range(sizes[axis])] for axis in SIZES]
    return (first + sum(np.ix_(*added))).ravel()


@pytest.mark.parametrize(("src_bits", "dst_bits"), [(8, 8), (4, 8), (8, 4), (4, 4)])
@pytest.mark.parametrize("src", FORMATS)
def test_boxes_cover_the_result_once(src, src_bits, dst_bits):
    rng = np.random.default_rng([FORMATS.index(src), src_bits, dst_bits])
    src = rs.Format(src, f"uint{src_bits}")
    elements = rng.integers(1, 256, src.nbytes(SIZES) * 8 // src_bits, "uint8")
    for text in rng.choice(FORMATS, 2, replace=False):
        dst = rs.Format(text, f"uint{dst_bits}")
        expected = np.zeros(dst.nbytes(SIZES) * 8 // dst_bits, "uint8")
        expected[offsets(dst, SIZES)] = elements[offsets(src, SIZES)]
        assert_equal(assembled(elements, src, dst, rng.integers(300, 1500)), expected)


def test_a_huge_transpose_is_cut_into_squares():
    sizes = {"R": 1 << 15, "C": 1 << 15}
    boxes = list(cut_into_boxes(rs.Format("RC", "float32"), rs.Format("CR", "float32"), sizes, 128 << 20))
    assert len(boxes) == 64
    assert {(box.reads.length, box.writes.length) for box in boxes} == {(16 << 10, 16 << 10)}


def test_images_of_a_batch_are_read_and_written_in_one_run_each():
    sizes = {"N": 4096, "C": 3, "H": 224, "W": 224}
    for box in cut_into_boxes(rs.Format("NHWC", "uint8"), rs.Format("NCHW4c", "float16"), sizes, 128 << 20):
        assert (box.reads.length, box.writes.length) == (box.reads.buffer_bytes, box.writes.buffer_bytes)
        assert box.reads.length + box.writes.length <= 128 << 20


@pytest.fixture
def small_boxes(monkeypatch):
    monkeypatch.setattr(transfer, "BOX_BYTES", 1500)
    monkeypatch.setattr(transfer, "COPY_BYTES", 100)
    monkeypatch.setattr(region, "COPY_BYTES", 100)


@pytest.mark.usefixtures("small_boxes")
@pytest.mark.parametrize("dst", ["CNHW4c", "NCHW4c; pad=W:1:2,C:21:6; fill=7", "NCHW; align=C:64"])
def test_the_command_gives_the_bytes_of_one_call(restride, dst):
    x = counting(*SIZES.values())
    np.save("x.npy", np.asfortranarray(x.astype(">f4")))
    mean = list(range(11))
    restride(f"convert x.npy y.bin --from NCHW --to '{dst}' --dtype float16 --mean '{mean}'")
    assert Path("y.bin").read_bytes() == rs.convert(x, "NCHW", dst, dtype="float16", mean=mean).tobytes()


@pytest.mark.usefixtures("small_boxes")
def test_large_members_of_an_archive_go_through_scratch_files(restride):
    x = counting(*SIZES.values())
    np.savez_compressed("x.npz", x=x, other=counting(999))
    restride("convert x.npz y.npz --from NCHW --to NCHW4c")
    with np.load("y.npz") as result:
        assert_equal(result["x"], nchw4c(x))
        assert_equal(result["other"], counting(999))
