import re
import socket
from typing import get_args
from urllib.parse import urljoin

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

import shardmill as sm
from shardmill.dashboard.charts import shard_map, throughput, trace
from shardmill.dashboard.formatting import duration, number, sentence
from shardmill.dashboard.short_names import short_inputs, short_names
from shardmill.exporting import export_spec
from shardmill.job import submit_spec
from shardmill.report.stages import STAGES
from shardmill.tasks.jobs.units import StageName
from shardmill.verification import verification_spec
from shardmill.worker.queue.ledger.records import ProgressSample
from support import convert
from support.dashboard import Dashboard
from support.servers import shards_done, until
from support.traps import fail_once, hold


def scrape(dashboard):
    families = text_string_to_metric_families(dashboard.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_json_and_metrics_tell_of_a_running_job(site, inputs, tmp_path, waiting):
    inputs.trap("f3.h5", hold)
    job, get = site.submit(inputs, tmp_path / "running"), site.dashboard.get
    until(lambda: shards_done(job.status()) == 3 and inputs.readers("f3.h5"))

    assert [each["id"] for each in get("/api/jobs?limit=2").json["jobs"]] == [job.id, waiting.id]
    report = get(f"/api/jobs/{job.id}").json
    assert (report["state"], report["rows"], report["unit_states"]) == ("running", 15, "dddr")
    assert (report["plan"]["rows"], len(report["slowest"]), report["actions"]) == (20, 3, ["cancel"])
    (worker,) = get("/api/workers").json
    assert (worker["name"], [unit["label"] for unit in worker["running"]]) == (site.worker.name, ["f3.h5"])
    assert {queue["queue"]: queue["workers"] for queue in get("/api/queues").json} == {
        "default": 1,
        "idle": 0,
    }
    assert "No worker serves the queue idle" in get("/").text

    metrics = scrape(site.dashboard)
    assert all(name.startswith("shardmill_") for name, *_ in metrics)
    expected = {
        ("shardmill_redis_up",): 1,
        ("shardmill_jobs", "running"): 1,
        ("shardmill_job_rows", job.id): 15,
        ("shardmill_queue_backlog_units", "idle"): 1,
        ("shardmill_queue_workers", "idle"): 0,
        ("shardmill_worker_busy_slots", site.worker.name): 1,
    }
    assert {key: metrics[key] for key in expected} == expected
    inputs.release("f3.h5")
    until(job.outcome)


def test_skipped_files_join_later_and_a_restart_changes_nothing(site, inputs, out):
    whole = (inputs.folder / "f3.h5").read_bytes()
    (inputs.folder / "f3.h5").write_bytes(b"")
    job, dashboard = site.submit(inputs, out), site.dashboard
    api = f"/api/jobs/{job.id}"

    def act(action):
        assert dashboard.post(f"{api}/{action}").status == 200
        until(lambda: not site.redis.monitor.job(job.id).is_active)

    until(job.outcome)
    assert [failure["file"] for failure in dashboard.get(f"{api}/failures").json] == ["f3.h5"]
    assert "no dataset yet" in dashboard.get(f"{api}/dataset").json["error"]
    act("skip")
    assert dashboard.get(f"{api}/dataset").json["rows"] == 15
    paths = ["/api/jobs", api, f"/jobs/{job.id}", *(f"{api}/dataset/{s}" for s in ("rows", "statistics"))]
    with Dashboard("--redis", site.redis.url) as fresh:
        assert [fresh.get(path).text for path in paths] == [dashboard.get(path).text for path in paths]

    (inputs.folder / "f3.h5").write_bytes(whole)
    act("retry")
    inputs.assert_converted(out)
    assert dashboard.get(f"{api}/dataset").json["rows"] == 20
    stale = dashboard.post(f"{api}/cancel")
    assert (stale.status, "committed" in stale.json["error"]) == (409, True)


def test_a_dataset_made_again_in_the_same_place_is_seen(site, inputs, out):
    convert(inputs.folder, out)
    with Dashboard(out, "--redis", site.redis.url) as dashboard:
        assert 'id="jobs"' in dashboard.get("/").text
        assert dashboard.get("/api/dataset").json["rows"] == 20
        out.rename(out.with_name("old"))
        sm.write({"n": [1, 2]}, out)
        assert dashboard.get("/api/dataset").json["rows"] == 2
        assert dashboard.get("/api/dataset/rows?start=99").json["rows"][0]["number"] == 1
        for section in ("", "/rows", "/statistics", "/constants"):
            assert dashboard.get(f"/dataset{section}?column=99").status == 200
        assert dashboard.get("/dataset/rows?limit=1000000").status == 400


def test_links_work_under_a_proxys_prefix(site, waiting):
    for path in ("/", f"/jobs/{waiting.id}", "/no/such/page"):
        links = re.findall(r'(?:href|src|data-post)="([^"]*)"', site.dashboard.get(path).text)
        places = {urljoin(f"/user/mill{path}", link) for link in links}
        assert "/user/mill/static/page.js" in places
        assert all(place.startswith("/user/mill/") for place in places)


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ("offset=-1", "0 or more"),
        ("offset=x", "a whole number"),
        ("limit=0", "from 1 to 1,000"),
        (f"offset={10**30}", "from 0 to"),
        ("state=done", "one of cancelled, committed"),
    ],
)
def test_a_wrong_parameter_is_named(site, query, wanted):
    answer = site.dashboard.get(f"/api/jobs?{query}")
    assert answer.status == 400
    assert query.partition("=")[0] in answer.json["error"]
    assert wanted in answer.json["error"]


