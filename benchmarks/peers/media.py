"""For `loop`: each media format read with its own library, decoding what shardmill decodes."""

import io
import itertools
import struct
import sys

import numpy as np
import pyarrow as pa

from benchmarks.peers import without_pandas  # noqa: F401
from benchmarks.peers.loop import column


def _arrays(arrays):
    """A row for each array, of any shape."""
    rows = []
    for values in arrays:
        data = pa.LargeListArray.from_arrays([0, values.size], column(values.reshape(-1)))
        rows.append(pa.RecordBatch.from_arrays([data, pa.array([values.shape])], ["data", "shape"]))
    return pa.Table.from_batches(rows)


def _records(rows, count=8192):
    rows = iter(rows)
    groups = iter(lambda: list(itertools.islice(rows, count)), [])
    return pa.Table.from_batches(list(map(pa.RecordBatch.from_pylist, groups)))


def read_image(path):
    from PIL import Image, ImageOps

    with Image.open(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return _arrays([np.asarray(image)])


def read_tiff(path):
    import tifffile

    with tifffile.TiffFile(path) as file:
        return _arrays(page.asarray(maxworkers=1) for page in file.pages)


def read_audio(path):
    import soundfile

    return _arrays([soundfile.read(path, dtype="int16")[0]])


def read_clips(path):
    import soundfile

    return _arrays(soundfile.blocks(path, 5 * 16_000, dtype="int16"))


def read_video(path):
    import av

    with av.open(path) as container:
        return _arrays(frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))


def read_tfrecord(path):
    import google_crc32c

    sys.modules["tfrecord.torch"] = None  # It would take seconds to import.
    from tfrecord.example_pb2 import Example

    def rows(stream):
        while header := stream.read(12):
            data = stream.read(struct.unpack_from("<Q", header)[0])
            crc = google_crc32c.value(data)
            assert struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32) == stream.read(4)
            features = sorted(Example.FromString(data).features.feature.items())
            yield {name: getattr(one, one.WhichOneof("kind")).value[:] for name, one in features}

    with open(path, "rb") as stream:
        return _records(rows(stream))


def read_webdataset(path):
    import tarfile

    from PIL import Image

    def rows(archive):
        for key, members in itertools.groupby(archive, lambda member: member.name.split(".")[0]):
            label, picture = (archive.extractfile(member).read() for member in members)
            pixels = np.asarray(Image.open(io.BytesIO(picture)))
            yield {"key": key, "cls": int(label), "jpg": pixels.reshape(-1), "shape": pixels.shape}

    with tarfile.open(path) as archive:
        return _records(rows(archive), 128)


def read_avro(path):
    import fastavro

    with open(path, "rb") as stream:
        return _records(fastavro.reader(stream))


def read_mcap(path):
    from mcap.reader import make_reader
    from mcap_ros2.decoder import DecoderFactory

    with open(path, "rb") as stream:
        reader = make_reader(stream, validate_crcs=True, decoder_factories=[DecoderFactory()])
        return _records(
            {"topic": channel.topic, "log_time": message.log_time}
            | {name: getattr(value, name) for name in value.__slots__}
            for _, channel, message, value in reader.iter_decoded_messages(log_time_order=False)
        )
