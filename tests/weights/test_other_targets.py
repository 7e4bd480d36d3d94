"""Quantising kernels under tools that watch every access, and for processors that need not be here."""

import random

import numpy as np
import pytest

import restride as rs
from restride._codegen.lower.records import SweepWork
from tests.codegen.test_gpu_schedules import KINDS, simulator
from tests.codegen.test_other_targets import ELF_CUDA, _nvrtc, check_other_platforms, machine  # noqa: F401
from tests.support.cases import random_quantised_case, schedules
from tests.support.internals import cubin, lowering_with, work_of
from tests.support.seeds import for_seeds
from tests.weights import formats, test_formats
from tests.weights.reference import assert_tensors, on, weight
from tests.weights.test_schemes import check_quantize

each_kind = pytest.mark.parametrize("kind", KINDS)
LAYERS = {
    "bfloat16, in tiles": ("bfloat16", "gptq", {}),
    "float16, in tiles": ("float16", "awq", {"symmetric": False}),
    "records": ("float32", "q8_0", {}),
    "float64": ("float64", "matmulnbits", {"symmetric": False}),
    "whole rows": ("float16", "gptq_v2", {"group": -1}),
}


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


def first_work(name):
    dtype, scheme, options = LAYERS[name]
    return work_of(lambda: rs.weights.quantize(weight(64, 256, dtype), scheme, **options))


@pytest.mark.usefixtures("_nvrtc")
@each_kind
def test_nvrtc_compiles_schedules(kind):
    def check(seed):
        with schedules(kind, seed):
            assert machine(cubin(random_work(seed), 90)) == ELF_CUDA

    for_seeds(2, f"quantised, nvrtc {kind}", check)


@pytest.mark.usefixtures("_nvrtc")
@pytest.mark.parametrize("name", [name for name in LAYERS if "tiles" not in name])
def test_nvrtc_compiles_the_search_for_scales(name):
    assert machine(cubin(first_work(name), 90)) == ELF_CUDA


def test_schedules_compile_for_other_platforms():
    for_seeds(6, "quantised, aarch64", lambda seed: check_other_platforms(random_work(seed)))


@pytest.mark.parametrize("name", LAYERS)
def test_the_search_for_scales_compiles_for_other_platforms(name):
    check_other_platforms(first_work(name))


def sweeps_of(case):
    """Those that read the format, write it from bfloat16, and repack it to one that holds its values."""
    works, scheme, tensors = [], formats.scheme_of(case), formats.tensors_of(case)

    def note(real, work, *rest):
        works.append(work)
        return real(work, *rest)

    with lowering_with(note):
        rs.weights.dequantize(tensors, scheme, dtype="float16")
        if case in formats.WRITTEN:
            rs.weights.quantize(weight(8, 2048, "bfloat16"), scheme, **formats.options_of(case))
        if case in REPACKED:
            rs.weights.repack(tensors, scheme, REPACKED[case])
    return [work for work in works if isinstance(work, SweepWork)]


REPACKED = {"mxfp4": "nvfp4_gguf", "q4_k": "mlx4", "iq4_nl": "q8_0", "nvfp4_ct": "nvfp4_modelopt"}
each_format = pytest.mark.parametrize(
    "case",
    [case if case == "nvfp4_ct" else pytest.param(case, marks=pytest.mark.slow) for case in formats.CASES],
)


@pytest.mark.usefixtures("_nvrtc")
@each_format
def test_sweeps_compile_for_cuda_and_other_platforms(case):
    works = sweeps_of(case)
    assert works
    for work in works:
        assert machine(cubin(work, 90)) == ELF_CUDA
        check_other_platforms(work)


def sweep_on_the_simulator():
    backend = simulator()
    for case in formats.CASES:
        test_formats.check_reads(backend, case)
    for case in formats.WRITTEN:
        test_formats.check_writes(backend, case)
    for case, dst in REPACKED.items():
        tensors = formats.tensors_of(case)
        result = rs.weights.repack(on(backend, tensors), case, dst)
        assert_tensors(result, rs.weights.repack(tensors, case, dst), backend.get)


@pytest.mark.slow
def test_oclgrind_finds_nothing_in_the_sweeps(oclgrind_log):
    assert oclgrind_log(sweep_on_the_simulator) == ""
