"""What each quant_method's settings mean. One that is not listed here is refused, since it may change the values."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from restride._base.errors import FileError
from restride._cli.checkpoints.folder import CONFIG, ModelFolder
from restride._cli.checkpoints.settings import SECTION, Settings, copies_of_settings
from restride._cli.files.tensors import quoted
from restride._weights import COMPRESSED, SCHEMES, WHOLE, Scheme

FORMAT_KEYS = ("checkpoint_format", "format")
CACHE = "kv_cache_scheme"
FP8_ACTIVATIONS = {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 128, "dynamic": True}
NVFP4_ACTIVATIONS = {
    "num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "dynamic": "local",
    "scale_dtype": "torch.float8_e4m3fn",
}  # fmt: skip

_SKIPS_ONE_LAYER = re.compile(r"-:\^(\w|\\\.)+\$")
_OLD_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}
_OF_CALIBRATION = """act_group_aware autoround_version batch_size cache_block_outputs damp_auto_increment damp_percent
    dataset meta model_file_base_name model_name_or_path model_seqlen module_name_preceding_first_block mse
    pad_token_id static_groups tokenizer true_sequential""".split()  # noqa: SIM905
_OF_KERNELS = """backend disable_exllama do_fuse exllama_config fuse_max_seq_len is_marlin_format max_input_length
    modules_to_fuse use_cuda_fp16 use_exllama""".split()  # noqa: SIM905
_OF_LAYERS = """bits block_name_to_quantize desc_act group_size lm_head method modules_in_block_to_quantize
    modules_to_not_convert sym version zero_point""".split()  # noqa: SIM905
_OF_COMPRESSED_WEIGHTS = """block_structure group_size num_bits observer observer_kwargs scale_dtype strategy
    symmetric type zp_dtype""".split()  # noqa: SIM905
_OF_BITSANDBYTES = """_load_in_4bit _load_in_8bit bnb_4bit_compute_dtype bnb_4bit_use_double_quant
    llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight llm_int8_skip_modules
    llm_int8_threshold""".split()  # noqa: SIM905


class Claim(NamedTuple):
    """What the settings say of a layer. None says nothing."""

    scheme: Scheme
    group: int | None = None
    bits: int | None = None
    is_symmetric: bool | None = None
    has_order: bool = False
    """Its inputs were grouped by their activations, so only a tensor can say which group each is in."""


class Quantization(NamedTuple):
    settings: Settings
    claims: Sequence[Claim]
    """A layer is what the first of these says that fits its tensors."""
    by_layer: Mapping[str, Claim] = {}
    activations: Settings | None = None
    """How the layers' inputs are quantised, in the words of compressed-tensors."""
    bound: Collection[str] = ()
    """Settings that change what the model computes, and that only this method's loaders apply."""

    @property
    def method(self) -> str:
        return str(self.settings["quant_method"])

    @property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(claim.scheme for claim in (*self.claims, *self.by_layer.values())))


def read_quantization(folder: ModelFolder) -> Quantization:
    folder.required_config()
    if not (copies := copies_of_settings(folder)):
        raise folder.refusal(f"its {CONFIG} has no {SECTION}, so it is not quantised")
    settings = {_OLD_NAMES.get(key, key): value for copy in copies for key, value in copy.items()}
    method = settings["quant_method"] = str(settings.get("quant_method")).lower()
    try:
        if method not in _READERS:
            raise FileError(
                f"its quant_method is {quoted(method)}; those that can be read are {', '.join(_READERS)}"
            )
        return _READERS[method](settings, copies)
    except FileError as error:
        raise folder.refusal(str(error)) from None


def skipping(layers: Iterable[str]) -> Settings:
    """GPTQModel's own loader reads no list of the layers that stay floats, but only this."""
    rules: Settings = {f"-:^{re.escape(name)}$": {} for name in layers}
    return {"dynamic": rules} if rules else {}


def _only_skips(rules: object) -> bool:
    """Such rules say no more than the tensors do."""
    return isinstance(rules, dict) and all(map(_SKIPS_ONE_LAYER.fullmatch, rules))


def _check(settings: Mapping[str, Any], free: Collection[str], **allowed: Sequence[Any]) -> None:
    """The `free` keys may have any value, and any key may be empty."""
    for key, value in settings.items():
        if key in ("quant_method", *free) or value in (None, {}, []):
            continue
        if key not in allowed:
            raise FileError(
                f"its {SECTION} has the setting {quoted(key)}, which restride does not understand"
            )
        if value not in allowed[key]:
            choices = " or ".join(map(repr, allowed[key]))
            raise FileError(f"its {SECTION} has {key} {quoted(value)}, and only {choices} can be read")


