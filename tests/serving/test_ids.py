"""Gathering and scattering through ids."""

import pickle

import numpy as np
import pytest

import restride as rs
from tests.serving.cases import poisoned
from tests.support import oracle
from tests.support.backends import Placed, need
from tests.support.internals import launches, lowerings, no_programs
from tests.support.processes import run_python

PAGE_LAYOUTS = {"BHTD": (0, 2, 1, 3), "BHDT": (0, 2, 3, 1)}


def random(*shape, dtype="float16"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


TOKENS, SLOTS = random(3, 2, 32), np.array([35, -1, 2])


def empty_cache():
    return poisoned(np.empty((3, 2, 16, 32), np.float16))


def with_tokens(cache, tokens, slots):
    cache = cache.copy()
    for token, slot in zip(tokens, slots, strict=True):
        if 0 <= slot < len(cache) * 16:
            cache[slot // 16, :, slot % 16] = token
    return cache


def check_pages(backend, layout):
    pages, ids, slots = random(4, 16, 4, 64), np.int32([3, 0, 3, 1]), np.int64([4, 1, -1, 0])
    moved = pages[ids].transpose(PAGE_LAYOUTS[layout])
    expected = poisoned(np.empty((5, *moved.shape[1:]), np.float16))
    out = Placed(backend, expected)
    expected[[4, 1, 0]] = moved[[0, 1, 3]]
    index, out_index = {"B": backend.put(ids)}, {"B": backend.put(slots)}
    with no_programs(), launches() as launched:
        rs.convert(backend.put(pages), "BTHD", layout, index=index, out=out.array, out_index=out_index)
    oracle.assert_same(out.read(), expected)
    (summary,) = launched
    assert ("tiles" if layout == "BHDT" or backend.name == "cpu" else "runs of 8") in summary


@pytest.mark.sanitizer
@pytest.mark.parametrize("layout", PAGE_LAYOUTS)
def test_pages_are_copied_between_caches_in_one_wide_kernel(backend, layout):
    check_pages(backend, layout)


def test_a_slot_finds_its_page_and_nothing_else_is_written(backend):
    cache = Placed(backend, empty_cache())
    for slots in (SLOTS.tolist(), SLOTS.astype("int32"), backend.put(SLOTS)):
        assert (
            rs.convert(backend.put(TOKENS), "THD", "TH16tD", out=cache.array, out_index={"T": slots})
            is cache.array
        )
        oracle.assert_same(cache.read(), with_tokens(empty_cache(), TOKENS, SLOTS))


@pytest.mark.slow
def test_a_cache_larger_than_the_cpus_is_streamed(cpu):
    pages, ids = np.resize(random(1_000_003), (600, 16, 8, 128)), np.random.default_rng(0).permutation(600)
    for layout, order in PAGE_LAYOUTS.items():
        with launches() as launched:
            oracle.assert_same(
                rs.convert(pages, "BTHD", layout, index={"B": ids}), pages[ids].transpose(order)
            )
        assert "plain stores" not in launched[0]


@pytest.mark.slow("opencl")
def test_new_ids_and_new_counts_need_no_lowering(backend):
    cache, rng = random(40, 16, 2, 64), np.random.default_rng(0)
    placed = backend.put(cache)

    def gather(count):
        ids = rng.integers(0, 40, count)
        result = rs.convert(placed, "BTHD", "BHDT", index={"B": backend.put(ids)})
        oracle.assert_same(backend.get(result), cache[ids].transpose(0, 2, 3, 1))

    with no_programs():
        gather(5), gather(6)
        with lowerings() as made:
            for count in (5, 1, 2, 33, 7):
                gather(count)
    assert not made


def test_no_ids_move_nothing(backend):
    cache = Placed(backend, empty_cache())
    assert rs.convert(cache.array, "TH16tD", "THD", index={"T": []}).shape == (0, 2, 32)
    rs.convert(backend.put(TOKENS[:0]), "THD", "TH16tD", out=cache.array, out_index={"T": []})
    oracle.assert_same(cache.read(), empty_cache())


def test_an_empty_array_has_no_id_in_range():
    with pytest.raises(rs.ArgumentError, match="T=0; give no ids"):
        rs.convert(TOKENS[:0], "THD", "THD", index={"T": [0]})


def test_of_repeated_slots_on_the_host_the_last_wins(backend):
    tokens, slots, cache = random(64, 2, 32), [5, 7] * 32, Placed(backend, empty_cache())
    rs.convert(backend.put(tokens), "THD", "TH16tD", out=cache.array, out_index={"T": slots})
    oracle.assert_same(cache.read(), with_tokens(empty_cache(), tokens, slots))


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_ids_may_be_of_another_library(name):
    library, ids = need(name), np.int32([2, 0])
    # By default JAX would put them on a GPU.
    ids = library.device_put(ids, library.devices("cpu")[0]) if name == "jax" else library.asarray(ids)
    oracle.assert_same(rs.convert(TOKENS, "THD", "THD", index={"t": ids}), TOKENS[[2, 0]])


def test_sizes_give_the_extent_of_the_indexed_array():
    flat = empty_cache().reshape(-1)
    rs.convert(TOKENS, "THD", "TH16tD", out=flat, out_index={"T": SLOTS}, sizes={"T": 36})
    oracle.assert_same(flat.reshape(3, 2, 16, 32), with_tokens(empty_cache(), TOKENS, SLOTS))
    with pytest.raises(rs.ArgumentError, match="out has T=35"):
        rs.convert(TOKENS, "THD", "TH16tD", out=flat, out_index={"T": SLOTS}, sizes={"T": 35})
    with pytest.raises(rs.ArgumentError, match=r"give sizes=\{'T'"):
        rs.convert(TOKENS, "THD", "TH16tD", out=flat, out_index={"T": SLOTS})


@pytest.mark.parametrize("bad", [48, -2, 2**32, -(2**63)])
def test_an_id_out_of_range_on_the_host_is_refused_before_the_launch(backend, bad):
    cache = Placed(backend, empty_cache())
    with pytest.raises(
        rs.ArgumentError, match=rf"out_index\['T'\]\[1\] is {bad}, but out has T=48.*0 to 47, or -1"
    ):
        rs.convert(backend.put(TOKENS), "THD", "TH16tD", out=cache.array, out_index={"T": [0, bad, 1]})
    with pytest.raises(rs.ArgumentError, match=r"index\['T'\]\[0\] is -1, but x has T=48"):
        rs.convert(cache.array, "TH16tD", "THD", index={"T": [-1, bad]})
    oracle.assert_same(cache.read(), empty_cache())


@pytest.mark.sanitizer
@pytest.mark.parametrize("bad", [48, -2, 2**32 + 1])
def test_an_id_out_of_range_on_a_device_is_skipped_and_reported_once(gpu, bad):
    cache, tokens, slots = Placed(gpu, empty_cache()), gpu.put(TOKENS), np.array([3, bad, -1])
    message = rf"earlier call.*out_index\['T'\] held {bad}, but out has T=48"
    for later_call in (rs.check_ids, lambda: rs.convert(tokens, "THD", "THD", index={"T": [0]})):
        rs.convert(tokens, "THD", "TH16tD", out=cache.array, out_index={"T": gpu.put(slots)})
        oracle.assert_same(cache.read(), with_tokens(empty_cache(), TOKENS, slots))
        if gpu.name == "opencl":
            gpu.queue.finish()
        with pytest.raises(rs.ArgumentError, match=message):
            later_call()
        later_call()


def test_a_bad_id_that_nobody_asks_about_is_reported_at_exit(gpu):
    code = f"""
import sys, numpy as np, restride as rs
sys.stderr = sys.stdout
x, ids = (rs.permute(np.int32(each), [0], device="{gpu.name}") for each in ([1, 2], [0, 2]))
rs.convert(x, "T", "T", index={{"T": ids}})
"""
    assert "index['T'] held 2, but x has T=2" in run_python(code)


def test_a_good_call_does_not_wait_for_the_device(opencl):
    cl, cache = need("pyopencl"), Placed(opencl, empty_cache())
    tokens, slots, gate = opencl.put(TOKENS), opencl.put(SLOTS), cl.UserEvent(opencl.queue.context)
    cl.enqueue_barrier(opencl.queue, wait_for=[gate])
    try:
        for _ in range(3):
            rs.convert(tokens, "THD", "TH16tD", out=cache.array, out_index={"T": slots})
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    rs.check_ids()
    oracle.assert_same(cache.read(), with_tokens(empty_cache(), TOKENS, SLOTS))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"index": [0, 1]}, "must map axis letters"),
        ({"index": {"X": [0]}}, "one of T, H, D"),
        ({"index": {"T": 1}}, "a list or an array"),
        ({"index": {"T": [0.5]}}, "whole numbers"),
        ({"index": {"T": [True, False]}}, "whole numbers"),
        ({"index": {"T": [2**70]}}, "whole numbers"),
        ({"index": {"T": np.uint8([0])}}, "int32 or int64"),
        ({"index": {"T": [[0], [1]]}}, "flatten"),
        ({"index": {"T": [0]}, "tune": "fast"}, "not tuned"),
        ({"out_index": {"T": SLOTS}}, "give that as out"),
        ({"out_index": {"T": [0]}, "out": empty_cache()}, r"at T=1.*out_index\['T'\] has 1 ids"),
        ({"index": {"T": [0]}, "out_index": {"T": SLOTS}, "out": empty_cache()}, "give both as many"),
        ({"index": {"T": SLOTS}, "out_index": {"T": SLOTS}, "out": TOKENS, "dst": "THD"}, "index.* is 35"),
        ({"index": {"T": [0]}, "out_index": {"T": [1]}, "out": TOKENS, "dst": "THD"}, "overlaps x"),
        (
            {"out_index": {"T": SLOTS}, "out": np.zeros((2, 32, 24), "u1"), "dst": "HDT; dtype=int4"},
            "share a byte",
        ),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(rs.Error, match=message):
        rs.convert(TOKENS, "THD", **{"dst": "TH16tD", **arguments})


