"""Naming devices, and what is said of those that are missing."""

import sys

import numpy as np
import pytest

import restride as rs
from tests.support.backends import need
from tests.support.processes import in_new_process


def test_every_back_end_is_listed():
    infos = rs.devices()
    assert [*dict.fromkeys(info.name.partition(":")[0] for info in infos)] == ["cpu", "cuda", "opencl"]
    assert all(info.description and info.features for info in infos if info.available)


def test_a_listed_name_is_a_device(backend):
    name = next(info.name for info in rs.devices() if info.name.startswith(backend.name))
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
