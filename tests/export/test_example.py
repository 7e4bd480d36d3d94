"""The example builds with CMake, and its engine sees the frame."""

import ctypes.util
import shutil
import sys

import pytest

from tests.export.toolchains import TOOLCHAINS, run
from tests.support.backends import unavailable
from tests.support.processes import ROOT


@pytest.mark.slow
def test_the_example_feeds_xnnpack(tmp_path):
    TOOLCHAINS["c++"].check_installed()
    if not (shutil.which("cmake") and ctypes.util.find_library("XNNPACK")):
        unavailable("engine", "the example needs CMake and XNNPACK")
    run("cmake", "-S", ROOT / "examples" / "engine", "-B", tmp_path, f"-DPython_EXECUTABLE={sys.executable}")
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "feed_engine").endswith(b"found around (860, 260).\n")
