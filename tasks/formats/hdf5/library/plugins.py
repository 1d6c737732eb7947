"""Load the plugins that HDF5 needs for a dataset's filters."""

from typing import Any

from h5py import h5z

from shardmill.storage.errors import InputError, MissingExtraError
from shardmill.tasks.formats.hdf5.library.links import Found


def load_filters(found: Found, creation: Any) -> None:
    """Make sure that HDF5 can decode a dataset, or say what to install."""
    for place in range(creation.get_nfilters()):
        number, _, _, name = creation.get_filter(place)
        if _can_decode(number):
            continue
        label = f"the HDF5 filter {name.decode(errors='replace').partition(';')[0] or 'with id'} ({number})"
        try:
            import hdf5plugin  # noqa: F401
        except ImportError:
            raise MissingExtraError(label, "filters") from None
        if not _can_decode(number) and found.id.get_storage_size():
            raise InputError(f"{label} is not installed; set HDF5_PLUGIN_PATH to a folder that has it")


def _can_decode(number: int) -> bool:
    try:
        return h5z.filter_avail(number)
    except RuntimeError:  # The plugin folder does not exist.
        return False
