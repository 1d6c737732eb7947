"""Random lives of a dataset, against a dictionary."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.outcomes import JobError
from shardmill.storage.dataset.part_names import name_parts
from shardmill.storage.errors import UsageError
from support import convert, merge, verify
from support.datasets import assert_tidy, catalog, write_rows


def expect(mode, skips, disk, held, skipped):
    """The error to expect, or the new rows of each file and the skipped files."""
    if not disk:
        return UsageError
    if held is None or mode == "overwrite":
        mode, held, skipped = "first", {}, {}
    if mode == "create" and disk != held | skipped:
        return UsageError
    if mode in ("create", "ignore"):
        return held, skipped
    if mode == "append" and any(disk[name] != held[name] for name in disk.keys() & held.keys()):
        return UsageError
    bad = {name: version for name, version in disk.items() if version[1] is None}
    if bad and (not skips or (mode == "first" and bad == disk)):
        return JobError
    if mode == "sync":
        held, skipped = {name: held[name] for name in held if name in disk}, {}
    good = {name: disk[name] for name in sorted(disk.keys() - bad.keys())}
    return held | good, {name: skipped[name] for name in skipped.keys() - good.keys()} | bad


@pytest.mark.parametrize("seed", range(8))
def test_any_sequence_of_changes_leaves_the_rows_of_the_model(seed, tmp_path, out):
    choose, serial, folder = random.Random(seed), itertools.count(), tmp_path / "in"
    folder.mkdir()
    disk, held, skipped = {}, None, {}  # Each file is a version and its rows, which are None if it is bad.
    for _ in range(16):
        for name in choose.sample([f"{letter}.h5" for letter in "abcdef"], choose.choice([0, 1, 1, 2, 4])):
            version, luck = next(serial), choose.random()
            if luck < 0.2:
                (folder / name).unlink(missing_ok=True)
                disk.pop(name, None)
            elif luck < 0.3:
                (folder / name).write_bytes(b"?" * version)
                disk[name] = version, None
            else:
                rows = [version * 400 + row for row in range(choose.choice([0, 1, 5, 400]))]
                write_rows(folder / name, rows, choose.choice(["i4", "i4", "u2", "i8"]))
                with (folder / name).open("ab") as file:  # Equal contents would make a file another, moved.
                    file.write(b"%d" % version)
                disk[name] = version, rows
        mode = choose.choice(["create", "append", "append", "sync", "sync", "sync", "overwrite", "merge"])
        options = {"shard_size": choose.choice([None, 40_000, 100_000])}
        if mode == "merge":
            if held:
                merge(out, out, mode="overwrite", format=choose.choice(["arrow", "parquet"]), **options)
        else:
            skips = choose.random() < 0.6
            options |= {
                "delete": True,
                "mode": mode,
                "rows": "slices",
                "on_error": "skip" if skips else "fail",
            }
            if mode == "create" and held and any(out.glob("data/*.parquet")):
                options["format"] = "parquet"
            if isinstance(expected := expect(mode, skips, disk, held, skipped), tuple):
                dataset, (held, skipped) = convert(folder, out, **options), expected
                assert dataset.sources == list(held)
                for name, (_, rows) in held.items():
                    assert dataset.constants(name) == {"@first": sum(rows[:1])}
            else:
                with pytest.raises(expected):
                    convert(folder, out, **options)
        if held:
            assert_tidy(out, [row for _, rows in held.values() for row in rows], is_idle=False)
            assert {entry.file.name for entry in catalog(out).skipped} == skipped.keys()
    assert verify(out, sources=held.items() <= disk.items()) == []


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 2), st.integers(0, 12)), max_size=25))
def test_part_names_sort_in_row_order_through_any_insertions(edits):
    paths, used = [], set()
    for place, removed, added in edits:
        wanted = [*paths[:place], *[None] * added, *paths[place + removed :]]
        paths = name_parts(wanted, "arrow")
        assert paths == sorted(paths)
        assert all(new == old if old else new not in used for old, new in zip(wanted, paths, strict=True))
        used.update(paths)
