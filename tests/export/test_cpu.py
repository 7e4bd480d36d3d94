"""Exported C against the oracle, and what its header promises."""

import ctypes
import itertools
import random
import re
import subprocess
import zlib

import numpy as np
import pytest

import restride as rs
from tests.export.samples import Side, check_samples, effort, random_sample, sample_of
from tests.export.toolchains import TOOLCHAINS, Toolchain, loaded, run
from tests.support import oracle
from tests.support.oracle import Layout

slow = pytest.mark.slow
NATIVE = TOOLCHAINS["native"]
NHWC, NCHW = Layout.plain("NHWC"), Layout.plain("NCHW")
NCHW4C = Layout([("N", None, 1), ("C", None, 4), ("H", None, 1), ("W", None, 1), ("C", 4, 1)])


def random_samples(label, count):
    first = zlib.crc32(label.encode())
    return [random_sample(first + each) for each in range(count * effort())]


def pictures(*channels):
    shapes = [(1, 1, 1), (2, 3, 5), (1, 9, 19), (2, 37, 131)]
    return [{"C": c, "N": n, "H": h, "W": w} for c in channels for n, h, w in shapes]


def everyday_samples():
    """What is most often exported, with the steps that a compiler would like to fuse or to flush."""
    rules = {"mean": [123.7, 116.3, 103.5], "std": [58.4, 57.1, 57.4]}
    codes = Side(NHWC, "int8", rs.Quant(0.37, 3))
    return [
        sample_of(Side(NHWC, "uint8"), Side(NCHW4C, "float16"), pictures(3), "C", **rules),
        sample_of(Side(NCHW, "float32"), codes, pictures(3), "C"),
        sample_of(codes, Side(NHWC, "float32"), pictures(5), mean=[0.3], std=[1e38]),
    ]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[slow] * (name not in ("native", "aarch64", "armv7"))) for name in TOOLCHAINS],
)
def test_everyday_exports(name, tmp_path):
    check_samples(everyday_samples(), TOOLCHAINS[name], tmp_path)


def test_a_few_random_exports(tmp_path):
    check_samples(random_samples("a few", 3), TOOLCHAINS["plain"], tmp_path)


@slow
@pytest.mark.parametrize("name", TOOLCHAINS)
def test_random_exports(name, tmp_path):
    check_samples(
        random_samples(name, 8 if name in ("native", "aarch64", "armv7") else 3), TOOLCHAINS[name], tmp_path
    )


@slow
def test_each_kernel_of_open_channels_stays_within_its_buffers(tmp_path):
    sizes = pictures(1, 2, 3, 4, 8, 21)
    samples = [
        sample_of(Side(a, "uint16"), Side(b, "uint16"), sizes) for a, b in ((NHWC, NCHW4C), (NCHW4C, NCHW))
    ]
    check_samples(samples, TOOLCHAINS["sanitized"], tmp_path)


@pytest.mark.parametrize("fill", [None, 1 + 2j])
def test_the_padding_of_elements_that_move_in_halves(fill, tmp_path):
    dst = Side(Layout([("C", None, 4), ("C", 4, 1)]), "complex128", fill=fill)
    sample = sample_of(Side(Layout.plain("C"), "complex128"), dst, [{"C": 5}, {"C": 8}])
    check_samples([sample], TOOLCHAINS["plain"], tmp_path)


def packed_sample(seed):
    """With extents at which whole bytes move, and one at which they do not."""
    draw = random.Random(seed)

    def layout():
        order, size = draw.sample("CW", 2), draw.choice([None, None, 2, 4, 6, 8, 32])
        blocked = draw.choice(order) if size else None
        pieces = [(axis, None, size if axis == blocked else 1) for axis in order]
        return Layout(pieces + [(blocked, size, 1)] * bool(size))

    block = draw.choice([{}, {"C": 1}, {"C": 1, "W": 32}])
    quant = rs.Quant(np.ones([1] * len(block), "float32") if block else 0.5, 1, block)
    codes = Side(layout(), draw.choice(list(oracle.PACKED)), quant, draw.choice(["little", "big"]))
    plain = draw.choice([(codes._replace(quant=None), codes.dtype), (codes._replace(quant=None), "int8")])
    codes, other = draw.choice([plain, (codes, "float32"), (codes, "float16")])
    sizes = [{"C": c, "W": w} for c, w in [(96, 192), (192, 96), (24, 288), (72, 20), (7, 35)]]
    return sample_of(*draw.sample([codes, Side(layout(), other)], 2), sizes)


