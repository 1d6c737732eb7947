"""What the pages of jobs say when workers die, jobs pile up or overtake each other, and actions fail."""

import contextlib
import re
import sqlite3

import pytest
from playwright.sync_api import expect

import shardmill as sm
from shardmill.arguments import make_spec
from shardmill.exporting import export_spec
from shardmill.job import submit_spec
from shardmill.verification import verification_spec
from support import write_numbered
from support.dashboard import Dashboard, assert_fits_a_phone
from support.proxy import under_prefix
from support.s3 import upload
from support.servers import PATIENCE, Worker, until
from support.traps import hold


def report(site, job):
    return site.dashboard.get(f"/api/jobs/{job.id}").json


def visit(page, site, job):
    page.goto(f"{site.dashboard.url}/jobs/{job.id}")


def figure(page, label):
    return page.locator(".figures div", has=page.get_by_text(label, exact=True)).locator("dd")


def test_dead_workers_are_named_and_leave_no_rate(site, page, inputs, out, tmp_path):
    for name in ("f2.h5", "f3.h5"):
        inputs.trap(name, hold)
    arguments = site.redis.url, tmp_path, "--import=support.trapped", "--queue=frail"
    with Worker(*arguments, slots=1, lease=1.5) as first, Worker(*arguments, slots=1, lease=1.5) as second:
        job = site.submit(inputs, out, queue="frail")
        until(lambda: inputs.readers("f2.h5") and inputs.readers("f3.h5") and job.status().seconds_left)
        page.goto(site.dashboard.url)
        first.kill()
        expect(page.locator(".notices")).to_contain_text(f"Worker {first.name} stopped answering at")
        expect(page.locator("#workers tr", has_text=first.name)).to_contain_text("Stopped answering at")
        visit(page, site, job)
        expect(page.locator("#events")).to_contain_text(f"Worker {first.name} stopped answering at")
        second.kill()
    expect(page.locator(".notices")).to_contain_text(f"Worker {second.name} stopped answering at")
    expect(page.locator(".legend")).to_have_text(re.compile(r"^\s*2 done\s*2 waiting\s*$"))
    expect(figure(page, "Rate")).not_to_contain_text("/s")
    expect(page.get_by_text("Time left")).to_have_count(0)
    assert f'job_bytes_per_second{{job_id="{job.id}"}} 0.0' in site.dashboard.get("/metrics").text
    lost = [worker["name"] for worker in site.dashboard.get("/api/workers/lost").json]
    assert lost[:2] == [second.name, first.name]
    job.cancel()


def test_jobs_are_found_by_path_id_and_state(site, page, tmp_path):
    runs = tmp_path / "Étude"
    failed = site.submit(runs / "nothing.h5", runs / "run-000" / "out" / "arrow")
    until(failed.outcome)
    jobs = [
        site.submit(runs / "in", runs / f"run-{n:03}" / "out" / "arrow", queue="idle") for n in range(1, 20)
    ]
    for job in jobs:
        job.cancel()
    rows = page.locator(".jobs tbody tr")

    def search(words):
        page.get_by_role("searchbox").fill(words)
        page.keyboard.press("Enter")

    page.goto(site.dashboard.url)
    search("éTUDE arrow")
    expect(page.get_by_label("Jobs by state").get_by_role("link")).to_have_text(
        ["20 in all", "1 failed", "19 cancelled"]
    )
    expect(rows.get_by_role("link")).to_have_text([f"run-{n:03}/out/arrow" for n in range(19, 4, -1)])
    assert_fits_a_phone(page)
    page.get_by_role("link", name="Older").click()
    expect(rows).to_have_count(5)
    page.get_by_role("link", name="1 failed").click()
    expect(rows).to_contain_text([failed.id])
    search(jobs[3].id)
    expect(page.locator("#jobs")).to_contain_text("No job matches")
    page.get_by_role("link", name="1 in all").click()
    expect(rows).to_contain_text([jobs[3].id])

    found = site.dashboard.get(f"/api/jobs?q={runs.parent}+run-00&state=cancelled&offset=7").json
    assert ([job["id"] for job in found["jobs"]], found["total"]) == ([jobs[1].id, jobs[0].id], 9)
    assert found["counts"]["failed"] == 1


