"""`rearrange`, with einops as the oracle."""

import itertools
import math
import random

import numpy as np
import pytest

import restride as rs
from tests.codegen.test_other_targets import ELF_CUDA, _nvrtc, machine  # noqa: F401
from tests.support import oracle
from tests.support.backends import Placed, need, open_backend
from tests.support.cases import restrided
from tests.support.internals import cubin, launches, lowerings, no_programs, work_of
from tests.support.seeds import for_seeds
from tests.support.tensors import counting, poisoned

PATCHIFY = "b c (h p) (w q) -> b (h w) (p q c)"


@pytest.fixture
def einops():
    return need("einops")


def random_groups(draw, axes):
    groups = []
    for axis in axes:
        if not groups or draw.random() < 0.6:
            groups.append([])
        groups[-1].append(axis)
    while draw.random() < 0.25:
        groups.insert(draw.randint(0, len(groups)), [])
    return groups


def spelled(draw, groups):
    def spell(group):
        if len(group) == 1 and draw.random() < 0.9:
            return group[0]
        return f"({' '.join(group + ['1'] * (draw.random() < 0.1))})" if group or draw.random() < 0.5 else "1"

    return " ".join(map(spell, groups))


def random_call(draw):
    """A shape, a pattern and the lengths that it needs, and perhaps more of them."""
    names = draw.sample(["b", "c", "x", "half", "h2", "head_dim", "λ"], draw.randint(0, 6))
    lengths = {name: draw.choice([1, 2, 2, 3, 4, 5, 8, 17]) for name in names}
    left = random_groups(draw, names)
    shape = [math.prod(lengths[axis] for axis in group) for group in left]
    inferred = [draw.choice(group) for group in left if group and draw.random() < 0.8]
    text = [spelled(draw, [group]) for group in left]
    if draw.random() < 0.4:
        at = draw.randint(0, len(left))
        text.insert(at, "...")
        shape[at:at] = [draw.randint(1, 4) for _ in range(draw.randint(0, 2))]
        names.append("...")
    right = spelled(draw, random_groups(draw, draw.sample(names, len(names))))
    given = {axis: length for axis, length in lengths.items() if axis not in inferred}
    return shape, f"{' '.join(text)} -> {right}", given


@pytest.mark.slow("opencl")
def test_random_patterns_equal_einops(einops, backend):
    def check(seed):
        draw = random.Random(seed)
        shape, pattern, lengths = random_call(draw)
        given, wanted = draw.choice(
            [("uint8",) * 2, ("float32", "float16"), ("int16", "float32"), ("complex128",) * 2]
        )
        x = restrided(draw, np.random.default_rng(seed).integers(0, 256, shape).astype(given))
        expected = einops.rearrange(x, pattern, **lengths).astype(wanted)
        is_list = x.ndim and len(x) < 20 and draw.random() < 0.3
        there = (
            [backend.put(restrided(draw, x[at, ...])) for at in range(len(x))] if is_list else backend.put(x)
        )
        if draw.random() < 0.5:
            result = backend.get(rs.rearrange(there, pattern, dtype=wanted, **lengths))
        else:
            out = Placed(backend, restrided(draw, np.zeros_like(expected)))
            assert rs.rearrange(there, pattern, out=out.array, **lengths) is out.array
            result = out.read()
        oracle.assert_same(result, expected)

    for_seeds(4 if backend.compiles_slowly else 50, f"rearrange on {backend.name}", check)


def test_it_refuses_the_mangled_patterns_that_einops_does(einops):
    draw, refusals = random.Random(0), 0
    for _ in range(400):
        shape, pattern, lengths = random_call(draw)
        at = draw.randrange(len(pattern))
        mangled = (
            pattern[:at]
            + draw.choice(["", "", *"()._12b,", "...", "->", " b "])
            + pattern[at + draw.randint(0, 1) :]
        )
        x = np.zeros(shape, "uint8")
        try:
            einops.rearrange(x, mangled, **lengths)
        except (einops.EinopsError, ValueError):
            refusals += 1
            with pytest.raises(rs.Error):
                rs.rearrange(x, mangled, **lengths)
    assert refusals > 200


def test_new_sizes_are_one_launch_and_soon_need_no_new_program(einops):
    with no_programs(), lowerings() as made, launches() as launched:
        for b, h, w in itertools.product((2, 3), (5, 6, 7), (5, 7, 9)):
            x = counting(b, 3, h * 4, w * 8)[..., ::2]
            oracle.assert_same(rs.rearrange(x, PATCHIFY, p=4, q=4), einops.rearrange(x, PATCHIFY, p=4, q=4))
    assert len(launched) == 18
    assert len(made) <= 5


