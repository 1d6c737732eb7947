import bz2
import gzip
import lzma

import pyarrow as pa
import pytest

from shardmill.tasks.readers import settings
from support.contract import ReaderContract
from support.texts import columns_of, failure_of

COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}


class TestText(ReaderContract):
    reader, suffix, splits_files = "text", ".txt", True
    has_one_schema = True

    def write(self, path, numbers):
        path.write_text("".join(f"{n} é\n" for n in numbers))

    def numbers(self, dataset):
        return [int(line.split()[0]) for line in dataset.to_arrow()["text"].to_pylist()]

    def truncate(self, path):
        path.write_bytes(path.read_bytes()[:-2])  # Only a cut inside a character can be told.


class TestBinary(ReaderContract):
    reader, suffix, rows_in_a_file = "binary", ".bin.gz", 1
    has_one_schema = True
    test_the_reader_is_chosen_and_paperwork_is_passed_over = test_a_file_of_no_bytes_fails_by_name = None

    def write(self, path, numbers):
        path.write_bytes(gzip.compress(bytes(numbers) * 1000))

    def numbers(self, dataset):
        return [value[0] for value in dataset.to_arrow()["bytes"].to_pylist()]


@pytest.mark.parametrize("text", ["a\n\nb é\n", "a\r\n\r\nb é", "\ufeffa\r\rb é\r"])
def test_lines_end_in_any_way(tmp_path, text):
    assert columns_of(tmp_path, "a.txt", text) == {"text": ["a", "", "b é"]}
    assert columns_of(tmp_path, "a.txt", text, reader_options={"skip_blank": "yes"}) == {"text": ["a", "b é"]}


def test_a_line_longer_than_a_shard_is_one_row(tmp_path):
    lines = ["a", "x" * 1_500_000, "b"]
    assert columns_of(tmp_path, "a.txt", "\n".join(lines), shard_size=200_000) == {"text": lines}


def test_an_empty_file_is_a_binary_row_and_unpacking_is_optional(tmp_path):
    assert columns_of(tmp_path, "a.bin", b"", reader="binary") == {"bytes": [b""]}
    packed, options = gzip.compress(b"x"), {"decompress": "false"}
    assert columns_of(tmp_path, "a.gz", packed, reader="binary", reader_options=options) == {
        "bytes": [packed]
    }


@pytest.mark.parametrize(("suffix", "compress"), COMPRESSORS.items())
def test_joined_compressed_streams_are_read_and_cut_ones_fail(tmp_path, suffix, compress):
    packed = compress(b"a\n" * 500) + compress(b"b\n")
    assert columns_of(tmp_path, f"a.txt.{suffix}", packed)["text"] == ["a"] * 500 + ["b"]
    failure_of(tmp_path, f"a.txt.{suffix}", packed[:-3], "cut short")


def test_a_bomb_is_refused_unless_the_limit_is_raised(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "FREE_EXPANSION", 1 << 20)
    bomb = gzip.compress((b"0" * 9999 + b"\n") * 400)
    failure_of(tmp_path, "a.txt.gz", bomb, "max_expansion")
    assert (
        len(columns_of(tmp_path, "a.txt.gz", bomb, reader_options={"max_expansion": "2000"})["text"]) == 400
    )
