"""From a pass to a launch: loading its kernel, and tying each of the kernel's pointers to one of the call's arrays."""

from __future__ import annotations

from restride._codegen.lower import WORD_BYTES, Surfaces
from restride._describe.job import Pass, Within
from restride._describe.nest import DST, SRC
from restride._describe.work import Work
from restride._plan.task import Types
from restride._runtime.arrays import Device
from restride._runtime.host import LINE_BYTES
from restride._runtime.launch import Launch, Loaded
from restride._runtime.loading import launch_of, load, pointer_names

NOTHING = ""
"""The array for a pointer that its kernel does not use."""


class Linker:
    def __init__(self, types: Types) -> None:
        self.types = types
        self.read_on_gpu: set[str] = set()
        self._loaded: dict[tuple[Device, Work, Surfaces], Loaded] = {}

    @property
    def loaded(self) -> list[Loaded]:
        return list(self._loaded.values())

    def launch(self, device: Device, pass_: Pass) -> Launch:
        def start(memory: str, index: int = 0) -> Within:
            """A list with room to spare repeats its last memory."""
            starts = pass_.arrays.get(memory, [Within(memory)]) or [Within(NOTHING)]
            return starts[min(index, len(starts) - 1)]

        surfaces = self._surfaces(device, start(SRC), start(DST))
        # An image's size may be a symbol, which a key would pin. It is the same for all chunks of a work.
        key = device, pass_.work, surfaces._replace(src_image=None, dst_image=None)
        if key not in self._loaded:
            self._loaded[key] = load(device, pass_.work, surfaces)
        # A GPU's kernel is passed the words in which its source and its destination start.
        into = dict(zip((SRC, DST), surfaces.misalignments or (), strict=False))
        starts = [(name, start(name, index)) for name, index in pointer_names(self._loaded[key])]
        if device:
            self.read_on_gpu.update(each.array for _, each in starts)
        memories = [(array, offset - into.get(name, 0)) for name, (array, offset) in starts]
        return launch_of(self._loaded[key], memories, pass_.values)

    def _surfaces(self, device: Device, src: Within, dst: Within) -> Surfaces:
        types = [self.types.get(each.array) or self.types[NOTHING] for each in (src, dst)]
        if device is None:
            offset = types[1].misalignment
            if dst.array not in self.types or types[1].device or dst.offset or offset is None:
                return Surfaces()
            return Surfaces(
                dst_alignment=LINE_BYTES if offset else 2 * LINE_BYTES, dst_offset=offset % LINE_BYTES
            )
        # An array on the host is read from an aligned copy.
        types = [type_ if type_.device else type_._replace(misalignment=0) for type_ in types]
        types = [
            type_._replace(channel=None) if type_.image and not device.keeps_bits_of(type_.image) else type_
            for type_ in types
        ]
        first, second = (
            None
            if type_.misalignment is None
            else int(
                (type_.misalignment + offset) % (type_.channel.texel_bytes if type_.channel else WORD_BYTES)
            )
            for type_, (_, offset) in zip(types, (src, dst), strict=True)
        )
        return Surfaces(
            types[0].image, types[1].image, None if first is None or second is None else (first, second)
        )
