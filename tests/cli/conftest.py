import pytest

from tests.weights.checkpoints import snapshot


@pytest.fixture
def run(restride):
    return restride


@pytest.fixture
def refusal(run):
    """Returns the complaint, having checked that no file has changed."""

    def refuse(line="repack in out --to awq"):
        before = snapshot()
        complaint = run.refuses(line)
        assert snapshot() == before
        return complaint

    return refuse
