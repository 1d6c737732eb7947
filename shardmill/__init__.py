"""Turn HDF5 and other scientific files into one Arrow dataset."""
