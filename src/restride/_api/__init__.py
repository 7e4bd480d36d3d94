"""The public face of a tensor's conversion. It sends arrays that a framework is tracking to `_interop`."""

from restride._api.functions import Rounding, convert, permute, plan
from restride._api.patterns import rearrange
from restride._api.plans import Plan

__all__ = ["Plan", "Rounding", "convert", "permute", "plan", "rearrange"]
