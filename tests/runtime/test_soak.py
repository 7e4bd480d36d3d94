import sys

import pytest

from tests import soak
from tests.support.processes import in_new_process


def short_soak(device):
    assert len(soak.soak(device, 12)) == soak.ROUNDS


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and reads /proc")
@pytest.mark.slow("opencl")
def test_threads_forks_and_interrupts_together(backend):
    in_new_process(short_soak, backend.name)
