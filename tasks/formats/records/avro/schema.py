"""Translate an Avro schema to a column type, and to a schema whose decoded values Arrow takes as they are.

The two schemas describe the same bytes. In the second, times are plain integers, so that none is rounded
or out of Python's range, and each branch of a union is a record of one field, which takes no room.
"""

import itertools
from collections import Counter
from typing import Any, NamedTuple

import pyarrow as pa

from shardmill.storage.columns.types import (
    BYTES,
    MAX_COLUMNS,
    NULL,
    Enum,
    List,
    Record,
    Type,
    arrow_type,
    scalar,
    without_enums,
)
from shardmill.storage.errors import InputError

_PRIMITIVES = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "bytes": pa.large_binary(),
    "string": pa.large_string(),
}
_TIMES = {
    ("int", "date"): pa.date32(),
    ("int", "time-millis"): pa.time32("ms"),
    ("long", "time-micros"): pa.time64("us"),
    **{
        ("long", f"{prefix}timestamp-{name}"): pa.timestamp(unit, zone)
        for prefix, zone in (("", "UTC"), ("local-", None))
        for name, unit in (("millis", "ms"), ("micros", "us"), ("nanos", "ns"))
    },
}
_DEEPEST = 48


class Translation(NamedTuple):
    kind: Type
    avro: Any
    takes_room: bool = True  # Whether a value is one byte or more.


def translate(schema: Any) -> Translation:
    """Translate an Avro schema into a record. A schema that is no record becomes the one field `value`."""
    translator = _Translator()
    found = translator.visit(schema, "", 0)
    is_record = isinstance(found.avro, dict) and found.avro["type"] == "record"
    return found if is_record else translator.record({"value": found})


class _Translator:
    def __init__(self) -> None:
        self._named: dict[str, tuple[dict[str, Any], str]] = {}
        self._numbers = itertools.count()

    def visit(self, schema: Any, namespace: str, depth: int) -> Translation:
        if depth > _DEEPEST or next(self._numbers) > 10 * MAX_COLUMNS:
            raise InputError(
                f"its schema is recursive, over {_DEEPEST} levels deep or has too many fields, "
                "and no Arrow type can hold that: write it again with a flatter one"
            )
        if isinstance(schema, list):
            return self._union(schema, namespace, depth)
        if isinstance(schema, str):
            schema = {"type": schema}
        kind = schema["type"]
        if not isinstance(kind, str):
            return self.visit(kind, namespace, depth + 1)
        if kind in ("record", "error", "enum", "fixed"):
            space, _, name = schema["name"].rpartition(".")
            namespace = space or schema.get("namespace", namespace) or ""
            self._named[f"{namespace}.{name}".lstrip(".")] = schema, namespace
        elif kind not in _PRIMITIVES and kind not in ("array", "map"):
            return self.visit(*(self._named.get(f"{namespace}.{kind}") or self._named[kind]), depth)
        return self._single(kind, schema, namespace, depth)

    def _single(self, kind: str, schema: dict[str, Any], namespace: str, depth: int) -> Translation:
        match kind:
            case "record" | "error":
                fields = schema["fields"]
                return self.record({f["name"]: self.visit(f["type"], namespace, depth + 1) for f in fields})
            case "array":
                item = self.visit(schema["items"], namespace, depth + 1)
                if not item.takes_room:  # A few bytes could then stand for any number of items.
                    raise InputError("it has an array whose items can hold nothing: give them a type")
                return Translation(List(item.kind), {"type": "array", "items": item.avro})
            case "map":
                item = self.visit(schema["values"], namespace, depth + 1)
                # A part cannot hold a map whose dictionary differs from batch to batch.
                arrow = pa.map_(pa.string(), arrow_type(without_enums(item.kind)))
                return Translation(scalar(arrow), {"type": "map", "values": item.avro})
            case "enum":
                avro = self._fresh("enum", symbols=schema["symbols"])
                return Translation(Enum(tuple(schema["symbols"])), avro)
            case "fixed":
                size = schema["size"]
                plain = Translation(scalar(pa.binary(size)), self._fresh("fixed", size=size), size > 0)
                return _decimal(schema, plain)
            case "bytes":
                return _decimal(schema, Translation(BYTES, {"type": kind}))
        arrow = _TIMES.get((kind, schema.get("logicalType", "")), _PRIMITIVES[kind])
        return Translation(scalar(arrow), kind, kind != "null")

    def _union(self, branches: list[Any], namespace: str, depth: int) -> Translation:
        found = [self.visit(branch, namespace, depth + 1) for branch in branches]
        labelled = dict(zip(_labels(branches), found, strict=True))
        if len(labelled) < len(found):
            raise InputError("a union has two branches of one type, which Avro forbids: write it again")
        valued = {label: one for label, one in labelled.items() if one.avro != "null"}
        if len(valued) <= 1:
            kind = next((one.kind for one in valued.values()), NULL)
            return Translation(kind, [one.avro for one in found])
        avro = [
            "null" if one.avro == "null" else self.record({label: one}).avro
            for label, one in labelled.items()
        ]
        return Translation(self.record(valued).kind, avro)

    def record(self, fields: dict[str, Translation]) -> Translation:
        return Translation(
            Record.of({name: field.kind for name, field in fields.items()}),
            self._fresh("record", fields=[{"name": name, "type": f.avro} for name, f in fields.items()]),
            any(field.takes_room for field in fields.values()),
        )

    def _fresh(self, kind: str, **attributes: Any) -> dict[str, Any]:
        """Make a name that is not yet used, since a named type is spelled out at each of its uses."""
        return {"type": kind, "name": f"t{next(self._numbers)}", **attributes}


def _labels(branches: list[Any]) -> list[str]:
    """Name each branch of a union, with its namespace if another has the same name."""
    schemas = [{"type": branch} if isinstance(branch, str) else branch for branch in branches]
    names = [schema.get("name", schema["type"]) for schema in schemas]
    counts = Counter(names)
    return [
        f"{schema['namespace']}.{name}" if counts[name] > 1 and schema.get("namespace") else name
        for schema, name in zip(schemas, names, strict=True)
    ]


def _decimal(schema: dict[str, Any], plain: Translation) -> Translation:
    """Choose a decimal's type. One that is not valid is read as its bytes, as the specification says."""
    precision, scale = schema.get("precision", 0), schema.get("scale", 0)
    if schema.get("logicalType") != "decimal" or not (0 < precision <= 76 and 0 <= scale <= precision):
        return plain
    arrow = (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)
    return Translation(
        scalar(arrow), plain.avro | {"logicalType": "decimal", "precision": precision, "scale": scale}
    )
