"""A dictionary for caches that must not grow."""

from __future__ import annotations

from collections import OrderedDict
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Recent(OrderedDict[_Key, _Value]):
    """The oldest entry goes first. Threads need no lock: at worst, two of them make the same entry."""

    def __init__(self, limit: int = 256) -> None:
        super().__init__()
        self.limit = limit

    def keep(self, key: _Key, value: _Value) -> _Value:
        self[key] = value
        if len(self) > self.limit:
            try:  # noqa: SIM105 (a context manager would take a microsecond)
                self.popitem(last=False)
            except KeyError:
                pass
        return value
