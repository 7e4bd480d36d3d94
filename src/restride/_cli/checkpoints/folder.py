"""A Hugging Face style folder: finding its shards without leaving it, and writing one that is whole or absent."""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from restride._base.errors import FileError
from restride._cli.files.region import reason, unreadable
from restride._cli.files.replacing import unwritable
from restride._cli.files.tensors import quoted
from restride._cli.text import quoted_path

CONFIG = "config.json"

_SHARD, _INDEX = ".safetensors", ".index.json"
_WEIGHTS = (_SHARD, ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx")
_ONE_OF_SEVERAL = re.compile(r"-[0-9]+-of-(?!0*1\.)[0-9]+\.safetensors$")
_MODULE_WEIGHTS = re.compile(r"[0-9]+_\w+/model\.safetensors")
"""sentence-transformers keeps the small layers that follow the model in such folders."""
_STAGING = ".restride-{}.tmp"
_MAX_JSON_BYTES = 256 << 20


class ShardIndex(NamedTuple):
    name: str
    contents: dict[str, Any]

    @property
    def shard_of(self) -> Mapping[str, str]:
        weight_map: Mapping[str, str] = self.contents["weight_map"]
        return weight_map


class ModelFolder:
    def __init__(self, path: Path, action: str) -> None:
        """`action` is the verb of its refusals."""
        if not path.is_dir():
            raise unreadable(path, "it is not a folder; name the one that holds config.json and the shards")
        self.path, self._real, self._action = path, path.resolve(), action
        self.config = self.read_json(CONFIG)
        name = self._weights_file()
        self.index = self._read_index(name) if name.endswith(_INDEX) else None
        self.shards = sorted(set(self.index.shard_of.values())) if self.index else [name]

    def required_config(self) -> dict[str, Any]:
        if self.config is None:
            raise self.refusal(f"it has no {CONFIG}")
        return self.config

    def file(self, name: str) -> Path:
        path = self.path / name
        if not self._holds(path):
            raise unreadable(path, "it is a link that leads out of the folder; copy the file in")
        return path

    def contains(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self._real)

    def refusal(self, problem: str) -> FileError:
        return FileError(f"cannot {self._action} {quoted_path(self.path)}: {problem}")

    def read_json(self, name: str) -> dict[str, Any] | None:
        """None if there is no such file."""
        path = self.file(name)
        if not path.is_file():
            return None
        try:
            contents = json.loads(path.read_bytes()) if path.stat().st_size <= _MAX_JSON_BYTES else None
        except OSError as error:
            raise unreadable(path, reason(error)) from None
        except json.JSONDecodeError as error:
            raise unreadable(path, f"it is not JSON: {error}") from None
        except UnicodeDecodeError as error:
            raise unreadable(path, f"it is not UTF-8, at byte {error.start:,}; save it as UTF-8") from None
        except (ValueError, RecursionError):
            contents = None
        if not isinstance(contents, dict):
            raise unreadable(path, "it does not hold a JSON object")
        return contents

    def other_files(self) -> tuple[list[str], list[str]]:
        """Those that belong with a copy of the model, and those that do not: other weights, and links out."""
        own = {*self.shards, self.index and self.index.name}
        kept: list[str] = []
        left_out: list[str] = []
        for parent, folders, files in os.walk(self.path):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            links = [name for name in folders if Path(parent, name).is_symlink()]
            for path in (Path(parent, name) for name in sorted(files + links)):
                if (name := path.relative_to(self.path).as_posix()) not in own:
                    is_kept = path.is_file() and self._holds(path) and not _has_other_weights(name)
                    (kept if is_kept else left_out).append(name)
        return kept, left_out

    def _holds(self, path: Path) -> bool:
        if self.contains(path):
            return True
        # In the hub's cache, each file of a snapshot is a link to a blob of the same repository.
        snapshots = next((parent for parent in self._real.parents if parent.name == "snapshots"), None)
        if snapshots is None or not path.is_symlink():
            return False
        return (path.parent / path.readlink()).parent.resolve() == snapshots.with_name("blobs").resolve()

    def _weights_file(self) -> str:
        """The one shard or the index, in transformers' order of preference."""
        if (named := (self.config or {}).get("transformers_weights")) is not None:
            if not _is_shard_name(str(named).removesuffix(_INDEX)):
                raise self.refusal(f"its transformers_weights is {quoted(named)}, no {_SHARD} file beside it")
            return str(named)
        has_index = any(self.path.glob(f"*{_SHARD}{_INDEX}"))
        if has_index and not (self.path / f"model{_SHARD}").is_file():
            return self._choose("model", _SHARD + _INDEX)
        return self._choose("model", _SHARD)

    def _read_index(self, name: str) -> ShardIndex:
        contents = self.read_json(name) or {}
        if not isinstance(contents.get("weight_map"), dict):
            raise unreadable(self.path / name, "it has no weight_map")
        for shard in contents["weight_map"].values():
            if not _is_shard_name(shard):
                raise unreadable(
                    self.path / name,
                    f"it names the shard {quoted(shard)}, but a shard is a {_SHARD} file beside the index",
                )
        return ShardIndex(name, contents)

    def _choose(self, usual_stem: str, suffix: str) -> str:
        names = sorted(path.name for path in self.path.glob(f"*{suffix}"))
        if usual_stem + suffix in names:
            return usual_stem + suffix
        if not names and (self.path / "snapshots").is_dir():
            problem = "it is a repository in the hub's cache; name one of the folders in its snapshots"
        elif not names:
            problem = f"it has no {suffix} file; pickles are never loaded"
        elif _ONE_OF_SEVERAL.search(names[0]):
            problem = f"{quoted(names[0])} is one of several shards, but their index is missing"
        elif len(names) > 1:
            problem = f"it has {len(names)} {suffix} files, and nothing says which of them are the model"
        else:
            return names[0]
        raise unreadable(self.path, problem)


def _has_other_weights(name: str) -> bool:
    return name.removesuffix(_INDEX).endswith(_WEIGHTS) and not _MODULE_WEIGHTS.fullmatch(name)


def _is_shard_name(name: object) -> bool:
    """Windows' rules take both slashes for separators, and know drives too."""
    return (
        isinstance(name, str)
        and name.endswith(_SHARD)
        and name.isprintable()
        and PureWindowsPath(name).name == name
    )


def check_vacant(path: Path) -> None:
    """What a killed run left behind does not count."""
    if not os.path.lexists(path):
        if path.name.endswith(_WEIGHTS):
            raise unwritable(path, "the result is a folder, as the model is; give it a folder's name")
        if not path.parent.is_dir():
            raise unwritable(path, f"there is no folder {quoted_path(path.parent)}; create it first")
    elif not path.is_dir() or not all(entry.match(_STAGING.format("*")) for entry in path.iterdir()):
        raise unwritable(path, "it exists and is not an empty folder; remove it, or name another")


@contextmanager
def staging(path: Path, mode: int) -> Iterator[Path]:
    """A hidden folder whose files become those of `path` if the block ends well, and vanish if it does not."""
    # An existing folder may be a mount point, or someone's working directory, and so cannot be replaced.
    exists = path.is_dir()
    staged = (path if exists else path.parent) / _STAGING.format(secrets.token_hex(8))
    try:
        staged.mkdir(mode)
        yield staged
        if exists:
            _move_contents(staged, path)
        else:
            staged.rename(path)
    except OSError as error:
        raise unwritable(path, reason(error)) from None
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _move_contents(staged: Path, path: Path) -> None:
    """The configuration goes last: no loader takes a folder without one for a model."""
    names = sorted((entry.name for entry in staged.iterdir()), key=lambda name: name == CONFIG)
    try:
        for name in names:
            (staged / name).rename(path / name)
    except BaseException:
        for name in reversed(names):
            if not (staged / name).exists():
                (path / name).rename(staged / name)
        raise
