"""Compilers, and what runs their programs."""

import ctypes
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from tests.support.backends import unavailable

STRICT = ["-Wall", "-Wextra", "-Werror"]
_WASI = Path(__file__).with_name("wasi.js")
_SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
# The stack that gcc 13 fakes to find uses after a return is not aligned for vectors of 64 bytes.
_SANITIZERS += " --param asan-use-after-return=0"


def run(*command, **options):
    """What it printed, given that it succeeded."""
    done = subprocess.run(list(map(str, command)), capture_output=True, check=False, **options)
    assert done.returncode == 0, (done.stderr + done.stdout[:2000]).decode(errors="replace")[:6000]
    return done.stdout


class Toolchain(NamedTuple):
    line: str
    runner: str = ""
    needs: str = "cc"
    """As RESTRIDE_TEST_REQUIRE calls it."""
    libraries: str = ""

    def check_installed(self):
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            pytest.skip("exports are compiled on x86-64 Linux, also for other machines")
        for program in (self.line.split()[0], *self.runner.split()[:1]):
            if not shutil.which(program):
                unavailable(self.needs, f"{program} is not installed")

    def build(self, sources, program):
        """The command that runs it."""
        self.check_installed()
        strict = ["-Werror", "all-warnings"] if self.needs == "nvcc" else STRICT
        run(*self.line.split(), *strict, *sources, "-o", program, *self.libraries.split())
        return [*self.runner.split(), program]


# In gcc's own dialect of C, and always in C++, multiplies and adds are fused where the machine can.
TOOLCHAINS = {
    "native": Toolchain("gcc -std=gnu11 -O2 -march=native"),
    "sse2": Toolchain("gcc -std=c11 -O1 -pedantic"),
    "plain": Toolchain("gcc -std=c11 -O0 -DVECTOR_BYTES=0"),
    "c++": Toolchain("g++ -x c++ -std=c++11 -O3 -march=native -mno-avx512f -DSTREAM_FROM_BYTES=1"),
    "sanitized": Toolchain(f"gcc -std=c11 -O0 -march=native -DSTREAM_FROM_BYTES=1 {_SANITIZERS}"),
    "aarch64": Toolchain("aarch64-linux-gnu-gcc -O2 -static", "qemu-aarch64", "cross"),
    "armv7": Toolchain("arm-linux-gnueabihf-gcc -O2 -mfpu=neon-vfpv4 -static", "qemu-arm", "cross"),
    "clang": Toolchain(
        "clang -std=c11 -O2 -march=native -ffp-contract=fast -DSTREAM_FROM_BYTES=1", needs="clang"
    ),
    "clang++": Toolchain("clang++ -x c++ -std=c++17 -O1", needs="clang"),
    "clang-aarch64": Toolchain(
        "clang --target=aarch64-linux-gnu -O3 -static -fuse-ld=lld", "qemu-aarch64", "clang"
    ),
    "clang-armv7": Toolchain(
        "clang --target=armv7a-linux-gnueabihf -mfpu=neon -O2 -static -fuse-ld=lld", "qemu-arm", "clang"
    ),
    "wasm32": Toolchain(
        "clang --target=wasm32-wasi -std=c11 -O2 -msimd128", f"node --no-warnings {_WASI}", "wasm"
    ),
}
OPENCL = Toolchain("gcc -std=c11 -O1", needs="opencl-headers", libraries="-lOpenCL")
NVCC = Toolchain("nvcc -arch=native --use_fast_math", needs="nvcc")


def loaded(files, flags=""):
    """A function that calls an export's functions by name, with arrays and integers."""
    library = files[1].with_suffix(".so")
    Toolchain(f"gcc -O1 -shared -fPIC {flags}").build(files[1:2], library)
    library = ctypes.CDLL(str(library))

    def call(name, *arguments):
        function = getattr(library, name)
        function.restype = ctypes.c_int if name in ("f", "f_part") else ctypes.c_int64
        return function(
            *(
                ctypes.c_int64(each.ctypes.data if isinstance(each, np.ndarray) else each)
                for each in arguments
            )
        )

    return call
