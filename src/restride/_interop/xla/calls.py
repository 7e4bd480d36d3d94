"""`XlaCall`: a conversion's arguments, with holes for the operands that are arrays of XLA's."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from restride._base.lazy import lazy
from restride._describe.conversion import Conversion
from restride._describe.placement import ArraySpec
from restride._format.formats import Format
from restride._interop.arguments import Hole, operands_of, with_operands
from restride._plan import Options, describe_on_host


@dataclass(frozen=True, eq=False)
class XlaCall:
    """The operands are numbers, NumPy's arrays or holes."""

    x: ArraySpec
    """With all its dimensions."""
    src: Format
    dst: Format
    options: Options
    depth: int = 0
    """How many dimensions `vmap` has put first."""

    def filled(self, arrays: Iterable[Any]) -> tuple[Format, Format, Options]:
        given = iter(arrays)
        return with_operands(
            self.src, self.dst, self.options, lambda each: next(given) if isinstance(each, Hole) else each
        )

    @lazy
    def operands(self) -> Sequence[Any]:
        return operands_of(self.src, self.dst, self.options)

    @lazy
    def holes(self) -> list[ArraySpec]:
        return [each.spec for each in self.operands if isinstance(each, Hole)]

    @lazy
    def conversion(self) -> Conversion:
        """Of one item. This makes every check that does not need the values of the holes."""
        stand_ins = (np.ones(each.shape, each.dtype.to_numpy()) for each in self.holes)
        item = ArraySpec.dense(self.x.shape[self.depth :], self.x.dtype)
        return describe_on_host(item, *self.filled(stand_ins))

    @lazy
    def result(self) -> ArraySpec:
        item = self.conversion.result
        return ArraySpec.dense((*self.x.shape[: self.depth], *item.shape), item.dtype)

    @lazy
    def number(self) -> int:
        """The same in every process, so that JAX's cache of compiled programs works."""
        options = self.options._replace(mean=self.options.mean is None, std=self.options.std is None)
        digest = hashlib.blake2b(
            repr((self.x, self.src, self.dst, options, self.depth)).encode(), digest_size=8
        )
        for each in self.operands:
            is_array = isinstance(each, np.ndarray)
            digest.update(repr((each.dtype, each.shape) if is_array else each).encode())
            digest.update(each.tobytes() if is_array else b"")
        return int.from_bytes(digest.digest(), signed=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, XlaCall) and self.number == other.number

    def __hash__(self) -> int:
        return self.number

    def __repr__(self) -> str:
        """As a jaxpr shows it."""
        return f"{str(self.src)!r} to {str(self.dst)!r}"
