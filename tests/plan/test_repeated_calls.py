"""From its fourth time on, a call on NumPy's arrays is checked in compiled code. Other arrays must not pass there."""

from unittest import mock

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.internals import lowerings, no_programs
from tests.support.tensors import counting


def transposed(x, out):
    return rs.convert(x, "HW", "WH", out=out)


@pytest.fixture(params=[8, 400], ids=["one thread", "several"])
def side(request):
    side = request.param
    for _ in range(4):
        transposed(counting(side, side), np.empty((side, side), "float32"))
    return side


@pytest.mark.parametrize("change", [np.transpose, np.flip, np.asfortranarray, lambda x: x.view("int32")])
def test_other_strides_and_dtypes_are_noticed(side, change):
    x, out = change(counting(side, side)), np.empty((side, side), "float32")
    oracle.assert_same(transposed(x, out), x.T.astype("float32"))
    x, out = counting(side, side), change(np.zeros((side, side), "float32"))
    oracle.assert_same(transposed(x, out), x.T.astype(out.dtype))


def test_an_out_that_cannot_take_the_result_is_refused(side):
    x, read_only = counting(side, side), np.zeros((side, side), "float32")
    read_only.flags.writeable = False
    short, flat = np.zeros((side - 1, side), "float32"), np.zeros(side * side, "float32")
    for out in (x, read_only, short, flat[:side], flat[:1].reshape(())):
        before = out.copy()
        with pytest.raises(rs.Error):
            transposed(x, out)
        oracle.assert_same(out, before)


def test_a_shape_that_keeps_returning_gets_its_own_program():
    x = counting(300, 70)
    with no_programs(), mock.patch("restride._plan.cache._PATIENCE_ON_CPU", 2 * x.nbytes * 10):
        transposed(x[:200], None), transposed(x, None)
        with lowerings() as made:
            for _ in range(6):
                oracle.assert_same(transposed(x, None), x.T)
            assert not made
            for _ in range(20):
                oracle.assert_same(transposed(x, None), x.T)
    assert len(made) == 1
