"""Time the media and record formats beside a plain two-process loop over the same library."""

import io
import math
import struct
import sys
import tarfile

import numpy as np

from benchmarks.formats import Case, main


def photo(rng, height, width):
    """Smooth, with some grain, so that it compresses about as a photograph does."""
    coarse = rng.integers(0, 240, (height // 16 + 1, width // 16 + 1, 3), np.uint8)
    grain = rng.integers(0, 12, (height, width, 1), np.uint8)
    return coarse.repeat(16, 0).repeat(16, 1)[:height, :width] + grain


def _write_image(path, nbytes, rng):
    from PIL import Image

    height = int(math.sqrt(nbytes / 3) * rng.uniform(0.75, 1.25))
    Image.fromarray(photo(rng, height, nbytes // 3 // height)).save(path, compress_level=1)


def _write_tiff(path, nbytes, rng):
    import tifffile

    page = rng.poisson(200, (512, 512)).astype("u2")
    rows = max(1, nbytes // page.nbytes)
    pages = (np.roll(page, row) for row in range(rows))
    options = {"compression": "zlib", "compressionargs": {"level": 1}, "photometric": "minisblack"}
    tifffile.imwrite(path, pages, shape=(rows, 512, 512), dtype="u2", **options)


def _write_audio(path, nbytes, rng):
    import soundfile

    soundfile.write(path, rng.integers(-900, 900, int(nbytes * rng.uniform(0.45, 0.55)), np.int16), 16_000)


def _write_video(path, nbytes, rng):
    import av

    scene = photo(rng, 360, 1280)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=30, options={"preset": "ultrafast", "g": "60"})
        stream.width, stream.height = 640, 360
        for row in range(max(1, nbytes // (640 * 360 * 3))):
            pixels = np.ascontiguousarray(scene[:, row % 640 :][:, :640])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode(None))


def _write_tfrecord(path, nbytes, rng):
    sys.modules["tfrecord.torch"] = None  # It would take seconds to import.
    from tfrecord import TFRecordWriter

    def framed(row):
        features = {
            "label": (row, "int"),
            "name": (b"item %d" % row, "byte"),
            "vector": (rng.random(32).tolist(), "float"),
            "tokens": (rng.integers(50_000, size=rng.integers(5, 40)).tolist(), "int"),
        }
        record = TFRecordWriter.serialize_tf_example(features)
        length = struct.pack("<Q", len(record))
        return length + TFRecordWriter.masked_crc(length) + record + TFRecordWriter.masked_crc(record)

    rows = nbytes // 330
    distinct = [framed(row) for row in range(min(rows, 20_000))]
    with path.open("wb") as sink:
        sink.writelines(distinct[row % len(distinct)] for row in range(rows))


def _write_webdataset(path, nbytes, rng):
    from PIL import Image

    pictures = [io.BytesIO() for _ in range(8)]
    for picture in pictures:
        Image.fromarray(photo(rng, *rng.integers(96, 160, 2))).save(picture, "JPEG")
    with tarfile.open(path, "w") as archive:
        for row in range(max(1, nbytes // 50_000)):
            for extension, data in (("cls", b"%d" % row), ("jpg", pictures[row % 8].getvalue())):
                header = tarfile.TarInfo(f"{row:07}.{extension}")
                header.size = len(data)
                archive.addfile(header, io.BytesIO(data))


def _write_avro(path, nbytes, rng):
    import fastavro

    kinds = {
        "id": "long",
        "name": ["null", "string"],
        "at": {"type": "long", "logicalType": "timestamp-micros"},
        "scores": {"type": "array", "items": "double"},
    }
    schema = {"type": "record", "name": "Row", "fields": [{"name": k, "type": v} for k, v in kinds.items()]}
    scores = rng.random((1000, 4)).tolist()
    records = (
        {"id": n, "name": f"item {n}", "at": n, "scores": scores[n % 1000]} for n in range(nbytes // 75)
    )
    with path.open("wb") as sink:
        fastavro.writer(sink, schema, records, codec="deflate", codec_compression_level=1)


def _write_mcap(path, nbytes, rng):
    from mcap.writer import Writer

    definition = b"int32 sec\nuint32 nanosec\nfloat64[9] covariance\nfloat32 x\nfloat32 y\nstring frame"
    values = rng.random((1000, 11)).tolist()
    with path.open("wb") as sink:
        writer = Writer(sink)
        writer.start()
        channel = writer.register_channel(
            "/imu", "cdr", writer.register_schema("a/Imu", "ros2msg", definition)
        )
        for row in range(nbytes // 130):
            body = struct.pack("<iI9d2fI5s", row, 0, *values[row % 1000], 5, b"base")
            writer.add_message(channel, row, b"\0\1\0\0" + body, row)
        writer.finish()


def _loop(name):
    return f"benchmarks.peers.media:read_{name}"


CASES = {
    "png": Case(".png", _write_image, _loop("image"), 400, is_one_row=True),
    "thumbnails": Case(".png", _write_image, _loop("image"), 30, small_kilobytes=3, is_one_row=True),
    "jpeg": Case(".jpg", _write_image, _loop("image"), 1200, small_kilobytes=500, is_one_row=True),
    "tiff": Case(".tif", _write_tiff, _loop("tiff"), 800, small_kilobytes=600),
    "wav": Case(".wav", _write_audio, _loop("audio"), 1200, small_kilobytes=300, is_one_row=True),
    "flac": Case(".flac", _write_audio, _loop("audio"), 600, small_kilobytes=300, is_one_row=True),
    "flac-clips": Case(".flac", _write_audio, _loop("clips"), 600, 1000, ("--reader-option", "clip=5")),
    "video": Case(".mp4", _write_video, _loop("video"), 2400, small_kilobytes=20_000),
    "tfrecord": Case(".tfrecord", _write_tfrecord, _loop("tfrecord"), 100),
    "webdataset": Case(".tar", _write_webdataset, _loop("webdataset"), 600, small_kilobytes=2000),
    "avro": Case(".avro", _write_avro, _loop("avro"), 60),
    "mcap": Case(".mcap", _write_mcap, _loop("mcap"), 40),
}

if __name__ == "__main__":
    main(CASES)
