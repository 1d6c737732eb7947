import shardmill as sm
from support import write_numbered
from support.s3 import upload
from support.servers import PATIENCE


def test_a_job_reads_and_writes_an_object_store_and_is_found_there(bucket, fleet, inputs):
    fleet.start_worker()
    job = fleet.submit(upload(inputs.folder, f"{bucket}/in"), f"{bucket}/out")
    assert job.wait(PATIENCE)["n"].tolist() == list(range(30))
    fleet.redis.client.flushall()
    assert sm.Job(f"{bucket}/out", redis=fleet.url).wait(PATIENCE)["n"].tolist() == list(range(30))


def test_workers_join_and_load_in_an_object_store(bucket, fleet, tmp_path):
    write_numbered(tmp_path / "in", [10, 10])
    lines = [f"{n},f{n // 10}.h5,{n % 10}" for n in range(20)]
    (tmp_path / "in/places.csv").write_text("\n".join(["n,file,at", *lines]))
    (tmp_path / "in/wanted.csv").write_text("n\n17\n3\n99\n12\n")
    folder = upload(tmp_path / "in", f"{bucket}/in")
    frame = sm.read(f"{folder}/wanted.csv").join(sm.read(f"{folder}/places.csv"), "n", "inner")
    frame["x"] = sm.load(frame["file"], "x", frame["at"])
    fleet.start_worker()
    job = frame.submit(f"{bucket}/out", redis=fleet.url, shard_size=40)
    assert job.wait(PATIENCE)["x"][:, 0].tolist() == [17, 3, 12]


def test_workers_make_windows_and_save_a_selection_in_an_object_store(bucket, fleet, tmp_path):
    folder = upload(write_numbered(tmp_path / "in", [7, 4]), f"{bucket}/in")
    fleet.start_worker()
    frame = sm.read(folder, where="n != 2").windows(3).patches("x", (3, 8))
    windows = frame.submit(f"{bucket}/windows", redis=fleet.url, shard_size=400).wait(PATIENCE)
    assert windows["n"].tolist() == [[3, 4, 5], [4, 5, 6], [7, 8, 9], [8, 9, 10]]
    job = sm.read(windows.subset([3, 0])).explode("n").submit(f"{bucket}/picked", redis=fleet.url)
    assert job.wait(PATIENCE)["n"].tolist() == [8, 9, 10, 3, 4, 5]
