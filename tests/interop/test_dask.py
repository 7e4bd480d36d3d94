"""Dask arrays."""

import os
import random

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.backends import need
from tests.support.cases import random_case, random_quantised_case
from tests.support.processes import in_new_process
from tests.support.seeds import for_seeds
from tests.support.tensors import as_texture, counting, packed, raw, sizes_of

X = counting(4, 22, 6, 5)


@pytest.fixture
def da():
    with need("dask").config.set(scheduler="synchronous"):
        yield need("dask.array")


def computed(lazy):
    """Having checked that each chunk has the shape and the dtype that the array declares."""
    chunks = need("dask").compute(*lazy.to_delayed().ravel())
    declared = [lazy.blocks[index].shape for index in np.ndindex(lazy.numblocks)]
    assert [(chunk.shape, chunk.dtype) for chunk in chunks] == [(shape, lazy.dtype) for shape in declared]
    return lazy.compute()


def is_rechunked(lazy):
    return any("rechunk" in name for name in lazy.dask.layers)


def test_nothing_is_computed_until_asked(da):
    seen = []
    x = da.from_array(X, chunks=(1, 22, 6, 5)).map_blocks(lambda chunk: seen.append(1) or chunk, meta=X[:0])
    result = rs.convert(x, "NCHW", "NCHW4c", dtype="float16")
    assert (type(result), result.shape, result.dtype, seen) == (da.Array, packed(X).shape, "float16", [])
    oracle.assert_same(result[2].compute(), packed(X)[2].astype("float16"))
    assert len(seen) == 1


def test_chunks_that_split_no_block_are_kept(da):
    result = rs.convert(da.from_array(X, chunks=(3, (8, 4, 10), 2, 3)), "NCHW", "CNHW4c")
    assert result.chunks == ((2, 1, 3), (3, 1), (2, 2, 2), (3, 2), (4,))
    assert not is_rechunked(result)
    oracle.assert_same(computed(result), packed(X).swapaxes(0, 1))


def test_only_the_axis_whose_blocks_straddle_is_rechunked(da):
    result = rs.convert(da.from_array(X, chunks=(3, 7, 2, 3)), "NCHW", "NCHW4c")
    assert result.chunks == ((3, 1), (2, 2, 1, 1), (2, 2, 2), (3, 2), (4,))
    assert is_rechunked(result)
    oracle.assert_same(computed(result), packed(X))


def test_blocks_that_do_not_nest_are_cut_at_common_multiples(da):
    result = rs.convert(
        da.from_array(packed(X, 3), chunks=(4, 1, 6, 5, 2)), "NCHW3c", "NCHW4c", sizes={"C": 22}
    )
    assert result.chunks[1] == (3, 3)
    oracle.assert_same(computed(result), packed(X))


def test_a_texture_is_cut_along_the_slowest_axis_of_each_side(da):
    texture = rs.convert(da.from_array(X, chunks=(1, 8, 3, 3)), "NCHW", "mnn.image")
    assert texture.chunks == ((6, 6, 6, 6), (10, 10, 10), (4,))
    oracle.assert_same(computed(texture), as_texture(X))
    back = rs.convert(texture, "mnn.image", "NCHW", sizes=sizes_of(X))
    assert back.chunks == ((1, 1, 1, 1), (8, 8, 6), (6,), (5,))
    oracle.assert_same(computed(back), X)
    assert rs.convert(da.from_array(X[:1], chunks=(1, 22, 2, 5)), "NCHW", "mnn.image").chunks[0] == (2, 2, 2)


