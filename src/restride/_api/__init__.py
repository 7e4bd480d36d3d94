"""The public face of a tensor's conversion. It sends arrays that a framework is tracking to `_interop`."""

from restride._api.functions import Rounding, convert, permute, plan
from restride._api.indexed import quantize
from restride._api.patterns import rearrange
from restride._api.plans import Plan
from restride._runtime.bad_ids import check_ids

__all__ = ["Plan", "Rounding", "check_ids", "convert", "permute", "plan", "quantize", "rearrange"]
