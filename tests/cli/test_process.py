"""What only a process of its own shows: limits, signals and start-up."""

import os
import signal
import stat
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pytest

import restride as rs
from tests.cli.samples import assert_equal, counting, nchw4c, noise, npy_bytes, safetensors_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these limits and signals are those of Linux")

MIB = 1 << 20
X = counting(2, 3, 40, 50)
OLD = b"what was there before"

# Every thread reserves address space, so a cap on it means the same only with the same threads.
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(Path(rs.__file__).parents[1]), *filter(None, sys.path)]),
    "RESTRIDE_NUM_THREADS": "2",
    "OPENBLAS_NUM_THREADS": "1",
}


def start(line, **limits):
    """`limits` are those of `resource`, such as AS for the address space, which counts mapped files too."""
    setting = "".join(
        f"resource.setrlimit(resource.RLIMIT_{name}, ({n}, {n}));" for name, n in limits.items()
    )
    interruptible = "signal.signal(signal.SIGINT, signal.default_int_handler)"
    program = f"import resource, signal, restride._cli; {setting} {interruptible}; restride._cli.main()"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", program, *line.split()], env=ENVIRONMENT, **pipes)


def finish(process):
    _, err = process.communicate(timeout=120)
    return process.returncode, err


def files():
    return sorted(path.name for path in Path().iterdir())


@pytest.fixture(autouse=True)
def _files(restride):
    np.save("x.npy", X)
    Path("y.npy").write_bytes(OLD)


@pytest.mark.slow
def test_converts_a_file_larger_than_its_memory():
    side, cap = 26_000, 640 * MIB
    rng = np.random.default_rng(0)
    rows, columns = (np.append(rng.choice(side - 1, 300, replace=False), side - 1) for _ in range(2))
    source = np.lib.format.open_memmap("x.npy", "w+", "uint8", (side, side))
    source[np.ix_(rows, columns)] = marks = rng.integers(1, 256, (301, 301), "uint8")
    source.flush()
    assert source.nbytes > cap

    assert finish(start("convert x.npy y.npy --from RC --to CR", AS=cap)) == (0, "")
    result = np.load("y.npy", mmap_mode="r")
    assert_equal(result[np.ix_(columns, rows)].T, marks)
    assert np.count_nonzero(result) == marks.size
    for name in files():
        Path(name).unlink()


def huge_png():
    header = b"IHDR" + (13_000).to_bytes(4) * 2 + bytes([8, 6, 0, 0, 0])
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + zlib.crc32(header).to_bytes(4) + b"\0\0\1\0IDAT"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff{"),
        ("a.npy", npy_bytes("{'descr': '<f8', 'fortran_order': True, 'shape': (99999, 99999, 99999)}")),
        ("a.safetensors", (1 << 40).to_bytes(8, "little") + b"{"),
        (
            "a.safetensors",
            safetensors_bytes({"x": {"dtype": "U8", "shape": [1 << 50], "data_offsets": [0, 1 << 50]}}),
        ),
        ("a.safetensors", safetensors_bytes(b'{"x":[' + b"[]," * 7_000_000 + b"0]}")),
        ("a.png", huge_png()),
    ],
    ids=[
        "npy header",
        "npy shape",
        "safetensors header",
        "safetensors shape",
        "safetensors values",
        "png size",
    ],
)
@pytest.mark.slow
def test_refuses_absurd_sizes_within_little_memory_and_time(name, data):
    Path(name).write_bytes(data)
    status, err = finish(start(f"convert {name} y.npy --from HWC --to CHW", AS=640 * MIB, CPU=10))
    assert (status, err.count("\n")) == (1, 1)
    assert err.startswith(f"restride: cannot read '{name}'")


@pytest.mark.parametrize("target", ["y.npy", "y.npz"])
def test_a_write_that_fails_leaves_the_old_output(target):
    Path("y.npy").rename(target)
    status, err = finish(start(f"convert x.npy {target} --from NCHW --to NHWC", FSIZE=10_000))
    assert (status, err) == (1, f"restride: cannot write '{target}': file too large\n")
    assert (files(), Path(target).read_bytes()) == (["x.npy", target], OLD)


@pytest.mark.parametrize("suffix", ["jpg", "bmp", "ppm", "tif", "png"])
@pytest.mark.slow
def test_a_disk_that_fills_with_a_pictures_last_byte_leaves_the_old_output(restride, suffix):
    np.save("x.npy", noise(60, 70, 3))
    target, line = Path(f"y.{suffix}"), f"convert x.npy y.{suffix} --from HWC"
    restride(line)
    length = target.stat().st_size
    target.write_bytes(OLD)
    assert finish(start(line, FSIZE=length - 1)) == (
        1,
        f"restride: cannot write '{target}': file too large\n",
    )
    assert target.read_bytes() == OLD


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_the_old_output(number):
    np.lib.format.open_memmap("x.npy", "w+", "uint8", (30_000, 30_000))
    process = start("convert x.npy y.npy --from RC --to CR")
    while process.poll() is None and not any(path.stat().st_size for path in Path().glob(".restride-*")):
        time.sleep(0.01)
    process.send_signal(number)
    status, err = finish(process)
    assert (status, err.strip()) == (128 + number, "")
    assert (files(), Path("y.npy").read_bytes()) == (["x.npy", "y.npy"], OLD)


def test_converts_in_place_through_a_link_and_keeps_the_mode(restride):
    Path("x.npy").chmod(0o640)
    Path("link.npy").symlink_to("x.npy")
    restride("convert x.npy link.npy --from NCHW --to NCHW4c")
    assert_equal(np.load("x.npy"), nchw4c(X))
    assert (Path("link.npy").is_symlink(), stat.S_IMODE(Path("x.npy").stat().st_mode)) == (True, 0o640)


def test_help_does_not_load_the_engine():
    command = [sys.executable, "-X", "importtime", "-m", "restride", "convert", "--help"]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--from-dtype" in done.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "llvmlite", "PIL", "restride._api"}
