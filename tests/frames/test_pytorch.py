"""Frames within functions that PyTorch compiles or traces."""

import numpy as np
import pytest

import restride as rs
from tests.support.backends import need
from tests.support.processes import in_new_process


def compile_a_round_trip():
    torch = need("torch")

    @torch.compile(backend="eager")
    def halve(data, target):
        frame = rs.Frame(data + 2, "rgb24", 6, 4, rotate=180)
        x = rs.from_frame(frame, "CHW") / 2
        rs.to_frame(x, "CHW", target)
        return x * rs.letterbox(frame, (12, 12)).scale

    memory = np.zeros((4, 6, 3), np.uint8)
    for start in (0, 50):
        data = torch.arange(start, start + 144, 2, dtype=torch.uint8).reshape(4, 6, 3)
        upright = (data + 2).flip(0, 1)
        assert torch.equal(halve(data, rs.Frame(memory, "rgb24", 6, 4)), upright.permute(2, 0, 1).float())
        np.testing.assert_array_equal(memory, upright.numpy() // 2)


def test_a_tracer_refuses_a_frame_that_was_made_before_it_began():
    torch, make_fx = need("torch"), need("torch.fx.experimental.proxy_tensor").make_fx
    frame = rs.Frame(torch.ones(2, 2, dtype=torch.uint8), "gray", 2, 2)
    with pytest.raises(rs.ArgumentError, match="cannot record this call"):
        make_fx(lambda x: x + rs.from_frame(frame, "HW", channels="y"))(torch.zeros(2, 2))


@pytest.mark.slow
def test_frames_work_inside_torch_compile():
    need("torch")
    in_new_process(compile_a_round_trip)