def test_an_overtaken_job_cannot_replace_the_later_dataset(site, page, inputs, out, tmp_path):
    (inputs.folder / "f3.h5").write_bytes(b"")
    old = site.submit(inputs, out, mode="overwrite")
    until(old.outcome)
    new = site.submit(write_numbered(tmp_path / "other", [7]), out)
    new.wait(PATIENCE)
    for job, mode in ((new, "create"), (old, "overwrite")):
        visit(page, site, job)
        expect(page.locator("#holding")).to_contain_text(re.compile(f"holds 7 rows, .*{new.id}"))
        expect(page.locator(".heading")).to_contain_text(f"in the mode {mode}")
    expect(page.locator("#holding")).to_contain_text("cannot go on")
    expect(page.locator("[data-post]")).to_have_count(0)
    refused = site.dashboard.post(f"/api/jobs/{old.id}/skip")
    assert (refused.status, new.id in refused.json["error"], len(sm.open(out))) == (409, True, 7)

    last = site.submit(inputs, out, mode="overwrite", on_error="skip")
    last.wait(PATIENCE)
    visit(page, site, new)
    expect(page.locator("#holding")).to_contain_text(f"now holds 15 rows, committed by job {last.id}")


def test_cancelling_a_retry_of_skipped_files_leaves_the_dataset_in_sight(site, page, inputs, out):
    whole = (inputs.folder / "f3.h5").read_bytes()
    (inputs.folder / "f3.h5").write_bytes(b"")
    job = site.submit(inputs, out, on_error="skip")
    job.wait(PATIENCE)
    (inputs.folder / "f3.h5").write_bytes(whole)
    inputs.trap("f3.h5", hold)
    visit(page, site, job)
    page.get_by_role("button", name="Retry skipped files").click()
    expect(figure(page, "Rows")).to_have_text("15 of 20")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("h1 .state")).to_have_text("Cancelled")
    expect(page.locator("#holding")).to_contain_text("holds 15 rows, committed by this job")
    expect(page.get_by_role("link", name="Open the dataset")).to_be_visible()
    visitor = "by a dashboard visitor at 127.0.0.1"
    expect(page.locator("#events tr")).to_contain_text(
        [f"Cancelled {visitor}", f"Resumed {visitor}", "Committed", "Submitted by"]
    )


@pytest.mark.parametrize("second_count", [2, 1])  # What the browser takes the second click for.
def test_a_double_click_is_one_action(site, page, waiting, second_count):
    waiting.cancel()
    visit(page, site, waiting)
    page.clock.install()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)  # So the clicks are close, under any load.
    page.get_by_role("button", name="Resume").click()
    expect(page.get_by_role("button", name="Cancel")).to_be_visible()
    page.mouse.down(click_count=second_count)
    page.mouse.up(click_count=second_count)
    page.clock.resume()
    expect(page.locator("body.acting")).to_have_count(0)
    assert [event["kind"] for event in report(site, waiting)["events"]] == ["submitted", "ended", "resumed"]


def test_a_refusal_stands_clear_of_the_offline_warning_and_goes(site, page, waiting):
    page.expected = ["ERR_INTERNET_DISCONNECTED"]
    page.clock.install()
    visit(page, site, waiting)
    page.context.set_offline(True)
    refusal, offline = page.locator("#refusal"), page.locator("#offline")
    page.get_by_role("button", name="Cancel").click()
    expect(refusal).to_contain_text("Cancel did not work: the dashboard does not answer")
    expect(offline).to_be_visible()
    above, below = refusal.bounding_box(), offline.bounding_box()
    assert above["y"] + above["height"] <= below["y"]
    page.get_by_role("button", name="Dismiss").click()
    assert refusal.is_hidden()
    page.get_by_role("button", name="Cancel").click()
    expect(refusal).to_be_visible()
    page.clock.fast_forward(20_000)
    assert refusal.is_hidden()


