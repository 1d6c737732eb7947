"""Name what a file is when it is not in the format that was expected, and say what to do with it."""

import re

from shardmill.storage.errors import InputError

HEAD_BYTES = 512

_FETCH_AGAIN = "the download probably failed, so fetch it again"
# How a file begins, what it then is, and the remedy. The first that matches counts.
_LOOKALIKES = (
    (rb"version https://git-lfs", "a Git LFS pointer", "fetch the data with git lfs pull"),
    (rb"/annex/objects/", "a git-annex pointer", "fetch the data with git annex get"),
    (rb"(?i:\s*<(!doctype html|html))", "a web page", _FETCH_AGAIN),
    (rb"\s*<\?xml", "XML, perhaps a server's error message", _FETCH_AGAIN),
    (rb"\x0e\x03\x13\x01", "HDF4", "rewrite it with h4toh5"),
    (rb".{128}DICM[\0\x02]", "DICOM", "read it with pydicom, and store the arrays with sm.write"),
    (
        rb"(\x01\r\r\n.{0,60}|[A-Z]{4}\d\d [A-Z]{4} .{0,20})?GRIB...[\x01\x02]",
        "GRIB",
        "rewrite it as netCDF with cdo -f nc4 copy",
    ),
    (rb"BUFR...[\x02-\x04]", "BUFR", "read it with ecCodes, and store the values with sm.write"),
    (rb"SIMPLE  = +[TF]", "FITS", "read it with astropy, and store the arrays with sm.write"),
    (
        rb".{344}n[i+]1\0|.{4}n[i+]2\0\r\n\x1a\n",
        "NIfTI",
        "read it with nibabel, and store the arrays with sm.write",
    ),
    (rb"root\0", "ROOT", "read it with uproot, and store the arrays with sm.write"),
    (rb"\xcd\xf3\0\x01|\xcd\xf2\x60\x02", "NASA's CDF", "read it with cdflib, and store it with sm.write"),
    (rb".{208}MAP ..\0\0", "MRC", "read it with mrcfile, and store the arrays with sm.write"),
    (rb"TDSm.{4}[\x68\x69]\x12", "TDMS", "read it with npTDMS, and store the arrays with sm.write"),
    (rb"\x80[\x02-\x05][\x95(\]}c]", "a pickle, which is never loaded", "save its arrays in another format"),
    (
        rb"\xd0\xcf\x11\xe0|PK\x03\x04.{26}(\[Content_Types|_rels/|xl/|docProps/)",
        "a workbook",
        "save it as CSV",
    ),
    (rb"7z\xbc\xaf|Rar!\x1a|\x1f\x9d", "a compressed archive", "unpack it first"),
    (rb"PK\x03\x04", "a zip archive", "unpack it, or give it a name that ends in .zip"),
    (
        rb"([\0-\x34]\0{3}.{8}[\0\x01]\0{3}[\x02-\x40]\0{3}|\0\0[\x03\x04].{9}\0{3}[\0\x01]\0{3}[\x02-\x40])[A-Za-z]",
        "a MAT-file of version 4",
        "save it again with -v7",
    ),
)


def lookalike(head: bytes) -> str | None:
    """Say what a file that begins with `head` is and what to do, if it is a kind that we do not read."""
    for start, kind, remedy in _LOOKALIKES:
        if re.match(start, head, re.DOTALL):
            return f"{kind}; {remedy}"
    return None


def refuse_lookalike(head: bytes, expected: str) -> None:
    """Raise an `InputError` if a file given to the reader named `expected` is plainly something else."""
    if found := lookalike(head):
        raise InputError(f"it is no {expected} file but {found}")
