"""`Subject`: what is exported, apart from the language that it is written in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from restride._base.dtypes import DType
from restride._base.symbols import Guard, Trace
from restride._codegen.lower import Channel
from restride._describe.conversion import Conversion
from restride._describe.work import Work
from restride._export.text import Parameter

Extents = Mapping[str, int]
"""By the names of their parameters."""


class Sample(NamedTuple):
    """A class of calls that may deserve a kernel of its own."""

    name: str = ""
    about: str = "any extents"
    pinned: Extents = MappingProxyType({})
    multiples: Extents = MappingProxyType({})
    is_copy: bool = False
    """Of frames: the crop is not resized."""


class Quotient(NamedTuple):
    """A float that depends on a symbol. It is worked out in float64."""

    dividend: float
    divisor: int


class Described(NamedTuple):
    """A sample, with symbols for what it leaves open."""

    trace: Trace
    conversion: Conversion
    work: Work
    values: Mapping[str, Any]
    """Bytes, numbers, symbols, or quotients."""
    given: Container[Guard]
    """The guards that hold for all extents that are allowed."""
    vectors_need: Sequence[int] = ()
    """What must not be negative if a CPU's kernel has vectors."""


class Input(NamedTuple):
    """Of the self-test: so many bytes, each element of which is drawn from a pool."""

    nbytes: int
    pool: bytes
    element_bytes: int


class SelfTestTrial(NamedTuple):
    extents: Extents
    inputs: Mapping[str, Input]
    result_bytes: int


class Subject(ABC):
    facts: list[tuple[str, str]]
    """For the header, each with its heading."""
    options: list[str]
    """Those of the command."""
    pointers: list[Parameter]
    extents: list[Parameter]
    """All other parameters."""
    aliases: Mapping[str, str] = {}
    """The parameters of the kernels' memories that have other names."""
    result_dtype: DType
    may_be_empty: frozenset[str] = frozenset()
    """The extents that can be 0 while the result still has padding to fill."""

    @abstractmethod
    def measures(self, trace: Trace, *, has_images: bool) -> dict[str, int]:
        """The sizes of the buffers. The trace's guards say which extents are allowed at all."""

    @abstractmethod
    def images(self) -> dict[str, Channel]:
        """The pointers that are images, where there are such."""

    @abstractmethod
    def samples(self, *, on_gpu: bool) -> list[Sample]:
        """The narrowest first. The last takes every call."""

    @abstractmethod
    def describe(self, sample: Sample, elements: int, *, on_gpu: bool) -> Described:
        """For about so many elements."""

    @abstractmethod
    def trials(self, *, on_gpu: bool) -> list[SelfTestTrial]: ...

    @abstractmethod
    def run(self, extents: Extents, inputs: Mapping[str, Any], out: Any) -> None:
        """With the library, on arrays of bytes."""
