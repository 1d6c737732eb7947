"""Import this first. pyarrow loads pandas wherever that is installed, which would slow a peer unfairly."""

import sys


class WithoutPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


sys.meta_path.insert(0, WithoutPandas())
