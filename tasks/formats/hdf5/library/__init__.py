"""Describe and read HDF5 files through h5py, the reference for the faster ways."""
