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
    """How to recognise a format's files, and what reads them."""

    reader: str  # "module:Class"
    extensions: tuple[str, ...] = ()  # In lower case, with the dot.
    # A regular expression for how a file's first 512 bytes begin, or a "module:function" that takes a `Blob`.
    signature: bytes | str = b""
    compressed: bool = False  # Whether a suffix such as `.gz` may follow the extension.
    markers: tuple[str, ...] = ()  # A folder that holds one of these files is itself one input.
    # The next two are for a `ListingReader`, whose inputs need not be files.
    schemes: tuple[str, ...] = ()  # Of the URLs that it reads, such as "postgresql".
    table_marks: tuple[str, ...] = ()  # Globs such as "_delta_log/*.json". A folder with a match is a table.
