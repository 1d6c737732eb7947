"""Follow the fill values of integer columns through a frame's steps."""

from collections.abc import Iterable

from shardmill.tasks.jobs.steps import Call, Column, Node, Rename, Set, Step

# These only move or pick the cells of their first operand, so its fill value is still one.
_MOVING = {
    "index",
    "take",
    "reshape",
    "ravel",
    "squeeze",
    "expand_dims",
    "transpose",
    "moveaxis",
    "swapaxes",
    "flip",
    "roll",
}


def fills_after(steps: Iterable[Step], fills: dict[str, int]) -> dict[str, int]:
    """Return the fill values of a frame's columns, given those of its input. A computed column has none."""
    history = [fills]  # After each number of steps, since an expression may name an earlier state.

    def fill_of(node: Node) -> int | None:
        while isinstance(node, Call) and node.function in _MOVING:
            node = node.operands[0]
        if not isinstance(node, Column):
            return None
        return history[-1 if node.after is None else node.after].get(node.name)

    for step in steps:
        if isinstance(step, Set):
            fills = {name: fill for name, fill in fills.items() if name != step.name}
            if (fill := fill_of(step.value)) is not None:
                fills[step.name] = fill
        elif isinstance(step, Rename):
            replaced = set(step.names.values()) - step.names.keys()
            fills = {step.names.get(name, name): fill for name, fill in fills.items() if name not in replaced}
        history.append(fills)
    return fills
