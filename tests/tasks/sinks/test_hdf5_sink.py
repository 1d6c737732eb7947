"""Exports to HDF5, as h5py and our own reader see them."""

from shardmill.plugin import SinkContract


class TestHdf5(SinkContract):
    sink = "hdf5"
    refuses = "decimal words"

    @staticmethod
    def read(output):
        from pathlib import Path

        import h5py

        def value(group, name, row):
            if f"{name}.is_null" in group and group[f"{name}.is_null"][row]:
                return None
            if isinstance(item := group[name], h5py.Group):
                return record(item, row)
            return (item.asstr() if h5py.check_string_dtype(item.dtype) else item)[row]

        def record(group, row):
            return {name: value(group, name, row) for name in group if not name.endswith(".is_null")}

        rows = []
        for path in sorted(Path(output).glob("**/part-*.h5")):
            with h5py.File(path) as file:
                rows += [record(file, row) | {"_split": path.parent.name} for row in range(len(file["n"]))]
        return rows
