"""One schema for all files, whatever their order, and the names of the files that cannot share it."""

from typing import TypeAlias

from shardmill.storage.columns.types import MAX_COLUMNS, SOURCE_COLUMN, Record, Schema
from shardmill.storage.columns.unify import Settle, TypeConflict, unify_schemas
from shardmill.storage.errors import InputError, UsageError
from shardmill.storage.inputs import Failure

FilesBySchema: TypeAlias = dict[Schema, list[str]]  # The files that have each schema.


def check_columns(schema: Schema) -> None:
    if SOURCE_COLUMN in schema.names:
        raise InputError(
            f"it has a column named {SOURCE_COLUMN}, which records each row's origin: --exclude it"
        )
    if len(set(schema.names)) < len(schema.names):
        raise InputError("two of its columns have one name: rename or --exclude one")


def agree(fixed: FilesBySchema, claims: FilesBySchema, settle: Settle | None) -> tuple[Schema, list[Failure]]:
    """Find the one schema that holds the files, and fail those that conflict with it.

    `fixed` are rows already stored, which must fit. Among the files, the majority wins a conflict.
    """
    ranked = sorted(claims, key=lambda schema: (-len(claims[schema]), min(claims[schema])))
    failures: list[Failure] = []
    try:
        schema = unify_schemas([*fixed, *ranked], settle)
    except TypeConflict:
        schema, failures = _without_conflicts(fixed, {schema: claims[schema] for schema in ranked}, settle)
    if len(schema.fields) > MAX_COLUMNS:
        raise UsageError(
            f"the inputs have {len(schema.fields):,} columns, past the limit of {MAX_COLUMNS:,}: "
            "make rows of them with --groups, or choose some with --include"
        )
    return schema, failures


def _without_conflicts(
    fixed: FilesBySchema, claims: FilesBySchema, settle: Settle | None
) -> tuple[Schema, list[Failure]]:
    accepted: FilesBySchema = {}
    failures: list[Failure] = []
    common: list[Schema] = []
    for is_fixed, group in ((True, fixed), (False, claims)):
        for schema, files in group.items():
            try:
                common = [unify_schemas([*common, schema], settle)]
            except TypeConflict as conflict:
                cause = _explain(conflict, schema, accepted, settle)
                if is_fixed:
                    raise UsageError(f"{files[0]}: {cause}") from None
                failures += (
                    Failure(file, f"{cause}: convert it apart, or --exclude the column") for file in files
                )
            else:
                accepted.setdefault(schema, files)
    return common[0] if common else Record(()), failures


def _explain(conflict: TypeConflict, schema: Schema, accepted: FilesBySchema, settle: Settle | None) -> str:
    for other, files in accepted.items():
        try:
            unify_schemas([other, schema], settle)
        except TypeConflict as pair:
            theirs, ours = pair.types[0], pair.types[-1]
            return (
                f"{pair.column!r} is {ours} here but {theirs} in {min(files)}, and no type is exact for both"
            )
    return f"together with {min(next(iter(accepted.values())))} and the other files, {conflict}"
