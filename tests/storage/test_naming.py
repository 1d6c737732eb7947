"""Every way of putting datasets together tells their sources apart from the folder above them."""

import shardmill as sm
from support import convert, merge, write_numbered
from support.frames import convert_frame


def test_clashing_sources_are_named_from_the_folder_above(tmp_path):
    days = [write_numbered(tmp_path / f"day{day}/in", [2]) for day in (1, 2)]
    a, b = (convert(folder, folder.parent / "out") for folder in days)
    by_input, by_dataset = ([f"day{day}/{name}/f0.h5" for day in (1, 2)] for name in ("in", "out"))
    assert merge([a, b], tmp_path / "merged").sources == by_input
    assert convert_frame(sm.read(days[0]).concat(sm.read(days[1])), tmp_path / "files").sources == by_input
    assert sm.concat([a, b]).sources == by_dataset


def test_with_no_folder_above_a_taken_name_gains_a_mark(tmp_path, out, bucket):
    folder = write_numbered(tmp_path / "in", [2])
    joined = sm.concat([convert(folder, out), convert(folder, f"{bucket}/out")])
    assert joined["_source"].tolist() == ["f0.h5", "f0.h5", "f0.h5#2", "f0.h5#2"]
    assert joined.constants("f0.h5#2") == {"@index": 0}
