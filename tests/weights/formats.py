"""The tensors that each format's own library made of seeded weights."""

import json

import numpy as np

from tests.format.test_golden import GOLDEN
from tests.support import oracle

ARRAYS = dict(np.load(GOLDEN / "formats.npz"))
META = json.loads(str(ARRAYS["meta"]))
_SCHEMES = {"ct_int4_sym": "ct_int4", "ct_int4_asym": "ct_int4", "nf4_double": "nf4"}
CASES = [name for name in META if f"{name}/dequantized" in ARRAYS]
READ_ONLY = ["nf4", "nf4_double", *(f"q{bits}_k" for bits in range(2, 7)), "iq4_nl", "iq4_xs", "nvfp4_gguf"]
WRITTEN = [name for name in CASES if name not in READ_ONLY]


def scheme_of(case):
    return _SCHEMES.get(case, case)


def options_of(case):
    return {"group": META[case].get("group"), "symmetric": case != "ct_int4_asym"}


def input_of(case):
    return ARRAYS.get(f"{case}/input", ARRAYS["input"])


def tensors_of(case):
    """Powers of two stay bytes, as in checkpoints."""
    dtypes = {key: name.replace("float8_e8m0fnu", "uint8") for key, name in META[case]["dtypes"].items()}
    return {key: ARRAYS[f"{case}/{key}"].view(oracle.numpy_dtype(name)) for key, name in dtypes.items()}


def values_of(case):
    return ARRAYS[f"{case}/dequantized"]