def test_pages_are_swapped_to_a_device_and_back(gpu):
    host, back = random(3, 2, 16, 32), empty_cache()
    on_device = rs.convert(host, "BHTD", "BTHD", index={"B": [2, 0]}, device=gpu.device)
    rs.convert(on_device, "BTHD", "BHTD", out=back, out_index={"B": [1, -1]})
    oracle.assert_same(back, np.stack([empty_cache()[0], host[2], empty_cache()[0]]))
    with pytest.raises(rs.DeviceError, match="pass those ids from the host"):
        rs.convert(on_device, "BTHD", "BHTD", out=back, out_index={"B": gpu.put(np.int32([1, 0]))})


def test_slots_of_an_image_are_whole_texels(opencl):
    rows, expected = random(2, 3, 4, dtype="float32"), random(5, 3, 4, dtype="float32")
    image = opencl.image(expected)
    rs.convert(opencl.put(rows), "HWC", "H|WC", out=image, out_index={"H": [4, 1]}, sizes={"H": 5})
    expected[[4, 1]] = rows
    oracle.assert_same(opencl.get(image).view("float32"), expected)
    with pytest.raises(rs.ArgumentError, match="share a texel"):
        rs.convert(
            opencl.put(expected[..., :1].copy()),
            "HWC",
            "H|WC",
            out=image,
            out_index={"C": [2]},
            sizes={"C": 4},
        )


