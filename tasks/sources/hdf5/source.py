"""The source for HDF5 files, and so for netCDF-4, MATLAB v7.3 and other formats built on it."""

from shardmill.tasks.layout.source import TreeSource
from shardmill.tasks.sources.hdf5.tree import Hdf5Tree


class Hdf5Source(TreeSource):
    tree = Hdf5Tree
