"""Formats beside HDF5 that hold named arrays."""
