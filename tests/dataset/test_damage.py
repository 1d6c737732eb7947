"""Parts that keep their size and are wrong inside."""

import subprocess
import sys

import numpy as np
import pytest

import shardmill as sm
from shardmill.storage.columns.decode import object_array
from support.stored import store_columns

ROWS = 12
COLUMNS = {
    "n": np.arange(ROWS),
    "bits": np.ones((ROWS, 3, 5), bool),
    "iq": np.ones((ROWS, 2), "c8"),
    "name": object_array("abcdefg" for _ in range(ROWS)),
    "hits": object_array(np.ones(n, "f4") for n in range(ROWS)),
    "mode": np.zeros(ROWS, np.dtype("i1", metadata={"enum": {"off": 0, "on": 1}})),
}


@pytest.mark.parametrize(
    ("column", "offsets"), [("name", np.array([7, 14, 21], "i8")), ("hits", np.array([3, 6, 10], "i8"))]
)
@pytest.mark.parametrize("index", [slice(None), [2, 1], list(range(ROWS))])
def test_a_wild_offset_is_named_and_not_followed(out, column, offsets, index):
    ds = store_columns(out, COLUMNS, [[ROWS]])
    (part,) = (out / "data").iterdir()
    part.write_bytes(part.read_bytes().replace(offsets.tobytes(), (offsets << 26).tobytes()))
    with pytest.raises(sm.StorageError, match=f"{part.name} is damaged"):
        ds.select(column)[index]
    assert ds["n"].tolist() == list(range(ROWS))


def test_no_tile_is_cut_by_a_wrong_shape(out):
    ds = store_columns(out, {"x": object_array([np.ones((11, 13)), np.ones((2, 2))])}, [[2]])
    (part,) = (out / "data").iterdir()
    part.write_bytes(part.read_bytes().replace(np.array([11, 13]).tobytes(), np.array([11, 99]).tobytes()))
    with pytest.raises(sm.StorageError, match="does not fit its shape"):
        ds.patches("x", (2, 2))


def test_a_part_of_another_type_is_not_read_as_this_one(tmp_path, out):
    ds = store_columns(out, {"n": np.zeros(ROWS, "f8")}, [[ROWS]])
    store_columns(tmp_path / "other", {"n": np.zeros(ROWS, "u8")}, [[ROWS]])
    (part,), (other,) = (out / "data").iterdir(), (tmp_path / "other/data").iterdir()
    part.write_bytes(other.read_bytes())
    with pytest.raises(sm.StorageError, match=f"{part.name} is damaged"):
        ds[[1, 0]]


_DAMAGE_EACH_WORD = """
import contextlib, pathlib, sys, shardmill as sm
(part,) = pathlib.Path(sys.argv[1], "data").iterdir()
whole = part.read_bytes()
for at in range(0, len(whole) - 4, 4):
    part.unlink()
    word = [7 << 28, 0, -16][at % 3].to_bytes(4, "little", signed=True)
    part.write_bytes(whole[:at] + word + whole[at + 4 :])
    ds = sm.open(sys.argv[1])
    with contextlib.suppress(sm.StorageError, UnicodeDecodeError):
        ds[:], ds[::-1], ds[[3, 1]], ds.to_arrow()["_source"].to_pylist()
"""


def test_no_damaged_word_crashes_the_reader(out):
    store_columns(out, COLUMNS, [[ROWS]])
    subprocess.run([sys.executable, "-c", _DAMAGE_EACH_WORD, out], check=True)