@pytest.mark.parametrize(
    "fmt",
    [
        rs.Format("ncnn.pack4", "float16"),
        rs.Format("NCHW", "int16", strides={"N": 2000, "H": 12}),
        rs.Format("CHW4c", "float32", pad={"C": (3, 6), "W": (1, 0)}, fill=-1),
        rs.Format("HWC8c", "uint8"),
        rs.Format("CHW", "uint4"),
        rs.Format("HWC", "int2", bitorder="big", pad={"C": (0, 2)}),
        rs.Format("H|CW2c", "int8", pad={"C": (2, 0)}),
    ],
    ids=str,
)
def test_formats_with_gaps_padding_or_shared_bytes(da, fmt):
    x = X[0] % 5
    sizes, expected = dict.fromkeys(fmt.axes, 1) | sizes_of(x, "CHW"), rs.convert(x, "CHW", fmt)
    there = rs.convert(da.from_array(x, chunks=(7, 3, 5)), "CHW", fmt)
    oracle.assert_same(computed(there), expected)
    for stored in (there, da.from_array(raw(expected), chunks=-(-expected.nbytes // 3))):
        back = rs.convert(stored, fmt, "CHW", sizes=sizes, dtype="float32")
        oracle.assert_same(computed(back), rs.convert(expected, fmt, "CHW", sizes=sizes, dtype="float32"))
        assert min(there.npartitions, back.npartitions) > 1 or "N" in fmt.axes


def test_means_and_scales_are_cut_with_the_tensor(da):
    x, mean, scales = X[0, :, :, 0], np.arange(22.0), counting(4, 2) / 8
    codes = rs.Format(
        "WC", "int8", quant=rs.Quant(scales, counting(4, 2, dtype="int8"), block={"C": 6, "W": 4})
    )
    expected = rs.convert(x, "CW", codes, mean=mean, std=[50])
    result = rs.convert(da.from_array(x, chunks=(5, 3)), "CW", codes, mean=mean, std=[50])
    mean[:], scales[:] = 0, 1
    assert result.chunks == ((4, 2), (6, 6, 6, 4))
    oracle.assert_same(computed(result), expected)


@pytest.mark.parametrize("make_case", [random_case, random_quantised_case])
@pytest.mark.slow
def test_random_conversions_in_random_chunks(da, make_case):
    def check(seed):
        case, draw = make_case(seed, most_elements=3000), random.Random(seed)
        chunks = [
            draw.randint(-(-extent // 3), extent) if draw.random() < 0.6 else extent
            for extent in case.x.shape
        ]
        lazy = rs.convert(da.from_array(case.x, chunks=chunks), case.src, case.dst, **case.options)
        oracle.assert_same(lazy.compute(), rs.convert(case.x, case.src, case.dst, **case.options))

    for_seeds(8, make_case.__name__, check)


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 4, 3)])
def test_permute(da, shape):
    x, axes = counting(*shape), range(len(shape))[::-1]
    lazy = da.from_array(x, chunks=2)
    result = rs.permute(lazy, axes)
    assert (result.shape, result.compute().tolist()) == (x.T.shape, x.T.tolist())
    assert result.chunks == lazy.T.chunks or not x.size


def test_equal_conversions_share_a_name_and_others_do_not(da):
    x = da.from_array(X, chunks=2)

    def name(scale, mean):
        codes = rs.Format("NHWC", "int8", quant=rs.Quant(np.full(4, scale), block={"N": 1}))
        return rs.convert(x, "NCHW", codes, mean=mean).name

    assert name(1, 0) == name(1, 0)
    assert len({name(1, 0), name(2, 0), name(1, 1)}) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": np.empty_like(X)}, "no out"),
        ({"device": "cuda"}, "where its chunks are"),
        ({"stream": 0}, "where its chunks are"),
        ({"mean": [1, 2]}, "C is 22"),
        ({"std": [1] * 21 + [0]}, "must not be 0"),
        ({"rounding": "up"}, "toward_zero"),
        ({"src": "NCH"}, "shape"),
        ({"dst": rs.Format("NCHW", "int8", quant=rs.Quant([1, 1, 1, 0], block={"N": 1}))}, r"scale\[3\]"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_input_is_refused_at_once(da, options, message):
    with pytest.raises(rs.Error, match=message):
        rs.convert(da.from_array(X, chunks=2), **{"src": "NCHW", "dst": "NCHW"} | options)


def test_what_dask_has_yet_to_compute_is_refused(da):
    x = da.arange(6, chunks=2)
    with pytest.raises(rs.ArgumentError, match="compute_chunk_sizes"):
        rs.convert(x[x > 2], "C", "C4c")
    with pytest.raises(rs.ArgumentTypeError, match="compute it first"):
        rs.convert(x, "C", "C4c", mean=x)
    with pytest.raises(rs.ArgumentTypeError, match="Dask"):
        rs.plan(x, "C", "C4c")


@pytest.mark.slow
def test_on_a_cluster_of_several_processes():
    distributed, da = need("distributed"), need("dask.array")
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "scheduler_port": 0}
    no_web_pages = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    x, mean = counting(8, 22, 40, 50), counting(22)
    with (
        distributed.LocalCluster(**settings, **no_web_pages) as cluster,
        distributed.Client(cluster) as client,
    ):
        lazy = rs.convert(
            da.from_array(x, chunks=(1, 7, 40, 25)), "NCHW", "NCHW8c", dtype="float16", mean=mean
        )
        result = client.persist(lazy)
        distributed.wait(result)
        holders = {worker for workers in client.who_has(result).values() for worker in workers}
        assert len(set(client.run(os.getpid, workers=list(holders)).values()) - {os.getpid()}) == 2
        oracle.assert_same(result.compute(), packed(x - mean[:, None, None], 8).astype("float16"))

        plan = rs.plan(X, "NCHW", "NCHW4c")
        oracle.assert_same(client.submit(plan, X).result(), packed(X))


def convert_with_query_planning():
    import dask.array

    x = counting(2, 7, 3, 4)
    lazy = dask.array.from_array(x, chunks=(1, 3, 3, 2)) + 1
    result = rs.convert(lazy, "NCHW", "NCHW4c", mean=1)
    assert result.numblocks == (2, 2, 1, 2, 1)
    np.testing.assert_array_equal((result * 2).compute(), packed(x) * 2)
    np.testing.assert_array_equal(rs.convert(result, "NCHW4c", "NCHW", sizes={"C": 7}).compute(), x)
    np.testing.assert_array_equal(rs.permute(lazy, (3, 2, 1, 0))[1:].compute(), x.T[1:] + 1)
    print(hasattr(result, "expr"))


def test_query_planning():
    need("dask.array")
    assert in_new_process(convert_with_query_planning, env={"DASK_ARRAY__QUERY_PLANNING": "True"}) == "True"
