"""Declares restride's operators as soon as PyTorch is imported, so that a saved program that calls them loads.

PyTorch has no way to ask for an operator that it does not know, and restride must not import it. So this waits
among Python's finders of modules, and changes nothing about how PyTorch is found or loaded.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
from typing import Any


def declare_operators_with_pytorch() -> None:
    if sys.modules.get("torch") is None:
        sys.meta_path.insert(0, _Finder())
    else:
        _declare()


def _declare() -> None:
    # This must never break an import. The first call that needs an operator tries again, and says what is wrong.
    with contextlib.suppress(Exception):
        importlib.import_module("restride._interop.pytorch_schemas")


class _Finder:
    _is_asking = False
    """Another finder that asks all the others would ask this one again. Python's import lock is held meanwhile."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._is_asking:
            return None
        self._is_asking = True
        try:
            specs = (
                each.find_spec(name, path, target) for each in sys.meta_path if hasattr(each, "find_spec")
            )
            spec = next(filter(None, specs), None)
        finally:
            self._is_asking = False
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _declare()
