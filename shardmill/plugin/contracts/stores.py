# mypy: allow-untyped-defs
"""The tests that every store must pass."""

import io
import multiprocessing
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

DATA = random.Random(0).randbytes(300_000)


def keys(store, *arguments):
    return sorted(entry.key for entry in store.walk(*arguments))


def in_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


class StoreContract:
    """Checks that a store keeps the promises on which commits rest.

    Subclass it under a name that begins with `Test`, and provide a fixture `store` that gives an empty store.
    """

    @pytest.mark.parametrize("key", ["plain", "deep/er/file.h5", "a b+c%20#?é[1]*~.h5"])
    def test_what_is_written_is_read_listed_and_deleted(self, store, key):
        store.write(key, b"first")
        before = store.stat(key)
        store.write(key, b"second")
        assert store.read(key) == b"second"
        assert list(store.walk()) == [store.stat(key)] == [(key, 6, store.stat(key).stamp)]
        assert store.stat(key) != before
        store.publish("to", {key: key.replace("/", "-")})
        assert store.read(f"to/{key.replace('/', '-')}") == b"second"
        store.delete([key, "never written"])
        assert store.stat(key) is None

    def test_missing_keys_and_folders_are_not_files(self, store):
        store.write("folder/file", b"")
        assert store.stat("folder") is store.stat("absent") is None
        assert keys(store, "absent") == keys(store, "fold") == store.names("absent") == []
        for read in (store.read, store.open):
            with pytest.raises(FileNotFoundError):
                read("absent")
        with store.open("folder/file") as blob, blob.stream() as stream:
            assert (blob.size, stream.read(), list(blob.blocks())) == (0, b"", [])

    def test_walk_enters_only_the_folders_it_is_let_into(self, store):
        for key in ("top", "a/1", "a/.hidden", "a/b/2", "a/c/3", "ab/4"):
            store.write(key, b"x")
        assert keys(store, "a", lambda folder: folder != "a/b") == ["a/.hidden", "a/1", "a/c/3"]
        assert store.names("a") == ["1"]
        store.delete_folder("a")
        assert keys(store) == ["ab/4", "top"]

    def test_ranges_come_back_in_the_order_asked(self, store):
        store.write("file", DATA)
        choose = random.Random(1)
        with store.open("file") as blob:
            for _ in range(8):
                offsets = [choose.randrange(len(DATA)) for _ in range(6)]
                sizes = [min(choose.choice([0, 1, 900, 70_000]), len(DATA) - offset) for offset in offsets]
                expected = [DATA[offset : offset + size] for offset, size in zip(offsets, sizes, strict=True)]
                assert list(map(bytes, blob.read_ranges(offsets, sizes))) == expected
            buffer = bytearray(100_000)
            blob.read_into(memoryview(buffer), 10)
            assert buffer == DATA[10:100_010]
            with pytest.raises(EOFError):
                blob.read(len(DATA) - 1, 2)
            with pytest.raises(EOFError):
                blob.read_into(memoryview(buffer), len(DATA) - 1)

    def test_streams_act_as_files(self, store):
        store.write("file", DATA)
        with store.open("file") as blob, blob.stream() as stream, blob.arrow_file() as arrow:
            model = io.BytesIO(DATA)
            for offset, whence, size in [(0, 0, 8), (-20, 2, 50), (16_000, 0, 9000), (5, 1, -1), (9, 2, 4)]:
                assert stream.seek(offset, whence) == model.seek(offset, whence)
                assert (stream.read(size), stream.tell()) == (model.read(size), model.tell())
            stream.seek(0)
            assert stream.readline() == DATA[: DATA.index(b"\n") + 1]
            assert (arrow.size(), arrow.read_at(5, 200_000)) == (len(DATA), DATA[200_000:200_005])

    @pytest.mark.parametrize("blocks", [1, 30])
    def test_a_file_appears_only_once_it_is_whole(self, store, blocks):
        def write(then):
            with store.create("file") as sink:
                for _ in range(blocks):
                    sink.write(memoryview(DATA))
                assert store.names("") == []
                then()

        with pytest.raises(ZeroDivisionError):
            write(lambda: 1 / 0)
        assert keys(store) == []
        write(lambda: None)
        with store.open("file") as blob:
            assert b"".join(blob.blocks()) == DATA * blocks

    def test_a_writer_may_reuse_its_buffer(self, store):
        buffer = bytearray(b"one")
        with store.create("file") as sink:
            sink.write(memoryview(buffer))
            buffer[:] = b"two"
            sink.write(memoryview(buffer))
        assert store.read("file") == b"onetwo"

    def test_one_of_many_racing_writers_wins(self, store):
        with ThreadPoolExecutor(8) as pool:
            won = list(pool.map(lambda number: store.write_new("key", b"%d" % number), range(8)))
        assert won.count(True) == 1
        assert store.read("key") == b"%d" % won.index(True)
        assert keys(store) == ["key"]

    def test_publishing_can_be_repeated_but_not_invented(self, store):
        for name in "abc":
            store.write(f"staged/{name}", name.encode())
        store.publish("data", {"staged/a": "1"})
        for _ in range(2):
            store.publish("data", {"staged/a": "1", "staged/b": "2", "staged/c": "3"})
            store.delete_folder("staged")
        assert [store.read(f"data/{name}") for name in store.names("data")] == [b"a", b"b", b"c"]
        with pytest.raises(FileNotFoundError):
            store.publish("data", {"staged/d": "4"})

    def test_a_used_store_and_an_open_file_work_after_forks(self, store):
        store.write("file", DATA)
        blob = store.open("file")

        def grandchild():
            store.write("copy", blob.read(200_000, 9))

        def child():
            assert blob.read(100_000, 9) == DATA[100_000:100_009]
            assert store.stat("absent") is None
            assert not store.write_new("file", b"")
            in_child(grandchild)

        in_child(child)
        assert store.read("copy") == DATA[200_000:200_009]
        blob.close()
