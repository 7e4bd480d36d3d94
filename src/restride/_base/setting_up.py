"""One lock around importing and compiling. A fork waits for it, so no child inherits either half done."""

from __future__ import annotations

import _thread
import importlib
import os
from typing import Any

setting_up = _thread.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=setting_up.acquire,
        after_in_parent=setting_up.release,
        after_in_child=setting_up._at_fork_reinit,  # type: ignore[attr-defined]
    )


def imported(module: str) -> Any:
    """For a module that is loaded only when a call first needs it."""
    with setting_up:
        return importlib.import_module(module)
