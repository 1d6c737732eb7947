"""Tell from a sound or video file's own framing whether it was cut short, or holds more than it says.

Decoders are made to play what they can, so most of them end such a file early and say nothing.
"""

import re
import struct

from shardmill.storage.errors import InputError
from shardmill.storage.stores import Blob

# What programs that write to a pipe put for a size that they do not know yet.
_UNKNOWN_SIZES = {0xFFFFFFFF, 0x7FFFFFFF, 0x7FFFF000, 0x7F000008, 0x80000000}
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip", b"styp")
_BOXES = (*_FIRST_BOXES, b"moof", b"sidx")
_FIRST_OGG_PAGE = b"OggS\0\x02"
_LARGEST_OGG_PAGE = 65_307
_TRANSPORT_PACKET = 188
_SOUND_CHUNKS = {  # By the file's mark and form: the chunk that holds the samples, and each chunk's header.
    b"RIFFWAVE": (b"data", "<4sI"),
    b"RIFXWAVE": (b"data", ">4sI"),
    b"FORMAIFF": (b"SSND", ">4sI"),
    b"FORMAIFC": (b"SSND", ">4sI"),
}
_TRAILER = re.compile(
    rb"\0?(?:(ID3|TAG|APET)|(?!RIF[FX]|FORM)([ -~]{4}.{4}))", re.DOTALL
)  # A tag or a chunk.
_STRAY_BYTES = 1024  # Many programs leave a few.
_STEP_BYTES = 1 << 20


def check_whole(blob: Blob) -> None:
    try:
        end = _declared_end(blob, blob.read(0, min(blob.size, 1024)))
    except (EOFError, struct.error):
        end = blob.size + 1
    if end > blob.size:
        raise InputError("it ends before its own framing says it does: it was cut short, so copy it again")


def check_no_more_sound(blob: Blob, end: int, header: str = "<4sI") -> None:
    """Refuse a file in which anything but chunks, tags and zeros follows the samples' stated `end`."""
    while blob.size - end > _STRAY_BYTES and (found := _TRAILER.match(blob.read(end, 9))):
        if found[1]:
            return
        following = end + found.end() + struct.unpack(header, found[2])[1]
        if following > blob.size:
            break
        end = following
    starts = range(end, blob.size, _STEP_BYTES) if blob.size - end > _STRAY_BYTES else ()
    if any(blob.read(start, min(_STEP_BYTES, blob.size - start)).strip(b"\0") for start in starts):
        raise InputError(
            "it goes on past the length in its header, as when a recording was not closed, is over 4 GiB "
            "or was joined to another: write it again with a sound editor"
        )


def _declared_end(blob: Blob, head: bytes) -> int:
    """Return the least size that the framing allows the file, or 0 for a format that does not say."""
    if sound := _SOUND_CHUNKS.get(head[:4] + head[8:12]):
        name, header = sound
        if end := _end_of_chunk(blob, name, 12, header):
            check_no_more_sound(blob, end, header)
        return end
    match head[:4], head[8:12]:
        case b"caff", _:
            return _end_of_chunk(blob, b"data", 8, ">4sq", alignment=1)
        case b"RIFF", b"AVI ":
            return _end_of_avi(blob)
        case b"RF64" | b"BW64", _:
            return struct.unpack_from("<Q", head, 20)[0]
        case b"riff", _:  # Wave64.
            return struct.unpack_from("<Q", head, 16)[0]
        case b".snd", _:
            start, size = struct.unpack_from(">II", head, 4)
            return 0 if size in _UNKNOWN_SIZES else start + size
        case b"NIST", _:
            return _end_of_sphere(head)
        case b"OggS", _:
            return _end_of_ogg(blob)
        case b"\x1aE\xdf\xa3", _:
            return _end_of_matroska(head)
        case b"FLV\x01", _ if stated := re.search(rb"\x08filesize\0(.{8})", head, re.DOTALL):
            return int(struct.unpack(">d", stated[1])[0])
        case b"0&\xb2u", _ if stated := re.search(rb"\xa1\xdc\xab\x8c.{36}(.{8})", head, re.DOTALL):  # ASF.
            return int.from_bytes(stated[1], "little")
    if head[4:8] in _FIRST_BOXES:
        return _end_of_boxes(blob)
    if head[::_TRANSPORT_PACKET] == b"G" * 6:
        return blob.size + -blob.size % _TRANSPORT_PACKET
    return 0


def _end_of_chunk(blob: Blob, wanted: bytes, offset: int, header: str, alignment: int = 2) -> int:
    while True:
        name, size = struct.unpack(header, blob.read(offset, struct.calcsize(header)))
        offset += struct.calcsize(header)
        if name == wanted or size < 0:
            return 0 if size in _UNKNOWN_SIZES else offset + size
        if not name.strip(b"\0") or not name.isascii():  # Badly padded, which decoders forgive.
            return 0
        offset += size + size % alignment


def _end_of_avi(blob: Blob) -> int:
    offset = 0
    while offset + 8 <= blob.size:
        name, size = struct.unpack("<4sI", blob.read(offset, 8))
        if name != b"RIFF" or size in _UNKNOWN_SIZES:
            break
        offset += 8 + size
    return offset


def _end_of_boxes(blob: Blob) -> int:
    """Find where an MP4 or QuickTime file must end. Phones append data, so an unknown box may overrun."""
    offset, name = 0, b""
    while offset + 8 <= blob.size:
        size, name = struct.unpack(">I4s", blob.read(offset, 8))
        if size == 1:
            (size,) = struct.unpack(">Q", blob.read(offset + 8, 8))
        if size < 8 or (offset + size > blob.size and name not in _BOXES):
            return 0
        offset += size
    return offset + 8 * (name == b"moof")  # A fragment's data must follow its header.


def _end_of_matroska(head: bytes) -> int:
    offset = 0
    for _ in ("header", "segment"):
        (first,) = struct.unpack_from("B", head, offset + 4)
        width = min(8, 9 - first.bit_length())
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(head[offset + 4 : offset + 4 + width]) & unknown
        if size == unknown:
            return 0
        offset += 4 + width + size
    return offset


def _end_of_sphere(head: bytes) -> int:
    sizes = re.findall(rb"(?:sample_count|channel_count|sample_n_bytes) -\w+ (\d+)", head)
    if len(sizes) != 3 or b"embedded" in head:  # Compressed samples take less room.
        return 0
    return len(head) + int(sizes[0]) * int(sizes[1]) * int(sizes[2])


def count_ogg_streams(blob: Blob) -> int:
    """Count the streams of an Ogg file by their first pages, as joined streams may share a serial number."""
    count, tail = 0, b""
    for block in blob.blocks():
        count += (tail + block).count(_FIRST_OGG_PAGE)
        tail = bytes(block[1 - len(_FIRST_OGG_PAGE) :])
    return count


def _last_ogg_page(blob: Blob) -> bytes:
    start = max(0, blob.size - _LARGEST_OGG_PAGE)
    tail = blob.read(start, blob.size - start)
    return tail[tail.rfind(b"OggS\0") :]


def _end_of_ogg(blob: Blob) -> int:
    page = _last_ogg_page(blob)
    flags, segments = struct.unpack_from("5xB20xB", page)
    if not flags & 4:  # The last page of a stream says that it is.
        raise EOFError
    return blob.size - len(page) + 27 + segments + sum(page[27 : 27 + segments])