@slow
@pytest.mark.parametrize("name", ["native", "sanitized", "aarch64"])
def test_elements_that_share_bytes(name, tmp_path):
    first = zlib.crc32(name.encode())
    check_samples([packed_sample(first + each) for each in range(3 * effort())], TOOLCHAINS[name], tmp_path)
    assert any("tiles of" in source.read_text() for source in tmp_path.glob("f*.c"))


def converter(folder, src, dst, **options):
    return loaded(rs.export(folder, src, dst, name="f", **options))


@pytest.fixture(scope="module")
def packing(tmp_path_factory):
    return converter(
        tmp_path_factory.mktemp("f"), rs.Format("NHWC", "uint8"), "NCHW4c", dtype="float16", sizes={"C": 3}
    )


def test_the_sizes_of_the_buffers(packing):
    assert packing("f_src_bytes", 2, 5, 7) == 2 * 5 * 7 * 3
    assert packing("f_dst_bytes", 2, 5, 7) == 2 * 5 * 7 * 4 * 2
    assert packing("f_dst_bytes", 1 << 16, 1 << 20, 1 << 20) == 1 << 59


@pytest.mark.parametrize(
    ("extents", "code"),
    [
        ((1, -1, 4), -1),
        ((0, 4, -(1 << 63)), -1),
        ((1 << 32, 1 << 32, 1), -2),
        ((1 << 17, 1 << 20, 1 << 20), -2),
        (((1 << 63) - 1,) * 3, -2),
        ((0, 1 << 40, 1 << 40), 0),
        ((3, 4, 0), 0),
    ],
)
def test_extents_that_write_nothing(packing, extents, code):
    x, out = np.ones(999, np.uint8), np.zeros(999, np.uint8)
    assert packing("f", x, out, *extents) == packing("f_dst_bytes", *extents) == code
    assert not out.any()


def test_parts_share_the_work(packing):
    x, parts = np.ones((1, 300, 401, 3), np.uint8), 5
    outs = np.full((parts, 300 * 401 * 4), -1, np.float16)
    assert [packing("f_part", x, out, 1, 300, 401, part, parts) for part, out in enumerate(outs)] == [
        0
    ] * parts
    assert ((outs >= 0).sum(axis=0) == 1).all()
    assert (outs >= 0).mean(axis=1).max() < 2 / parts
    for part in ((-1, 2), (2, 2), (0, 0)):
        assert packing("f_part", x, outs[0], 1, 300, 401, *part) == -4


@pytest.mark.parametrize("flags", ["-march=native", pytest.param("", marks=slow)])
def test_a_streamed_result_at_any_alignment(flags, tmp_path):
    """Its tiles move with the address, and its parts must still write each element once."""
    files = rs.export(tmp_path, rs.Format("HW", "uint32"), "WH", name="f")
    call = loaded(files, f"{flags} -DSTREAM_FROM_BYTES=1")
    for (h, w), start in itertools.product([(1040, 37), (48, 300), (1033, 5)], [0, 1, 4, 16, 60]):
        x = np.arange(1, h * w + 1, dtype=np.uint32).reshape(h, w)
        writes = np.zeros(x.nbytes + 128, int)
        for part in range(3):
            memory = np.zeros(x.nbytes + 256, np.uint8)
            memory = memory[-memory.ctypes.data % 64 :][: x.nbytes + 192]
            assert call("f_part", x, memory[64 + start :], h, w, part, 3) == 0
            writes += memory[start:][: writes.size]
        np.testing.assert_array_equal(writes, np.pad(x.T.ravel().view(np.uint8), 64))


def test_an_extent_that_a_mean_forces(tmp_path):
    call = converter(tmp_path, rs.Format("WC", "uint8"), "CW", mean=[1, 2, 3])
    x, out = np.full((2, 3), 5, np.uint8), np.zeros(8, np.float32)
    assert call("f", x, out, 2, 4) == -3
    assert not out.any()
    assert call("f", x, out, 2, 3) == 0
    assert out.tolist() == [4, 4, 3, 3, 2, 2, 0, 0]


