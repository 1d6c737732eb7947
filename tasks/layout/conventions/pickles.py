"""Read the plain lists, dicts and names in a pickle from its opcodes. Nothing in it is imported or called."""

import functools
import re
from typing import Any, NamedTuple

_LONGEST = 16 << 20
_ESCAPE = re.compile(rb"\\\\|(\\x[89a-f])")
_LITERALS = ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTES")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}


class PickledCall(NamedTuple):
    """Stands for whatever a pickle would have built by running code."""

    arguments: object = ()  # Or the state that the object would then have been given.
    function: object = None


class PickledName(NamedTuple):
    """Stands for a class, function or constant that a pickle would have imported."""

    name: str  # Without its module.


def looks_pickled(text: str) -> bool:
    """Whether an attribute is a pickle. PyTables pickles all but numbers and text, and leaves no mark."""
    return text.endswith(".") and (text == "N." or "\n" in text or text[0] == "\udc80") and _parse(text)[0]


def read_plain(text: str) -> Any:
    """What a pickle holds, with a `PickledCall` for each object. Any other text is returned as it is."""
    return _parse(text)[1] if looks_pickled(text) else text


def _parse(text: str) -> tuple[bool, Any]:
    data = text.encode(errors="surrogateescape")
    if data.isascii():  # pickletools refuses Python 2's strings of other bytes, so those stay escaped.
        data = _ESCAPE.sub(lambda escape: escape[0] if escape[1] is None else b"\\" + escape[0], data)
    return parse(data) if len(data) <= _LONGEST else (False, None)


def parse(data: bytes, *, with_bytes: bool = False) -> tuple[bool, Any]:
    """Return whether the data is exactly one pickle, and what that holds.

    Python 2's strings are read as Latin-1 or, `with_bytes`, left as the bytes that they are.
    """
    import pickletools

    machine = _Machine()
    try:
        for opcode, argument, place in pickletools.genops(data):
            if opcode.name == "STOP":
                return place == len(data) - 1, machine.stack.pop()
            is_bytes = with_bytes and opcode.name.endswith("STRING")
            machine.step(opcode, str(argument).encode("latin-1") if is_bytes else argument)
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    return False, None


class _Machine:
    """Follows the opcodes that build plain values, and puts a stand-in for the result of any other."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: Any, argument: Any) -> None:
        name, stack = opcode.name, self.stack
        if _is_literal(name):
            stack.append(argument)
        elif name == "MARK":
            self._marks.append(len(stack))
        elif name.endswith("PUT") or name == "MEMOIZE":
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(self._memo[argument])
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name == "GLOBAL":
            stack.append(PickledName(argument.rpartition(" ")[2]))
        else:
            operands = self._pop([each.name for each in opcode.stack_before])
            stack += [_build(name, operands)] * len(opcode.stack_after)

    def _pop(self, wanted: list[str]) -> list[Any]:
        start = (
            self._marks.pop() - wanted.index("mark") if "mark" in wanted else len(self.stack) - len(wanted)
        )
        if start < 0:
            raise IndexError
        operands = self.stack[start:]
        del self.stack[start:]
        return operands


@functools.cache
def _is_literal(name: str) -> bool:
    return any(word in name for word in _LITERALS) and not name.endswith(("PUT", "GET"))


def _build(name: str, operands: list[Any]) -> Any:
    """Return the result of an opcode that makes or extends a container, or else a stand-in."""
    if name == "STACK_GLOBAL" and isinstance(operands[1], str):
        return PickledName(operands[1])
    if "TUPLE" in name:
        return tuple(operands)
    if name.endswith("LIST"):
        return operands
    if name.endswith("DICT"):
        return _entries(operands)
    if name.startswith("APPEND") and isinstance(operands[0], list):
        operands[0] += operands[1:]
    elif name.startswith("SETITEM") and isinstance(operands[0], dict):
        operands[0] |= _entries(operands[1:])
    else:
        return PickledCall(operands[-1], operands[0]) if operands else PickledCall()
    return operands[0]


def _entries(operands: list[Any]) -> dict[str | int, Any]:
    """Pair keys with values, keeping only plain keys: hashing a nested one could take without end."""
    pairs = zip(operands[::2], operands[1::2], strict=True)
    return {key: value for key, value in pairs if isinstance(key, str | int)}
