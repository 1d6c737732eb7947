"""Formats built on HDF5, each of which says what some of a file's arrays mean."""

from typing import TypeAlias

from shardmill.tasks.layout.variables import Decoder, Variable
from shardmill.tasks.sources.tree import Tree

AnyDecoder: TypeAlias = Decoder


def apply(tree: Tree, variables: list[Variable]) -> list[Variable]:
    return variables


def may_divide(tree: Tree, group: str) -> bool:
    return True
