"""The checkpoint that the README's reader brings along. It needs only NumPy, so a base install can write it."""

import json
from pathlib import Path

import numpy as np


def write_readme_model():
    shapes = {"model.embed_tokens": (10, 128), "model.layers.0.mlp.up_proj": (64, 128)}
    rng, header, data = np.random.default_rng(0), {}, b""
    for name, shape in shapes.items():
        start = len(data)
        data += rng.standard_normal(shape).astype("<f2").tobytes()
        header[f"{name}.weight"] = {"dtype": "F16", "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()

    Path("model").mkdir()
    Path("model/model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    Path("model/config.json").write_text(json.dumps({"model_type": "llama", "dtype": "float16"}))
