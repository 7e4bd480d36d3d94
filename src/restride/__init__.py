"""Convert tensors between memory layouts and precisions, in one compiled pass at the speed of a copy.

import restride as rs

y = rs.convert(x, "NCHW", "NCHW4c", dtype="float16")
x = rs.convert(y, "NCHW4c", "NCHW", sizes={"C": 3})
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from restride._base.errors import (
    ArgumentError,
    ArgumentTypeError,
    DeviceError,
    Error,
    FileError,
    FormatError,
    OutOfMemoryError,
)
from restride._base.setting_up import imported
from restride._interop.pytorch_import import declare_operators_with_pytorch as _declare_operators

if TYPE_CHECKING:
    from restride._api import Plan, check_ids, convert, permute, plan, quantize, rearrange
    from restride._export import export, export_frame
    from restride._format.formats import Format
    from restride._format.quant import Quant
    from restride._frames import Frame, Letterbox, Preprocessor, from_frame, letterbox, preprocessor, to_frame
    from restride._inspect.identify import identify
    from restride._inspect.match import Match
    from restride._runtime.arrays.cuda_arrays import DeviceArray
    from restride._runtime.devices import DeviceInfo, devices

__version__ = "0.2.0"

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "DeviceArray",
    "DeviceError",
    "DeviceInfo",
    "Error",
    "FileError",
    "Format",
    "FormatError",
    "Frame",
    "Letterbox",
    "Match",
    "OutOfMemoryError",
    "Plan",
    "Preprocessor",
    "Quant",
    "check_ids",
    "convert",
    "devices",
    "export",
    "export_frame",
    "from_frame",
    "identify",
    "letterbox",
    "permute",
    "plan",
    "preprocessor",
    "quantize",
    "rearrange",
    "to_frame",
]

# The engine is imported on first use, so that importing restride costs next to nothing.
_HOMES = {
    "convert": "_api",
    "permute": "_api",
    "plan": "_api",
    "rearrange": "_api",
    "quantize": "_api",
    "check_ids": "_api",
    "export": "_export",
    "export_frame": "_export",
    "DeviceArray": "_runtime.arrays.cuda_arrays",
    "Format": "_format.formats",
    "Frame": "_frames",
    "Letterbox": "_frames",
    "letterbox": "_frames",
    "from_frame": "_frames",
    "to_frame": "_frames",
    "Preprocessor": "_frames",
    "preprocessor": "_frames",
    "Plan": "_api",
    "Quant": "_format.quant",
    "DeviceInfo": "_runtime.devices",
    "devices": "_runtime.devices",
    "Match": "_inspect.match",
    "identify": "_inspect.identify",
}

_declare_operators()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("opencl", "weights"):
            return imported(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(imported(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted([*__all__, "__version__", "opencl", "weights"])