@pytest.mark.slow("opencl")
@pytest.mark.parametrize("kind", ["numpy", "cpu", "cuda"])
def test_each_new_size_may_be_repeated(kind):
    torch = None if kind == "numpy" else need("torch")
    if kind == "cuda":
        open_backend("cuda")
    with no_programs():
        for rows in (3, 4, 9, 6, 700, 5000):
            x = counting(rows, 6)
            given = torch.from_numpy(x).to(kind) if torch else x
            for _ in range(4):
                result = rs.rearrange(given, "a b -> b a")
                oracle.assert_same(result.cpu().numpy() if torch else result, x.T)


def test_lengths_and_lists_may_change_from_call_to_call(einops, backend):
    for p, q, h in [(2, 2, 3), (4, 2, 3), (3, 5, 2), (1, 7, 1), (6, 1, 9)][
        : 3 if backend.compiles_slowly else None
    ]:
        x = counting(3, 2, h * p, 4 * q)
        for pattern in (PATCHIFY, "b c (h p) (w q) -> h w p q c b"):
            expected = einops.rearrange(x, pattern, p=p, q=q)
            for there in (backend.put(x), list(map(backend.put, x))):
                oracle.assert_same(backend.get(rs.rearrange(there, pattern, p=p, q=q)), expected)


LISTS = [
    (5, "b h w -> b h w", {}),
    (12, "(r c) h w -> (r h) (c w)", {"r": 3}),
    (3, "c h w -> h w c", {}),
]


@pytest.mark.parametrize(("length", "pattern", "lengths"), LISTS)
@pytest.mark.slow("opencl")
def test_a_list_of_small_arrays_is_one_launch(einops, backend, length, pattern, lengths):
    x = counting(length, 3, 40, dtype="int16")
    there = [Placed(backend, each, lead=2 * (at % 3)).array for at, each in enumerate(x)]
    with launches() as launched:
        result = rs.rearrange(there, pattern, dtype="float32", **lengths)
    assert len(launched) == 1
    oracle.assert_same(backend.get(result), einops.rearrange(x, pattern, **lengths).astype("float32"))


@pytest.mark.parametrize(
    ("shape", "pattern", "lengths", "count"),
    [
        ((300, 20), "(a b) c -> b a c", {"a": 6}, 3),
        ((300, 20), "(a b) c -> b a c", {"a": 2}, 4),
        ((129, 1), "a b -> b a", {}, 2),
        ((20, 30, 40), "b h w -> b w h", {}, 2),
        ((3, 100, 90), "b h w -> b w h", {}, 3),
        ((3, 100, 90), "c h w -> h w c", {}, 4),
    ],
)
def test_lists_that_are_too_long_or_too_large_for_one_launch(einops, shape, pattern, lengths, count):
    x = counting(*shape)
    with launches() as launched:
        result = rs.rearrange([each.copy() for each in x], pattern, **lengths)
    assert len(launched) == count
    oracle.assert_same(result, einops.rearrange(x, pattern, **lengths))


@pytest.mark.usefixtures("_nvrtc")
def test_nvrtc_compiles_a_list():
    with no_programs():
        work = work_of(lambda: rs.rearrange(list(counting(100, 4, 32)), "b h w -> h b w", dtype="float16"))
    assert machine(cubin(work, 90)) == ELF_CUDA


def test_a_repeated_call_still_looks_at_its_arguments(einops):
    square = counting(4, 4)
    for _ in range(4):
        for x in (square, square.T, square[::-1], square.astype("int32"), square.astype(">f4")):
            for p, dtype in itertools.product((1, 2), (None, "float64")):
                result = rs.rearrange(x, "(h p) w -> w p h", p=p, dtype=dtype)
                np.testing.assert_array_equal(result, einops.rearrange(x, "(h p) w -> w p h", p=p))
                assert result.dtype == (dtype or x.dtype.name)
        out = poisoned(4, 4)
        oracle.assert_same(rs.rearrange(square, "h w -> w h", out=out), square.T)
    with pytest.raises(rs.ArgumentError, match="overlaps"):
        rs.rearrange(square, "h w -> w h", out=square)


def test_the_result_is_new_and_contiguous_even_where_einops_gives_a_view():
    x = counting(2, 3)
    for pattern in ("h w -> h w", "h w -> w h", "h w -> (h w)"):
        result = rs.rearrange(x, pattern)
        assert result.flags.c_contiguous
        assert not np.shares_memory(result, x)


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "int4", "datetime64[s]"])
def test_any_dtype_moves(dtype):
    x = (counting(2, 6, dtype="int64") % 7).astype(oracle.numpy_dtype(dtype))
    for given in (x, list(x)):
        result = rs.rearrange(given, "h (w p) -> p h w", p=2)
        assert (result.dtype, result.tolist()) == (x.dtype, x.reshape(2, 3, 2).transpose(2, 0, 1).tolist())


