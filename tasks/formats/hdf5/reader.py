"""The source for HDF5 files, and so for netCDF-4, MATLAB v7.3 and other formats built on it."""

from shardmill.tasks.formats.hdf5.tree import Hdf5Tree
from shardmill.tasks.layout.reader import TreeReader


class Hdf5Reader(TreeReader):
    tree = Hdf5Tree
