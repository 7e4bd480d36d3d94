"""Checks a base install of restride. `.ci/check-packages` runs it from outside the checkout."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
from PIL import Image

import restride as rs

package = Path(rs.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is not the installed copy"
assert (package / "py.typed").exists()
assert metadata.version("restride") == rs.__version__
assert "LICENSE" in {file.name for file in metadata.files("restride")}

installed = {distribution.name.lower() for distribution in metadata.distributions()}
assert not [name for name in installed if name.startswith(("cuda", "nvidia", "pyopencl", "torch"))]
assert [device.name for device in rs.devices() if device.available] == ["cpu"]
assert all(getattr(rs, name) for name in [*rs.__all__, "opencl", "weights"])

photo = np.random.default_rng(0).integers(0, 256, (30, 50, 3), np.uint8)
expected = np.zeros((1, 1, 30, 50, 4), np.float16)
expected[..., :3] = (photo - np.float32(128)) / 64
assert np.array_equal(rs.convert(photo, "HWC", "mnn.NC4HW4", dtype="float16", mean=128, std=64), expected)

Image.fromarray(photo).save("photo.png")
arguments = "convert photo.png input.bin --to mnn.NC4HW4 --dtype float16 --mean 128 --std 64"
subprocess.run([Path(sys.executable).with_name("restride"), *arguments.split()], check=True)
assert Path("input.bin").read_bytes() == expected.tobytes()
