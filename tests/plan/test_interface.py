"""What `convert`, `permute` and plans take and give."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.backends import POISON, Placed
from tests.support.processes import run_python
from tests.support.tensors import counting, packed, poisoned, raw, sizes_of


@pytest.mark.parametrize(
    ("dst", "options", "expected"),
    [
        ("CW", {}, "uint8"),
        ("CW", {"dtype": np.float16}, "float16"),
        (rs.Format("CW", "int16"), {}, "int16"),
        (rs.Format("CW", "int16"), {"dtype": "int16"}, "int16"),
        ("CW", {"out": np.empty((3, 2), "float64")}, "float64"),
        ("CW", {"mean": 0}, "float32"),
        ("CW", {"std": 1}, "float32"),
        ("CW", {"std": 1, "dtype": "uint8"}, "uint8"),
    ],
)
def test_the_results_dtype(dst, options, expected):
    x = counting(2, 3, dtype="uint8")
    oracle.assert_same(rs.convert(x, "WC", dst, **options), x.T.astype(expected))


def test_a_result_is_new_memory_even_if_nothing_changes():
    x = counting(2, 3)
    assert not np.shares_memory(rs.convert(x, "HW", "HW"), x)


def test_an_axis_that_only_one_side_names_has_extent_one():
    x = counting(4, 5, 3)
    batch = rs.convert(x, "HWC", "NCHW")
    oracle.assert_same(batch, x.transpose(2, 0, 1)[None].copy())
    oracle.assert_same(rs.convert(batch, "NCHW", "HWC"), x)


def test_adjacent_pieces_of_an_axis_may_share_a_dimension():
    x, out = counting(2, 3, 4, 5), poisoned(2, 3, 4, 8)
    assert rs.convert(x, "NHWC", "NHWC8c", out=out) is out
    oracle.assert_same(out, np.pad(x, [(0, 0)] * 3 + [(0, 3)]))
    oracle.assert_same(rs.convert(out, "NHWC8c", "NHWC", sizes={"c": 5}), x)


def test_out_shows_extents_that_x_does_not():
    x, out = counting(2, 5, 3, 7), poisoned(2, 5, 3, 7)
    oracle.assert_same(rs.convert(packed(x), "NCHW4c", "NCHW", out=out), x)


@pytest.mark.parametrize("storage", ["float32", "uint8"])
def test_a_longer_flat_buffer_serves_as_either_side(backend, storage):
    x, fmt = counting(2, 5, 3, 7), rs.Format("NCHW4c", "float32")
    out = Placed(backend, poisoned(packed(x).size + 9).view(storage))
    rs.convert(backend.put(x), "NCHW", fmt, out=out.array)
    assert raw(out.read()).tolist() == [*raw(packed(x)), *[POISON] * 36]
    oracle.assert_same(backend.get(rs.convert(out.array, fmt, "NCHW", sizes=sizes_of(x))), x)


@pytest.mark.parametrize(("dtype", "storage"), [("bfloat16", "uint16"), ("float8_e5m2", "uint8")])
def test_unsigned_integers_may_hold_short_floats(dtype, storage):
    x, fmt = np.float32([[1, 2], [-4, 0.5]]), rs.Format("WH", dtype)
    out = rs.convert(x, "HW", fmt, out=poisoned(2, 2, dtype=storage))
    oracle.assert_same(out, x.T.astype(oracle.numpy_dtype(dtype)).view(storage))
    oracle.assert_same(rs.convert(out, fmt, "HW", dtype="float32"), x)


@pytest.mark.parametrize(
    "dtype", ["bool", "complex64", "complex128", "M8[s]", "S4", "U4", "u1,u1", ">c8", ">M8[s]"]
)
def test_any_plain_dtype_moves_untouched(dtype):
    dtype = np.dtype(dtype)
    x = np.random.default_rng(0).integers(0, 2, 35 * dtype.itemsize, np.uint8).view(dtype).reshape(5, 7)
    result = rs.permute(x, (1, 0))
    assert result.dtype.newbyteorder("=") == dtype.newbyteorder("=")
    assert result.astype(dtype).tobytes() == x.T.tobytes()


@pytest.mark.parametrize(
    "mean", [[1, 2, 3], (1.0, 2, 3), np.int8([1, 2, 3]), np.float64([1, 2, 3])[:, None, None]]
)
def test_ways_to_give_a_mean(mean):
    x = counting(3, 2, 2)
    oracle.assert_same(rs.convert(x, "CHW", "CHW", mean=mean), x - np.float32([1, 2, 3])[:, None, None])


def test_a_mean_that_changes_between_calls_is_read_again():
    x, mean = counting(2, 3), np.zeros(3, "float32")
    for value in (1, 2):
        mean[:] = value
        oracle.assert_same(rs.convert(x, "WC", "WC", mean=mean), x - value)


@pytest.mark.parametrize("rank", [0, 1, 2, 5, 11, 27, 32])
def test_permute_at_any_rank(cpu, rank):
    rng = np.random.default_rng(rank)
    shape, axes = (
        rng.permutation([3, 2, 2, 5, 2, 3, *[1, 2, 1] * 9][:rank]).astype(int),
        rng.permutation(rank),
    )
    x = counting(*shape, dtype="int16")
    result = rs.permute(cpu.put(x), axes)
    assert result.flags.c_contiguous
    assert (result.shape, result.tobytes()) == (x.transpose(axes).shape, x.transpose(axes).tobytes())


@pytest.mark.parametrize("shape", [(), (2, 1, 1, 1) * 8])
def test_permute_at_the_least_and_the_greatest_rank(gpu, shape):
    x = counting(*shape)
    result = rs.permute(gpu.put(x), range(len(shape))[::-1])
    assert (result.shape, gpu.get(result).tobytes()) == (x.T.shape, x.T.tobytes())


def test_permute_counts_negative_axes_from_the_end():
    x, out = counting(2, 3, 4), poisoned(4, 2, 3)
    assert rs.permute(x, [-1, 0, -2], out=out) is out
    oracle.assert_same(out, x.transpose(2, 0, 1))


@pytest.mark.parametrize("shape", [(0, 3, 4, 5), (2, 0, 4, 5), (2, 3, 4, 0)])
def test_empty_tensors(backend, shape):
    x = counting(*shape)
    there = rs.convert(x, "NCHW", "NCHW4c", dtype="float16", device=backend.device)
    again = rs.convert(there, "NCHW4c", "NHWC", sizes={"C": shape[1]})
    back = rs.convert(again, "NHWC", "NCHW", device="cpu")
    assert (there.shape, back.shape, back.dtype) == (packed(x).shape, shape, "float16")


def test_an_empty_source_still_gets_its_padding(backend):
    fmt = rs.Format("HW", pad={"W": (1, 1)}, fill=9)
    assert backend.convert(counting(2, 0), "HW", fmt).tolist() == [[9, 9], [9, 9]]


def test_a_read_only_memory_mapped_big_endian_source(tmp_path):
    x = counting(40, 50)
    np.save(tmp_path / "x.npy", np.asfortranarray(x.astype(">f4")))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    oracle.assert_same(rs.convert(mapped, "HW", "HW", dtype="float16"), x.astype("float16"))


def test_a_broadcast_source(backend):
    x = np.broadcast_to(counting(1, 5, 1, 7), (2, 5, 3, 7))
    oracle.assert_same(backend.convert(x, "NCHW", "NCHW4c"), packed(x))


def test_views_that_interleave_do_not_overlap():
    both = counting(8, 4)
    rs.convert(both[::2], "HW", "WH", out=both[1::2])
    oracle.assert_same(both[1::2], counting(8, 4)[::2].T)


def test_planning_moves_nothing_and_the_plan_takes_other_arrays(backend):
    x, out = counting(2, 5, 3, 7), Placed(backend, poisoned(2, 2, 3, 7, 4))
    plan = rs.plan(backend.put(x), "NCHW", "NCHW4c", out=out.array)
    assert (raw(out.read()) == POISON).all()
    assert plan(backend.put(-x), out=out.array) is out.array
    oracle.assert_same(out.read(), packed(-x))
    oracle.assert_same(backend.get(plan(backend.put(x))), packed(x))


@pytest.mark.parametrize("lead", [1, 4, 16])
def test_a_plan_takes_any_alignment(backend, lead):
    x = counting(2, 8, 4, 8)
    plan = rs.plan(backend.put(x), "NCHW", "NCHW4c")
    out = Placed(backend, poisoned(2, 2, 4, 8, 4), lead=lead, at_end=False)
    plan(Placed(backend, x, lead=lead, at_end=False).array, out=out.array)
    oracle.assert_same(out.read(), packed(x))


@pytest.mark.parametrize(
    "other",
    [counting(3, 4), counting(4, 4).T, counting(4, 4, dtype="int32"), counting(4, 4).astype(">f4"), b"1234"],
)
def test_a_plan_refuses_arrays_that_it_was_not_made_for(other):
    plan, out = rs.plan(counting(4, 4), "HW", "WH"), poisoned(4, 4)
    with pytest.raises(rs.Error, match="this plan"):
        plan(other, out=out)
    with pytest.raises(rs.Error, match=r"this plan|read-only"):
        plan(counting(4, 4), out=other)
    assert (raw(out) == POISON).all()


def test_a_plan_refuses_an_array_on_another_device(gpu):
    plan = rs.plan(counting(4, 4), "HW", "WH")
    with pytest.raises(rs.Error, match="this plan"):
        plan(gpu.put(counting(4, 4)))
    with pytest.raises(rs.Error, match="this plan"):
        plan(counting(4, 4), out=gpu.put(counting(4, 4)))


def test_neither_a_plan_nor_a_call_keeps_an_array_alive():
    x, out, mean = counting(4, 6), poisoned(6, 4), np.ones(6)
    plan = rs.plan(x, "WC", "CW", out=out, mean=mean)
    plan(x, out=out)
    rs.convert(x, "WC", "CW", out=out, mean=mean)
    arrays = [weakref.ref(array) for array in (x, out, mean)]
    del x, out, mean
    gc.collect()
    assert [array() for array in arrays] == [None] * 3
    oracle.assert_same(plan(counting(4, 6)), counting(4, 6).T - 1)


@pytest.mark.parametrize("channels", [3, 9])
def test_a_host_mean_is_copied_when_planning(backend, channels):
    x, mean = counting(5, channels), counting(channels)
    plan = rs.plan(backend.put(x), "WC", "WC", mean=mean)
    mean[:] = 0
    oracle.assert_same(backend.get(plan(backend.put(x))), x - counting(channels))


def test_a_mean_and_a_std_on_a_device_are_read_at_each_call(gpu):
    x, mean, std = counting(5, 9), gpu.put(counting(9)), gpu.put(counting(9))
    plan = rs.plan(gpu.put(x), "WC", "CW", mean=mean, std=std)
    for values in (counting(9) + 2, -counting(9)):
        for operand in (mean, std):
            rs.convert(values, "C", "C", out=operand)
        expected = oracle.convert_values(x, "float32", mean=values, std=values).T
        oracle.assert_same(gpu.get(plan(gpu.put(x))), expected)


def test_a_plan_explains_itself(backend):
    plan = rs.plan(backend.put(counting(2, 5, 3, 7)), "NCHW", "NCHW4c", dtype="float16")
    rows = dict(line.split(None, 1) for line in plan.explain().splitlines() if not line.startswith(" "))
    assert "672 bytes" in rows["to"]
    assert rows["sizes"] == "N=2, C=5, H=3, W=7"
    assert "tile" in rows["schedule"]
    assert {"cpu": "define ", "cuda": "__global__", "opencl": "__kernel"}[backend.name] in plan.source


def test_optional_packages_are_imported_only_when_needed():
    heavy = {"torch", "jax", "cupy", "dask", "pyopencl", "cuda", "ml_dtypes", "llvmlite"}
    report = f"print(*sorted({heavy} & sys.modules.keys()), end=';')"
    steps = ["import sys, restride as rs", "rs.Format('NCHW', 'bfloat16').nbytes(dict.fromkeys('NCHW', 2))"]
    steps += [report, "import numpy", "rs.permute(numpy.ones((2, 2)), (1, 0))", report]
    assert run_python("\n".join(steps)) == ";llvmlite;"


def test_every_public_name_exists():
    assert [name for name in rs.__all__ if not hasattr(rs, name)] == []
    assert set(rs.__all__) <= set(dir(rs))


@pytest.mark.parametrize("name", ["int4", "uint2"])
def test_permute_keeps_a_byte_for_each_small_value(name):
    x = (np.arange(6).reshape(2, 3) % 4).astype(getattr(ml_dtypes, name))
    for result in (rs.permute(x, (1, 0)), rs.permute(x, (1, 0), out=np.empty((3, 2), x.dtype))):
        assert (result.dtype, result.tolist()) == (x.dtype, x.T.tolist())
