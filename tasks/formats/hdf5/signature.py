"""Tell an HDF5 file by its first bytes. Every job imports this, so it imports nothing heavy."""

from shardmill.storage.stores import Blob

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HEAD_BYTES = 128
_NETCDF_3 = "netCDF-3", "rewrite it with nccopy -k nc4"
_WEB_PAGE = "a web page", "the download probably failed, so fetch it again"
_ARCHIVE = "a compressed archive", "unpack it first"
_LOOKALIKES = {
    b"version https://git-lfs": ("a Git LFS pointer", "fetch the data with git lfs pull"),
    b"/annex/objects/": ("a git-annex pointer", "fetch the data with git annex get"),
    b"<!doctype html": _WEB_PAGE,
    b"<html": _WEB_PAGE,
    b"<?xml": ("XML, perhaps a server's error message", _WEB_PAGE[1]),
    b"\x0e\x03\x13\x01": ("HDF4", "rewrite it with h4toh5"),
    b"cdf\x01": _NETCDF_3,
    b"cdf\x02": _NETCDF_3,
    b"cdf\x05": _NETCDF_3,
    b"matlab 5.0 mat-file": ("a MAT-file older than version 7.3", "save it again with -v7.3"),
    b"\x1f\x8b": _ARCHIVE,
    b"pk\x03\x04": _ARCHIVE,
}


def find_head(blob: Blob) -> tuple[int, bytes] | None:
    """The size of the user block, and the first bytes after it."""
    base = 0
    while base + len(_SIGNATURE) <= blob.size:
        head = _head(blob, base)
        if head.startswith(_SIGNATURE):
            return base, head
        base = base * 2 or 512
    return None


def has_signature(blob: Blob) -> bool:
    """Whether the file is HDF5, with or without a user block before the signature."""
    return find_head(blob) is not None


def why_not(blob: Blob) -> str:
    """What a file with no signature is instead, and what to do about it."""
    if not blob.size:
        return "the file is empty (0 bytes); copy it again or leave it out"
    head = _head(blob, 0).lstrip().lower()
    for start, (kind, remedy) in _LOOKALIKES.items():
        if head.startswith(start):
            return f"not an HDF5 file but {kind}; {remedy}"
    return "not an HDF5 file (it has no HDF5 signature); leave it out or choose a --reader"


def _head(blob: Blob, offset: int) -> bytes:
    return blob.read(offset, min(_HEAD_BYTES, blob.size - offset))