def test_a_page_takes_the_scale_of_its_slot_and_only_that_must_be_sound():
    codes, scales = np.int8([[8, 16], [0, 0], [0, 0]]), np.float32([1, 4, 0])
    cache, out = rs.Format("BD", quant=rs.Quant(scales, block={"B": 1})), np.zeros_like(codes)
    rs.convert(codes, cache, cache, index={"B": [0]}, out=out, out_index={"B": [1]})
    assert out.tolist() == [[0, 0], [2, 4], [0, 0]]
    with pytest.raises(rs.ArgumentError, match=r"scale\[2\] is 0"):
        rs.convert(codes, cache, cache, index={"B": [0]}, out=out, out_index={"B": [2]})


def test_a_plan_takes_new_ids_and_scales(backend):
    codes = np.random.default_rng(0).integers(-99, 99, (3, 2, 16, 32), np.int8)
    first, second = (abs(random(48, 2, dtype="float32")) + each for each in (1, 2))
    planned, other = (rs.Quant(backend.put(each), block={"T": 1, "H": 1}) for each in (first, second))
    cache = backend.put(codes)
    plan = rs.plan(cache, rs.Format("TH16tD", quant=planned), "THD", index={"T": [1, 40]})
    assert "digits of the id" in plan.explain()
    for ids, scales, arguments in [
        ([1, 40], first, {}),
        ([47, 0], first, {"index": {"T": [47, 0]}}),
        ([1, 40], second, {"src_quant": other}),
        ([9, 8, 9], second, {"index": {"T": backend.put(np.int32([9, 8, 9]))}, "src_quant": other}),
    ]:
        expected = codes.transpose(0, 2, 1, 3).reshape(48, 2, 32)[ids] * scales[ids][..., None]
        oracle.assert_same(backend.get(plan(cache, **arguments)), expected)
    for arguments, message in [
        ({"index": {"H": [0]}}, "names H, for which this plan has none"),
        ({"dst_quant": other}, "has no quant"),
        ({"index": {"T": [48]}}, "is 48"),
    ]:
        with pytest.raises(rs.ArgumentError, match=message):
            plan(cache, **arguments)
    with pytest.raises(rs.ArgumentError, match="this plan takes x as"):
        plan(backend.put(codes[:2]))


