"""The presets as people look them up."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from restride._format.formats import Format, storage_of
from restride._format.presets import PRESETS
from restride._format.text import options_to_text


class Engine(NamedTuple):
    name: str
    was_run: bool = False
    """Whether its presets were checked against bytes that its own code wrote, and not only its documents."""


_ENGINES = {
    "mnn": Engine("MNN", was_run=True),
    "paddle": Engine("Paddle-Lite", was_run=True),
    "ncnn": Engine("ncnn", was_run=True),
    "trt": Engine("TensorRT"),
    "cudnn": Engine("cuDNN"),
    "cublas": Engine("cuBLAS"),
    "tflite": Engine("TensorFlow Lite"),
    "ascend": Engine("Ascend"),
    "marlin": Engine("Marlin, in vLLM", was_run=True),
    "vllm": Engine("vLLM"),
    "flashinfer": Engine("FlashInfer"),
    "ggml": Engine("llama.cpp", was_run=True),
}


class Entry(NamedTuple):
    name: str
    format: str
    """Written out, without the preset's name."""
    about: str
    engine: Engine


def entries(words: Iterable[str] = ()) -> list[Entry]:
    """The presets that mention all of these words, in any letter case."""
    wanted = [word.casefold() for word in words]
    found = []
    for preset in PRESETS.values():
        vendor, fmt = preset.name.partition(".")[0], Format(preset.name)
        about = preset.about + "".join(f"; {axis} must be 1" for axis in preset.unit_axes)
        about += f"; {' or '.join(preset.dtypes)} only" if preset.dtypes else ""
        about += "".join(f"; {layout} for {bits}-bit types" for bits, layout in preset.other_layouts.items())
        text = fmt.layout + options_to_text(storage_of(fmt).options | {"quant": fmt.quant})
        entry = Entry(preset.name, text, about, _ENGINES.get(vendor, Engine(vendor)))
        if all(word in f"{entry.name} {text} {about} {entry.engine.name}".casefold() for word in wanted):
            found.append(entry)
    return found
