"""How a format is declared. This module loads quickly, for a job imports it to recognise its files."""

import re
from typing import NamedTuple

COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd|lz4)$", re.IGNORECASE)
# How a stream of each codec begins.
CODECS = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bz2>BZh[1-9](1AY&SY|\x17rE8P))|(?P<zstd>\x28\xb5\x2f\xfd|[P-_]\*M\x18)"
    rb"|(?P<lz4>\x04\x22\x4d\x18)|(?P<xz>\xfd7zXZ\0)"
)


class Format(NamedTuple):
    """How to recognise a format's files, and what reads them.

    Attributes:
        reader: The reader's class, as "module:Class".
        extensions: In lower case, with the dot. A built-in format keeps its own, unless `--reader` names
            this one.
        signature: For files with other extensions: a regular expression for how the first 512 bytes begin,
            or a "module:function" that takes a `Blob`.
        compressed: Whether `.gz`, `.bz2`, `.xz`, `.zst` or `.lz4` may follow the extension.
        markers: A folder that holds a file of one of these names, such as `zarr.json`, is itself one input.
        schemes: For a `ListingReader`, the schemes of the URLs that it reads, such as "postgresql".
        table_marks: For a `ListingReader`, globs such as `_delta_log/*.json` that mark its folders.

    Another package's `markers` and `table_marks` count only when `--reader` names its format.
    """

    reader: str
    extensions: tuple[str, ...] = ()
    signature: bytes | str = b""
    compressed: bool = False
    markers: tuple[str, ...] = ()
    schemes: tuple[str, ...] = ()
    table_marks: tuple[str, ...] = ()
