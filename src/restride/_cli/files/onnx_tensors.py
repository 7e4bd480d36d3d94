"""ONNX's `.pb` files, which hold one tensor, as in a model's `test_data_set_0/output_0.pb`. They are only read."""

from __future__ import annotations

from typing import IO

import numpy as np

from restride._base.dtypes import as_dtype
from restride._cli.files.region import reason, unreadable
from restride._cli.files.tensors import Contents, in_memory, name_after


def read(file: IO[bytes]) -> Contents:
    try:
        import onnx
    except ImportError:
        raise unreadable(file, "an ONNX tensor needs the package onnx; run `pip install onnx`") from None
    try:
        tensor = onnx.load_tensor(file, format="protobuf")
        # The library would follow such a reference to any file beside this one.
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its values are in another file")
        values = onnx.numpy_helper.to_array(tensor)
        dtype = as_dtype(values.dtype)
    except Exception as error:  # Protobuf and NumPy report damage with many types of exception.
        raise unreadable(file, f"it is not one ONNX tensor of numbers ({reason(error)})") from None
    if dtype.bits < 8:
        values = values.astype(np.int8 if dtype.is_integer else np.float16)
    return Contents([in_memory(name_after(file), values)])
