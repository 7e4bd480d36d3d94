"""Small checkpoints, as the quantisers write them."""

import json
from pathlib import Path

import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file

from tests.support.oracle import numpy_dtype
from tests.weights.reference import Quantised

INDEX = "model.safetensors.index.json"
NAMES = [f"model.layers.{block}.mlp.{name}" for block in range(2) for name in ("up_proj", "down_proj")]
LAYERS = {name: Quantised.random(seed=seed) for seed, name in enumerate(NAMES)}
PLAIN = {
    "model.embed_tokens.weight": np.arange(600, dtype=np.float16).reshape(50, 12),
    f"{NAMES[0]}.bias": np.arange(16, dtype=np.float16),
}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": False}
SETTINGS = {
    "gptq": _GPTQ | {"checkpoint_format": "gptq"},
    "gptq_v2": _GPTQ | {"checkpoint_format": "gptq_v2"},
    "awq": {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 32,
        "version": "gemm",
        "zero_point": True,
        "modules_to_not_convert": None,
    },
}


def tensors_of(scheme, layers=LAYERS):
    return PLAIN | {
        f"{name}.{key}": values
        for name, layer in layers.items()
        for key, values in layer.packed(scheme).items()
    }


_DTYPES = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "BOOL": "bool"}


def float_model(dtype="bfloat16", k=128):
    """A tensor of each kind that a mixture of experts has."""
    rng = np.random.default_rng(0)
    shapes = {
        "model.embed_tokens": (10, k), "lm_head": (10, k), "model.layers.0.mlp.gate": (2, k),
        "model.layers.0.input_layernorm": (k,), **dict.fromkeys(NAMES, (16, k)),
    }  # fmt: skip
    tensors = {f"{name}.weight": rng.standard_normal(shape) for name, shape in shapes.items()}
    tensors[f"{NAMES[0]}.bias"] = np.arange(16)
    floats = {name: values.astype(numpy_dtype(dtype)) for name, values in tensors.items()}
    return floats | {"model.position_ids": np.arange(5)}


def load_file(path):
    """The safetensors package knows no bfloat16 or float8 for NumPy."""
    tensors = {}
    for name, each in deserialize(Path(path).read_bytes()):
        code = each["dtype"]
        dtype = numpy_dtype(_DTYPES[code]) if code in _DTYPES else f"{code[0].lower()}{int(code[1:]) // 8}"
        tensors[name] = np.frombuffer(each["data"], dtype).reshape(each["shape"])
    return tensors


def write_model(scheme, tensors=None, *, folder="in", shards=3, **settings):
    config = {"quantization_config": SETTINGS[scheme] | settings}
    write_folder(tensors or tensors_of(scheme), folder=folder, shards=shards, **config)


def write_folder(tensors, *, folder="in", shards=3, **config):
    """Tensors are dealt out to the shards in turn, so every layer is spread over several."""
    folder = Path(folder)
    folder.mkdir(parents=True)
    files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    shard_of = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        save_file(
            {name: tensors[name] for name in tensors if shard_of[name] == file},
            folder / file,
            {"format": "pt"},
        )
    if shards > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": 1, "note": "kept"}, "weight_map": shard_of})
    write_json(folder / "config.json", {"model_type": "llama"} | config)
    (folder / "tokenizer.json").write_text("tokens")


def read_tensors(folder="out"):
    """Having checked the index against the shards."""
    shards = {path.name: load_file(path) for path in Path(folder).glob("*.safetensors")}
    tensors = {name: values for shard in shards.values() for name, values in shard.items()}
    if Path(folder, INDEX).exists():
        index = read_json(Path(folder, INDEX))
        assert index["weight_map"] == {name: file for file, shard in shards.items() for name in shard}
        assert index["metadata"] == {
            "total_size": sum(each.nbytes for each in tensors.values()),
            "note": "kept",
        }
    return tensors


def read_settings(folder="out"):
    config = read_json(Path(folder, "config.json"))
    assert config["model_type"] == "llama"
    return config["quantization_config"]


def read_json(path):
    return json.loads(Path(path).read_text())


def write_json(path, contents):
    Path(path).write_text(json.dumps(contents))


def snapshot():
    """Everything under the working directory."""
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}
