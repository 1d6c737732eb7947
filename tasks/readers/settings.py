"""A reader's own options: given as text, checked against a typed record."""

import contextlib
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from shardmill.storage.errors import InputError, UsageError
from shardmill.tasks.jobs.options import ReadOptions

FREE_EXPANSION = 1 << 30  # Nothing smaller is refused, however well it compresses.

_SPELLINGS = {"yes": True, "on": True, "no": False, "off": False}


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """A reader's own options. Subclass it with one field, and its default, for each option."""

    max_expansion: Annotated[int, msgspec.Meta(gt=0)] = 500

    def check_expansion(self, decoded: int, stored: int, what: str = "it") -> None:
        """Refuse a decompression bomb. Call it before decoding, with the size that a header declares."""
        if decoded > FREE_EXPANSION and decoded > stored * self.max_expansion:
            raise InputError(
                f"{what} expands to over 1 GiB and over {self.max_expansion:,} times its stored size, "
                "which is the limit: if you trust it, raise --reader-option max_expansion"
            )


S = TypeVar("S", bound=msgspec.Struct)


def parse_settings(kind: type[S], given: Mapping[str, str], owner: str | None, role: str = "reader") -> S:
    """Check the options that were given to the reader, or sink, whose name is `owner`."""
    if not given:
        return kind()
    fields = {field.name: field.type for field in msgspec.structs.fields(kind)}
    values = {}
    for spelled, text in given.items():
        if (name := spelled.replace("-", "_")) not in fields:
            offered = f"its options are {', '.join(sorted(fields))}" if fields else "it takes none"
            raise UsageError(f"the {owner} {role} has no option {spelled!r}: {offered}")
        try:
            values[name] = _parse(text, fields[name])
        except msgspec.ValidationError:
            wanted = _describe(msgspec.inspect.type_info(fields[name]))
            raise UsageError(f"the {role} option {name} cannot be {text!r}: give {wanted}") from None
    try:
        return kind(**values)
    except ValueError as error:  # From the record's own `__post_init__`.
        raise UsageError(f"a {role} option is wrong: {error}") from None


def common_settings(options: ReadOptions) -> Settings:
    """Check the settings that every reader has, without loading the reader."""
    fields = Settings.__struct_fields__
    given = {name: text for name, text in options.reader_options.items() if name.replace("-", "_") in fields}
    return parse_settings(Settings, given, options.reader)


def _parse(text: str, kind: Any) -> Any:
    """Convert an option's text by the first reading that fits: as it is, JSON, `a,b`, `3x4` or `a:b,c:d`."""
    items = [item.strip() for item in text.split(",")] if text else []
    readings: list[Any] = [text, _SPELLINGS.get(text.lower(), text)]
    with contextlib.suppress(msgspec.DecodeError):
        readings.append(msgspec.json.decode(text))
    readings += [items, re.split(r"\s*x\s*", text)]
    for reading in readings:
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(reading, kind, strict=False)
    return msgspec.convert({key: value for key, _, value in (item.rpartition(":") for item in items)}, kind)


def _describe(kind: msgspec.inspect.Type) -> str:
    """Say in words what values an option of this type takes."""
    types = msgspec.inspect
    match kind:
        case types.Metadata():
            return _describe(kind.type)
        case types.UnionType():
            return " or ".join(_describe(one) for one in kind.types if not isinstance(one, types.NoneType))
        case types.LiteralType():
            return " or ".join(map(repr, kind.values))
        case types.BoolType():
            return "true or false"
        case types.IntType() | types.FloatType():
            least = f" above {kind.gt}" if kind.gt is not None else f" from {kind.ge}" * (kind.ge is not None)
            return f"a {'whole ' * isinstance(kind, types.IntType)}number{least}"
        case types.TupleType():
            return f"{len(kind.item_types)} values with commas between, each {_describe(kind.item_types[0])}"
        case types.CollectionType():
            return f"values with commas between, each {_describe(kind.item_type)}"
        case types.DictType():
            return f"NAME:VALUE pairs with commas between, each value {_describe(kind.value_type)}"
        case types.StrType() if kind.max_length == 1:
            return "one character"
    return "text"
