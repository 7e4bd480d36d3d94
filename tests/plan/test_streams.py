"""Calls whose extents, strides, alignments and scales change, through one warm process, against the oracle.

A guard that is missing lets a program serve a call that it was not made for, which shows as wrong bytes.
"""

import contextlib
import random
import tracemalloc

import numpy as np
import pytest

import restride as rs
from tests.support import internals, oracle
from tests.support.cases import random_case, random_quantised_case, schedules
from tests.support.seeds import for_seeds
from tests.support.tensors import counting, packed

CASES = {"plain": random_case, "quantised": random_quantised_case}


def check_stream(make_case, seed, source, target, calls):
    """Each variant comes twice, so that later programs are also tried on earlier calls."""
    for variant in [*range(1, calls + 1), *range(1, calls + 1, 3)]:
        case = make_case(seed, variant=variant)
        try:
            case.check(source, target, is_planned=False)
        except AssertionError as error:
            raise AssertionError(f"variant {variant}: {case}") from error


def sized(tiles):
    return internals.tiles_for_small_tensors() if tiles else contextlib.nullcontext()


@pytest.mark.parametrize("tiles", [False, True], ids=["small", "tiled"])
@pytest.mark.parametrize("kind", CASES)
@pytest.mark.slow
def test_a_stream_of_random_calls(backend, kind, tiles):
    count, calls = (2, 5) if backend.compiles_slowly else (20, 12)

    def check(seed):
        with schedules("small tiles" if backend.name != "cpu" and tiles else "default", seed), sized(tiles):
            check_stream(CASES[kind], seed, backend, backend, calls)

    for_seeds(count, f"{kind} stream on {backend.name}, {tiles}", check)


@pytest.mark.parametrize("kind", CASES)
@pytest.mark.slow("opencl")
def test_a_stream_across_the_bus(gpu, cpu, kind):
    with internals.across_a_bus(gpu) as device, internals.no_programs():

        def check(seed):
            check_stream(CASES[kind], seed, *((cpu, device) if seed % 2 else (device, cpu)), calls=6)

        for_seeds(2 if gpu.compiles_slowly else 12, f"{kind} stream across to {gpu.name}", check)


def picture_sizes(count, seed=0):
    draw = random.Random(seed)
    return [(draw.randint(100, 200), draw.randint(100, 200)) for _ in range(count)]


STREAMS = {
    "pictures": ("HWC", "CHW", 3, "uint8", {"mean": [1, 2, 3], "std": [4, 5, 6]}),
    "activations": ("CHW", "HWC", 40, "float32", {}),
    "blocks": ("CHW", "CHW8c", 13, "float32", {"dtype": "float16"}),
}


@pytest.mark.parametrize("name", STREAMS)
def test_new_sizes_need_no_new_schedule(backend, name):
    src, dst, channels, dtype, options = STREAMS[name]

    def check(height, width):
        planes = counting(channels, height, width, dtype=dtype) % 251
        x = backend.put(np.ascontiguousarray(planes.transpose(["CHW".index(axis) for axis in src])))
        rules = {rule: np.reshape(options[rule], (-1, 1, 1)) for rule in ("mean", "std") if rule in options}
        expected = oracle.convert_values(planes, options.get("dtype", "float32"), **rules)
        expected = {
            "CHW": expected,
            "HWC": expected.transpose(1, 2, 0),
            "CHW8c": packed(expected[None], 8)[0],
        }
        oracle.assert_same(backend.get(rs.convert(x, src, dst, **options)), expected[dst])

    with internals.no_programs():
        for size in picture_sizes(2):
            check(*size)
        with internals.lowerings() as made:
            for size in picture_sizes(6, seed=1):
                check(*size)
    assert not made