def test_gaps_are_left_alone(tmp_path):
    call = converter(tmp_path, rs.Format("HW", "uint8", strides={"H": 6}), rs.Format("WH", align={"W": 4}))
    x, out = np.arange(18, dtype=np.uint8).reshape(3, 6), np.full((5, 4), 99, np.uint8)
    assert call("f", x, out, 3, 7) == -3
    assert call("f", x, out, 3, 5) == 0
    np.testing.assert_array_equal(out, np.c_[x[:, :5].T, [99] * 5])


def test_the_callers_float_mode_neither_counts_nor_changes(tmp_path):
    call = converter(tmp_path, rs.Format("W", "float32"), "W", std=3)
    x, out = np.full(70, 1e-39, np.float32), np.zeros(70, np.float32)
    libm, downward = ctypes.CDLL("libm.so.6"), 0x400
    one, tiny = np.float32(1), np.float32(1e-10)
    libm.fesetround(downward)
    try:
        status, below_one = call("f", x, out, 70), one - tiny
    finally:
        libm.fesetround(0)
    assert (status, below_one < 1) == (0, True)
    oracle.assert_same(out, oracle.convert_values(x, "float32", std=3))


@pytest.mark.parametrize(("dtype", "is_refused"), [("float32", True), ("uint8", False)])
def test_fast_math_is_refused_where_it_matters(dtype, is_refused, tmp_path):
    NATIVE.check_installed()
    _, source = rs.export(tmp_path, rs.Format("W", "uint8"), "W", name="f", dtype=dtype)
    done = subprocess.run(
        ["gcc", "-ffast-math", "-fsyntax-only", source], capture_output=True, text=True, check=False
    )
    assert (done.returncode != 0, "-ffast-math would change" in done.stderr) == (is_refused, is_refused)


def test_it_needs_no_library_no_state_and_little_stack(tmp_path):
    header, source = rs.export(tmp_path, rs.Format("HW", "uint8"), "WH", name="f", dtype="float16")
    Toolchain("gcc -O2 -march=native -c -fstack-usage -fno-stack-protector").build([source], tmp_path / "f.o")
    symbols = [line.split()[-2:] for line in run("nm", tmp_path / "f.o").decode().splitlines()]
    assert {name for kind, name in symbols if kind not in "tr"} == {
        "f",
        "f_part",
        "f_src_bytes",
        "f_dst_bytes",
    }
    stack = sum(int(line.split("\t")[1]) for line in (tmp_path / "f.su").read_text().splitlines())
    assert stack < int(re.search(r"(\d+) KiB", header.read_text())[1]) << 10


def test_the_self_test_passes_and_can_fail(tmp_path):
    dst = rs.Format("OI", "float16")
    src = rs.Format(
        "OI", "uint4", quant=rs.Quant(np.ones((1, 1), "float16"), np.ones((1, 1), "uint8"), {"O": 1, "I": 8})
    )
    _, *sources = rs.export(tmp_path, src, dst, name="f", std=3, test=True)
    program = TOOLCHAINS["plain"].build(sources, tmp_path / "f")
    assert re.fullmatch(rb"f: (\d+) of \1 runs passed\n", run(*program))
    rs.export(tmp_path, src, dst, name="f", std=3.01)
    done = subprocess.run(
        TOOLCHAINS["plain"].build(sources, tmp_path / "f"), capture_output=True, check=False
    )
    assert (done.returncode, b"wrong bytes" in done.stdout) == (1, True)


@slow
@pytest.mark.parametrize("name", ["c++", "sanitized", "armv7"])
def test_the_self_test_with_other_compilers(name, tmp_path):
    _, *sources = rs.export(
        tmp_path, rs.Format("HW", "float32"), "WH", name="f", dtype="bfloat16", mean=1, test=True
    )
    assert re.fullmatch(
        rb"f: (\d+) of \1 runs passed\n", run(*TOOLCHAINS[name].build(sources, tmp_path / "f"))
    )