def test_a_plan_without_ids_takes_a_new_scale():
    plan = rs.plan(TOKENS, "THD", rs.Format("HTD", "int8", quant=rs.Quant(1)))
    for scale, arguments in ((1, {}), (0.125, {"dst_quant": rs.Quant(0.125)}), (1, {})):
        oracle.assert_same(plan(TOKENS, **arguments), np.int8(np.rint(TOKENS / scale)).swapaxes(0, 1))


def test_a_plan_keeps_a_copy_of_its_ids_and_can_be_pickled():
    slots, cache = SLOTS.copy(), empty_cache()
    plan = rs.plan(TOKENS, "THD", "TH16tD", out=cache, out_index={"T": slots})
    slots[:] = 0
    for each in (plan, pickle.loads(pickle.dumps(plan))):
        oracle.assert_same(each(TOKENS, out=empty_cache()), with_tokens(cache, TOKENS, SLOTS))


def _vllm_key(page, head, token, depth, itemsize):
    """Indices as in vLLM's reshape_and_cache kernels, and in FlashInfer's paged_kv_t."""
    return page, head, depth // (16 // itemsize), token, depth % (16 // itemsize)


CACHES = {
    "vllm.paged_key": _vllm_key,
    "vllm.paged_value": lambda page, head, token, depth, _: (page, head, depth, token),
    "vllm.flash": lambda page, head, token, depth, _: (page, token, head, depth),
    "flashinfer.NHD": lambda page, head, token, depth, _: (page, token, head, depth),
    "flashinfer.HND": lambda page, head, token, depth, _: (page, head, token, depth),
    "flashinfer.NHD_kv": lambda page, head, token, depth, _: (page, 0 * page, token, head, depth),
    "flashinfer.HND_kv": lambda page, head, token, depth, _: (page, 0 * page, head, token, depth),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("preset", CACHES)
def test_presets_put_each_element_where_the_engine_looks_for_it(preset, dtype):
    tokens, slots = TOKENS.astype(oracle.numpy_dtype(dtype)), np.array([47, 16, 2])
    number, head, depth = np.indices(tokens.shape)
    places = CACHES[preset](slots[number] // 16, head, slots[number] % 16, depth, tokens.itemsize)
    expected = np.zeros([each.max() + 1 for each in places], tokens.dtype)
    expected[places] = tokens
    cache = rs.convert(tokens, "THD", preset, out=np.zeros_like(expected), out_index={"T": slots})
    oracle.assert_same(cache, expected)
    oracle.assert_same(rs.convert(cache, preset, "THD", index={"T": slots}, sizes={"D": 32}), tokens)


@pytest.mark.parametrize("ids", [{1, 2}, iter([1, 2])], ids=["set", "iterator"])
def test_ids_that_are_no_sequence_are_named(ids):
    with pytest.raises(rs.ArgumentTypeError, match=r"index\['T'\] must be a list or an array"):
        rs.convert(TOKENS, "THD", "HTD", index={"T": ids})


def test_a_plan_sees_the_scales_that_were_written_since(backend):
    cache, scales = backend.put(np.zeros((4, 4), "int8")), backend.put(np.ones(4, "float32"))
    paged, first = rs.Format("TD", quant=rs.Quant(scales, block={"T": 1})), {"T": [0]}
    read, token = rs.plan(cache, paged, "TD", index=first), backend.put(np.full((1, 4), 127 / 64, "float32"))
    rs.quantize(token, "TD", "TD", block={"T": 1}, out=cache, scales=scales, out_index=first)
    assert backend.get(read(cache)).tolist() == [[127 / 64] * 4]


def test_an_out_over_the_scales_that_are_read_is_refused(backend):
    codes, scales = backend.put(np.full(4, 2, "int8")), backend.put(np.float32([1, 2, 3, 4]))
    scaled = rs.Format("T", quant=rs.Quant(scales, block={"T": 1}))
    with pytest.raises(rs.ArgumentError, match="out overlaps scale"):
        rs.convert(codes, scaled, "T", index={"T": [3, 2, 1, 0]}, out=scales)
    assert backend.get(scales).tolist() == [1, 2, 3, 4]


def test_nor_may_out_overlap_scales_on_a_device_without_ids(gpu):
    codes, scales = gpu.put(np.full(4, 2, "int8")), gpu.put(np.float32([1, 2, 3, 4]))
    scaled = rs.Format("T", quant=rs.Quant(scales, block={"T": 1}))
    for call in (lambda x, out: rs.convert(x, scaled, "T", out=out), rs.plan(codes, scaled, "T")):
        with pytest.raises(rs.ArgumentError, match="out overlaps scale"):
            call(codes, out=scales)
