"""Links, external storage and virtual datasets, which are followed only under the input's folder."""

import os
import resource

import h5py
import numpy as np
import pyarrow as pa
import pytest

from shardmill.storage.errors import InputError
from shardmill.tasks.readers.tree import Link
from support import write_h5
from support.hdf5 import assert_holds, cells, open_tree, walk

VALUES = np.arange(24, dtype=">i2").reshape(6, 4)


def unfollowed(path):
    with open_tree(path) as tree:
        return {node.path: (node.target, node.reason) for node in walk(tree) if isinstance(node, Link)}


def test_hard_soft_and_external_links_are_followed(file, path):
    write_h5(path.parent / "more" / "b.h5", {"g/y": VALUES})
    with file:
        file["g/x"] = VALUES
        file["hard"], file["soft"], file["g/near"] = file["g/x"], h5py.SoftLink("/g"), h5py.SoftLink("x")
        file["far"] = h5py.ExternalLink("more/b.h5", "/g")
    for name in ("hard", "soft/x", "g/near", "far/y"):
        assert_holds(cells(path, name), VALUES)
    assert unfollowed(path) == {}


def test_links_that_dangle_or_form_a_cycle_are_recorded(file, path):
    with file:
        file.create_group("g")["up"] = file["/"]
        file["nowhere"], file["gone"] = h5py.SoftLink("/absent"), h5py.ExternalLink("b.h5", "/x")
        file["itself"], file["back"] = h5py.SoftLink("/itself"), h5py.ExternalLink("a.h5", "/")
    assert unfollowed(path) == {
        "g/up": ("/", "it forms a cycle"),
        "itself": ("/itself", "it forms a cycle"),
        "back": ("a.h5::/", "it forms a cycle"),
        "nowhere": ("/absent", "its target does not exist"),
        "gone": ("b.h5::/x", "the file is missing"),
    }


def test_a_link_of_a_programs_own_kind_is_recorded(path):
    with h5py.File(path, "w", libver="earliest") as file:
        file["custom"] = h5py.ExternalLink("b.h5", "/x")
    path.write_bytes(path.read_bytes().replace(b"\x40\x06custom", b"\xbb\x06custom"))
    assert unfollowed(path) == {
        "custom": ("an unknown target", "only the program that wrote it knows its kind")
    }


def test_no_link_leads_out_of_the_inputs_folder(file, path, tmp_path):
    outside = write_h5(tmp_path / "private.h5", {"x": VALUES})
    (path.parent / "alias.h5").symlink_to(outside)
    with file:
        for name, target in {"up": "../private.h5", "absolute": str(outside), "alias": "alias.h5"}.items():
            file[name] = h5py.ExternalLink(target, "/")
        file["soft"] = h5py.SoftLink("/up/x")
    reasons = [reason for _, reason in unfollowed(path).values()]
    assert reasons == ["it leads outside the input's folder"] * 4


def test_external_storage_is_found_beside_the_file(file, path, tmp_path, monkeypatch):
    (path.parent / "one.bin").write_bytes(b"skip" + VALUES.tobytes()[:13])
    (path.parent / "two.bin").write_bytes(VALUES.tobytes()[13:])
    (tmp_path / "one.bin").write_bytes(bytes(100))
    monkeypatch.chdir(tmp_path)
    with file:
        pieces = [("one.bin", 4, 13), ("two.bin", 0, h5py.h5f.UNLIMITED)]
        file.create_dataset("x", VALUES.shape, VALUES.dtype, external=pieces).attrs["a"] = 1
    assert_holds(cells(path, "x"), VALUES)
    assert cells(path, "x@a").to_pylist() == [1]
    with open_tree(path) as tree:
        assert_holds(next(tree.slices(tree.node("x"), 2, 5, 3)), VALUES[2:5])


@pytest.mark.parametrize(
    ("name", "cause"), [("absent.bin", "missing"), ("short.bin", "truncated"), ("../whole.bin", "outside")]
)
def test_bad_external_storage_is_an_error_and_not_zeros(file, path, name, cause):
    (path.parent / "short.bin").write_bytes(VALUES.tobytes()[:-1])
    (path.parent.parent / "whole.bin").write_bytes(VALUES.tobytes())
    with file:
        file.create_dataset("x", VALUES.shape, VALUES.dtype, external=[(name, 0, VALUES.nbytes)])
    with pytest.raises(InputError, match=f"x: .*{name}.*{cause}"):
        cells(path, "x")


