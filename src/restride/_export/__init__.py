"""Writing a conversion out as source code.

A `Subject` says what is exported. It is described and lowered several times, with symbols for its open extents: each
*case* is a kernel with its guards, and the last has none. A `Language` wraps those in the public functions.
"""

from restride._export.api import export, export_frame

__all__ = ["export", "export_frame"]