def _section(settings: Mapping[str, Any], key: str) -> Settings:
    if not isinstance(value := settings.get(key) or {}, dict):
        raise FileError(f"its {SECTION} has {key} {quoted(value)}; expected a JSON object")
    return value


def _group_size(settings: Mapping[str, Any]) -> int:
    size = settings.get("group_size")
    if type(size) is not int or size == 0 or size < WHOLE:
        raise FileError(f"its {SECTION} has group_size {quoted(size)}; expected -1, or 1 or more")
    return size


def _declared(method: str, found: Mapping[str, Any]) -> Scheme:
    """The scheme whose declaration has these settings. Older checkpoints do not give the scales' dtype."""
    schemes = [scheme for scheme in SCHEMES.values() if scheme.method == method]
    for scheme in schemes:
        if all(found.get(key) == value for key, value in scheme.settings.items() if key != "scale_dtype"):
            return scheme
    keys = dict.fromkeys(key for scheme in schemes for key in scheme.settings if found.get(key) is not None)
    spelled = ", ".join(f"{key} {quoted(found[key])}" for key in keys)
    raise FileError(f"its {SECTION} has {spelled or 'no weights'}, which is no scheme that can be read")


def _gptq_or_awq(settings: Settings, copies: Sequence[Settings]) -> Quantization:
    method = settings["quant_method"]
    keys = (*FORMAT_KEYS, "version") if method == "awq" else FORMAT_KEYS
    formats = {str(copy[key]).lower() for copy in copies for key in keys if copy.get(key)}
    if settings.get("is_marlin_format"):
        formats = {"marlin"}
    if method == "awq" and settings.get("backend") == "llm-awq":
        formats = {"llm-awq"}
    known = {"gemm"} if method == "awq" else {"gptq", "gptq_v2"}
    if unknown := formats - known:
        raise FileError(
            f"its {method} format is {quoted(min(unknown))}, and only {' or '.join(sorted(known))} can be read"
        )
    if len(formats) > 1:
        raise FileError("its configuration says both gptq and gptq_v2, whose zero points differ by 1")
    own = [key for key in ("rotation", "adapter", "dynamic") if settings.get(key)]
    _check(settings, (*_OF_CALIBRATION, *_OF_KERNELS, *_OF_LAYERS, *FORMAT_KEYS, *own), pack_dtype=["int32"])
    bound = [key for key in own if key != "dynamic" or not _only_skips(settings[key])]
    bits = settings.get("bits")
    if type(bits) is not int:
        raise FileError(f"its {SECTION} has bits {quoted(bits)}; expected a number such as 4")
    scheme = SCHEMES["gptq_v2" if "gptq_v2" in formats else method]
    is_symmetric = method == "gptq" and settings.get("sym") is True
    # Static groups keep the usual order, and a rule of `dynamic` may turn it off for some layers.
    has_order = settings.get("desc_act") is True and not (
        settings.get("static_groups") or "desc_act" in str(settings.get("dynamic"))
    )
    claim = Claim(scheme, _group_size(settings), bits, is_symmetric, has_order)
    # With `dynamic`, each layer may have settings of its own, which its tensors show.
    return Quantization(
        settings, [Claim(scheme, has_order=has_order) if "dynamic" in bound else claim], bound=bound
    )


def _fp8(settings: Settings, copies: Sequence[Settings]) -> Quantization:
    _check(
        settings, ("modules_to_not_convert", "ignored_layers", "dequantize"), fmt=["e4m3"],
        activation_scheme=["dynamic", "static"], weight_block_size=[[128, 128]], scale_fmt=["float", "ue8m0"],
    )  # fmt: skip
    is_dynamic = settings.get("activation_scheme") != "static"
    per_tensor = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": is_dynamic}
    scheme = SCHEMES["fp8_block" if settings.get("weight_block_size") else "fp8_tensor"]
    activations = FP8_ACTIVATIONS if is_dynamic and scheme.method == "fp8" else per_tensor
    return Quantization(settings, [Claim(scheme)], activations=activations)


