import contextlib
import os

import pytest

from tests.support.cases import schedules


@pytest.fixture
def _affordable_kernels(request):
    """PoCL takes seconds over each tiled kernel of 4-bit codes, so at the lowest effort it gathers.

    The random conversions still run tiles there, and the schemes run theirs under Oclgrind.
    """
    backends = [request.getfixturevalue(name) for name in ("backend", "gpu") if name in request.fixturenames]
    is_lowest_effort = os.environ.get("RESTRIDE_TEST_EFFORT", "1") == "1"
    gathers = is_lowest_effort and any(backend.compiles_slowly for backend in backends)
    with schedules("gather") if gathers else contextlib.nullcontext():
        yield
