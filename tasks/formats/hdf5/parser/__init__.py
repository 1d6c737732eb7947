"""Parse an HDF5 file's metadata without h5py."""
