import numpy as np
import pytest

import shardmill as sm
from support import verify
from support.frames import convert_frame


@pytest.mark.parametrize("count", [0, 1, np.int64(300)])
@pytest.mark.parametrize("shape", [(), 3, (2, 2)])
def test_each_row_is_filled_with_its_number(count, shape, out):
    dataset = convert_frame(sm.range(count, shape=shape), out, shard_size=1000)
    expected = np.multiply.outer(np.arange(count), np.ones(shape, "i8"))
    np.testing.assert_array_equal(dataset["data"], expected, strict=True)
    assert verify(out) == []


def test_ranges_are_frames_like_any_other(out):
    frame = sm.range(5).filter("data > 2").concat(sm.range(2))
    assert convert_frame(frame, out)["data"].tolist() == [3, 4, 0, 1]


@pytest.mark.parametrize(
    ("count", "shape"), [(-1, ()), (1.5, ()), (1, (0,)), (1, "ab"), (10**18, ()), (1, 2**40)]
)
def test_a_wrong_or_boundless_range_is_refused(count, shape, out):
    with pytest.raises(sm.UsageError, match="range"):
        convert_frame(sm.range(count, shape=shape), out)
