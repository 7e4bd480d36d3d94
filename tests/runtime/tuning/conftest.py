import pytest

from restride._base.recent import Recent
from restride._runtime import tuned


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """A cache of the test's own, whose results reach no other test's plans."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(folder))
    monkeypatch.setattr(tuned, "_unsaved", Recent())
    tuned.generation += 1
    yield folder
    tuned.generation += 1


@pytest.fixture
def unwritable_cache(cache):
    """A file in the folder's place stops even a superuser."""
    cache.touch()
