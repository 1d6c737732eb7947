"""HDF5 files as trees. Importing this package does not import h5py."""

from shardmill.tasks.sources.hdf5.superblock import has_signature
from shardmill.tasks.sources.hdf5.tree import Hdf5Tree

__all__ = ["Hdf5Tree", "has_signature"]