def _compressed_tensors(settings: Settings, copies: Sequence[Settings]) -> Quantization:
    free = (
        "config_groups",
        "format",
        "global_compression_ratio",
        "ignore",
        "quantization_status",
        "version",
        CACHE,
    )
    is_dense = _section(settings, "sparsity_config").get("format") == "dense"
    _check(settings, (*free, "dequantize", "run_compressed", *["sparsity_config"] * is_dense))
    claims, activations = [], []
    for name in (groups := _section(settings, "config_groups")):
        group = _section(groups, name)
        _check(group, ("targets", "weights", "format", "input_activations"))
        weights = _section(group, "weights")
        _check(weights, _OF_COMPRESSED_WEIGHTS, dynamic=[False], actorder=["weight", "static", False])
        found = weights | {"format": group.get("format") or settings.get("format")}
        if found.get("type") == "int" and found.get("strategy") == "channel":
            found |= {"strategy": "group", "group_size": WHOLE}
        # Before FP8 had a format's name of its own, it went by that of all unpacked codes.
        found["format"] = "float-quantized" if found["format"] == "naive-quantized" else found["format"]
        size = _group_size(found) if str(found.get("strategy")).endswith("group") else None
        claims.append(Claim(_declared(COMPRESSED, found), size, None, found.get("symmetric") is not False))
        activations.append(_section(group, "input_activations") or None)
    if not claims:
        raise FileError(f"its {SECTION} has no config_groups")
    bound = [CACHE] * bool(settings.get(CACHE)) + ["config_groups"] * any(
        each != activations[0] for each in activations
    )
    return Quantization(settings, claims, activations=activations[0], bound=bound)


def _mxfp4(settings: Settings, copies: Sequence[Settings]) -> Quantization:
    _check(settings, ("modules_to_not_convert", "dequantize"))
    return Quantization(settings, [Claim(SCHEMES["mxfp4"])])


def _modelopt(settings: Settings, copies: Sequence[Settings]) -> Quantization:
    settings = _section(settings, "quantization") | {
        key: each for key, each in settings.items() if key != "quantization"
    }
    bound = [key for key in (CACHE, "kv_cache_quant_algo") if settings.get(key)]
    free = "config_groups", "exclude_modules", "ignore", "producer", "quant_library", *bound
    _check(settings, free, quant_algo=["NVFP4", "FP8"], group_size=[16])
    if settings.get("quant_algo") == "FP8":
        activations = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
        return Quantization(settings, [Claim(SCHEMES["fp8_tensor"])], activations=activations, bound=bound)
    return Quantization(settings, [Claim(SCHEMES["nvfp4_modelopt"])], bound=bound)


def _bitsandbytes(settings: Settings, copies: Sequence[Settings]) -> Quantization:
    _check(
        {"bnb_4bit_quant_type": "fp4"} | settings, _OF_BITSANDBYTES, load_in_4bit=[True], load_in_8bit=[False],
        bnb_4bit_quant_type=["nf4"], bnb_4bit_quant_storage=["uint8"],
    )  # fmt: skip
    return Quantization(settings, [Claim(SCHEMES["nf4"])])


def _mlx(settings: Settings, copies: Sequence[Settings]) -> Quantization:
    def claim(own: Settings) -> Claim:
        _check(own, ("bits", "group_size", "mode"))
        return Claim(_declared("mlx", {"mode": "affine"} | own), _group_size(own))

    # A layer's name is a key too: with its own settings, or with whether it is quantised.
    layers = {key: value for key, value in settings.items() if isinstance(value, (dict, bool))}
    default = claim({key: value for key, value in settings.items() if key not in layers})
    return Quantization(
        settings, [default], {key: claim(own) for key, own in layers.items() if isinstance(own, dict)}
    )


def _restride(settings: Settings, copies: Sequence[Settings]) -> Quantization:
    _check(settings, ("modules_to_not_convert", "in_features"), scheme=list(SCHEMES))
    if not settings.get("scheme"):
        raise FileError(f"its {SECTION} names no scheme")
    return Quantization(
        settings | {"in_features": _section(settings, "in_features")}, [Claim(SCHEMES[settings["scheme"]])]
    )


_READERS: dict[str, Callable[[Settings, Sequence[Settings]], Quantization]] = {
    "gptq": _gptq_or_awq,
    "awq": _gptq_or_awq,
    "fp8": _fp8,
    COMPRESSED: _compressed_tensors,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "bitsandbytes": _bitsandbytes,
    "mlx": _mlx,
    "restride": _restride,
}
