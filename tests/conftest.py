import collections
import contextlib
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

from restride import Error
from tests.support.backends import lack_behind, need, open_backend, unavailable
from tests.support.command import Command
from tests.support.processes import in_new_process

pytest.register_assert_rewrite("tests.support.cases", "tests.support.oracle")

# JAX would take three quarters of a GPU's memory, in each process of a parallel run.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# An earlier test's graph or CuPy array would spoil a capture if Python collected it meanwhile.
os.environ.setdefault("TORCH_CUDAGRAPH_GC", "1")
# PoCL spends two thirds of its time optimising kernels that then run for microseconds.
os.environ.setdefault("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")

# Compiling makes the first example of each kind slow, and the fixtures hold no state that an example changes.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take long, as CI does")


def _is_slow(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    backends = {*item.fixturenames, parameters.get("backend"), parameters.get("gpu")}
    marks = item.iter_markers("slow")
    return "oclgrind_log" in item.fixturenames or any(backends.issuperset(mark.args) for mark in marks)


def pytest_runtest_setup(item):
    if _is_slow(item) and not item.config.getoption("--slow"):
        pytest.skip("they take long; pass --slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Error as error:
        if lack := lack_behind(error):
            pytest.skip(f"the OpenCL device has {lack}, and says so")
        raise


def pytest_terminal_summary(terminalreporter):
    """One line for each reason, where pytest would give one for each place."""
    reasons = (
        report.longrepr[2].removeprefix("Skipped: ") for report in terminalreporter.stats.get("skipped", ())
    )
    for reason, count in collections.Counter(reasons).most_common():
        terminalreporter.write_line(f"{count} skipped: {reason}")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if "everything" in os.environ.get("RESTRIDE_TEST_REQUIRE", "").split(",") and reporter.stats.get(
        "skipped"
    ):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        # PoCL compiles a kernel once more to give its binary. Tests of the cache run in processes of their own.
        patch.setattr("restride._runtime.opencl.device.OpenCl._binary_of", lambda device, program: b"")
        yield


@pytest.fixture(params=["cpu", "cuda", "opencl"])
def backend(request):
    return open_backend(request.param)


@pytest.fixture(params=["cuda", "opencl"])
def gpu(request):
    return open_backend(request.param)


@pytest.fixture
def cpu():
    return open_backend("cpu")


@pytest.fixture
def cuda():
    return open_backend("cuda")


@pytest.fixture
def opencl():
    return open_backend("opencl")


@pytest.fixture
def _affordable_kernels(request):
    """PoCL takes seconds over each tiled kernel of 4-bit codes or of frames, so at the lowest effort it gathers.

    Some random conversions still run tiles there, and each scheme and pixel format runs its own under Oclgrind.
    """
    from tests.support.cases import schedules  # only now, so that pytest rewrites its assertions

    names = [name for name in ("backend", "gpu", "opencl") if name in request.fixturenames]
    is_lowest_effort = os.environ.get("RESTRIDE_TEST_EFFORT", "1") == "1"
    gathers = is_lowest_effort and any(request.getfixturevalue(name).compiles_slowly for name in names)
    with schedules("gather") if gathers else contextlib.nullcontext():
        yield


@pytest.fixture
def cuda_torch(cuda):
    torch = need("torch")
    if not torch.cuda.is_available():
        unavailable("cuda-peers", "this PyTorch has no CUDA support")
    return torch


@pytest.fixture
def cupy(cuda):
    return need("cupy", "cuda-peers")


@pytest.fixture
def oclgrind_log(tmp_path):
    """Runs a function under Oclgrind, which exits 0 whatever it finds, and returns what it found."""
    need("pyopencl", "oclgrind")
    if not shutil.which("oclgrind"):
        unavailable("oclgrind", "it is not installed")

    def run(function, *arguments):
        log = tmp_path / "oclgrind.log"
        under = ["oclgrind", "--data-races", "--uniform-writes", "--log", str(log)]
        in_new_process(function, *arguments, under=under)
        return log.read_text()

    return run


@pytest.fixture
def restride(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "100")
    return Command(capsys)
