"""The reader of HDF5, netCDF and MAT-files, whose versions share their extensions and mix in one job."""

import sys

from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import Blob
from shardmill.tasks.formats.hdf5.signature import MAT_5, NETCDF_3, NotHdf5
from shardmill.tasks.formats.hdf5.tree import Hdf5Tree
from shardmill.tasks.layout.reader import TreeReader
from shardmill.tasks.readers.base import Cut, Probed
from shardmill.tasks.readers.compression import unpack
from shardmill.tasks.readers.format import CODECS, COMPRESSED_SUFFIX
from shardmill.tasks.readers.tree import Tree


class Hdf5Reader(TreeReader):
    tree = Hdf5Tree

    def open_tree(self, file: InputFile) -> Tree:
        try:
            return self._tree_of(file, file.open())
        except NotHdf5 as other:
            if not CODECS.match(other.head):
                raise
        return self._tree_of(file, unpack(file, self.settings))

    def _tree_of(self, file: InputFile, blob: Blob) -> Tree:
        """Open the tree that suits the blob's first bytes. The blob is closed with it, or on failure."""
        try:
            try:
                return Hdf5Tree(file, blob, reference=self.reference)
            except NotHdf5 as other:
                head = other.head
            if NETCDF_3.match(head):
                from shardmill.tasks.formats.arrays.netcdf3 import Netcdf3Tree

                return Netcdf3Tree(blob, reference=self.reference)
            if MAT_5.match(head):
                from shardmill.tasks.formats.arrays.mat5 import Mat5Tree

                return Mat5Tree(blob, self.settings)
            raise NotHdf5(head)
        except BaseException:
            blob.close()
            raise

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        """A compressed file is one split, since each split would unpack all of it."""
        is_compressed = COMPRESSED_SUFFIX.search(probed.file.name)
        return super().cut(probed, decision, sys.maxsize if is_compressed else size)