def test_empty_arrays_and_long_lists():
    assert rs.rearrange(np.zeros((0, 6)), "b (h p) -> p (b h)", p=2).shape == (2, 0)
    assert rs.rearrange([np.zeros(0)] * 3, "b h -> h b").shape == (0, 3)
    x = counting(300, 20)
    oracle.assert_same(rs.rearrange(tuple(x), "(a b) c -> b a c", a=3), x.reshape(3, 100, 20).swapaxes(0, 1))


def test_out_may_be_on_another_device_unless_x_is_a_list(gpu):
    x, out = counting(2, 6), Placed(gpu, poisoned(6, 2))
    rs.rearrange(x, "h (w p) -> (p w) h", p=2, out=out.array)
    oracle.assert_same(out.read(), x.reshape(2, 3, 2).T.reshape(6, 2))
    with pytest.raises(rs.DeviceError, match=r"out is on .* x\[0\] on cpu"):
        rs.rearrange(list(x), "h w -> w h", out=out.array)
    with pytest.raises(rs.DeviceError, match=r"x\[1\] is on cpu"):
        rs.rearrange([gpu.put(x), x], "... -> ...")


X = np.zeros((2, 10), "float32")
REFUSALS = [
    (X, "b (h p) -> b h p", {"p": 4}, r"dimension 1, \(h p\), has length 10.* no multiple of p=4, so h "),
    (X, "b (h p) -> b h p", {"p": 4, "h": 2}, r"length 10, and that is not h=2 \* p=4"),
    (X, "b (h p) -> b h p", {}, "h and p are unknown"),
    (X, "b (h p) -> b h p", {"p": 0}, "with p=0"),
    (X, "b (h p) -> b h p", {"p": -1}, "length of p is -1"),
    (X, "b (h p) -> b h p", {"p": 2.5}, "length of p must be a whole number"),
    (X, "b (h p) -> b h p", {"p": [2]}, "length of p must be a whole number"),
    (X, "b h -> h b", {"b": 3}, "dimension 0, b, has length 2, and that is not b=3"),
    (X, "b h -> h b", {"w": 5}, "has no axis w, but w=5"),
    (X, "1 h -> h", {}, "has length 2, and that is not 1"),
    (X, "b h w -> w h b", {}, "for 3 dimensions, but x has 2"),
    (X, "b h w ... -> w h b ...", {}, "at least 3 dimensions"),
    (X, "b h -> h", {}, "b is only on the left"),
    (X, "b h -> b h c", {}, "c is only on the right"),
    (X, "b b -> b b", {}, "character 3: b appears twice"),
    (X, "b (h 2) -> b h 2", {}, "name this axis"),
    (X, "b ((h)) -> b h", {}, "cannot nest"),
    (X, "b h -> (b h", {}, "character 8: this bracket is never closed"),
    (X, "b h", {}, "expected ->"),
    (X, "(...) -> ...", {}, "cannot stand in brackets"),
    (X, "b h -> b h" + " 1" * 70, {}, "more than 64 axes"),
    (X, "b h -> b h" + " " * 3000, {}, "the limit is 2048"),
    (X, ["b", "h"], {}, "must be a string"),
    (X, "b h -> h b", {"out": np.zeros(20)}, r"out has shape \(20,\), but .* gives shape \(10, 2\)"),
    (X, "b h -> h b", {"out": np.zeros((10, 2)), "dtype": "float16"}, "out has dtype float64"),
    (X, "b h -> h b", {"out": np.broadcast_to(0.0, (10, 2))}, "read-only"),
    (X, "b h -> h b", {"dtype": "int4"}, "use convert"),
    (X, "b h -> h b", {"dtype": "bool"}, "cannot cast"),
    ([], "b -> b", {}, "empty list"),
    ([1, 2], "b -> b", {}, "expected an array"),
    ([X, X.T], "... -> ...", {}, r"x\[1\] has shape \(10, 2\), but x\[0\] has \(2, 10\)"),
    ([X, X.astype("int32")], "... -> ...", {}, r"x\[1\] has dtype int32"),
    ([X[0].copy(), X[1]], "b h -> b h", {"out": X}, "overlaps"),
]


@pytest.mark.parametrize(("x", "pattern", "options", "problem"), REFUSALS, ids=[each[3] for each in REFUSALS])
def test_refusals_name_the_axis_and_the_lengths(x, pattern, options, problem):
    with launches() as launched, pytest.raises(rs.Error, match=problem):
        rs.rearrange(x, pattern, **options)
    assert not launched


def test_a_length_that_is_no_integer_is_refused_after_its_equal_has_been_repeated():
    x = np.arange(12.0)
    for _ in range(3):
        np.testing.assert_array_equal(rs.rearrange(x, "(a p) -> p a", p=2), x.reshape(6, 2).T)
    with pytest.raises(rs.Error, match=r"2\.0"):
        rs.rearrange(x, "(a p) -> p a", p=2.0)
