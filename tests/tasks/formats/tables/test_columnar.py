import contextlib
import datetime as dt
import decimal
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.outcomes import JobError
from support import convert, verify
from support.contract import ReaderContract

X = np.arange(24, dtype="f4").reshape(4, 2, 3)


def write_parquet(table, path):
    pq.write_table(table, path, row_group_size=500)


def write_file(table, path, new=pa.ipc.new_file):
    with new(str(path), table.schema) as writer:
        writer.write_table(table, 500)


def write_stream(table, path):
    write_file(table, path, pa.ipc.new_stream)


every_writer = pytest.mark.parametrize("write", [write_parquet, write_file, write_stream])


@pytest.fixture(autouse=True)
def without_rays_types():
    """Jobs run in fresh processes, but these run in one where another test may have imported Ray."""
    for name in ("arrow_tensor", "arrow_tensor_v2", "arrow_variable_shaped_tensor"):
        with contextlib.suppress(pa.ArrowKeyError):
            pa.unregister_extension_type(f"ray.data.{name}")


class TestParquet(ReaderContract):
    reader, suffix, splits_files = "parquet", ".parquet", True
    save = staticmethod(write_parquet)

    def write(self, path, numbers, kind="uint8"):
        self.save(pa.table({"n": pa.array(numbers, kind), "lists": [[n] * 40 for n in numbers]}), path)

    def write_wider(self, path, numbers):
        self.write(path, numbers, "int32")


class TestArrowFile(TestParquet):
    reader, suffix, save = "arrow", ".feather", staticmethod(write_file)


class TestArrowStream(TestParquet):
    reader, suffix, save = "arrow", ".arrows", staticmethod(write_stream)


def named(array, name, metadata):
    field = pa.field(
        "x", array.type, metadata={"ARROW:extension:name": name, "ARROW:extension:metadata": metadata}
    )
    return pa.Table.from_arrays([array], schema=pa.schema([field]))


def converted(table, write, tmp_path):
    write(table, tmp_path / "table")  # With no extension, so that its signature must tell.
    dataset = convert(tmp_path / "table", tmp_path / "out")
    assert verify(tmp_path / "out") == []
    return dataset


@every_writer
@pytest.mark.parametrize(
    ("name", "metadata", "storage"),
    [
        ("ray.data.arrow_tensor", "[2, 3]", pa.list_(pa.float32())),
        (
            "ray.data.arrow_tensor_v2",
            b"\x80\x05\x95\x07\0\0\0\0\0\0\0K\x02K\x03\x86\x94.",
            pa.large_list(pa.float32()),
        ),
        (
            "datasets.features.features.Array2DExtensionType",
            '[[2, 3], "float32"]',
            pa.list_(pa.list_(pa.float32())),
        ),
    ],
    ids=["ray", "ray pickled", "hugging face"],
)
def test_other_tools_tensors_become_ours(tmp_path, write, name, metadata, storage):
    rows = (X if "Array2D" in name else X.reshape(4, 6)).tolist()
    dataset = converted(named(pa.array(rows, storage), name, metadata), write, tmp_path)
    assert dataset.schema.field("x").type == pa.fixed_shape_tensor(pa.float32(), (2, 3))
    np.testing.assert_array_equal(dataset["x"], X)


@every_writer
@pytest.mark.parametrize("tool", ["ray", "hugging face"])
def test_other_tools_ragged_tensors_become_ours(tmp_path, write, tool):
    rows = [X[0], None, X[1, :1]]
    if tool == "ray":
        cells = [row if row is None else {"data": row.ravel(), "shape": row.shape} for row in rows]
        table = named(pa.array(cells), "ray.data.arrow_variable_shaped_tensor", "2")
    else:
        cells = [row if row is None else row.tolist() for row in rows]
        table = named(
            pa.array(cells), "datasets.features.features.Array2DExtensionType", '[[null, 3], "float64"]'
        )
    found = converted(table, write, tmp_path)["x"]
    assert [row if row is None else row.tolist() for row in found] == [X[0].tolist(), None, X[1, :1].tolist()]


def test_a_folder_saved_by_hugging_face_converts_with_its_features(tmp_path, out):
    import datasets

    features = datasets.Features(
        {"x": datasets.Array2D((2, 3), "float32"), "y": datasets.ClassLabel(names=["a"])}
    )
    datasets.Dataset.from_dict({"x": X, "y": [0] * 4}, features).save_to_disk(tmp_path / "in")
    dataset = convert(tmp_path / "in", out)
    np.testing.assert_array_equal(dataset["x"], X)
    assert json.loads(dataset.constants(dataset.sources[0])["@huggingface"])["info"]["features"]["y"][
        "names"
    ] == ["a"]


