"""Read HDF5 values straight from their recorded places, without h5py."""
