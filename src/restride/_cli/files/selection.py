"""Which of a file's tensors a request is meant for."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from fnmatch import fnmatchcase

from restride._base.errors import ArgumentError
from restride._cli.files.request import FileRequest, agrees, can_hold, is_current
from restride._cli.files.tensors import FileTensor, quoted
from restride._cli.files.transfer import MOVABLE_BITS
from restride._format.formats import storage_of
from restride._format.storage import Storage


def select(tensors: Sequence[FileTensor], request: FileRequest) -> Sequence[FileTensor]:
    """Those that match and fit. If the user singled out only such as do not fit, converting will say why."""
    kept = {tensor.name for tensor in excluding(tensors, request.excluded)}
    candidates = [tensor for tensor in matching(tensors, request.patterns) if tensor.name in kept]
    chosen = {tensor.name for tensor in candidates if _fits(tensor, request)}
    for pattern in request.patterns:
        named = {tensor.name for tensor in candidates if _matches(tensor.name, pattern)}
        if not named & chosen:
            chosen |= named
    if chosen:
        return [tensor for tensor in candidates if tensor.name in chosen]
    if len(candidates) == 1:
        return candidates
    if request.src is None and not any(map(is_current, tensors)):
        raise ArgumentError("it records no layouts; give one with --from, as in --from OIHW")
    wanted = f"--from {request.src}" if request.src else f"the axes of --to {request.dst}"
    raise ArgumentError(
        f"none of its tensors fits {wanted}; they are {_examples(tensors)}; pick some with --match"
    )


def matching(tensors: Sequence[FileTensor], patterns: Sequence[str]) -> Sequence[FileTensor]:
    """All of them, if there are no patterns."""
    if not tensors:
        raise ArgumentError("it holds no tensors")
    for pattern in patterns:
        if not any(_matches(tensor.name, pattern) for tensor in tensors):
            raise ArgumentError(f"no tensor matches {quoted(pattern)}; they are {_examples(tensors)}")
    return [tensor for tensor in tensors if any(_matches(tensor.name, each) for each in patterns or ["*"])]


def excluding(tensors: Sequence[FileTensor], patterns: Sequence[str]) -> Sequence[FileTensor]:
    """A pattern that matches nothing is refused: it was meant to spare something."""
    spared = {tensor.name for tensor in matching(tensors, patterns)} if patterns else set()
    return [tensor for tensor in tensors if tensor.name not in spared]


def only(tensors: Sequence[FileTensor], patterns: Sequence[str]) -> FileTensor:
    first, *others = chosen = matching(tensors, patterns)
    if others:
        raise ArgumentError(f"name one of its {len(chosen)} tensors with --match: {_examples(chosen)}")
    return first


def _matches(name: str, pattern: str) -> bool:
    # A name may hold brackets, which as a pattern would not match themselves.
    return name == pattern or fnmatchcase(name, pattern)


def _fits(tensor: FileTensor, request: FileRequest) -> bool:
    src = request.src
    if tensor.record and is_current(tensor):
        if src is None:
            return bool(request.patterns) or set(tensor.record.format.axes) == set(request.dst.axes)
        return agrees(tensor.record, src) and set(tensor.record.format.axes) == set(src.axes)
    if src is None or tensor.foreign:
        return False
    storage = storage_of(src)
    dtype = request.src_dtype or storage.dtype
    if dtype and not can_hold(tensor, dtype):
        return False
    is_inert = tensor.dtype.bits not in MOVABLE_BITS or (
        (dtype or tensor.dtype).kind == "opaque" and request.changes_values
    )
    return len(tensor.shape) in _ranks(storage) and not is_inert


def _ranks(storage: Storage) -> range:
    """Adjacent pieces of one axis may share a dimension."""
    if storage.has_gaps or storage.is_texture:
        return range(1, 2) if storage.has_gaps else range(3, 4)
    pieces = storage.layout.pieces
    return range(len(list(itertools.groupby(piece.axis for piece in pieces))), len(pieces) + 1)


def _examples(tensors: Sequence[FileTensor]) -> str:
    shown = [
        f"{quoted(tensor.name)} ({tensor.record.format.layout})"
        if tensor.record
        else f"{quoted(tensor.name)} {tensor.shape}"
        for tensor in tensors[:3]
    ]
    return ", ".join(shown) + (f" and {len(tensors) - 3} more" if len(tensors) > 3 else "")
