"""The weight schemes in NumPy, to check results by. Weights are float32 [outputs, K]."""

import numpy as np

from benchmarks.weights import AWQ_ORDER

GROUPS = {"gptq": 128, "gptq_v2": 128, "awq": 128, "matmulnbits": 32, "q4_0": 32, "q8_0": 32}
"""Each scheme's default."""


def sampled_outputs(n):
    """Whole words of eight outputs, from the first to the last: all would take longer than the timing."""
    return (8 * np.linspace(0, n // 8 - 1, 32).astype(int)[:, None] + np.arange(8)).reshape(-1)


def nibbles(words, order=None):
    """The codes along the last axis. `order` says which code of a word each nibble holds, from the lowest."""
    places = np.argsort(order or range(2 * words.itemsize)).astype(words.dtype)
    return (words[..., None] >> 4 * places & 15).reshape(len(words), -1).astype(np.float32)


def _gguf_parts(blocks, scheme):
    blocks = blocks.reshape(len(blocks), -1, 18 if scheme == "q4_0" else 34)
    scales, codes = blocks[..., :2].copy().view(np.float16)[..., 0], blocks[..., 2:]
    if scheme == "q8_0":
        return codes.view(np.int8), np.zeros_like(scales), scales
    return np.concatenate([codes & 15, codes >> 4], axis=-1), np.full_like(scales, 8), scales


def _parts(tensors, scheme, outputs):
    if "blocks" in tensors:
        return _gguf_parts(tensors["blocks"][outputs], scheme)
    codes, zeros, scales = (tensors[key] for key in ("qweight", "qzeros", "scales"))
    if scheme == "matmulnbits":
        return nibbles(codes[outputs]), nibbles(zeros[outputs]), scales[outputs]
    words, scales = outputs[::8] // 8, scales[:, outputs].T
    if scheme == "awq":
        return nibbles(codes[:, words], AWQ_ORDER).T, nibbles(zeros[:, words], AWQ_ORDER).T, scales
    return nibbles(codes[:, outputs].T), nibbles(zeros[:, words]).T + (scheme == "gptq"), scales


def decoded(tensors, scheme, outputs):
    """The weights that some outputs' codes stand for."""
    codes, zeros, scales = map(np.float32, _parts(tensors, scheme, outputs))
    steps = codes.reshape(*scales.shape, -1) - zeros[..., None]
    return (steps * scales[..., None]).reshape(len(outputs), -1)


def _stored(scales):
    return scales.astype(np.float16).astype(np.float32)


def rounded(w, scheme, symmetric):
    """The weights that quantising should leave."""
    groups = w.reshape(len(w), -1, GROUPS[scheme])
    largest = np.take_along_axis(groups, abs(groups).argmax(-1)[..., None], -1)
    if scheme == "q8_0":
        scales = abs(largest) / 127
        quotients = np.float64(groups * (1 / scales))
        steps = np.float32(np.trunc(quotients + np.copysign(0.5, quotients)))
    elif scheme == "q4_0":
        scales = largest / -8
        steps = np.trunc(np.float32(np.float64(groups * (1 / scales)) + 8.5)).clip(0, 15) - 8
    elif symmetric:
        scales = _stored(largest / -8 if scheme == "matmulnbits" else abs(largest) / 7.5)
        steps = np.rint(groups / scales).clip(-8, 7)
    else:
        low, high = groups.min(-1, keepdims=True, initial=0), groups.max(-1, keepdims=True, initial=0)
        scales = _stored((high - low) / 15)
        zeros = np.rint(-low / scales)
        steps = np.rint(groups / scales).clip(-zeros, 15 - zeros)
    return (steps * _stored(scales)).reshape(w.shape)
