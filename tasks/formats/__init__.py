"""The registry of file formats. Code is named, not imported, so a job loads only its own format's library."""

from __future__ import annotations

import functools
import pkgutil
from typing import TYPE_CHECKING, Any

from shardmill.storage.errors import UsageError
from shardmill.storage.records import BOOKKEEPING
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.readers.format import Format

if TYPE_CHECKING:
    from shardmill.tasks.readers.base import Reader

ENTRY_POINTS = "shardmill.sources"
_SQL_SCHEMES = (
    "sqlite",
    "postgresql",
    "postgres",
    "mysql",
    "clickhouse",
    "bigquery",
    "snowflake",
    "databricks",
)


def _format(reader: str, extensions: str = "", signature: bytes | str = b"", **rest: Any) -> Format:
    return Format(f"{__name__}.{reader}", tuple(extensions.split()), signature, **rest)


FORMATS = {
    "hdf5": _format(
        "hdf5.reader:Hdf5Reader",
        ".h5 .hdf5 .hdf .he5 .h5ad .nc .nc4 .mat .nwb .nxs .uvh5 .fast5",
        f"{__name__}.hdf5.signature:has_signature",
        compressed=True,
    ),
    "numpy": _format("arrays.npy:NumpyReader", ".npy .npz", rb"\x93NUMPY"),
    "zarr": _format("arrays.zarr:ZarrReader", markers=("zarr.json", ".zgroup", ".zarray")),
    "parquet": _format("tables.parquet:ParquetReader", ".parquet .parq .pq", rb"PAR1"),
    "arrow": _format(
        "tables.ipc:ArrowReader",
        ".arrow .arrows .feather .ipc .arrow_file .stream",
        rb"ARROW1|\xff{4}...\0[\x04-\x40]\0\0\0",
    ),
    "csv": _format("text.csv:CsvReader", ".csv .tsv .tab .psv", compressed=True),
    "json": _format("text.json:JsonReader", ".json .jsonl .ndjson .jsonlines", compressed=True),
    "text": _format("text.lines:TextReader", ".txt .text .log", compressed=True),
    "binary": _format("binary:BinaryReader", ""),
    "image": _format(
        "media.image:ImageReader",
        ".png .jpg .jpeg .jfif .tif .tiff .bmp .gif .webp .avif .ppm .pgm .pbm .pnm .jp2 .j2k .tga .ico .qoi",
        rb"\x89PNG|\xff\xd8\xff|II[*+]\0|MM\0[*+]|GIF8[79]a|RIFF....WEBP",
    ),
    "audio": _format(
        "media.audio:AudioReader",
        ".wav .flac .ogg .oga .opus .mp3 .aif .aiff .aifc .au .caf .w64 .rf64 .sph .m4a .aac",
        rb"(RIFF|RIFX|RF64)....WAVE|fLaC|OggS|FORM....AIF",
    ),
    "video": _format(
        "media.video:VideoReader",
        ".mp4 .m4v .mov .mkv .webm .avi .mpg .mpeg .wmv .flv .ogv .mts .3gp .y4m",
        rb"RIFF....AVI |\x1aE\xdf\xa3",
    ),
    "sigmf": _format("media.sigmf:SigmfReader", ".sigmf-meta .sigmf-data .sigmf", compressed=True),
    "tfrecord": _format(
        "records.tfrecord:TfRecordReader",
        ".tfrecord .tfrecords .tfrec",
        rb"...[\0-\x7f]\0{4}....\x0a",
        compressed=True,
    ),
    "webdataset": _format(
        "records.webdataset:WebDatasetReader", ".tar .tgz", rb".{257}ustar", compressed=True
    ),
    "avro": _format("records.avro:AvroReader", ".avro", rb"Obj\x01"),
    "mcap": _format("records.mcap:McapReader", ".mcap", rb"\x89MCAP"),
    "delta": _format("lakes.delta:DeltaReader", table_marks=("_delta_log/*.json",)),
    "iceberg": _format("lakes.iceberg:IcebergReader", table_marks=("metadata/[v0-9]*.metadata.json*",)),
    "lance": _format("lakes.lance:LanceReader", table_marks=("_versions/*.manifest",)),
    "hudi": _format("lakes.hudi:HudiReader", table_marks=(".hoodie/hoodie.properties",)),
    "lerobot": _format("lerobot:LeRobotReader", table_marks=("meta/tasks.parquet", "meta/tasks.jsonl")),
    "sql": _format("databases.sql.reader:SqlReader", schemes=_SQL_SCHEMES),
    "mongodb": _format("databases.mongodb:MongoReader", schemes=("mongodb", "mongodb+srv")),
    "kafka": _format("databases.kafka:KafkaReader", schemes=("kafka",)),
    "dataset": _format("dataset:DatasetReader", markers=(BOOKKEEPING,)),
    "range": _format("counting:RangeReader", schemes=("range",)),
    "unity": _format("lakes.catalogs.unity:UnityReader", schemes=("unity",)),
    "deltasharing": _format("lakes.catalogs.sharing:SharingReader", schemes=("deltasharing",)),
    "iceberg-catalog": _format("lakes.catalogs.iceberg:IcebergCatalogReader", schemes=("iceberg",)),
}


@functools.cache
def all_formats() -> dict[str, Format]:
    """Return our formats and those of installed plugins. Finding plugins is slow, so try `FORMATS` first."""
    from importlib.metadata import entry_points

    found = dict(FORMATS)
    for point in entry_points(group=ENTRY_POINTS):
        if point.name not in found:
            try:
                found[point.name] = Format(*point.load())
            except Exception as error:
                raise UsageError(
                    f"the reader {point.name!r} ({point.value}) cannot be loaded ({error}): "
                    "repair or uninstall its package"
                ) from error
    return found


def format_named(reader: str) -> Format:
    if found := FORMATS.get(reader) or all_formats().get(reader):
        return found
    raise UsageError(f"there is no reader {reader!r}: choose from {', '.join(all_formats())}")


def open_reader(options: ReadOptions, *, reference: bool = False) -> Reader:
    return pkgutil.resolve_name(format_named(options.reader or "").reader)(options, reference=reference)
