"""`restride devices`."""

from __future__ import annotations


def devices() -> None:
    """List the devices, and say why a back end is missing."""
    from restride._cli.output import say
    from restride._runtime.devices import devices as find_devices

    found = find_devices()
    width = max(len(device.name) for device in found) + 2
    for device in found:
        state = filter(None, [device.description, None if device.available else "not available"])
        say(device.name.ljust(width) + ": ".join(state), style="bold" if device.available else "")
        say(" " * width + " ".join((device.problem or ", ".join(device.features)).split()))
