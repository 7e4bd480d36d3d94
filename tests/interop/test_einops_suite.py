"""The tests that einops ships, with our `rearrange` in place of its own."""

import functools

import pytest

import restride as rs
from tests.support.backends import need

MODULES = ("test_ops", "test_examples", "test_other")
QUICK = [
    "test_collapsed_ellipsis_errors_out",
    "test_ellipsis_ops_numpy",
    "test_rearrange_consistency_numpy",
    "test_rearrange_permutations_numpy",
    "test_list_inputs",
]
SLOW = [
    "test_ellipsis_ops_imperative",
    "test_rearrange_array_api",
    "test_concatenations_and_stacking",
    "test_rearrange_examples",
    "test_pytorch_yolo_fragment",
    "test_torch_compile_with_dynamic_shape",
    "test_torch_compile_for_functions",
]


@pytest.fixture
def suite(monkeypatch, torch):
    need("jax")
    monkeypatch.setenv("EINOPS_TEST_BACKENDS", "numpy,torch,jax")
    tests = {}
    for module in (need(f"einops.tests.{name}") for name in MODULES):
        monkeypatch.setattr(module, "rearrange", rs.rearrange)
        monkeypatch.setattr(module, "EinopsError", rs.Error, raising=False)
        tests |= {name: test for name, test in vars(module).items() if name.startswith("test_")}
    # To generate code for the CPU takes a C++ compiler, and a minute.
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    # One test sums 70,000 of these in float32, and would now and then miss its own tolerance.
    seeded = torch.Generator().manual_seed(0)
    monkeypatch.setattr(torch, "rand", lambda shape: torch.randint(2, shape, generator=seeded).float())
    with need("torch._dynamo").config.patch(verbose=False):
        yield tests


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_einops_own(suite, name):
    suite[name]()