def add_virtual(file, *sources, name="x"):
    """Each source's rows, then as many that none is mapped to."""
    layout = h5py.VirtualLayout((6 * len(sources) + 6, 4), VALUES.dtype)
    for place, (holder, dataset) in enumerate(sources):
        layout[6 * place : 6 * place + 6] = h5py.VirtualSource(holder, dataset, VALUES.shape)
    file.create_virtual_dataset(name, layout, fillvalue=-1)


def test_a_virtual_dataset_is_read_from_its_sources(file, path, tmp_path, monkeypatch):
    write_h5(path.parent / "b.h5", {"y": VALUES + 1}, chunks=(3, 4), compression="gzip")
    monkeypatch.chdir(write_h5(tmp_path / "b.h5", {"y": VALUES * 0}).parent)
    with file:
        file["own"] = VALUES
        add_virtual(file, (".", "own"), ("b.h5", "y"))
    expected = np.concatenate([VALUES, VALUES + 1, VALUES * 0 - 1])
    with open_tree(path) as tree:
        assert tree.node("x").chunk_rows == 3
        assert_holds(pa.concat_arrays(list(tree.slices(tree.node("x"), 0, 18, 5))), expected)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (("absent.h5", "y"), "absent.h5::y .*missing"),
        (("b.h5", "absent"), "b.h5::absent .*does not exist"),
        (("b.h5", "short"), "b.h5::short .*smaller"),
        (("b.h5", "link"), "b.h5::link .*outside"),
        (("../b.h5", "y"), "b.h5::y .*outside"),
        ((".", "x"), "cycle"),
    ],
)
def test_a_bad_virtual_source_is_an_error_and_not_zeros(file, path, source, cause):
    write_h5(path.parent.parent / "b.h5", {"y": VALUES})
    with h5py.File(path.parent / "b.h5", "w") as other:
        other["short"], other["link"] = VALUES[:5], h5py.ExternalLink("../b.h5", "y")
    with file:
        add_virtual(file, source)
    with pytest.raises(InputError, match=cause):
        cells(path, "x")


def test_a_virtual_dataset_with_more_sources_than_files_may_be_open(path):
    for n in range(150):
        write_h5(path.parent / f"{n}.h5", {"y": VALUES + n})
    with h5py.File(path, "w") as file:
        add_virtual(file, *((f"{n}.h5", "y") for n in range(150)))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 50, limits[1]))
    try:
        with open_tree(path) as tree:
            values = next(tree.slices(tree.node("x"), 0, 900, 900))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_holds(values, np.concatenate([VALUES + n for n in range(150)]))


def test_virtual_datasets_that_map_each_other_many_times_are_refused(file, path):
    with file:
        file["level0"] = VALUES
        for level in range(1, 14):
            layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
            for row in range(6):
                layout[row] = h5py.VirtualSource(".", f"level{level - 1}", VALUES.shape)[row]
            file.create_virtual_dataset(f"level{level}", layout)
    assert_holds(cells(path, "level2"), VALUES)
    with pytest.raises(InputError, match="nested"):
        cells(path, "level13")


def test_names_in_a_file_reached_by_a_symbolic_link_count_from_the_link(file, path, tmp_path):
    """HDF5 counts from there, so a check that counted from the real file would pass another one."""
    write_h5(tmp_path / "c.h5", {"y": VALUES})
    write_h5(path.parent / "c.h5", {"y": VALUES + 1})
    (path.parent / "more").mkdir()
    with h5py.File(path.parent / "more" / "b.h5", "w") as other:
        other["y"] = h5py.ExternalLink("../c.h5", "y")
    (path.parent / "alias.h5").symlink_to("more/b.h5")
    with file:
        add_virtual(file, ("alias.h5", "y"))
    with pytest.raises(InputError, match="outside"):
        cells(path, "x")


def test_a_numbered_series_does_not_go_on_in_the_working_folder(file, path, tmp_path, monkeypatch):
    for n, folder in enumerate([path.parent, path.parent, tmp_path]):
        write_h5(folder / f"part{n}.h5", {"y": VALUES + n})
    space = h5py.h5s.create_simple((0, 4), (h5py.h5s.UNLIMITED, 4))
    space.select_hyperslab((0, 0), (h5py.h5s.UNLIMITED, 1), (6, 1), VALUES.shape)
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_virtual(space, b"part%b.h5", b"y", h5py.h5s.create_simple(VALUES.shape))
    with file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.STD_I16BE, space, creation).close()
    assert_holds(cells(path, "x"), np.concatenate([VALUES, VALUES + 1]))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"part2\.h5.*instead"):
        cells(path, "x")
