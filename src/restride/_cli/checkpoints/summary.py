"""What the commands for checkpoints have in common, before and after their work."""

from __future__ import annotations

from collections.abc import Sequence

from restride._cli.checkpoints.describing import UNLOADED
from restride._cli.checkpoints.settings import Settings
from restride._cli.checkpoints.writing import Written
from restride._cli.output import say
from restride._runtime.devices import read_device
from restride._weights import Scheme

_EXAMPLES = 3


def checked_device(device: str) -> str:
    return "cpu" if read_device(device).kind == "cpu" else device


def spell_schemes(schemes: Sequence[Scheme]) -> str:
    return " and ".join(scheme.name for scheme in schemes) or "no scheme"


def examples(names: Sequence[str]) -> str:
    return ", ".join(names[:_EXAMPLES]) + f" and {len(names) - _EXAMPLES:,} more" * (len(names) > _EXAMPLES)


def warn(warning: str | None) -> None:
    """Also for those who asked for quiet."""
    if warning:
        say(f"Warning: {warning}", stderr=True)


def say_what_else(written: Written, settings: Settings | None = None) -> None:
    if written.left_out:
        say(f"Left out, as other weights or links out of the folder: {', '.join(written.left_out)}")
    if written.unlisted:
        say(f"Left out, as the index does not list them: {examples(written.unlisted)}")
    if settings and settings.get("quant_method") == UNLOADED:
        say(
            f"No other library loads a folder with these layers in {settings['scheme']}; restride reads it back"
        )
