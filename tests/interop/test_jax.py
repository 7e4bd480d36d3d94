"""Conversions under JAX's transformations."""

import functools

import numpy as np
import pytest

import restride as rs
from tests.interop import test_gradients
from tests.interop.test_gradients import MEAN, STD
from tests.support import oracle
from tests.support.backends import need
from tests.support.cases import random_case, random_quantised_case
from tests.support.processes import run_python
from tests.support.seeds import for_seeds
from tests.support.tensors import counting, packed

X = counting(2, 7, 5, 9)
SMALL_TYPES = ("int2", "uint2", "int4", "uint4", "float4_e2m1fn")
LAYOUT_CHANGES = test_gradients.LAYOUT_CHANGES | {
    "a short last row": ((8,), rs.Format("HW", strides={"H": 20}), "WH", {"H": 2, "W": 3})
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def assert_same(actual, expected):
    oracle.assert_same(np.asarray(actual), np.asarray(expected))


def transposed(function, x):
    return need("jax").linear_transpose(function, x)(x)


def pack(x):
    return rs.convert(x, "NCHW", "NCHW4c", dtype="float16")


def test_jit_calls_our_kernel_between_xlas_own(jax, platform):
    function = jax.jit(lambda x: rs.permute(pack(x + 1) * 2, (4, 0, 1, 2, 3)))
    text = function.lower(X).as_text()
    assert (text.count("custom_call @restride_convert"), "callback" in text) == (2, False)
    for x in (X, -X, X / 2):
        result = function(x)
        assert result.device == jax.devices(platform)[0]
        assert_same(result, np.moveaxis(packed(x + 1).astype("float16") * 2, 4, 0))


@pytest.mark.parametrize("shape", [(2, 8, 3, 5), (4, 8, 200, 300)])
def test_a_repeated_call_launches_without_python(jax, platform, shape, monkeypatch):
    mean = np.arange(8.0)
    function = jax.jit(lambda x: rs.convert(x, "NCHW", "NHWC", mean=mean))
    function(normal(*shape)).block_until_ready()
    handlers, through_python = need("restride._interop.xla.handlers"), []
    run = handlers.run
    monkeypatch.setattr(handlers, "run", lambda *arguments: through_python.append(run(*arguments)))
    for seed in range(6):
        x = normal(*shape, seed=seed)
        assert_same(function(x), x.transpose(0, 2, 3, 1) - np.float32(mean))
    # XLA may yet bring a buffer of another alignment, or another stream.
    assert len(through_python) <= 2


def test_a_loop_orders_our_kernel_with_xlas(jax, platform):
    def step(_, x):
        return rs.permute(x @ jax.numpy.eye(512, dtype=x.dtype) + 1, (1, 0))

    x = counting(512, 512) % 64
    assert_same(jax.jit(lambda x: jax.lax.fori_loop(0, 9, step, x))(x), x.T + 9)


CALLS = {
    **{
        name: (shape, src, dst, {"sizes": sizes}) for name, (shape, src, dst, sizes) in LAYOUT_CHANGES.items()
    },
    "normalised": ((2, 3, 5), "NCW", "NWC", {"mean": MEAN, "std": STD, "dtype": "bfloat16"}),
    "saturated": ((3, 5), "HW", "WH", {"dtype": "float8_e4m3fn", "std": 1e-3, "saturate": True}),
    "half a byte left": ((3, 5), "HW", rs.Format("WH", "int4", quant=rs.Quant(0.3)), {}),
    "scales": (
        (6, 4),
        "OI",
        rs.Format("IO", "int8", quant=rs.Quant(counting(6) + 1, 3, {"O": 1})),
        {"std": 0.01},
    ),
    "nothing": ((0, 3), "HW", "WH", {}),
    "only padding": ((0, 3), "HW", rs.Format("WH", pad={"H": (1, 1)}, fill=5), {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_jit_and_vmap_give_the_bytes_of_plain_calls(jax, platform, name):
    shape, src, dst, options = CALLS[name]

    def convert(x):
        return rs.convert(x, src, dst, **options)

    x = normal(2, 3, *shape)
    expected = np.array([[convert(x[row, column, ...]) for column in range(3)] for row in range(2)])
    assert_same(jax.jit(convert)(x[1, 2, ...]), expected[1, 2])
    batched = jax.vmap(jax.vmap(convert), in_axes=-1)
    for _ in range(2):
        assert_same(batched(np.moveaxis(x, 0, -1)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("make", [random_case, random_quantised_case])
def test_random_conversions_under_vmap(jax, platform, make):
    def check(seed):
        case = make(seed)
        x = case.x.astype(case.x.dtype.newbyteorder("="))
        if x.dtype.name in SMALL_TYPES:
            return
        items = np.stack([x, x.ravel()[::-1].reshape(x.shape), x])
        convert = functools.partial(rs.convert, src=case.src, dst=case.dst, **case.options)
        batched, expected = jax.vmap(convert), np.stack([convert(items[at, ...]) for at in range(3)])
        for _ in range(2):
            assert_same(batched(items), expected)

    with jax.enable_x64():
        for_seeds(12, f"vmap of {make.__name__}", check)


@pytest.mark.parametrize("dtype", ["bool", "complex64", "bfloat16", "int4", "uint8"])
def test_permute_moves_any_dtype(jax, platform, dtype):
    x = (counting(2, 3, 4) % 7).astype(oracle.numpy_dtype(dtype))
    assert_same(jax.jit(jax.vmap(lambda x: rs.permute(x, (1, 0))))(x), x.transpose(0, 2, 1))


def test_operands_may_be_traced(jax, platform):
    def quantise(x, mean, scale):
        codes = rs.Format("WC", "int8", quant=rs.Quant(scale, 3, block={"C": 1}))
        return rs.convert(x, "CW", codes, mean=mean, std=0.5)

    x, means, scales = normal(4, 5, 9), normal(4, 5), 0.1 + abs(normal(4, 5, seed=1))
    expected = np.array([quantise(*each) for each in zip(x, means, scales, strict=True)])
    for index in range(4):
        assert_same(jax.jit(quantise)(x[index], means[index], scales[index]), expected[index])
    assert_same(jax.vmap(quantise)(x, means, scales), expected)
    assert_same(jax.vmap(quantise, (0, None, None))(x, means[2], scales[2])[2], expected[2])
    assert_same(
        jax.vmap(lambda mean: quantise(jax.numpy.asarray(x[1]), mean, scales[1]))(means)[1], expected[1]
    )


def test_calls_that_differ_only_in_a_value_stay_apart(jax, platform):
    def function(x):
        return [
            rs.convert(x, "C", "C", **options)
            for options in ({"mean": [1, 2]}, {"mean": [1, 4]}, {"std": [1, 4]})
        ]

    for _ in range(2):
        assert_same(jax.jit(function)(np.float32([8, 8])), np.float32([[7, 6], [7, 4], [8, 2]]))


@pytest.mark.parametrize("name", LAYOUT_CHANGES)
@pytest.mark.slow
def test_both_modes_give_the_true_jacobian(jax, platform, name):
    shape, src, dst, sizes = LAYOUT_CHANGES[name]

    def convert(x):
        return rs.convert(x, src, dst, sizes=sizes, mean=1, std=0.25)

    steps = np.eye(np.prod(shape, dtype=int), dtype="float32").reshape(-1, *shape)
    columns = [
        convert(steps[index, ...]) - convert(np.zeros(shape, "float32")) for index in range(len(steps))
    ]
    expected = np.stack(columns, -1).reshape(columns[0].shape + shape)
    for jacobian in (jax.jacrev, jax.jacfwd):
        np.testing.assert_array_equal(jax.jit(jacobian(convert))(normal(*shape)), expected)


def test_gradients_equal_those_of_jaxs_own_operations(jax, platform):
    def ours(x, mean, std):
        return rs.permute(rs.convert(x, "NCW", "NWC", dtype="float16", mean=mean, std=std), (1, 0, 2))

    def theirs(x, mean, std):
        return ((x.transpose(2, 0, 1) - mean) / std).astype("float16")

    def derivatives(convert):
        def loss(x, mean, std):
            return (convert(x, mean, std).astype("float32") ** 2 * counting(4, 2, 3)).sum()

        arguments = counting(2, 3, 4), np.float32(MEAN), np.float32(STD)
        second = jax.grad(lambda *arguments: jax.grad(jax.checkpoint(loss))(*arguments).sum())
        each = jax.vmap(jax.grad(loss), (0, None, None))(np.stack([arguments[0]] * 2), *arguments[1:])
        return jax.grad(loss)(*arguments), jax.jit(second)(*arguments), *each

    np.testing.assert_array_equal(derivatives(ours), derivatives(theirs))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": "int8"}, "into int8"),
        ({"dtype": "float4_e2m1fn"}, "into float4"),
        ({"dst": rs.Format("CW", "float8_e4m3fn", quant=rs.Quant(0.5))}, "quantised"),
        ({"dtype": "float16", "saturate": True}, "saturate"),
    ],
    ids=str,
)
def test_a_gradient_that_cannot_be_carried_is_an_error(jax, options, reason):
    def total(x):
        return rs.convert(x, **{"src": "WC", "dst": "CW"} | options).astype("float32").sum()

    with pytest.raises(rs.ArgumentError, match=f"{reason}.*stop_gradient"):
        jax.grad(total)(normal(2, 4))
    assert jax.grad(lambda x: x.sum() + total(jax.lax.stop_gradient(x)))(jax.numpy.ones((2, 4))).sum() == 8


def test_only_x_can_need_a_gradient(jax):
    with pytest.raises(rs.ArgumentError, match="only x"):
        jax.grad(lambda x: rs.convert(x, "C", "C", mean=x.mean()).sum())(normal(3))


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda x: rs.convert(x, "HW", "WH", out=np.zeros((4, 2))), "leave out out"),
        (lambda x: rs.permute(x, (1, 0), out=np.zeros((4, 2))), "leave out out"),
        (lambda x: rs.permute(x, (1, 0), device="cpu"), "leave out device"),
        (lambda x: rs.permute(x, (1, 0), stream=1), "leave out stream"),
        (lambda x: rs.convert(x, "NHW", "NWH"), "has shape"),
        (lambda x: rs.convert(x, "CW", "WC", std=0), "std must not be 0"),
        (lambda x: rs.convert(x, "CW", "WC", mean=x[0]), "mean has 4 values"),
        (lambda x: rs.convert(x, "HW", "WH", dtype="float64"), "jax_enable_x64"),
        (lambda x: rs.convert(x.astype("int4"), "HW", "WH"), "astype"),
        (lambda x: transposed(lambda x: rs.convert(x, "CW", "CW", mean=1), x), "linear only"),
        (lambda x: rs.plan(x, "HW", "WH"), "outside jit"),
    ],
)
def test_bad_calls_are_refused_while_tracing(jax, call, problem):
    with pytest.raises(rs.Error, match=problem):
        jax.eval_shape(call, normal(2, 4))


def test_a_bad_traced_value_is_reported_on_the_cpu(jax):
    function = jax.jit(lambda x, std: rs.convert(x, "C", "C", std=std))
    with (
        jax.default_device(jax.devices("cpu")[0]),
        pytest.raises(Exception, match="restride: std must not be 0"),
    ):
        function(normal(3), 0.0).block_until_ready()


def test_symbolic_shapes_and_other_platforms_are_refused(jax):
    function = jax.jit(lambda x: rs.permute(x, (1, 0)))
    with pytest.raises(rs.DeviceError, match="not on tpu"):
        function.trace(normal(2, 3)).lower(lowering_platforms=("tpu",))
    with pytest.raises(rs.ArgumentError, match="symbolic"):
        function.trace(jax.ShapeDtypeStruct(need("jax.export").symbolic_shape("n, 3"), "float32"))


@pytest.mark.slow
@pytest.mark.usefixtures("jax")
def test_shards_on_several_devices():
    script = """
import jax, numpy as np, restride as rs
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
jax.config.update("jax_num_cpu_devices", 4)
x, swap = np.arange(8 * 300 * 200, dtype="float32").reshape(8, 300, 200), lambda x: rs.permute(x, (0, 2, 1))
for kind in AxisType.Auto, AxisType.Explicit:
    mesh = jax.make_mesh((4,), ("n",), (kind,))
    spread = jax.device_put(x, NamedSharding(mesh, P("n")))
    each = jax.jit(jax.shard_map(swap, mesh=mesh, in_specs=P("n"), out_specs=P("n")))
    assert all((each(spread) == x.swapaxes(1, 2)).all() for _ in range(5))
    assert (jax.jit(jax.grad(lambda x: (each(x) ** 2).sum()))(spread) == 2 * x).all()
    try: print((jax.jit(swap)(spread) == x.swapaxes(1, 2)).all())
    except rs.Error as error: print(error)
"""
    whole, refusal = run_python(script, env={"JAX_PLATFORMS": "cpu"}).splitlines()
    assert (whole, "inside jax.shard_map" in refusal) == ("True", True)


@pytest.mark.slow
def test_a_process_may_end_with_calls_under_way(platform):
    run_python(f"""
import jax, restride as rs
x = jax.device_put(jax.numpy.ones((1000, 1000)), jax.devices({platform!r})[0])
function = jax.jit(lambda x: rs.convert(x @ x, "CW", "WC", mean=x[0]))
for _ in range(10): function(x)
""")


@pytest.mark.slow
@pytest.mark.usefixtures("jax")
def test_a_program_from_jaxs_cache_runs_in_a_new_process(tmp_path):
    script = """
import jax, numpy as np, restride as rs
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
print(jax.jit(lambda x: rs.convert(x, "WC", "CW", mean=[1, 2]))(np.float32([[5, 5]])).tolist(), any(hits))
"""
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    said = [run_python(script, env=settings) for _ in range(2)]
    assert said == ["[[4.0], [3.0]] False", "[[4.0], [3.0]] True"]
