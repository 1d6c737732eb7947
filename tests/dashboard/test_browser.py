"""The pages in a real Chromium, which must report no error."""

import re
import shutil

import numpy as np
from playwright.sync_api import expect

import shardmill as sm
from support import convert, write_h5
from support.dashboard import Dashboard, assert_fits_a_phone
from support.servers import RedisServer, until
from support.traps import Inputs, hold

MARKUP = "<img src=x onerror=alert(1)>\"'&amp;"


def write_scan(path, first):
    random = np.random.default_rng(first)
    columns = {
        "n": np.arange(first, first + 4),
        "photo": random.integers(0, 256, (4, 24, 32, 3), np.uint8),
        "field": random.random((4, 20, 30), np.float32),
        "iq": np.exp(1j * random.random((4, 64))).astype(np.complex64),
    }
    write_h5(path, columns, {"gain": first + 0.5})


def test_a_job_is_watched_repaired_retried_and_its_rows_are_seen(site, page, inputs, out):
    for index in range(4):
        write_scan(inputs.folder / f"f{index}.h5", index * 4)
    (inputs.folder / "f1.h5").write_bytes(b"damaged")
    inputs.trap("f3.h5", hold)
    page.goto(site.dashboard.url)
    job = site.submit(inputs, out)

    row = page.locator(f"tr[data-key='{job.id}']")
    expect(row).to_contain_text("2 of 3 shards")
    expect(page.locator("#workers")).to_contain_text("convert f3.h5")
    assert 0.6 < float(row.locator("progress").get_attribute("value")) < 0.7
    assert_fits_a_phone(page)
    row.get_by_role("link").click()
    expect(page.locator(".tiles .running")).to_have_count(1)
    expect(page.locator(".tiles .done")).to_have_count(2)
    expect(page.locator("#plan")).to_contain_text("A row is one slice")
    expect(page.locator("#throughput svg")).to_be_visible()
    assert_fits_a_phone(page)

    inputs.release("f3.h5")
    expect(page.locator("h1 .state")).to_have_text("Failed")
    expect(page.locator(".cause")).to_contain_text(re.compile(r"HDF5.*f1\.h5", re.DOTALL))
    write_scan(inputs.folder / "f1.h5", 4)
    page.get_by_role("button", name="Retry failed").click()
    page.get_by_role("link", name="Open the dataset").click()
    assert sm.open(out)["n"].tolist() == list(range(16))

    first = page.locator("#rows tbody tr").first
    expect(first.locator("img")).to_have_count(2)
    sizes = first.locator("img").evaluate_all(
        "images => Promise.all(images.map(i => i.decode().then(() => [i.naturalHeight, i.naturalWidth])))"
    )
    assert sizes == [[20, 30], [24, 32]]
    expect(first.locator(".lines")).to_contain_text(["magnitude", "phase"])
    expect(page.locator("#statistics tr", has=page.get_by_text("n", exact=True))).to_contain_text("7.5")
    assert_fits_a_phone(page)

    page.get_by_role("link", name="Next").click()
    expect(page.locator("#rows tbody tr")).to_have_count(6)
    page.get_by_role("link", name="12", exact=True).click()
    expect(page.locator("#rows h2")).to_have_text("Row 12")
    page.go_back()
    expect(page.locator("#rows tbody tr")).to_have_count(6)
    page.get_by_label("Source").fill("f2.h5")
    page.keyboard.press("Enter")
    expect(page.locator("#constants")).to_contain_text("8.5")
    page.expected = ["409"]
    page.get_by_label("Source").fill("f9.h5")
    page.keyboard.press("Enter")
    expect(page.locator("#constants")).to_contain_text("There is no source 'f9.h5'")
    page.get_by_label("Source").fill("f3.h5")
    page.keyboard.press("Enter")
    expect(page.locator("#constants")).to_contain_text("12.5")