def test_new_scales_and_means_need_no_new_schedule(backend):
    x, rng = counting(24, 64), np.random.default_rng(0)
    placed = backend.put(x)

    def check(on_device):
        scales, mean = rng.uniform(1, 99, (24, 2)).astype("float32"), rng.uniform(0, 9, 24).tolist()
        quant = rs.Quant(
            backend.put(scales) if on_device else scales, int(rng.integers(9)), {"C": 1, "K": 32}
        )
        result = rs.convert(placed, "CK", rs.Format("CK", "int8", quant=quant), mean=mean)
        steps = {"quantise": [scales.repeat(32, axis=1), quant.zero_point]}
        oracle.assert_same(backend.get(result), oracle.convert_values(x, "int8", mean=np.c_[mean], **steps))

    for on_device in (False, True):
        check(on_device)
        with internals.lowerings() as made:
            for _ in range(4):
                check(on_device)
        assert not made


def test_a_shape_that_keeps_returning_gets_a_schedule_of_its_own():
    others, x = [counting(8, 8), counting(9, 9)], counting(700, 900)
    with internals.no_programs():
        for each in (*others, x):
            rs.convert(each, "HW", "WH")
        with internals.lowerings() as made:
            results = [rs.convert(x, "HW", "WH")[::99, ::99].copy() for _ in range(300)]
    assert ["registers" in schedule.summary for schedule in made] == [False]
    assert all(np.array_equal(result, x.T[::99, ::99]) for result in results)


def test_a_fault_in_a_stream_is_reported_with_its_own_numbers():
    for width in (5, 6, 7):
        rs.convert(counting(3, width), "HW", "WH", out=np.empty((width, 3), "float32"))
    with pytest.raises(rs.ArgumentError, match=r"out has shape \(9, 3\), but WH at W=8, H=3"):
        rs.convert(counting(3, 8), "HW", "WH", out=np.empty((9, 3), "float32"))


@pytest.mark.slow
def test_a_hundred_thousand_shapes_take_no_more_memory_and_no_more_kernels():
    memory = counting(20 * 50 * 100, dtype="uint8")
    shapes = [(c, h, w) for c in range(1, 21) for h in range(1, 51) for w in range(1, 101)]
    random.Random(0).shuffle(shapes)

    def convert_all(some):
        for c, h, w in some:
            x = memory[: c * h * w].reshape(c, h, w)
            assert rs.convert(x, "CHW", "HWC")[-1, -1, 0] == x[0, -1, -1]

    with internals.no_programs(), internals.lowerings() as made:
        convert_all(shapes[:10_000])
        early = len(made)
        convert_all(shapes[10_000:90_000])
        tracemalloc.start()
        try:
            convert_all(shapes[90_000:93_000])
            before = tracemalloc.get_traced_memory()[0]
            convert_all(shapes[93_000:])
            growth = tracemalloc.get_traced_memory()[0] - before
        finally:
            tracemalloc.stop()
    assert len(made) == early < 40
    assert growth < 100_000


def test_scales_may_move_between_the_host_and_a_device(gpu):
    x, blocks = counting(4, 8), {"N": 1, "K": 4}
    for turn, is_on_device in enumerate([True, True, False, True, False, False, True]):
        scales = np.full((4, 2), 2.0**-turn, np.float32)
        quant = rs.Quant(gpu.put(scales) if is_on_device else scales, turn % 2, blocks)
        codes = gpu.get(rs.convert(gpu.put(x), "NK", rs.Format("NK", "int16", quant=quant)))
        assert np.array_equal(codes, x * 2**turn + turn % 2)


@pytest.mark.parametrize(
    ("layout", "dtype", "shapes"),
    [
        ("A8bB", "uint4", [(70, 1), (33, 3), (33, 20)]),
        ("8aBA", "int2", [(33, 4), (4, 1), (33, 2)]),
        ("4a2bAB", "int4", [(2, 8), (4, 8), (1, 2)]),
    ],
)
@pytest.mark.slow("opencl")
def test_elements_share_bytes_where_an_open_count_of_blocks_is_1(backend, layout, dtype, shapes):
    fmt, rng = rs.Format(layout, dtype), np.random.default_rng(0)
    with internals.no_programs():
        for shape in shapes:
            x = rng.integers(0, 2, shape).astype("float32")
            codes = rs.plan(x, "AB", layout, dtype="int8")(x).astype(oracle.numpy_dtype(dtype))
            stored = backend.get(rs.convert(backend.put(x), "AB", fmt))
            oracle.assert_same(stored.ravel(), oracle.pack_bits(codes.ravel(), "little"))
