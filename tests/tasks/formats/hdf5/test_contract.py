import numpy as np

from support import write_h5
from support.contract import ReaderContract


class TestHdf5(ReaderContract):
    reader, suffix, splits_files = "hdf5", ".h5", True

    def write(self, path, numbers, dtype="u1"):
        write_h5(path, {"n": np.array(numbers, dtype), "x": np.ones((len(numbers), 2, 3))})

    def write_wider(self, path, numbers):
        self.write(path, numbers, "i4")
