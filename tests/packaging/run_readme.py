"""Runs each of the README's examples by itself, with the restride that is installed beside this Python."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.docs.pages import commands_in, fences_in
from tests.docs.readme_model import write_readme_model

# The examples must not see the checkout.
os.environ.pop("PYTHONPATH", None)
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

examples = [fence for fence in fences_in("README.md") if fence.language in ("python", "console")]
assert examples

for fence in examples:
    print(f"  README.md, line {fence.line}", flush=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_readme_model()
        if fence.language == "python":
            subprocess.run([sys.executable, "-c", fence.code], check=True, stdout=subprocess.DEVNULL)
        else:
            for command in commands_in(fence):
                subprocess.run(command, shell=True, check=True, stdout=subprocess.DEVNULL)
