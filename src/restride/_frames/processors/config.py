"""Finding and reading a `preprocessor_config.json`, in its old spellings too."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from restride._base.errors import ArgumentError, ArgumentTypeError, FileError
from restride._format.sampling import AREA, BICUBIC, BILINEAR, HAMMING, LANCZOS, NEAREST
from restride._frames.geometry import Size

CONVNEXT, DETR, QWEN = "ConvNext", "Detr", "Qwen2VL"
_FILTERS = NEAREST, LANCZOS, BILINEAR, BICUBIC, AREA, HAMMING
"""By Pillow's numbers."""

_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "do_convert_rgb": True,
}
_COMMON = {
    "do_convert_rgb": False,
    "do_resize": True, "size": 224, "default_to_square": False, "resample": 3,
    "do_center_crop": False, "crop_size": None,
    "do_rescale": True, "rescale_factor": 1 / 255,
    "do_normalize": True, "image_mean": 0.5, "image_std": 0.5,
    "do_pad": False, "pad_size": None,
    "data_format": "channels_first",
}  # fmt: skip
_CROPPED = {"do_center_crop": True, "crop_size": 224}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {"size": [224, 224], "default_to_square": True, "resample": 2},
    "DeiT": {"size": [256, 256], "default_to_square": True, **_CROPPED},
    CONVNEXT: {"size": {"shortest_edge": 384}, "crop_pct": 224 / 256},
    "Bit": {"size": {"shortest_edge": 224}, **_CROPPED, **_OPENAI},
    "CLIP": {"size": {"shortest_edge": 224}, "use_square_size": False, **_CROPPED, **_OPENAI},
    "Siglip": {"size": [224, 224], "do_convert_rgb": True},
    DETR: {
        "size": {"shortest_edge": 800, "longest_edge": 1333}, "max_size": 1333, "resample": 2,
        "do_pad": True, "pad_and_return_pixel_mask": True, **_IMAGENET,
    },
    QWEN: {
        "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}, "min_pixels": None, "max_pixels": None,
        "patch_size": 14, "temporal_patch_size": 2, "merge_size": 2, **_OPENAI,
    },
}  # fmt: skip
"""Each processor has the common settings and its own."""
_WITHOUT_EFFECT = {
    "image_processor_type", "feature_extractor_type", "processor_class", "_processor_class", "_valid_processor_keys",
    "transformers_version", "device", "return_tensors", "disable_grouping", "image_seq_length", "input_data_format",
    "format", "do_convert_annotations",
}  # fmt: skip
MODEL_TYPES = {
    "ViT": ("vit", "vit_mae", "vit_msn", "swin", "swinv2", "dinat", "ijepa", "swiftformer"),
    "DeiT": ("deit",),
    CONVNEXT: ("convnext", "convnextv2", "cvt", "regnet", "resnet"),
    "Bit": ("bit", "dinov2", "focalnet", "hiera"),
    "CLIP": ("clip", "git", "groupvit"),
    "Siglip": ("siglip",),
    DETR: ("detr", "table-transformer"),
    QWEN: ("qwen2_vl", "qwen2_5_vl"),
}
"""Old files do not name their processor, and leave that to the model's own configuration."""
_SIZE_KEYS = (
    ("height", "width"),
    ("shortest_edge",),
    ("longest_edge", "shortest_edge"),
    ("max_height", "max_width"),
)


class Patches(NamedTuple):
    side: int
    merged: int
    """So many patches across and down follow one another."""
    repeats: int
    """A picture counts as a video of so many frames."""


class Settings(NamedTuple):
    family: str
    is_on_white: bool
    size: Mapping[str, int] | None
    crop_share: float
    """ConvNext's crop_pct."""
    interpolation: str
    crop: Size | None
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """In a picture's own units."""
    is_gray: bool
    pads: bool
    pad_size: Size | None
    patches: Patches | None


def read_settings(source: str | os.PathLike[str] | Mapping[str, Any]) -> Settings:
    if not isinstance(source, (str, os.PathLike, Mapping)):
        raise ArgumentTypeError(
            f"expected a model's folder, a JSON file or a dict, not {type(source).__name__}"
        )
    path = None if isinstance(source, Mapping) else _file_in(Path(source))
    given = _load(path) if path else source
    assert isinstance(given, Mapping)
    given = given.get("image_processor", given)
    family = _family(given, path)
    defaults = _COMMON | _DEFAULTS[family]
    if unknown := sorted(map(str, given.keys() - defaults.keys() - _WITHOUT_EFFECT)):
        raise ArgumentError(
            f"restride does not know the setting {', '.join(unknown)} of the {family} processor"
        )
    return _settings(family, defaults | _stated(given), given)


def _stated(given: Mapping[str, Any]) -> dict[str, Any]:
    """A switch that is null is off, and a filter bilinear. Any other null leaves the default."""
    given = (
        {"do_pad": given["pad_and_return_pixel_mask"], **given}
        if "pad_and_return_pixel_mask" in given
        else given
    )
    switches = {name: False for name in given if name.startswith(("do_", "default_to_"))}
    stated = {name: value for name, value in given.items() if value is not None}
    return switches | ({"resample": 2} if "resample" in given else {}) | stated


def _file_in(path: Path) -> Path:
    """Newer folders hold the settings within those of their whole processor."""
    whole = path / "processor_config.json"
    if whole.is_file() and "image_processor" in _load(whole):
        return whole
    return path / "preprocessor_config.json" if path.is_dir() else path


