import shardmill as sm
from support.s3 import upload
from support.servers import PATIENCE


def test_a_job_reads_and_writes_an_object_store_and_is_found_there(bucket, fleet, inputs):
    fleet.start_worker()
    job = fleet.submit(upload(inputs.folder, f"{bucket}/in"), f"{bucket}/out")
    assert job.wait(PATIENCE)["n"].tolist() == list(range(30))
    fleet.redis.client.flushall()
    assert sm.Job(f"{bucket}/out", redis=fleet.url).wait(PATIENCE)["n"].tolist() == list(range(30))