@given(st.integers(1, 200_000), st.data())
def test_the_map_covers_every_shard_and_hides_no_failure(units, data):
    failed = data.draw(st.integers(0, units - 1))
    tiles = shard_map("d" * failed + "f" + "w" * (units - failed - 1))
    assert len(tiles) <= 600
    assert sum(tile.last - tile.first + 1 for tile in tiles) == units
    (tile,) = [tile for tile in tiles if tile.state == "failed"]
    assert tile.first <= failed + 1 <= tile.last


@pytest.mark.parametrize("many", [2, 3, 17, 240])
def test_a_steady_job_has_a_level_chart(many):
    chart = throughput([ProgressSample(10 + step / 2, step, step * 500) for step in range(many)])
    assert (chart.peak, chart.start, chart.end) == (1000, 10, 10 + (many - 1) / 2)
    assert set(re.findall(r" ([\d.]+)", chart.path)) == {"0.0"}


def test_a_line_has_gaps_and_spans_any_range():
    assert trace([-1e308, None, 0, 1e308], -1e308, 1e308) == "M0 100.0h0M667 50.0h0L1000 0.0"


def test_figures_and_messages_are_worded_for_people():
    seconds = (0.123, 59.6, 3599.9, 200_000)
    assert list(map(duration, seconds)) == ["0.12 s", "1 min 0 s", "1 h 0 min", "2 d 7 h"]
    assert [number(value, 3) for value in (2691.5, 0.12345, 10**6, None)] == [
        "2,692",
        "0.123",
        "1,000,000",
        "",
    ]
    assert [sentence("it broke"), sentence("a.h5 broke\u202e")] == ["It broke.", "a.h5 broke\\u202e."]


def test_every_stage_has_words():
    assert set(STAGES) == set(get_args(StageName))


@given(st.lists(st.lists(st.sampled_from(["a", "b", "out"]), min_size=1, max_size=5).map("/".join)))
def test_different_paths_keep_different_names(paths):
    names = short_names(f"/data/{path}" for path in paths)
    assert len(set(names.values())) == len(set(paths))


def test_names_drop_what_paths_share():
    paths = [f"/mnt/laboratory/run-{number}/stage/out/arrow" for number in (1, 2)]
    assert short_names([*paths, "s3://lab/a/b"]) == {
        paths[0]: "run-1/…/out/arrow",
        paths[1]: "run-2/…/out/arrow",
        "s3://lab/a/b": "a/b",
    }
    assert set(short_inputs([", ".join(paths), "mysql://db/lab"]).values()) == {
        "out/arrow and more",
        "mysql://db/lab",
    }


def test_the_log_tells_of_a_retry_and_of_who_resumed(site, inputs, out):
    inputs.trap("f1.h5", fail_once)
    inputs.trap("f3.h5", hold)
    job = site.submit(inputs, out)
    until(lambda: shards_done(job.status()) == 3)
    job.cancel()
    inputs.release("f3.h5")
    until(job.resume().outcome)
    events = site.dashboard.get(f"/api/jobs/{job.id}").json["events"]
    assert [event["kind"] for event in events] == ["submitted", "retried", "ended", "resumed", "ended"]
    assert (events[1]["who"], events[1]["detail"][:6]) == (site.worker.name, "f1.h5:")
    assert events[3]["who"].endswith(f" on {socket.gethostname()}")


def test_an_export_counts_what_it_keeps_and_gives_way_to_a_later_one(site, inputs, out):
    def export(folder, **options):
        job = submit_spec(export_spec(folder, out, "webdataset", **options), site.redis.url)
        until(job.outcome)
        return f"/api/jobs/{job.id}"

    (inputs.folder / "f3.h5").write_bytes(b"")
    first, get = export(inputs.folder, on_error="skip"), site.dashboard.get
    assert site.dashboard.post(f"{first}/retry").status == 200
    report = until(lambda: (found := get(first).json)["ended"] and found)
    assert (report["state"], report["rows"], report["plan"]["rows"]) == ("failed", 15, 15)
    later = export(inputs.folder / "f0.h5", mode="overwrite")
    until(lambda: later.endswith(get(first).json["holding"]["job"]))
    assert (get(first).json["actions"], site.dashboard.post(f"{first}/retry").status) == ([], 409)


def test_a_failed_verification_is_run_again_after_a_repair(site, inputs, out):
    convert(inputs.folder, out)
    part = next((out / "data").iterdir())
    whole = part.read_bytes()
    part.write_bytes(whole[:-1])
    with verification_spec(out, False, queue="default") as spec:
        job = submit_spec(spec, site.redis.url)
    until(job.outcome)
    assert site.dashboard.get(f"/api/jobs/{job.id}").json["actions"] == ["retry"]
    part.write_bytes(whole)
    assert site.dashboard.post(f"/api/jobs/{job.id}/retry").status == 200
    assert (until(job.outcome).state, job.status().rows, job.status().failed_files) == ("verified", 20, 0)
