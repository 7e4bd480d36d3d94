"""What a checkpoint's configuration says about its quantisation, in the words of gptq's and awq's loaders."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from restride._cli.files.model_folder import CONFIG, ModelFolder
from restride._cli.files.tensors import quoted

SECTION = "quantization_config"
GPTQ_FILE, AWQ_FILE = "quantize_config.json", "quant_config.json"
"""Where the quantisers themselves keep the same settings."""

_METHODS = {"gptq": "gptq", "gptq_v2": "gptq", "awq": "awq"}
_OLD_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}
_FORMAT_KEYS = ("checkpoint_format", "format")
_SHARED_KEYS = ("bits", "group_size", "lm_head", "modules_to_not_convert")
_BLOCK = re.compile(r".*?\.[0-9]+\.")
"""The start of the name of a module within a numbered block, as in model.layers.7."""


class Survey(NamedTuple):
    """What the tensors themselves show."""

    quantised: Collection[str]
    unquantised: Collection[str]
    """The names of modules whose weight is a matrix."""
    is_symmetric: bool


class Quantization(NamedTuple):
    config: dict[str, Any]
    settings: dict[str, Any]
    scheme: str
    has_own_file: bool

    def group_size(self, k: int, dst: str) -> int | None:
        """What a layer's groups must be, for the configuration to describe it in `dst` too."""
        if self.settings.get("dynamic") and _METHODS[dst] == _METHODS[self.scheme]:
            return None
        size: int = self.settings["group_size"]
        return k if size == -1 else min(size, k)

    def files_for(self, dst: str, survey: Survey) -> dict[str, dict[str, Any]]:
        """The new configuration files, by name."""
        if _METHODS[dst] == _METHODS[self.scheme]:
            settings = dict(self.settings)
        else:
            settings = {key: self.settings[key] for key in _SHARED_KEYS if self.settings.get(key)}
            settings |= _as_awq(settings, survey) if dst == "awq" else _as_gptq(survey)
        settings["quant_method"] = _METHODS[dst]
        if dst != "awq":
            settings |= {key: dst for key in _FORMAT_KEYS if key in settings} | {_FORMAT_KEYS[0]: dst}
        own_file = {GPTQ_FILE: settings} if self.has_own_file and dst != "awq" else {}
        return own_file | {CONFIG: self.config | {SECTION: settings}}


def read_quantization(folder: ModelFolder) -> Quantization:
    config = folder.read_json(CONFIG)
    if config is None:
        raise folder.refusal(f"it has no {CONFIG}")
    own_files = {"gptq": folder.read_json(GPTQ_FILE), "awq": folder.read_json(AWQ_FILE)}
    accounts = [{"quant_method": method} | account for method, account in own_files.items() if account]
    has_own_file = bool(accounts)
    if isinstance(config.get(SECTION), dict):
        accounts.append(config[SECTION])
    if not accounts:
        raise folder.refusal(f"its {CONFIG} has no {SECTION}, so it is not quantised with gptq or awq")

    settings = {_OLD_NAMES.get(key, key): value for account in accounts for key, value in account.items()}
    scheme = _scheme(folder, settings, accounts)
    if settings.get("bits") != 4:
        raise folder.refusal(
            f"its {SECTION} has bits {quoted(settings.get('bits'))}, but only the number 4 can be repacked"
        )
    group_size = settings.get("group_size")
    if type(group_size) is not int or group_size == 0 or group_size < -1:
        raise folder.refusal(f"its {SECTION} has group_size {quoted(group_size)}; expected -1, or 1 or more")
    return Quantization(config, settings, scheme, has_own_file)


def _scheme(folder: ModelFolder, settings: Mapping[str, Any], accounts: list[dict[str, Any]]) -> str:
    method = str(settings.get("quant_method")).lower()
    if method not in _METHODS.values():
        raise folder.refusal(f"its quant_method is {quoted(method)}, and only gptq and awq can be repacked")
    keys = (*_FORMAT_KEYS, "version") if method == "awq" else _FORMAT_KEYS
    formats = {str(account[key]).lower() for account in accounts for key in keys if account.get(key)}
    if settings.get("is_marlin_format"):
        formats = {"marlin"}
    if method == "awq" and settings.get("backend") == "llm-awq":
        formats = {"llm-awq"}
    known = {"gemm"} if method == "awq" else {"gptq", "gptq_v2"}
    if unknown := formats - known:
        raise folder.refusal(
            f"its {method} format is {quoted(min(unknown))}, and only {' or '.join(sorted(known))} can be read",
        )
    if len(formats) > 1:
        raise folder.refusal("its configuration says both gptq and gptq_v2, whose zero points differ by 1")
    return "gptq_v2" if "gptq_v2" in formats else method


def _as_awq(settings: Mapping[str, Any], survey: Survey) -> dict[str, Any]:
    """Its loaders take every linear layer for quantised but those that are listed."""
    listed = settings.get("modules_to_not_convert")
    skipped = [*(listed if isinstance(listed, list) else ()), *filter(_BLOCK.match, survey.unquantised)]
    return {"version": "gemm", "zero_point": True, "modules_to_not_convert": skipped or None}


def _as_gptq(survey: Survey) -> dict[str, Any]:
    """Its loaders take every linear layer of a block for quantised, unless there is a list of those that are."""
    settings: dict[str, Any] = {"desc_act": False, "sym": survey.is_symmetric}
    if any(map(_BLOCK.match, survey.unquantised)):
        within_blocks = {_BLOCK.sub("", name, 1) for name in survey.quantised if _BLOCK.match(name)}
        settings["modules_in_block_to_quantize"] = [sorted(within_blocks)]
    return settings
