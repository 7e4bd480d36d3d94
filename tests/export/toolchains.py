"""Compilers, and what runs their programs."""

import platform
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest

from tests.support.backends import unavailable

STRICT = ["-Wall", "-Wextra", "-Werror"]
_SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"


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
    "c++": Toolchain("g++ -x c++ -std=c++11 -O3 -march=native -mno-avx512f"),
    "sanitized": Toolchain(f"gcc -std=c11 -O0 -march=native {_SANITIZERS}"),
    "aarch64": Toolchain("aarch64-linux-gnu-gcc -O2 -static", "qemu-aarch64", "cross"),
    "armv7": Toolchain("arm-linux-gnueabihf-gcc -O2 -mfpu=neon-vfpv4 -static", "qemu-arm", "cross"),
    "clang": Toolchain("clang -std=c11 -O2 -march=native -ffp-contract=fast", needs="clang"),
    "clang++": Toolchain("clang++ -x c++ -std=c++17 -O1", needs="clang"),
}
OPENCL = Toolchain("gcc -std=c11 -O1", needs="opencl-headers", libraries="-lOpenCL")
NVCC = Toolchain("nvcc -arch=native --use_fast_math", needs="nvcc")
