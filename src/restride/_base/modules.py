"""The modules that have been imported, as attributes. A name must have no dot.

Where the code that torch.compile follows names `sys.modules`, it goes through the whole dictionary, and fails if
another thread imports anything meanwhile. Of an object, it reads only the attribute that is asked for.
"""

import sys
from typing import Any


class _Modules:
    pass


loaded: Any = _Modules()
loaded.__dict__ = sys.modules
