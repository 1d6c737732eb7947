import sys

import pytest

from shardmill.storage.errors import ShardmillError
from shardmill.tasks.formats import FORMATS
from support import convert


@pytest.mark.parametrize(
    ("reader", "library", "extra"),
    [
        ("image", "PIL", "image"),
        ("audio", "soundfile", "audio"),
        ("video", "av", "video"),
        ("tfrecord", "google_crc32c", "tfrecord"),
        ("avro", "fastavro", "avro"),
        ("mcap", "mcap", "mcap"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, out, monkeypatch, reader, library, extra):
    for name in list(sys.modules):
        if name.startswith(
            (FORMATS[reader].reader.partition(":")[0], "shardmill.tasks.formats.media.ffmpeg")
        ):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, library, None)
    (path := tmp_path / "input").write_bytes(b"data")
    with pytest.raises(ShardmillError, match=f"needs the '{extra}' extra"):
        convert(path, out, reader=reader)
