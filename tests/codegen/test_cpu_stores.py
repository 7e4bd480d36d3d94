"""How the CPU stores a transpose: as whole lines where the destination allows, else through scratch memory."""

import contextlib
import math
import random
import re
from unittest import mock

import numpy as np
import pytest

import restride as rs
from restride._runtime.cpu import device
from tests.support import oracle
from tests.support.backends import Placed
from tests.support.cases import random_case, random_quantised_case, schedules
from tests.support.internals import lowerings, older_x86
from tests.support.seeds import for_seeds
from tests.support.tensors import counting, poisoned

DTYPES = ["uint8", "float16", "float32", "float64"]


def out_like(cpu, expected, lead=0):
    """Its memory starts on a page."""
    return Placed(cpu, poisoned(*expected.shape, dtype=expected.dtype.name), lead=lead, at_end=False)


def check_transpose(cpu, seed, line_bytes=64):
    """Whether the plan made whole lines. Now and then the destination is a little too long for that."""
    draw = random.Random(seed)
    given, wanted = draw.choice(DTYPES), draw.choice(DTYPES)
    per_line = line_bytes // np.dtype(wanted).itemsize
    innermost = draw.choice([[per_line * draw.randint(1, 5)], [draw.randint(1, 3) * per_line // 4, 4]])
    innermost[0] += draw.random() < 0.15
    shape = [*innermost, *(draw.randint(2, 5) for _ in range(draw.randint(0, 1))), draw.randint(17, 150)]
    values = oracle.random_values(np.random.default_rng(seed), [math.prod(shape)], given).reshape(shape)
    x = values[:: draw.choice([1, -1]), ..., draw.randint(0, 1) :]
    src = "ABCD"[: x.ndim - 1] + "N"
    dst = src[len(innermost) :][::-1] + src[: len(innermost)]
    rules = {"mean": 3, "std": 2} if draw.random() < 0.3 else {}
    expected = oracle.convert_values(x.transpose([src.index(axis) for axis in dst]), wanted, **rules)

    source, out = cpu.put(x), out_like(cpu, expected)
    with schedules("large", seed):
        plan = rs.plan(source, src, dst, out=out.array, **rules)
    plan(source, out=out.array)
    oracle.assert_same(out.read(), expected)
    return "whole lines" in plan.explain()


@pytest.mark.parametrize("level", [None, "baseline", "avx2"])
def test_random_transposes(cpu, level):
    made_lines = []
    with older_x86(level) if level else contextlib.nullcontext():
        for_seeds(
            8 if level else 20, f"lines {level}", lambda seed: made_lines.append(check_transpose(cpu, seed))
        )
    assert any(made_lines)


@pytest.mark.parametrize(
    ("height", "planned", "makes_lines"), [(48, 0, True), (48, 16, False), (96, 16, True), (96, 4, False)]
)
def test_a_plan_takes_an_out_that_starts_anywhere_in_a_line(cpu, height, planned, makes_lines):
    x = counting(height, 300)
    with schedules("large"):
        plan = rs.plan(x, "HW", "WH", out=out_like(cpu, x.T, planned).array)
        assert ("whole lines" in plan.explain()) == makes_lines
        for lead in (planned, planned, 0, 16, 32, 48, 80, 4, 1, 0):
            out = out_like(cpu, x.T, lead)
            plan(x, out=out.array)
            oracle.assert_same(out.read(), x.T)


def check_rows_with_ends(cpu, seed):
    """Whether it made whole lines. The rows are a window of a wider array, whose other elements must stay."""
    draw = random.Random(seed)
    given, wanted = draw.choice(DTYPES), draw.choice(DTYPES)
    size, block = np.dtype(wanted).itemsize, draw.choice([1, 1, 2, 4])
    per_line = 64 // size // block
    pitch = per_line * draw.randint(8, 10)
    first = 0 if block * size > 16 else draw.randrange(0, per_line + 1, 16 // (block * size))
    window = draw.choice([slice(None), slice(first, pitch - draw.randrange(per_line))])
    shape = draw.randint(1, 3), draw.randint(130, 300), pitch, block
    whole = out_like(cpu, np.empty(shape, wanted), draw.randrange(0, 128, 16)).array
    expected, out = whole.copy(), whole[:, :, window]
    order = (0, 3, 2, 1)
    x = oracle.random_values(np.random.default_rng(seed), [out.size], given).reshape(
        out.transpose(order).shape
    )
    options, rules = {}, {}
    if draw.random() < 0.4:
        options = {"mean": np.arange(x.shape[2], dtype="float32"), "std": 2}
        rules = {"mean": options["mean"][:, None], "std": 2}
    expected[:, :, window] = oracle.convert_values(x.transpose(order), wanted, **rules)

    with schedules("large", seed), lowerings() as made:
        rs.convert(x, "NBCW", "NWCB", out=out, **options)
    oracle.assert_same(whole, expected)
    return "whole lines" in made[0].summary and made[0].key.ragged is not None


@pytest.mark.parametrize("level", [None, "baseline", "avx2"])
def test_rows_that_start_or_end_within_lines(cpu, level):
    made_lines = []
    with older_x86(level) if level else contextlib.nullcontext():
        for_seeds(
            6 if level else 16,
            f"ends {level}",
            lambda seed: made_lines.append(check_rows_with_ends(cpu, seed)),
        )
    assert sum(made_lines) > len(made_lines) / 2


def test_a_large_out_from_numpy_gets_whole_lines_by_default_and_when_tuned(cpu):
    x = counting(1024, 4400)
    for tune in ("none", "fast"):
        out = out_like(cpu, x.T, 16)
        plan = rs.plan(x, "HW", "WH", out=out.array, tune=tune)
        plan(x, out=out.array)
        oracle.assert_same(out.read(), x.T)
        if tune == "none":
            assert "whole lines" in plan.explain()


@pytest.mark.parametrize("level", [None, "avx2"])
@pytest.mark.parametrize(
    ("shape", "src", "dst", "given", "wanted"),
    [
        ((70_001,), "C", "C", "float32", "float16"),
        ((2, 32, 1024), "NCW", "NCW16c", "float32", "float32"),
        ((1, 3, 40_003), "NCW", "NWC4c", "uint8", "uint8"),
        ((2, 4096, 3), "NWC", "NCW", "uint8", "float16"),
    ],
)
def test_dense_records_are_streamed_as_they_are_made(cpu, level, shape, src, dst, given, wanted):
    x = oracle.random_values(np.random.default_rng(0), [math.prod(shape)], given).reshape(shape)
    with schedules("gather"):
        expected = rs.convert(x, src, dst, dtype=wanted)
    with older_x86(level) if level else contextlib.nullcontext(), schedules("large"), lowerings() as made:
        for lead in (0, 16):
            out = out_like(cpu, expected, lead)
            rs.convert(x, src, dst, out=out.array)
            oracle.assert_same(out.read(), expected)
    is_wide = device.host_target().vector_bytes >= 32
    assert not is_wide or ["whole lines" in each.summary for each in made] == [True, False]


def test_small_outs_share_a_program_wherever_they_start(cpu):
    x = counting(50, 301)
    with lowerings() as made:
        for lead in range(0, 128, 16):
            out = out_like(cpu, x.T, lead)
            oracle.assert_same(rs.convert(x, "HW", "WH", out=out.array), x.T)
    assert len(made) == 1


def test_a_small_new_result_need_not_start_on_a_line():
    x = counting(32, 48)
    with schedules("large"):
        plan = rs.plan(x, "HW", "WH")
        for result in [plan(x) for _ in range(8)]:
            oracle.assert_same(result, x.T)
    assert "streaming stores" in plan.explain()


def test_a_large_result_is_streamed_by_default():
    x = counting(2048, 2100)
    assert re.search("whole lines|streaming stores", rs.plan(x, "HW", "WH").explain())
    oracle.assert_same(rs.convert(x, "HW", "WH"), x.T)


@pytest.mark.parametrize(
    ("given", "wanted"), [("uint8", "uint8"), ("float64", "float8_e4m3fn"), ("int32", "bfloat16")]
)
@pytest.mark.parametrize("height", [128, 35], ids=["whole lines", "odd rows"])
def test_a_kernel_of_many_rows_stays_short_enough_to_compile_quickly(cpu, given, wanted, height):
    x = oracle.random_values(np.random.default_rng(0), [height * 256], given).reshape(height, 256)
    expected = oracle.convert_values(x.T, wanted)
    out = out_like(cpu, expected)
    with schedules("large"):
        plan = rs.plan(x, "HW", "WH", out=out.array)
    plan(x, out=out.array)
    oracle.assert_same(out.read(), expected)
    assert ("whole lines" in plan.explain()) == (height == 128)
    assert plan.source.count("\n") < 2200


@pytest.mark.parametrize(("channels", "is_staged"), [(1024, True), (1000, False)])
def test_records_that_would_crowd_a_set_of_the_cache_go_through_scratch_memory(channels, is_staged):
    x = counting(2, channels, 49)
    with older_x86("avx2"):  # whose cache is known
        plan = rs.plan(x, "NCW", "NWC")
    assert ("scratch memory" in plan.explain()) == is_staged
    oracle.assert_same(plan(x), x.transpose(0, 2, 1))


@pytest.fixture
def _long_lines():
    """Lower for 128-byte lines. The code is right on any machine, if not as fast."""
    target_of = device.target_of

    def with_long_lines(processor):
        return target_of(processor)._replace(line_bytes=128)

    with mock.patch.object(device, "target_of", with_long_lines):
        yield


@pytest.mark.usefixtures("_long_lines")
class TestLongLines:
    def test_random_transposes(self, cpu):
        made_lines = []
        for_seeds(10, "long lines", lambda seed: made_lines.append(check_transpose(cpu, seed, 128)))
        assert any(made_lines)

    @pytest.mark.parametrize("make_case", [random_case, random_quantised_case])
    def test_random_conversions(self, cpu, make_case):
        def check(seed):
            with schedules("large", seed):
                make_case(seed).check(cpu, cpu)

        for_seeds(15, f"long lines {make_case.__name__}", check)

    @pytest.mark.parametrize(("height", "stores"), [(64, "whole lines"), (48, "streaming stores")])
    def test_whole_lines_need_rows_and_an_out_that_fit_them(self, cpu, height, stores):
        x = counting(height, 300, dtype="float32")
        with schedules("large"):
            plan = rs.plan(x, "HW", "WH", out=out_like(cpu, x.T).array)
            assert stores in plan.explain()
            for lead in (0, 64, 4):
                out = out_like(cpu, x.T, lead)
                plan(x, out=out.array)
                oracle.assert_same(out.read(), x.T)

    @pytest.mark.parametrize("name", ["uint4", "uint2"])
    @pytest.mark.parametrize("lead", [1, 65])
    def test_tiles_hand_on_a_line_of_packed_elements(self, cpu, name, lead):
        """Unpacked, such a line can be longer than the room before the scratch memory."""
        x = np.random.default_rng(0).integers(0, 4, 100_000, np.uint8)
        expected = oracle.pack_bits(x.astype(oracle.numpy_dtype(name)), "little")
        out = out_like(cpu, expected, lead)
        with schedules("large"):
            plan = rs.plan(x, "C", rs.Format("C", name), out=out.array)
        plan(x, out=out.array)
        assert "streaming stores" in plan.explain()
        oracle.assert_same(out.read(), expected)


def test_padding_of_an_axis_whose_last_tile_is_short(cpu):
    x, scales = np.arange(108.0).reshape(9, 1, 3, 4)[:, :, ::-1], np.ones((2, 3), "float32")
    dst = rs.Format(
        "HNC 8h@1 8h@8", "uint8", fill=1, pad={"N": (3, 5)}, quant=rs.Quant(scales, 0, {"N": 8, "C": 1})
    )
    expected = np.ones((1, 17, 3, 8, 8), "uint8")
    expected[0, 3:12, :, :3, 0] = x[:, 0, :, :3].transpose(0, 2, 1)
    np.testing.assert_array_equal(cpu.convert(x, "NCH4c", dst, sizes={"C": 3}), expected)


def test_a_ragged_last_tile_leaves_the_others_their_wide_vectors():
    x = counting(1, (1 << 20) + 1, 4, dtype="uint8")
    with lowerings() as made:
        plan = rs.plan(x, "AB4a", "BA16b", sizes={"A": 4})
    oracle.assert_same(plan(x), np.pad(x[0], [(0, 15), (0, 0)]).reshape(-1, 16, 4).transpose(0, 2, 1))
    assert made[0].key.ragged
    assert made[0].key.merging.lanes >= 16


def test_an_out_with_narrow_gaps_is_not_streamed():
    x, image = counting(90, 700), np.zeros((90, 700, 3), "float32")
    with schedules("large"):
        plan = rs.plan(x, "HW", "HW", out=image[..., 1])
    plan(x, out=image[..., 1])
    oracle.assert_same(image, np.stack([0 * x, x, 0 * x], -1))
    assert "plain stores" in plan.explain()


def test_a_broadcast_column_is_spread_without_being_split():
    x = np.broadcast_to(counting(90, 1, dtype="uint8"), (90, 700))
    with schedules("large"):
        plan = rs.plan(x, "HW", "HW")
    oracle.assert_same(plan(x), x.copy())
    assert "merge 1 rows" in plan.explain()
    assert "split" not in plan.explain()


def test_a_reversed_out_is_written_in_long_runs():
    x, memory = counting(90, 700), np.zeros((90, 700), "float32")
    with schedules("large"), lowerings() as made:
        rs.convert(x[:, ::-1], "HW", "HW", out=memory[:, ::-1])
    oracle.assert_same(memory, x)
    assert "merge 1 rows" in made[0].summary
    assert "split" not in made[0].summary
    assert " x " not in made[0].summary
