"""Seeded Hypothesis runs whose length depends on the back end."""

import os
import zlib

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.backends import unless_the_device_lacks_it


def for_seeds(count, label, check):
    """Call `check` with `count` seeds, times RESTRIDE_TEST_EFFORT. Each label has seeds of its own."""
    examples = count * int(os.environ.get("RESTRIDE_TEST_EFFORT", "1"))

    # A smaller seed is no simpler a case, so there is nothing to shrink.
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(st.integers(0, 2**32 - 1).map(lambda seed: seed ^ zlib.crc32(label.encode())))
    def run(seed):
        with unless_the_device_lacks_it():
            check(seed)

    run()