def test_the_keyboard_cancels_a_job_and_keeps_its_place_through_refreshes(site, page, waiting):
    page.goto(f"{site.dashboard.url}/jobs/{waiting.id}")
    expect(page.locator(".notice")).to_contain_text("shardmill worker --queue idle")
    for key in ("Tab", "Enter", "Tab"):  # The first link skips to the content.
        page.keyboard.press(key)
    for _ in range(2):  # The second refresh starts once the first is on the page.
        page.wait_for_event("response")
    expect(page.get_by_role("button", name="Cancel")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("h1 .state")).to_have_text("Cancelled")
    assert waiting.status().state == "cancelled"
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("h1 .state")).to_have_text("Queued")


def test_names_and_errors_that_hold_html_stay_text(site, page, tmp_path):
    inputs, out = Inputs(tmp_path / f"in{MARKUP}", files=0), tmp_path / f"out{MARKUP}"
    for name in ("a", MARKUP):
        write_h5(inputs.folder / f"{name}.h5", {MARKUP: [MARKUP.encode()] * 2}, {MARKUP: MARKUP})
    write_h5(inputs.folder / f"bad{MARKUP}.h5", {MARKUP: [MARKUP.encode()] * 2})
    with (inputs.folder / f"bad{MARKUP}.h5").open("r+b") as file:
        file.truncate(200)
    job = site.submit(inputs, out)
    until(job.outcome)
    dialogs = []
    page.on("dialog", lambda dialog: (dialogs.append(dialog.type), dialog.accept()))

    def check(*places):
        for place in places:
            expect(page.locator(place)).to_contain_text(MARKUP)
        assert page.locator("[onerror], img[src=x]").count() == 0

    page.goto(site.dashboard.url)
    check("#jobs")
    page.goto(f"{site.dashboard.url}/jobs/{job.id}")
    check("h1", "#failures", "#plan", "#slowest")
    page.get_by_role("button", name="Finish without the failed files").click()
    page.get_by_role("link", name="Open the dataset").click()
    check("h1", "#schema", "#rows tbody", "#statistics", "#constants tbody", "#constants details")
    assert len(sm.open(out)) == 4

    page.expected = ["409"]
    shutil.rmtree(out)
    page.reload()
    check("[data-message]")
    assert dialogs == ["confirm"]


def test_a_page_says_what_is_down_and_recovers(page, tmp_path):
    page.expected = ["503", "ERR_CONNECTION", "ERR_EMPTY_RESPONSE"]
    with RedisServer(tmp_path) as redis:
        with Dashboard("--redis", redis.url) as dashboard:
            page.goto(dashboard.url)
            expect(page.locator("#jobs")).to_contain_text("shardmill submit")
            redis.stop()
            expect(page.locator("h1")).to_have_text("Redis is not answering")
            assert dashboard.get("/api/jobs").status == 503
            assert dashboard.get("/healthz").status == 200
            assert "shardmill_redis_up 0.0" in dashboard.get("/metrics").text
        assert dashboard.process.returncode == 0
        expect(page.locator("#offline")).to_be_visible()
        with Dashboard("--redis", redis.url, port=dashboard.port):
            expect(page.locator("#offline")).to_be_hidden()
            redis.start()
            expect(page.locator("#jobs")).to_contain_text("No jobs yet")


def test_signing_in_leads_to_a_dataset_that_needs_no_redis(page, inputs, out):
    convert(inputs.folder, out)
    page.expected = ["401"]
    with Dashboard(out, env={"SHARDMILL_TOKEN": "sésame ouvre-toi\n"}) as dashboard:
        page.goto(dashboard.url)
        page.get_by_label("token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("not this dashboard's token")
        page.get_by_label("token").fill("sésame ouvre-toi")
        page.keyboard.press("Enter")
        expect(page.locator("#rows tbody tr")).to_have_count(10)
        expect(page.locator("#constants")).to_contain_text("@index")
        assert page.evaluate("document.cookie") == ""