def _load(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except OSError as error:
        raise FileError(f"cannot read {str(path)!r}: {error.strerror}; give a local folder or file") from None
    except (ValueError, RecursionError) as error:
        raise FileError(f"cannot read {str(path)!r}: it is not JSON: {error}") from None
    if not isinstance(found, dict) or not isinstance(found.get("image_processor", {}), dict):
        raise FileError(f"cannot read {str(path)!r}: it does not hold settings by name")
    return found


def _family(given: Mapping[str, Any], path: Path | None) -> str:
    known = f"restride knows those of {', '.join(_DEFAULTS)}"
    if name := given.get("image_processor_type") or given.get("feature_extractor_type"):
        family = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(name)).replace(
            "2_5_VL", "2VL"
        )
        if family not in _DEFAULTS:
            raise ArgumentError(f"unknown processor {name!r}; {known}")
        return family
    model = path and path.with_name("config.json")
    if not (model and model.is_file()):
        raise ArgumentError(
            "the settings name no image_processor_type; add it, or give the model's whole folder"
        )
    model_type = _load(model).get("model_type")
    for family, model_types in MODEL_TYPES.items():
        if model_type in model_types:
            return family
    raise ArgumentError(f"unknown processor, of the model_type {model_type!r}; {known}")


def _settings(family: str, config: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    if config["data_format"] != "channels_first":
        raise ArgumentError(
            f"the setting data_format is {config['data_format']!r}; leave it out, and give dst"
        )
    if type(config["resample"]) is bool or config["resample"] not in range(len(_FILTERS)):
        raise ArgumentError(
            f"the setting resample is {config['resample']!r}; restride knows Pillow's filters 0 to 5"
        )
    scale = _number("rescale_factor", config["rescale_factor"]) if _is_on(config, "do_rescale") else 1
    mean, std = (
        (_numbers("image_mean", config["image_mean"]), _numbers("image_std", config["image_std"]))
        if _is_on(config, "do_normalize")
        else ((0,), (1,))
    )
    converts = _is_on(config, "do_convert_rgb")
    # Some processors accept these settings, and then do not use them.
    crops = _is_on(config, "do_center_crop") and family not in (DETR, QWEN)
    pads = _is_on(config, "do_pad") and family not in (CONVNEXT, QWEN)
    return Settings(
        family,
        converts,
        _size_of(family, config, given) if _is_on(config, "do_resize") else None,
        _number("crop_pct", config.get("crop_pct", 1)),
        _FILTERS[int(config["resample"])],
        _sides("crop_size", config["crop_size"]) if crops else None,
        tuple(each / scale for each in mean),
        tuple(each / scale for each in std),
        not converts and isinstance(config["image_mean"], (list, tuple)) and len(config["image_mean"]) == 1,
        pads,
        _sides("pad_size", config["pad_size"]) if pads and config["pad_size"] is not None else None,
        Patches(*(_whole(name, config[name]) for name in ("patch_size", "merge_size", "temporal_patch_size")))
        if family == QWEN
        else None,
    )


def _size_of(family: str, config: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, int]:
    size = [224, 224] if config.get("use_square_size") else config["size"]
    if family == DETR and type(size) is int:
        longest = given.get("max_size", config["max_size"])
        size = {"shortest_edge": size, **({} if longest is None else {"longest_edge": longest})}
    if family == QWEN and isinstance(size, Mapping):
        size = {
            new: config[old] or size.get(new, size.get(old))
            for old, new in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))
        }
    found = _size("size", size, is_square=_is_on(config, "default_to_square"))
    needed = {CONVNEXT: "shortest_edge", QWEN: "longest_edge"}.get(family)
    if needed and needed not in found:
        raise ArgumentError(f"the setting size is {size!r}, but the {family} processor needs its {needed}")
    return found


def _size(name: str, given: Any, *, is_square: bool) -> dict[str, int]:
    if type(given) is int:
        given = [given, given] if is_square else {"shortest_edge": given}
    if isinstance(given, (list, tuple)) and len(given) == 2:
        given = dict(zip(("height", "width"), given, strict=True))
    found = (
        {key: value for key, value in given.items() if value is not None}
        if isinstance(given, Mapping)
        else {}
    )
    if tuple(sorted(map(str, found))) not in _SIZE_KEYS:
        choices = "; ".join(" and ".join(keys) for keys in _SIZE_KEYS)
        raise ArgumentError(
            f"the setting {name} is {given!r}, but must be a number, or have one of: {choices}"
        )
    return {key: _whole(f"{name}.{key}", value) for key, value in found.items()}


def _sides(name: str, given: Any) -> Size:
    if "height" not in (found := _size(name, given, is_square=True)):
        raise ArgumentError(f"the setting {name} is {given!r}, but must have a height and a width")
    return found["width"], found["height"]


def _is_on(config: Mapping[str, Any], name: str) -> bool:
    if config[name] not in (False, True):
        raise ArgumentTypeError(f"the setting {name} is {config[name]!r}, but must be true or false")
    return bool(config[name])


def _number(name: str, given: Any) -> float:
    if type(given) is bool or not isinstance(given, (int, float)) or not 0 < given < math.inf:
        raise ArgumentError(f"the setting {name} is {given!r}, but must be a number above 0")
    return given


def _whole(name: str, given: Any) -> int:
    if _number(name, given) % 1:
        raise ArgumentError(f"the setting {name} is {given!r}, but must be a whole number")
    return int(given)


def _numbers(name: str, given: Any) -> tuple[float, ...]:
    values = tuple(given) if isinstance(given, (list, tuple)) else (given,)
    if len(values) not in (1, 3) or not all(isinstance(each, (int, float)) for each in values):
        raise ArgumentError(f"the setting {name} is {given!r}, but must be one number or three")
    return values
