"""The Python objects that h5py gives for variable-length values and references, as Arrow cells."""

from typing import Any

import h5py
import numpy as np
import pyarrow as pa
from h5py import h5r, h5s
from numpy.typing import NDArray

from shardmill.storage.columns import arrays
from shardmill.storage.columns.encode import texts
from shardmill.tasks.formats.hdf5.cells import paths_column, to_column
from shardmill.tasks.formats.hdf5.library.links import File, address_of


def follow_objects(file: File | None, values: NDArray[Any]) -> pa.Array:
    """Convert a flat array of objects. `file` holds the targets of references, if there are any."""
    if h5py.check_ref_dtype(values.dtype):
        return paths_column([_target(file, reference) for reference in values] if file else [])
    base = h5py.check_vlen_dtype(values.dtype)
    if base in (str, bytes):
        return texts([value or b"" for value in values.tolist()])
    rows = [np.empty(0, base) if row is None else row for row in values.tolist()]
    offsets = arrays.offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
    flat = np.empty(offsets[-1], base)
    for row, start in zip(rows, offsets.tolist(), strict=False):
        # h5py labels big-endian numbers as native without swapping them.
        flat[start : start + len(row)] = row.view(base) if base.kind in "iufc" and len(row) else row
    return arrays.list_rows(to_column(flat, lambda inner: follow_objects(file, inner)), offsets)


def _target(file: File, reference: Any) -> str | None:
    """Return the path that a reference points to, with its selection, or None if it is null or dangles."""
    try:
        address = address_of(h5r.dereference(reference, file.id)) if reference else None
    except (KeyError, ValueError, OSError):
        return None
    path = None if address is None else file.paths.get(address)
    if path and isinstance(reference, h5py.RegionReference):
        return path + _selection(h5r.get_region(reference, file.id))
    return path


def _selection(space: Any) -> str:
    kind = space.get_select_type()
    if kind == h5s.SEL_POINTS:
        return "".join(str(point) for point in space.get_select_elem_pointlist().tolist())
    if kind == h5s.SEL_HYPERSLABS:
        return "".join(
            "[" + ", ".join(f"{low}:{high + 1}" for low, high in zip(*corners, strict=True)) + "]"
            for corners in space.get_select_hyper_blocklist().tolist()
        )
    return "[...]" if kind == h5s.SEL_ALL else "[]"
