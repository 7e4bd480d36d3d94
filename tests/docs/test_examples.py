"""Runs the manual's examples. Those of one page share a folder and their variables."""

import filecmp
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from restride._cli import main
from tests.docs.pages import PAGES, commands_in, fences_in
from tests.docs.readme_model import write_readme_model
from tests.support.backends import need, open_backend, unavailable
from tests.support.processes import ROOT
from tests.weights.checkpoints import float_model, write_folder, write_model


def _write_models():
    write_model("gptq", folder="llama-gptq")
    write_folder(float_model(), folder="llama", dtype="bfloat16")


# The files that a page expects its reader to have.
GIVEN = {"README.md": write_readme_model, "docs/checkpoints.md": _write_models}

# Commands that are shown, but that are long runs of their own in the checkout.
_NOT_AN_EXAMPLE = re.compile(r"-m benchmarks|pip install|\./run-|examples/")
_NEEDS_A_SHELL = re.compile(r" (>|\||&&) ")


def examples_in(page, *, on_cuda):
    return [
        fence
        for fence in fences_in(page)
        if fence.language in ("python", "console") and fence.needs_cuda == on_cuda
    ]


def run_python(page, fence, variables):
    for package in re.findall(r"^(?:import|from) (\w+)", fence.code, re.MULTILINE):
        need(package, "cuda-peers" if fence.needs_cuda else "peers")
    if fence.needs_cuda and "torch" in fence.code and not need("torch").cuda.is_available():
        unavailable("cuda-peers", "this PyTorch has no CUDA support")
    # With the page's own line numbers, a traceback shows the example.
    exec(compile("\n" * fence.line + fence.code, ROOT / page, "exec"), variables)


def run_command(command):
    if _NOT_AN_EXAMPLE.search(command):
        pytest.skip(f"too long a run for a test: {command}")
    if command.startswith("cc ") and (os.name == "nt" or not shutil.which("cc")):
        unavailable("cc", "the example needs cc and a POSIX shell")
    if command.startswith("restride ") and not _NEEDS_A_SHELL.search(command):
        with pytest.raises(SystemExit) as ending:
            main(shlex.split(command, comments=True)[1:])
        assert ending.value.code == 0, command
    else:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        subprocess.run(command, shell=True, check=True, env=os.environ | {"PATH": path})


def run_example(page, fence, variables):
    if re.search(r"""opencl["':]|pyopencl|\.opencl\.|--device opencl""", fence.code):
        open_backend("opencl")
    if fence.language == "python":
        run_python(page, fence, variables)
        return
    for command in commands_in(fence):
        run_command(command)


@pytest.mark.parametrize(
    ("page", "device"),
    [
        (page, device)
        for page in PAGES
        for device in ("cpu", "cuda")
        if examples_in(page, on_cuda=device == "cuda")
    ],
)
def test_the_examples_run(page, device, tmp_path, monkeypatch):
    open_backend(device)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path / "cache"))
    if page in GIVEN:
        GIVEN[page]()

    variables, skipped = {"__name__": "example"}, []
    for fence in examples_in(page, on_cuda=device == "cuda"):
        try:
            run_example(page, fence, variables)
        except pytest.skip.Exception as skip:
            skipped.append(f"line {fence.line}: {skip.msg}")

    for drawn in tmp_path.glob("*.svg"):
        shown = ROOT / "docs" / "pictures" / drawn.name
        assert filecmp.cmp(drawn, shown, shallow=False), f"{shown} is not what its command draws"
    for drawn in tmp_path.glob("*.png"):
        if (shown := ROOT / "docs" / "pictures" / drawn.name).exists():
            np.testing.assert_array_equal(Image.open(drawn), Image.open(shown))
    if skipped:
        pytest.skip(f"the other examples of {page} ran, but not " + "; ".join(skipped))
