"""Naming devices, and what is said of those that are missing."""

import os
import sys
import types

import numpy as np
import pytest

import restride as rs
from tests.support.backends import need, queue_in_a_new_context
from tests.support.processes import in_new_process


def test_every_back_end_is_listed():
    infos = rs.devices()
    assert [*dict.fromkeys(info.name.partition(":")[0] for info in infos)] == ["cpu", "cuda", "opencl"]
    assert all(info.description and info.features for info in infos if info.available)


def test_a_listed_name_is_a_device(backend):
    name = next(info.name for info in rs.devices() if info.name.startswith(backend.name) and info.available)
    for device in (name, name.upper()):
        assert backend.get(rs.convert(np.float32([[1, 2]]), "HW", "WH", device=device)).tolist() == [[1], [2]]


def test_opencl_gpus_come_first(opencl):
    cl = need("pyopencl", "opencl")
    names = [info.name for info in rs.devices() if info.name.startswith("opencl") and info.available]
    is_gpu = [bool(rs.opencl.default_queue(name).device.type & cl.device_type.GPU) for name in names]
    assert is_gpu == sorted(is_gpu, reverse=True)


def test_an_index_beyond_the_last_device(gpu):
    with pytest.raises(rs.DeviceError, match=f"there is no {gpu.name}:99"):
        rs.convert(np.ones(2), "C", "C", device=f"{gpu.name}:99")


@pytest.mark.parametrize("device", ["", "cuda:", "cuda:-1", "opencl:x", "cpu:0:0", 0, 1.5])
def test_what_names_no_device(device):
    with pytest.raises(rs.ArgumentError, match="unknown device"):
        rs.convert(np.ones(2), "C", "C", device=device)


def print_problems(hidden):
    sys.modules.update(dict.fromkeys(hidden))
    for info in rs.devices()[1:]:
        with pytest.raises(rs.DeviceError) as refused:
            rs.convert(np.ones(2), "C", "C", device=info.name)
        assert (info.available, str(refused.value)) == (False, info.problem)
        print(info.problem)
    assert rs.convert(np.ones(2), "C", "C").tolist() == [1, 1]


def test_a_missing_package_is_named():
    cuda, opencl = in_new_process(print_problems, ["cuda", "cuda.bindings", "pyopencl"]).splitlines()
    assert "cuda13 extra" in cuda
    assert "opencl extra" in opencl


def test_a_missing_driver_or_gpu_is_named():
    need("cuda.bindings", "nvrtc")
    problems = in_new_process(print_problems, ["pyopencl"], env={"CUDA_VISIBLE_DEVICES": ""})
    assert "driver" in problems.splitlines()[0]


def with_a_first_driver_that_builds_nothing(is_the_only_one):
    import pyopencl as cl

    from restride._runtime.opencl import device

    working = rs.opencl.default_queue().device
    device._own_device.cache_clear()
    device.physical_devices = lambda: [working] * (1 if is_the_only_one else 2)
    broken, build = device.opencl_device(0).context, cl.Program.build

    def build_unless_broken(program, options, *others, **keywords):
        return build(program, options + ["-Dvoid=?"] * (program.context == broken), *others, **keywords)

    cl.Program.build = build_unless_broken
    first, *others = (info for info in rs.devices() if info.name.startswith("opencl"))
    assert "can build nothing" in first.problem
    assert all(info.available for info in others)
    for name in ["opencl:0", *["opencl"] * is_the_only_one]:
        with pytest.raises(rs.DeviceError, match="can build nothing"):
            rs.convert(np.ones(2), "C", "C", device=name)
    if not is_the_only_one:
        assert rs.convert(np.ones(2), "C", "C", device="opencl").context != broken


@pytest.mark.parametrize("is_the_only_one", [False, True])
def test_a_driver_that_builds_nothing_is_reported_and_passed_over(opencl, is_the_only_one):
    in_new_process(
        with_a_first_driver_that_builds_nothing, is_the_only_one, env={"RESTRIDE_CACHE_DIR": os.devnull}
    )


def without_shared_virtual_memory():
    import pyopencl as cl
    import pyopencl.array

    x = pyopencl.array.to_device(
        queue_in_a_new_context(rs.opencl.default_queue().device), np.float32([[1, 2]])
    )
    hidden = types.ModuleType("pyopencl")
    vars(hidden).update({name: each for name, each in vars(cl).items() if "svm" not in name.lower()})
    from restride._runtime.arrays import opencl_arrays
    from restride._runtime.opencl import driver

    opencl_arrays.cl, driver._imported = hidden, lambda: (hidden, os.getpid())
    assert rs.convert(rs.convert(x, "HW", "WH"), "WH", "WH", device="cpu").tolist() == [[1], [2]]


def test_a_pyopencl_that_was_built_for_opencl_1_2(opencl):
    in_new_process(without_shared_virtual_memory)


@pytest.mark.parametrize(
    ("driver_version", "capability", "advice"),
    [
        (11080, 90, "newer than NVIDIA's driver.*cuda12"),
        (99000, 30, "dropped sm_30.*cuda12"),
        (99000, 990, "CUDA 99"),
    ],
)
def test_an_nvrtc_that_does_not_fit_names_what_to_install(monkeypatch, driver_version, capability, advice):
    need("cuda.bindings.nvrtc", "nvrtc")
    from restride._runtime.cuda import driver

    monkeypatch.setattr(
        driver, "driver", lambda: types.SimpleNamespace(cuDriverGetVersion=lambda: (0, driver_version))
    )
    with pytest.raises(rs.DeviceError, match=advice):
        driver.check_versions(capability)
