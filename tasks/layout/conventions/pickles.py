"""Read the plain lists, dicts and names in a pickle from its opcodes. Nothing in it is imported or called."""

import re
from typing import Any, NamedTuple

_LONGEST = 16 << 20
_ESCAPE = re.compile(rb"\\\\|(\\x[89a-f])")
_LITERALS = ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTES")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}


class Call(NamedTuple):
    """Stands for whatever a pickle would have built by running code."""

    arguments: object = ()


def looks_pickled(text: str) -> bool:
    """PyTables pickles any attribute that is not a number or text, and marks it in no way."""
    return text.endswith(".") and (text == "N." or "\n" in text or text[0] == "\udc80") and _parse(text)[0]


def read_plain(text: str) -> Any:
    """What a pickle holds, with a `Call` for each object. Any other text is returned as it is."""
    return _parse(text)[1] if looks_pickled(text) else text


def _parse(text: str) -> tuple[bool, Any]:
    import pickletools

    data = text.encode(errors="surrogateescape")
    if data.isascii():  # pickletools refuses Python 2's strings of other bytes, so those stay escaped.
        data = _ESCAPE.sub(lambda escape: escape[0] if escape[1] is None else b"\\" + escape[0], data)
    machine = _Machine()
    try:
        for opcode, argument, place in pickletools.genops(data[:_LONGEST]):
            if opcode.name == "STOP":
                return place == len(data) - 1, machine.stack.pop()
            machine.step(opcode, argument)
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    return False, None


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: Any, argument: Any) -> None:
        name, stack = opcode.name, self.stack
        if name == "MARK":
            self._marks.append(len(stack))
        elif name.endswith("PUT") or name == "MEMOIZE":
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(self._memo[argument])
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif any(word in name for word in _LITERALS):
            stack.append(argument)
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


def _build(name: str, operands: list[Any]) -> Any:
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
        return Call(operands[-1] if operands else ())
    return operands[0]


def _entries(operands: list[Any]) -> dict[str | int, Any]:
    """Hashing a nested key could take without end, and no name is one."""
    pairs = zip(operands[::2], operands[1::2], strict=True)
    return {key: value for key, value in pairs if isinstance(key, str | int)}
