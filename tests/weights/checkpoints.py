"""Small checkpoints, as the quantisers write them."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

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


def write_model(scheme, tensors=None, *, folder="in", shards=3, **settings):
    """Tensors are dealt out to the shards in turn, so every layer is spread over several."""
    tensors, folder = tensors or tensors_of(scheme), Path(folder)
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
    write_json(
        folder / "config.json", {"model_type": "llama", "quantization_config": SETTINGS[scheme] | settings}
    )
    (folder / "tokenizer.json").write_text("tokens")


def read_tensors(folder="out"):
    """Having checked the index against the shards."""
    shards = {path.name: load_file(path) for path in Path(folder).glob("*.safetensors")}
    tensors = {name: values for shard in shards.values() for name, values in shard.items()}
    if len(shards) > 1:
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
