"""Writing a model's folder step by step, so that it ends up whole or absent."""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from restride._cli.checkpoints.checkpoint import Checkpoint
from restride._cli.checkpoints.folder import CONFIG, ModelFolder, check_vacant, staging
from restride._cli.files import safetensors
from restride._cli.files.convert import Progress
from restride._cli.files.region import Region
from restride._cli.files.replacing import check_room, unwritable
from restride._cli.files.tensors import FileTensor, Header, quoted
from restride._cli.files.transfer import copy_tensor, host_bytes

Files = Mapping[str, Mapping[str, Any] | None]
"""JSON files by name. None leaves out the input's file of that name."""


class Step(NamedTuple):
    """Some tensors of the output that are made together."""

    source: str
    """The tensor of the input whose shard they go into."""
    headers: Sequence[Header]
    fill: Callable[..., Iterator[int]]
    """Takes a region for each header, and yields the bytes written."""


class Written(NamedTuple):
    nbytes: int
    """Of the tensors."""
    left_out: Sequence[str]
    """Files of the input that the output has no copy of."""
    unlisted: Sequence[str]


def copying(tensor: FileTensor) -> Step:
    header = Header(tensor.name, tensor.dtype, tensor.shape, tensor.record)
    return Step(tensor.name, [header], partial(copy_tensor, tensor))


def computing(source: str, headers: Mapping[str, Header], compute: Callable[[], Mapping[str, Any]]) -> Step:
    """`compute` gives an array, on any device, for each key of `headers`."""

    def fill(*regions: Region) -> Iterator[int]:
        arrays = compute()
        for key, region in zip(headers, regions, strict=True):
            data = host_bytes(arrays[key])
            assert data.size == region.nbytes
            region.write(0, data)
        yield sum(region.nbytes for region in regions)

    return Step(source, list(headers.values()), fill)


def check_target(folder: ModelFolder, target: Path) -> None:
    if folder.contains(target):
        raise unwritable(target, "it is within the model's folder, which stays untouched; name another")
    check_vacant(target)


def size_of(steps: Iterable[Step]) -> int:
    return sum(header.nbytes for step in steps for header in step.headers)


def write_shard(
    file: IO[bytes], steps: Sequence[Step], metadata: Mapping[str, str]
) -> Iterator[tuple[str, int]]:
    """Yields a name and the bytes written for it, piece by piece."""
    headers = sorted((header for step in steps for header in step.headers), key=lambda header: header.name)
    regions = {header.name: region for header, region in safetensors.write(file, headers, metadata)}
    for step in steps:
        for nbytes in step.fill(*(regions[header.name] for header in step.headers)):
            yield step.source, nbytes


def write_checkpoint(
    checkpoint: Checkpoint, target: Path, steps: Sequence[Step], files: Files, progress: Progress
) -> Written:
    folder, total, done = checkpoint.folder, size_of(steps), 0
    for name, count in Counter(header.name for step in steps for header in step.headers).items():
        if count > 1:
            raise folder.refusal(f"it has a tensor {quoted(name)}, whose name a new tensor would need")
    shards: dict[str, list[Step]] = {}
    for step in steps:
        shards.setdefault(checkpoint.shard_of[step.source], []).append(step)
    others, left_out = folder.other_files()
    others = [name for name in others if name not in files]

    with staging(target, _folder_mode(folder.path)) as staged:
        check_room(staged / CONFIG, total + sum(folder.file(name).stat().st_size for name in others))
        for name, own_steps in shards.items():
            # A layer's tensors may come from several shards.
            with _created(staged / name, map(folder.file, folder.shards)) as file:
                for label, nbytes in write_shard(file, own_steps, checkpoint.shards[name].metadata):
                    done += nbytes
                    progress(label, done, total)
        for name in others:
            for parent in reversed(Path(name).parents):
                (staged / parent).mkdir(_folder_mode(folder.path / parent), exist_ok=True)
            with (
                folder.file(name).open("rb") as original,
                _created(staged / name, [folder.file(name)]) as file,
            ):
                shutil.copyfileobj(original, file)
        for name, contents in {**_index_file(folder, shards, total), **files}.items():
            if contents is not None:
                like = folder.file(name if folder.file(name).exists() else CONFIG)
                with _created(staged / name, [like]) as file:
                    file.write(json.dumps(contents, indent=2).encode() + b"\n")
    return Written(total, left_out, checkpoint.unlisted)


def _index_file(folder: ModelFolder, shards: Mapping[str, Sequence[Step]], total: int) -> Files:
    if folder.index is None:
        return {}
    name, contents = folder.index
    metadata = contents["metadata"] if isinstance(contents.get("metadata"), dict) else {}
    shard_of = sorted(
        (header.name, file) for file, steps in shards.items() for step in steps for header in step.headers
    )
    return {name: contents | {"metadata": metadata | {"total_size": total}, "weight_map": dict(shard_of)}}


def _folder_mode(original: Path) -> int:
    return original.stat().st_mode & 0o077 | 0o700


@contextmanager
def _created(path: Path, originals: Iterable[Path]) -> Iterator[IO[bytes]]:
    """A new file, no more open than any of its originals. It is on the disk before its folder gets a name."""
    mode = 0o666
    # On Windows a mode only makes a file read-only, and then a failed run could not remove it.
    for original in originals if sys.platform != "win32" else ():
        mode &= original.stat().st_mode
    with open(path, "xb", opener=partial(os.open, mode=mode)) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