def test_every_failed_file_can_be_opened(site, page, inputs, out):
    for number in range(230):
        (inputs.folder / f"g{number}.h5").write_bytes(b"damaged")
    job = site.submit(inputs, out)
    until(job.outcome)
    visit(page, site, job)
    names = page.locator(".names li:not(.more)")
    seen = names.all_text_contents()
    page.get_by_role("link", name="and 210 more").click()
    expect(names).to_have_count(200)
    assert_fits_a_phone(page)
    seen += names.all_text_contents()
    page.get_by_role("link", name="Next").click()
    expect(names).to_have_count(10)
    assert sorted(seen + names.all_text_contents()) == sorted(f"g{number}.h5" for number in range(230))


def test_an_output_on_s3_is_reached_through_a_proxy_and_a_token(bucket, site, page, inputs, tmp_path):
    page.expected = ["401"]
    (inputs.folder / "f3.h5").write_bytes(b"")
    env = {"SHARDMILL_TOKEN": "sesame", "SHARDMILL_REDIS": site.redis.url}
    with (
        Worker(site.redis.url, tmp_path, "--queue=s3", slots=1) as worker,
        Dashboard(env=env) as dashboard,
        under_prefix(dashboard, "/user/mill") as url,
    ):
        job = site.submit(upload(inputs.folder, f"{bucket}/in"), f"{bucket}/out", queue="s3")
        page.goto(f"{url}?q={job.id}")
        for token in ("mistyped", "sesame"):
            with page.expect_navigation():
                page.get_by_label("token").fill(token)
                page.keyboard.press("Enter")
        expect(page).to_have_url(f"{url}?q={job.id}")
        page.locator(".jobs").get_by_role("link").click()
        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Finish without the failed files").click()
        expect(page.locator("#holding")).to_contain_text("holds 15 rows, committed by this job")
        page.get_by_role("link", name="Open the dataset").click()
        expect(page.locator("#rows tbody tr")).to_have_count(10)
        expect(page.locator("[aria-busy=true]")).to_have_count(0)
        page.get_by_role("button", name="Sign out").click()
        expect(page.locator("h1")).to_have_text("Sign in")
        page.goto(f"{url}login")
        expect(page.locator("h1")).to_have_text("Sign in")
        worker.process.terminate()  # So that it leaves the list of workers.
        worker.process.wait()


def test_each_kind_of_job_shows_its_own_stages(site, page, inputs, out, tmp_path):
    def check(spec, heading, stages, rows):
        job = submit_spec(spec, site.redis.url)
        visit(page, site, job)
        expect(page.locator("progress:is(.committed, .verified)")).to_be_visible()
        expect(page.locator(".heading")).to_contain_text(re.compile(heading, re.DOTALL))
        expect(page.locator("#stages li")).to_contain_text(stages)
        expect(figure(page, "Rows")).to_have_text(rows)
        return page.get_by_role("link", name="Open the dataset").count()

    shuffled = sm.read(inputs.folder).shuffle(seed=0)._spec(out, {})
    assert check(shuffled, "Convert job", ["Probing", "Exchanging rows", "Converting", "Committing"], "20")
    with verification_spec(out, True, queue="default") as spec:
        assert check(spec, rf"^\s*{out.name} Verified.*Verify job", ["Verifying", "Reporting"], "20")
    expect(page.locator("#shards h2")).to_have_text("Checks")
    assert site.dashboard.get(f"/api/jobs/{spec.id}/dataset").json["rows"] == 20
    exported = export_spec(inputs.folder, tmp_path / "tars", "webdataset")
    assert not check(exported, r"^\s*tars .*Export job \w+ to webdataset", ["Converting", "Committing"], "20")
    expect(page.locator("#holding")).to_contain_text("holds 20 exported rows, committed by this job")
    with contextlib.closing(sqlite3.connect(tmp_path / "lab.db")) as database:
        database.executescript("CREATE TABLE t (n INTEGER); INSERT INTO t VALUES (1), (2), (3);")
    table = make_spec(
        "convert", f"sqlite:///{tmp_path}/lab.db", tmp_path / "t", reader_options={"table": "t"}
    )
    assert check(table, r"sqlite:///.*lab\.db", ["Listing", "Converting", "Committing"], "3")
