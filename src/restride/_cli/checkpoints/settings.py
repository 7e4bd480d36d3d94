"""Where a checkpoint keeps the settings of its quantisation. There may be several copies, or one in an odd place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from restride._base.dtypes import DTYPES, DType
from restride._cli.checkpoints.folder import CONFIG, ModelFolder
from restride._cli.checkpoints.writing import Files

SECTION, MLX_SECTION = "quantization_config", "quantization"
Settings = dict[str, Any]

_MODELOPT_FILE = "hf_quant_config.json"
_OWN_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    _MODELOPT_FILE: "modelopt",
    f"{SECTION}.json": None,
}
"""Where the quantisers themselves keep the same settings, with the method that each implies."""
_DTYPE_KEYS = ("dtype", "torch_dtype")


def _parts(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Those such as text_config, and last the whole."""
    for key, value in config.items():
        if key.endswith("_config") and key != SECTION and isinstance(value, dict):
            yield from _parts(value)
    yield config


def _rewritten(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Each key of `changes` that a part has gets its new value, or goes if that is None."""
    result: dict[str, Any] = {}
    for key, value in config.items():
        # Some models have a key of this name for a purpose of their own.
        if key in changes and (key != MLX_SECTION or isinstance(value, dict)):
            result |= {} if changes[key] is None else {key: changes[key]}
        else:
            is_part = key.endswith("_config") and isinstance(value, dict)
            result[key] = _rewritten(value, changes) if is_part else value
    return result


def copies_of_settings(folder: ModelFolder) -> list[Settings]:
    """The one that loaders prefer comes last."""
    copies = []
    for name, method in _OWN_FILES.items():
        if own := folder.read_json(name):
            copies.append(({"quant_method": method} if method else {}) | own)
    for part in _parts(folder.config or {}):
        if isinstance(part.get(MLX_SECTION), dict):
            copies.append({"quant_method": "mlx"} | part[MLX_SECTION])
        if isinstance(part.get(SECTION), dict) and part[SECTION]:
            copies.append(part[SECTION])
    return copies


def files_with(folder: ModelFolder, settings: Settings | None, dtype: DType | None = None) -> Files:
    """The configuration files of a model with these settings, or with none, and perhaps with another dtype."""
    method = settings and settings.get("quant_method", "mlx")
    sections = {SECTION: settings, MLX_SECTION: settings if method == "mlx" else None}
    config = _rewritten(
        folder.required_config(), sections | dict.fromkeys(_DTYPE_KEYS if dtype else (), str(dtype))
    )
    config |= {key: value for key, value in sections.items() if value}
    files: dict[str, Settings | None] = dict.fromkeys(_OWN_FILES)
    for name, implied in _OWN_FILES.items():
        # Those of awq have older names for their keys, and all its loaders read config.json.
        if implied in (None, method) and implied != "awq" and (folder.path / name).exists():
            files[name] = settings
    if settings and method == "modelopt":
        files[_MODELOPT_FILE] = {
            "producer": settings["producer"],
            "quantization": {
                "quant_algo": settings["quant_algo"],
                "kv_cache_quant_algo": None,
                "group_size": settings["group_size"],
                "exclude_modules": settings["ignore"],
            },
        }
    return {**files, CONFIG: config}


def is_composite(folder: ModelFolder) -> bool:
    return len(list(_parts(folder.required_config()))) > 1


def model_dtype(config: Mapping[str, Any]) -> DType | None:
    names = (str(part.get(key)) for part in reversed(list(_parts(config))) for key in _DTYPE_KEYS)
    dtypes = (DTYPES[name] for name in names if name in DTYPES)
    return next((dtype for dtype in dtypes if dtype.kind == "float" and dtype.bits >= 16), None)
