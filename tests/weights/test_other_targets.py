"""Quantising kernels under tools that watch every access, and for processors that need not be here."""

import random

import numpy as np
import pytest

import restride as rs
from restride._base.dtypes import DTYPES
from restride._codegen.lower.scales import Fit, Search, scales_schedule
from restride._codegen.render.c import render_c
from restride._codegen.render.dialects import CUDA
from restride._codegen.render.llvm import render_llvm
from restride._describe.placement import ArraySpec
from restride._runtime.cuda.device import target_for
from restride._runtime.cuda.driver import compile_cubin
from tests.codegen.test_gpu_schedules import KINDS, simulator
from tests.codegen.test_other_targets import (  # noqa: F401
    ELF_CUDA,
    _nvrtc,
    check_aarch64,
    machine,
    undefined_symbols,
)
from tests.support.cases import random_quantised_case, schedules
from tests.support.internals import aarch64_object_of_text, cubin, work_of
from tests.support.seeds import for_seeds
from tests.weights.reference import weight
from tests.weights.test_schemes import check_quantize

each_kind = pytest.mark.parametrize("kind", KINDS)
SEARCHES = {
    Fit.SYMMETRIC: ("bfloat16", "bfloat16", 0),
    Fit.ASYMMETRIC: ("float64", "float32", 0),
    Fit.Q4_0: ("float16", "float16", 0),
    Fit.Q8_0: ("float32", "float16", 1),
}
"""The dtypes of the weight and the scales, and the weight's misalignment."""


def check_every_way_to_read(backend):
    check_quantize(backend, weight(8, 64, "float16"), "q4_0")
    check_quantize(backend, weight(9, 88), "matmulnbits", 64, symmetric=False)
    check_quantize(backend, np.asfortranarray(weight(8, 64)), "gptq")
    check_quantize(backend, weight(8, 64)[::-1], "q8_0", lead=1)


@pytest.mark.sanitizer
def test_finding_scales_on_cuda(cuda):
    check_every_way_to_read(cuda)


@pytest.mark.sanitizer
@each_kind
@pytest.mark.parametrize("seed", range(8))
def test_random_cases_on_cuda(cuda, seed, kind):
    with schedules(kind, seed):
        random_quantised_case(seed).check(cuda, cuda)


def run_on_the_simulator():
    backend, draw = simulator(), random.Random(0)
    check_every_way_to_read(backend)
    for kind in KINDS * 2:
        case = random_quantised_case(seed := draw.getrandbits(32), most_elements=2000)
        # Oclgrind lacks the saturating addition that its compiler makes of these.
        if not (case.dst.quant and case.dst.dtype in ("uint32", "uint64")):
            with schedules(kind, seed):
                case.check(backend, backend)


def test_oclgrind_finds_nothing(oclgrind_log):
    assert oclgrind_log(run_on_the_simulator) == ""


def random_work(seed):
    case = random_quantised_case(seed)
    return work_of(lambda: rs.plan(case.x, case.src, case.dst, out=case.out.copy(), **case.options))


def scales_kernel(fit, native, threads):
    dtype, scale_dtype, misalignment = SEARCHES[fit]
    search = Search(
        ArraySpec.dense((8, 64), DTYPES[dtype]), 32, fit, DTYPES[scale_dtype], is_transposed=False
    )
    return scales_schedule(search, native, threads, misalignment if threads else 0).key.build()


@pytest.mark.usefixtures("_nvrtc")
@each_kind
def test_nvrtc_compiles_schedules(kind):
    def check(seed):
        with schedules(kind, seed):
            assert machine(cubin(random_work(seed), 90)) == ELF_CUDA

    for_seeds(2, f"quantised, nvrtc {kind}", check)


@pytest.mark.usefixtures("_nvrtc")
@pytest.mark.parametrize("fit", Fit)
def test_nvrtc_compiles_the_search_for_scales(fit):
    source = render_c(scales_kernel(fit, target_for(90).native, 128), CUDA)
    assert machine(compile_cubin(source, 90)) == ELF_CUDA


def test_schedules_compile_for_aarch64():
    for_seeds(6, "quantised, aarch64", lambda seed: check_aarch64(random_work(seed)))


@pytest.mark.parametrize("fit", Fit)
def test_the_search_for_scales_compiles_for_aarch64(fit):
    source = render_llvm([scales_kernel(fit, frozenset(["division"]), 0)], x86=False)
    assert undefined_symbols(aarch64_object_of_text(source)) == []
