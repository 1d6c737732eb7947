import pytest

from shardmill.outcomes import JobError
from support import convert, inspect


def failure_of(path, out, **reader_options):
    """Why converting the file fails. It must fail by name."""
    with pytest.raises(JobError) as caught:
        convert(path, out, reader_options=reader_options)
    (failure,) = caught.value.failures
    assert failure.file == path.name
    return failure.cause


def check_cuts_fail(path, cuts):
    whole = path.read_bytes()
    for cut in cuts:
        short = path.with_name(f"cut{cut}{path.name}")
        short.write_bytes(whole[:cut])
        failure_of(short, path.parent / f"out{cut}")


def notes_of(inputs, **options):
    return " ".join(inspect(inputs, **options).notes)


def rows_of(dataset):
    return dataset.to_arrow().drop_columns("_source").to_pylist(maps_as_pydicts="strict")


def shards_in(performed):
    return sum(unit.kind == "convert" for unit in performed)
