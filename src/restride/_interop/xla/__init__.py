"""Conversions as custom calls in XLA's programs, on XLA's own buffers and stream.

A custom call names a *handler*, a C function that XLA calls with a *frame*: the buffers, and the call's attributes.
Our one attribute is the number of a `XlaCall`. The first time, the handler goes to Python, which runs the call through
the engine and leaves a shortcut. From then on it launches the kernel by itself, and needs no interpreter lock.
"""

from restride._interop.xla.calls import XlaCall
from restride._interop.xla.handlers import custom_call

__all__ = ["XlaCall", "custom_call"]
