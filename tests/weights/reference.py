"""The schemes in plain NumPy, and weights to try them on. It shares no code with restride."""

from typing import NamedTuple

import numpy as np

from tests.support import oracle

GROUPED = ["gptq", "gptq_v2", "awq", "matmulnbits"]
GGUF = ["q4_0", "q8_0"]
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


class Quantised(NamedTuple):
    codes: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray
    """[N, K], [N, G] and [N, G]."""
    group: int

    @classmethod
    def random(cls, n=16, k=96, group=32, *, seed=0, zero_points=(1, 15), dtype="float16"):
        rng, shape = np.random.default_rng(seed), (n, -(-k // group))
        scales = (rng.uniform(0.01, 2, shape) * rng.choice([-1, 1], shape)).astype(oracle.numpy_dtype(dtype))
        zeros = rng.integers(*zero_points, shape, np.uint8, endpoint=True)
        return cls(rng.integers(0, 16, (n, k), np.uint8), scales, zeros, group)

    @classmethod
    def nearest(cls, w, group, scale_dtype, *, symmetric, is_positive=False):
        (n, k), w = w.shape, w.astype(np.float32)
        groups = np.pad(w, [(0, 0), (0, -k % group)]).reshape(n, -1, group)
        low, high = np.minimum(groups.min(-1), 0), np.maximum(groups.max(-1), 0)
        centred = abs(groups).max(-1) / 7.5 if is_positive else _peaks(groups) / -8
        scales = (centred if symmetric else abs(high - low) / 15).astype(scale_dtype)
        stored = scales.astype(np.float32)
        with np.errstate(all="ignore"):
            zeros = np.where(symmetric | (stored == 0), 8, np.clip(np.rint(-low / stored), 0, 15))
            codes = np.clip(np.nan_to_num(np.rint(groups / stored[..., None])) + zeros[..., None], 0, 15)
        return cls(codes.reshape(n, -1)[:, :k].astype(np.uint8), scales, zeros.astype(np.uint8), group)

    @property
    def g_idx(self):
        return np.arange(self.codes.shape[1], dtype=np.int32) // self.group

    def dense(self, g_idx=None):
        g_idx = self.g_idx if g_idx is None else g_idx
        return (self.codes - self.zero_points[:, g_idx].astype("f4")) * self.scales[:, g_idx].astype("f4")

    def packed(self, scheme):
        codes, scales, zeros, group = self
        if scheme == "q4_0":
            return {"blocks": _records(scales, _q4_0_bytes(codes.reshape(len(codes), -1, 32)))}
        if scheme == "matmulnbits":
            qweight = _bytes(codes, group).reshape(len(codes), -1, group // 2)
            return {"qweight": qweight, "qzeros": _bytes(zeros, 2), "scales": scales}
        if scheme == "awq":
            qweight, qzeros = _words(codes.T, _AWQ_ORDER), _words(zeros.T, _AWQ_ORDER)
            return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T.copy()}
        qweight, qzeros = (
            _words(codes, range(8)).T.copy(),
            _words(zeros.T - (scheme == "gptq") & 15, range(8)),
        )
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T.copy(), "g_idx": self.g_idx}


def gguf_blocks(w, scheme):
    groups = w.astype(np.float32).reshape(len(w), -1, 32)
    scales = _peaks(groups) / -8 if scheme == "q4_0" else abs(groups).max(-1) / 127
    with np.errstate(divide="ignore"):
        products = groups * np.where(scales == 0, 0, 1 / scales)[..., None]
    if scheme == "q4_0":
        return _records(scales, _q4_0_bytes(np.minimum(products + 8.5, 15).astype(np.uint8)))
    return _records(
        scales, np.trunc(products.astype(np.float64) + np.copysign(0.5, products)).astype(np.int8)
    )


def gptq_words(codes, bits):
    """Rows of codes of any width, as a stream of bits."""
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    return np.ascontiguousarray(np.packbits(stream, -1, bitorder="little")).view(np.int32)


def _peaks(groups):
    return np.take_along_axis(groups, abs(groups).argmax(-1)[..., None], -1)[..., 0]


def _bytes(nibbles, multiple):
    padded = np.pad(nibbles, [(0, 0), (0, -nibbles.shape[1] % multiple)])
    return padded[:, ::2] | padded[:, 1::2] << 4


def _words(nibbles, order):
    ordered = nibbles.reshape(len(nibbles), -1, 8)[..., order].reshape(nibbles.shape)
    return np.ascontiguousarray(_bytes(ordered, 8)).view(np.int32)


def _q4_0_bytes(groups):
    return groups[..., :16] | groups[..., 16:] << 4


def _records(scales, codes):
    parts = [scales.astype(np.float16)[..., None].view(np.uint8), codes.view(np.uint8)]
    return np.concatenate(parts, -1).reshape(len(codes), -1)


def weight(n=16, k=256, dtype="float32", seed=0):
    """Ordinary rows, and some on which finding scales goes wrong. Any run of 8 reaches below 0."""
    rng = np.random.default_rng(seed)
    w = rng.standard_normal((n, k))
    w[0] = 0
    w[1] = np.copysign(0, w[1])
    w[2] = np.copysign(3, w[2])
    w[3] = np.clip(w[3], -1, 1)
    w[4] = -abs(w[4])
    w[5] = np.round(w[5] * 4) / 4
    w[2:, 3::8] = -np.maximum(abs(w[2:, 3::8]), 1)
    w[6] *= 1e-4
    w[7] *= 1e-9
    return w.astype(oracle.numpy_dtype(dtype))


def on(backend, tensors):
    return {key: backend.put(values) for key, values in tensors.items()}


def assert_tensors(actual, expected, get=np.asarray):
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        try:
            oracle.assert_same(get(actual[key]), values)
        except AssertionError as error:
            error.add_note(f"in {key}")
            raise
