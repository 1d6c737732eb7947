"""Let a package offer names whose modules load on first use."""

import importlib
from collections.abc import Callable
from typing import Any


def export_lazily(
    package: str, exports: dict[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Make a package's `__getattr__` and `__dir__`.

    `exports` maps a module of shardmill to the names that it supplies, with spaces between them.
    """
    modules = {name: module for module, names in exports.items() for name in names.split()}

    def get(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"shardmill.{modules[name]}"), name)

    return get, lambda: sorted(modules)
