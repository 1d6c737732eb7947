"""The names under which release 0.1 offered its extension points. New code imports `shardmill.plugin`."""

from typing import Any

from shardmill.tasks.readers import format


def Format(source: str, *rest: Any, **named: Any) -> format.Format:
    return format.Format(source, *rest, **named)
