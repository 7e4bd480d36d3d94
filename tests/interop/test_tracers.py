"""Every tracer either records a call, or is refused. None may keep a result as a constant or as empty memory."""

import contextlib
import sys
import threading
import types

import numpy as np
import pytest

import restride as rs
from tests.support.backends import need
from tests.support.processes import run_python

pytestmark = pytest.mark.filterwarnings("ignore")


def make_fx(torch, function, x, **options):
    return need("torch.fx.experimental.proxy_tensor").make_fx(function, **options)(x)


def run(function, x):
    function(x)
    return function


TRACERS = {
    "make_fx": make_fx,
    "make_fx before dispatch": lambda *arguments: make_fx(*arguments, pre_dispatch=True),
    "make_fx with symbols": lambda *arguments: make_fx(*arguments, tracing_mode="symbolic"),
    "jit.trace": lambda torch, function, x: torch.jit.trace(function, x, check_trace=False),
    "functionalize": lambda torch, function, x: run(torch.func.functionalize(function), x),
    "vmap": lambda torch, function, x: run(lambda x: torch.vmap(function)(x[None])[0], x),
}
REFUSED_TRACERS = {
    "symbolic_trace": lambda torch, function, x: torch.fx.symbolic_trace(function),
}
OPERATORS = {
    "convert": lambda x: rs.convert(x, "CW", "WC", mean=x[:, 0]),
    "permute": lambda x: rs.permute(x, (1, 0)),
    "rearrange": lambda x: rs.rearrange(x, "c (w p) -> p w c", p=2),
}
OTHERS = {
    "out": lambda x: rs.convert(x, "HW", "HW", out=x.clone()),
    "only out": lambda x: rs.convert(np.ones((2, 32)), "HW", "HW", out=x.clone()),
    "only a mean": lambda x: x + rs.convert(np.ones(2), "C", "C", mean=x[:, 0]).item(0),
    "quantize": lambda x: rs.weights.quantize(x, "q8_0")["blocks"],
    "to_frame": lambda x: (
        x + rs.to_frame(x, "HW", gray(np.zeros((2, 32), "u1")), channels="gray").data.item(0)
    ),
    "from_frame": lambda x: rs.from_frame(gray(x.byte()), "CHW"),
}


def gray(data):
    return rs.Frame(data, "gray", 32, 2)


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", OPERATORS)
def test_operators_are_recorded(torch, tracer, name):
    traced, x = TRACERS[tracer](torch, OPERATORS[name], torch.zeros(2, 32)), torch.rand(2, 32)
    assert torch.equal(traced(x), OPERATORS[name](x))


@pytest.mark.parametrize("tracer", ["make_fx", "jit.trace"])
def test_a_plan_is_recorded(torch, tracer):
    x = torch.rand(2, 32)
    plan = rs.plan(x, "HW", "WH")
    assert torch.equal(TRACERS[tracer](torch, lambda x: plan(x), torch.zeros(2, 32))(x), x.T)


@pytest.mark.parametrize(
    ("tracer", "name"),
    [(tracer, name) for tracer in TRACERS | REFUSED_TRACERS for name in OTHERS]
    + [(tracer, name) for tracer in REFUSED_TRACERS for name in OPERATORS],
)
def test_what_cannot_be_recorded_is_refused(torch, tracer, name):
    with pytest.raises(rs.Error, match=r"cannot (record|trace)"):
        (TRACERS | REFUSED_TRACERS)[tracer](torch, (OPERATORS | OTHERS)[name], torch.zeros(2, 32))


def test_compile_runs_weights_and_numpy_arrays_outside_its_graph(torch):
    plan = rs.plan(np.zeros((2, 32), np.float32), "HW", "WH")

    def function(x):
        array = (x + 1).numpy()
        moved = rs.convert(array, "HW", "WH") + rs.permute(array, (1, 0)) + plan(array)
        return rs.weights.dequantize(rs.weights.quantize(x * 2, "q8_0"), "q8_0") + torch.from_numpy(moved).T

    compiled = torch.compile(function, backend="eager")
    for x in torch.rand(2, 2, 32):
        assert torch.equal(compiled(x), function(x))


@pytest.mark.parametrize("name", ["quantize", "to_frame", "only a mean"])
def test_other_calls_refuse_jaxs_tracers(name):
    jax = need("jax")
    with pytest.raises(rs.ArgumentTypeError, match="outside jit"):
        jax.jit(OTHERS[name])(jax.numpy.ones((2, 32)))


@pytest.mark.parametrize("imports", ["restride, torch", "torch, restride"])
def test_saved_programs_load_in_a_new_process(torch, tmp_path, imports):
    class Model(torch.nn.Module):
        def forward(self, x):
            return rs.permute(rs.convert(x, "HW", "HW", std=0.5), (1, 0))

    exported, scripted = str(tmp_path / "model.pt2"), str(tmp_path / "model.pt")
    torch.export.save(torch.export.export(Model(), (torch.zeros(1, 2),)), exported)
    torch.jit.trace(Model(), torch.zeros(1, 2)).save(scripted)
    said = run_python(
        f"import sys, {imports}; assert 'restride._plan' not in sys.modules\n"
        "assert 'restride' not in type(torch.__spec__.loader).__module__\n"
        f"for model in torch.jit.load({scripted!r}), torch.export.load({exported!r}).module():\n"
        "    print(model(torch.ones(1, 2)).tolist())"
    )
    assert said.splitlines() == ["[[2.0], [2.0]]"] * 2


@pytest.mark.usefixtures("torch")
def test_an_old_pytorch_converts_and_names_the_version_that_gradients_need():
    said = run_python(
        "import torch; torch.__version__ = '2.7.1+cpu'; import restride as rs\n"
        "assert rs.permute(torch.ones(1, 2), (1, 0)).shape == (2, 1)\n"
        "try: rs.permute(torch.ones(1, requires_grad=True), [0])\n"
        "except rs.Error as error: print(error)"
    )
    assert "PyTorch 2.8 or later, but this is 2.7.1" in said


def test_a_tensor_with_the_shape_of_a_format_with_gaps_gets_its_gradient(torch):
    x, weights = torch.zeros(2, 1, 3, requires_grad=True), torch.rand(1, 3, 2)
    (rs.convert(x, "ncnn.pack1", "HWC") * weights).sum().backward()
    assert torch.equal(x.grad, weights.permute(2, 0, 1))


@contextlib.contextmanager
def imports_in_another_thread():
    done, names = threading.Event(), []

    def keep_importing():
        while not done.wait(0.001):
            names.append(f"imported_meanwhile_{len(names)}")
            sys.modules[names[-1]] = types.ModuleType(names[-1])

    (thread := threading.Thread(target=keep_importing)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        for name in names:
            del sys.modules[name]


@pytest.mark.slow
def test_compiling_while_another_thread_imports():
    torch = need("torch")
    x = torch.rand(3, 4)
    plan = rs.plan(x, "HW", "WH")

    def transposes(x):
        moved = rs.convert(x, "HW", "WH"), rs.permute(x, (1, 0)), rs.rearrange(x, "h w -> w h"), plan(x)
        return *moved, rs.from_frame(x, "WH", channels="gray")

    torch.compile(lambda x: x.T, backend="eager")(x)
    with imports_in_another_thread():
        results = torch.compile(transposes, backend="eager")(x)
    assert all(torch.equal(each, x.T) for each in results)
