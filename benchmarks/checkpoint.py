"""Time the commands on a bfloat16 checkpoint of several GB beside `cp`, and give their peak memory. For Linux."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

WIDTH, INNER, VOCABULARY = 4096, 11008, 32000
BLOCK = {
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
    "mlp.gate_proj": (INNER, WIDTH),
    "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
}


def write_model(folder, blocks):
    """With the sizes of Llama 2 7B, and a shard for each block."""
    values = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16)
    shards = [{"model.embed_tokens": (VOCABULARY, WIDTH), "lm_head": (VOCABULARY, WIDTH)}]
    shards += [{f"model.layers.{at}.{name}": shape for name, shape in BLOCK.items()} for at in range(blocks)]
    folder.mkdir()
    shard_of = {}
    for number, shapes in enumerate(shards):
        tensors = {f"{name}.weight": np.resize(values, shape) for name, shape in shapes.items()}
        save_file(tensors, folder / (file := f"model-{number:05}.safetensors"))
        shard_of |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16"}))
    os.sync()


# A child's peak starts from that of its parent, so a small process stands between.
_MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def report(name, command, root):
    start = time.perf_counter()
    peak_kib = int(subprocess.check_output([sys.executable, "-c", _MEASURE, *command], cwd=root))
    seconds = time.perf_counter() - start
    written = sum(path.stat().st_size for path in (root / "out").iterdir())
    print(f"{name:<50}{seconds:6.1f} s{peak_kib >> 10:7,} MiB   wrote {written / 1e9:.2f} GB", flush=True)
    shutil.rmtree(root / "out")
    os.sync()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoint", description=__doc__)
    parser.add_argument("schemes", nargs="*", default=["ct_int4", "fp8_block", "nvfp4_ct"])
    parser.add_argument("--blocks", type=int, default=10, help="of 0.4 GB each")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", type=Path, help="where to work; by default the temporary folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        write_model((root := Path(name)) / "in", arguments.blocks)
        report("cp", ["cp", "-r", "--reflink=never", "in", "out"], root)
        # restride, too, waits until its files are on the disk.
        report("cp and sync", ["sh", "-c", "cp -r --reflink=never in out && sync out/*"], root)
        for scheme in arguments.schemes:
            for quiet in ([], ["--quiet"]):
                words = ["quantize", "in", "out", "--to", scheme, *quiet]
                command = [sys.executable, "-m", "restride", *words, "--device", arguments.device]
                report(" ".join(words), command, root)


if __name__ == "__main__":
    main()