@every_writer
def test_every_kind_of_column_keeps_its_values(tmp_path, write):
    table = pa.table(
        {
            "category": pa.array(["b", None, "a"]).dictionary_encode(),
            "coded": pa.array([7, 7, None]).dictionary_encode(),
            "inner": pa.array([["x"], None, ["y", "x"]], pa.list_(pa.dictionary(pa.int8(), pa.string()))),
            "pair": pa.array([[1, 2], None, [3, None]], pa.list_(pa.int8(), 2)),
            "map": pa.array([[("k", 1)], None, []], pa.map_(pa.string(), pa.int32())),
            "view": pa.array(["a long string, not inlined", None, ""], pa.string_view()),
            "record": [{"at": dt.datetime(2020, 1, 1, tzinfo=dt.UTC)}, None, {"at": None}],
            "price": [decimal.Decimal("1.25"), None, decimal.Decimal(0)],
            "nothing": [None] * 3,
        }
    )
    if write is not write_parquet:
        table = table.append_column("runs", pa.RunEndEncodedArray.from_arrays([2, 3], ["r", None]))
        table = table.append_column("views", pa.array([[1], None, []], pa.list_view(pa.int8())))
    assert (
        converted(table, write, tmp_path).to_arrow().drop_columns("_source").to_pydict() == table.to_pydict()
    )


@pytest.mark.parametrize(("write", "stored_as"), [(write_parquet, "arrow"), (write_file, "parquet")])
def test_maps_inside_maps_are_verified(tmp_path, out, write, stored_as):
    arrow = pa.map_(pa.int8(), pa.map_(pa.string(), pa.list_(pa.float32())))
    rows = [[(1, [("x", [1.5])])], None, [(2, None)], []]
    write(pa.table({"m": pa.array(rows, arrow)}), tmp_path / "maps")
    assert convert(tmp_path / "maps", out, format=stored_as).to_arrow()["m"].to_pylist() == rows
    assert verify(out) == []


@every_writer
def test_a_missing_array_makes_its_column_ragged(tmp_path, write):
    dataset = converted(pa.table({"x": pa.array([[1, 2], None], pa.list_(pa.int8(), 2))}), write, tmp_path)
    assert dataset.schema.field("x").type == pa.large_list(pa.int8())


def test_categories_of_later_row_groups_join_the_first(tmp_path, out):
    with pq.ParquetWriter(
        tmp_path / "a.parquet", pa.schema({"c": pa.dictionary(pa.int32(), pa.string())})
    ) as writer:
        for names in (["b"], ["a", "c"], ["c", "a", "b"]):
            writer.write_table(pa.table({"c": pa.array(names).dictionary_encode()}))
    assert convert(tmp_path / "a.parquet", out, shard_size=1).to_arrow()["c"].to_pylist() == list("baccab")


@pytest.mark.parametrize(("ticks", "unit"), [(253402225200123456, "us"), (1704141296123456789, "ns")])
def test_int96_times_keep_far_years_and_nanoseconds(tmp_path, out, ticks, unit):
    times = pa.array([[ticks, None]], pa.list_(pa.timestamp(unit)))
    pq.write_table(
        pa.table({"t": times}), tmp_path / "a.pq", use_deprecated_int96_timestamps=True, store_schema=False
    )
    found = convert(tmp_path / "a.pq", out).to_arrow()["t"].chunk(0).flatten()
    assert found.equals(times.flatten())


def test_partition_folders_become_columns(tmp_path, out):
    pq.write_to_dataset(pa.table({"city": ["São Paulo", None], "n": [1, 2]}), tmp_path / "in", ["city"])
    (tmp_path / "in/_SUCCESS").touch()
    assert convert(tmp_path / "in", out).to_arrow().select(["n", "city"]).to_pydict() == {
        "n": [1, 2],
        "city": ["São Paulo", None],
    }


def test_a_stream_cut_between_batches_is_not_taken_for_whole(tmp_path, out):
    path = tmp_path / "a.arrows"
    write_stream(pa.table({"n": range(1000)}), path)
    os.truncate(path, path.stat().st_size - 8)
    with pytest.raises(JobError, match="unclosed=true"):
        convert(path, out)
    assert len(convert(path, out, reader_options={"unclosed": "true"})) == 1000


def test_invalid_text_is_refused(tmp_path, out):
    write_file(pa.table({"word": pa.array([b"\xff"]).view(pa.string())}), tmp_path / "a.arrow")
    with pytest.raises(JobError, match=r"a\.arrow.*UTF8"):
        convert(tmp_path / "a.arrow", out)


@every_writer
def test_columns_can_be_chosen(tmp_path, out, write):
    write(pa.table({"a": [1], "a.b": [2], "_source": ["x"]}), tmp_path / "table")
    assert convert(tmp_path / "table", out, exclude=["_source", "a"]).to_arrow().to_pydict() == {
        "a.b": [2],
        "_source": ["table"],
    }


@pytest.mark.parametrize(
    "form",
    [lambda text: text, pa.Array.dictionary_encode, lambda text: pa.ListArray.from_arrays([0, 2, 2], text)],
)
def test_parquet_text_that_is_not_utf8_is_refused(tmp_path, out, form):
    halves = pa.array([b"\xc3", b"\xa9"]).view(pa.string())  # Together they would be a character.
    pq.write_table(pa.table({"good": ["é", "e"], "bad": form(halves)}), tmp_path / "a.parquet")
    with pytest.raises(JobError, match=r"(?i)utf-?8"):
        convert(tmp_path / "a.parquet", out)
    if not pa.types.is_dictionary(form(halves).type):
        assert convert(tmp_path / "a.parquet", tmp_path / "rest", exclude=["bad"])["good"].tolist() == [
            "é",
            "e",
        ]
