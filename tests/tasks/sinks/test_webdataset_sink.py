"""Exports to WebDataset, as its library and our own reader see them."""

from shardmill.plugin import SinkContract


class TestWebDataset(SinkContract):
    sink = "webdataset"
    refuses = "decimal"

    @staticmethod
    def read(output):
        import sys
        from pathlib import Path

        sys.modules["torch"] = None  # It takes seconds to load, and the library does without.
        import webdataset

        rows = []
        for path in sorted(Path(output).glob("**/part-*.tar")):
            for sample in webdataset.WebDataset(str(path), shardshuffle=False).decode():
                rows.append(row := {"_split": path.parent.name})
                for member, value in sample.items():
                    match member.split("."):
                        case [name, _]:
                            row[name] = value
                        case [name, field, _]:
                            row.setdefault(name, {})[field] = value
        return rows
