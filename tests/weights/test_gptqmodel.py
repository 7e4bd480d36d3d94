"""GPTQModel loads our gptq and awq, and we read what it packs. It patches transformers, so it gets a process."""

import importlib.util
import os
import shlex
from pathlib import Path

import numpy as np
import pytest

import restride as rs
from restride._cli import main
from tests.support.backends import need, unavailable
from tests.support.processes import in_new_process
from tests.weights.models import in_transformers, loaded, logits_of, write_random_model
from tests.weights.test_loaders import quantised

FOLDERS = [
    ("llama", "gptq"),
    ("llama", "gptq --group -1 --exclude '*.down_proj.*'"),
    ("llama", "gptq_v2 --asymmetric"),
    ("llama", "ct_int4 > gptq"),
    ("llama", "awq --asymmetric > gptq_v2"),
    ("llama", "awq --exclude '*.0.mlp.*'"),
    ("opt", "gptq > awq"),
]


def run(line):
    with pytest.raises(SystemExit) as ending:
        main(shlex.split(line))
    assert ending.value.code == 0, line


def check_loads(model_type, steps):
    write_random_model(model_type, "float16")
    folder, backend = quantised(run, steps), "awq_torch" if "awq" in steps.split(">")[-1] else "gptq_torch"
    model = need("gptqmodel").GPTQModel.load(
        folder, device="cpu", backend=backend, dtype=need("torch").float16
    )
    # Left to choose, it would compile a kernel in C++.
    config = need("transformers").AutoConfig.from_pretrained(folder)
    config.quantization_config["backend"] = "torch_awq" if backend == "awq_torch" else backend
    for logits in (logits_of(model), logits_of(loaded(folder, config=config))):
        np.testing.assert_allclose(logits, in_transformers("plain"), atol=2e-3, err_msg=steps)


def check_reads(bits):
    torch, rng = need("torch"), np.random.default_rng(0)
    codes, zeros = rng.integers(0, 1 << bits, (64, 128)), rng.integers(0, 1 << bits, (64, 4))
    w = np.float32(codes - zeros.repeat(32, 1)) / 64
    linear = torch.nn.Linear(128, 64, bias=False)
    linear.weight.data = torch.from_numpy(w)
    layer = need("gptqmodel.nn_modules.qlinear.torch").TorchLinear(bits, 32, False, False, 128, 64)
    groups = torch.arange(128, dtype=torch.int32) // 32
    layer.pack_original(linear, torch.full((64, 4), 1 / 64), torch.from_numpy(zeros).float(), groups)
    np.testing.assert_array_equal(rs.weights.dequantize(layer.state_dict(), "gptq_v2"), w)


def check_all(root):
    for number, case in enumerate(FOLDERS):
        (folder := Path(root, str(number))).mkdir()
        os.chdir(folder)
        check_loads(*case)
    for bits in (2, 3, 4, 8):
        check_reads(bits)
    print("checked")


@pytest.mark.slow
def test_gptqmodel(tmp_path):
    for module in ("gptqmodel", "optimum", "bitsandbytes"):
        if not importlib.util.find_spec(module):
            unavailable("gptqmodel", f"{module} is not installed")
    environment = {"HF_HUB_OFFLINE": "1", "TORCH_COMPILE_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    assert "checked" in in_new_process(check_all, str(tmp_path), env=environment)
