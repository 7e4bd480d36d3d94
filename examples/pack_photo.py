"""A photograph into MNN's packed float16 input: normalised, cast, padded and laid out in one pass.

NumPy does the same job as a check, and both are timed.
"""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
from skimage import data

import restride as rs

# ImageNet's statistics, in the photograph's units.
MEAN = np.array([123.675, 116.28, 103.53], np.float32)
STD = np.array([58.395, 57.12, 57.375], np.float32)


def pack_with_restride(photo: np.ndarray) -> np.ndarray:
    return rs.convert(photo, "HWC", "mnn.NC4HW4", dtype="float16", mean=MEAN, std=STD)


def pack_with_numpy(photo: np.ndarray) -> np.ndarray:
    height, width, channels = photo.shape
    packed = np.zeros((1, 1, height, width, 4), np.float16)
    for channel in range(channels):
        packed[0, 0, :, :, channel] = (photo[:, :, channel] - MEAN[channel]) * (1 / STD[channel])
    return packed


def milliseconds(pack: Callable[[np.ndarray], np.ndarray], photo: np.ndarray, *, calls: int) -> float:
    """The median time of a call."""
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        pack(photo)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main() -> None:
    photo = data.astronaut()
    first_call = milliseconds(pack_with_restride, photo, calls=1)
    packed, expected = pack_with_restride(photo), pack_with_numpy(photo)
    if packed.shape != expected.shape or packed.tobytes() != expected.tobytes():
        sys.exit("restride and NumPy give different bytes")

    ours, numpys = (milliseconds(pack, photo, calls=50) for pack in (pack_with_restride, pack_with_numpy))
    print(f"from      HWC, {photo.dtype}, {photo.shape}")
    print(f"to        mnn.NC4HW4, {packed.dtype}, {packed.shape}: the same bytes as NumPy's")
    print(f"NumPy     {numpys:7.3f} ms")
    print(f"restride  {ours:7.3f} ms, {numpys / ours:.1f} times as fast")
    print(f"The first call, which loads the compiler and builds the kernel, took {first_call:.0f} ms.")


if __name__ == "__main__":
    main()
