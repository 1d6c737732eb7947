"""Read the parameters in an address, and say in plain words what a wrong one should be."""

from typing import TypeVar

import msgspec
from msgspec import inspect
from starlette.exceptions import HTTPException
from starlette.requests import Request

T = TypeVar("T", bound=msgspec.Struct)

_BEYOND_TYPING = 1 << 31  # A limit as high as this only guards against overflow, and is not worth stating.


def parameters(request: Request, kind: type[T]) -> T:
    """Return the request's query as a record of this kind. An empty parameter counts as left out."""
    values = {}
    for field in msgspec.structs.fields(kind):
        if given := request.query_params.get(field.name):
            try:
                values[field.name] = msgspec.convert(given, field.type, strict=False)
            except msgspec.ValidationError:
                wanted = _describe(inspect.type_info(field.type), given)
                raise HTTPException(400, f"`{field.name}` must be {wanted}, not {given[:40]!r}") from None
    return kind(**values)


def _describe(kind: inspect.Type, given: str) -> str:
    match kind:
        case inspect.UnionType(types=(first, *_)) | inspect.Metadata(type=first):
            return _describe(first, given)
        case inspect.IntType(ge=int(low), le=int(high)) if high < _BEYOND_TYPING or given.isdigit():
            return f"a whole number from {low:,} to {high:,}"
        case inspect.IntType(ge=low):
            return "a whole number" if low is None else f"a whole number, {low:,} or more"
        case inspect.LiteralType(values=values):
            return f"one of {', '.join(str(value) for value in values if value)}"
        case inspect.StrType(max_length=int(most)):
            return f"at most {most:,} characters"
    return "another kind of value"
