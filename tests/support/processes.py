"""Running a test's function in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
_HUNG_AFTER_SECONDS = 600


def run_python(code, *, env=None, under=()):
    """What the code prints. It must succeed. A variable that `env` maps to None is unset."""
    variables = {name: value for name, value in (os.environ | (env or {})).items() if value is not None}
    done = subprocess.run(
        [*under, sys.executable, "-c", code],
        cwd=ROOT,
        env=variables,
        capture_output=True,
        text=True,
        timeout=_HUNG_AFTER_SECONDS,
        check=False,
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stderr[-4000:]}"
    return done.stdout.strip()


def in_new_process(function, *arguments, **options):
    """Call a module's top-level function, whose arguments must be literals."""
    name = function.__name__
    return run_python(f"from {function.__module__} import {name}; {name}(*{arguments!r})", **options)
