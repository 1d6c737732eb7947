"""What was decided about rows, and the role that it gives each member of a form."""

import functools
from typing import Literal, TypeAlias

import msgspec

from shardmill.tasks.layout.blocks import Form, Member
from shardmill.tasks.layout.declarations import NO_STANDARD, Standard
from shardmill.tasks.layout.patterns import Pattern
from shardmill.tasks.layout.variables import STORED

RoleKind: TypeAlias = Literal["column", "attached", "constant", "excluded"]


class Decision(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """What a row is, as stored with a dataset.

    It holds only names and no lengths, so it stays the same when files of a known kind come and go.
    """

    items: Pattern = msgspec.field(default=Pattern(), name="units")  # Datasets store it by that name.
    whole: bool = False  # An item is one row, and is not cut along its first axis.
    mains: tuple[str, ...] = ()  # An item that has arrays but none of these does not belong.
    columns: frozenset[str] = frozenset()  # The datasets that are cut.
    table: str = ""  # The prefix that all those share, which is left off the columns' names.
    demoted: frozenset[str] = frozenset()  # Attributes that would be columns if one type held them.
    decodings: tuple[tuple[str, str], ...] = msgspec.field(default=(), name="meanings")  # Unless plain.
    axes: tuple[tuple[str, tuple[str, ...]], ...] = ()  # By column: its dimensions in most items.
    standard: Standard = NO_STANDARD  # The units, labels and fill values that every file is held to.

    @property
    def undecoded(self) -> frozenset[str]:
        """The datasets that are kept as stored in every file, as some file's could not be decoded."""
        return frozenset(name for name, decoding in self.decodings if decoding == STORED)

    def roles(self, form: Form, *, is_item: bool) -> list[RoleKind]:
        """Return the role of each member. What lies outside every item is never a column."""
        datasets = {member.path for member in form if member.attribute is None}
        return [self._role(member, is_item, member.path in datasets) for member in form]

    def members_as(self, form: Form, *roles: RoleKind) -> list[Member]:
        """List the members of an item that have one of these roles."""
        return [
            each for each, role in zip(form, self.roles(form, is_item=True), strict=True) if role in roles
        ]

    def _role(self, member: Member, is_item: bool, is_on_dataset: bool) -> RoleKind:
        if not member.is_kept:
            return "excluded"
        if is_item and not member.selected.constant and self._is_column(member, is_on_dataset):
            return "column"
        return "attached" if member.selected.attached else "constant"

    def _is_column(self, member: Member, is_on_dataset: bool) -> bool:
        if member.attribute is None:
            return self.whole or (member.name in self.columns and member.slots is not None)
        # A dataset's attributes describe its values. Those of an item's groups are fields of its record.
        is_field = not member.path or (bool(self.items) and not is_on_dataset)
        return self.whole and is_field and member.name not in self.demoted

    def column_name(self, member: Member) -> str:
        return member.name.removeprefix(self.table) if member.name in self.columns else member.name


@functools.lru_cache(maxsize=16)
def decode_decision(decision: bytes) -> Decision:
    return msgspec.msgpack.decode(decision, type=Decision)
