"""Finding rows, columns and values on a dataset's page, in a real Chromium."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

import shardmill as sm
from support import convert, write_h5, write_numbered
from support.dashboard import Dashboard, assert_fits_a_phone
from support.proxy import under_prefix

MARKUP = "<img src=x onerror=alert(1)>\"'&amp;"
STORY = "word\t" * 1000 + MARKUP


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """Thirty rows in three files, with more columns than fit on a page."""
    folder = tmp_path_factory.mktemp("scans")
    for index in range(3):
        n = np.arange(10) + 10 * index
        columns = {f"x{column:02}": n + column for column in range(45)}
        columns |= {"n": n, "time": 1.7e9 + n / 2, "wave": 1.7e9 + np.arange(30_000.0).reshape(10, -1)}
        columns["strip"] = np.ones((10, 100, 800), np.float32)
        constants = {"gain": index + 0.5, "pose": np.arange(9).reshape(3, 3) + 0.25, MARKUP: STORY}
        write_h5(folder / f"in/f{index}.h5", columns, constants)
    convert(folder / "in", folder / "out")
    return folder / "out"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """One dashboard, and the folder that it shows."""
    folder = tmp_path_factory.mktemp("served") / "out"
    sm.write({"n": [0]}, folder)
    with Dashboard(folder) as dashboard:
        yield dashboard, folder


@pytest.fixture
def shown(served):
    """The dashboard's folder, made free for a test's own dataset."""
    shutil.rmtree(served[1])
    return served[1]


@pytest.fixture
def url(served, shown, scans):
    shutil.copytree(scans, shown)
    return served[0].url


def send(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def click(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def settle(page):
    expect(page.locator("[aria-busy=true]")).to_have_count(0)


def row_numbers(page):
    return page.locator("#rows .rows > tbody > tr > td:first-child")


def test_ranges_have_their_digits_and_pictures_their_proportions(page, url):
    page.goto(url)
    figures = page.locator("#statistics tr", has=page.get_by_text("time", exact=True)).locator("td")
    expect(figures).to_contain_text(["1,700,000,000", "1,700,000,014.5", "1,700,000,007.25"])
    for address in (url, f"{url}?limit=1"):
        page.goto(address)
        expect(page.locator("#rows .lines").first).to_contain_text("1,700,000,000 to 1,700,002,999")
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 700})
            box = page.locator("#rows .heat img").first.bounding_box()
            assert box["width"] / box["height"] == pytest.approx(8, rel=0.03)


def test_constants_and_cells_open_in_full(page, url):
    page.goto(url)
    expect(page.locator("#constants .matrix td")).to_have_text([f"{n}.25" for n in range(9)])
    click(page, "Open")
    dialog = page.get_by_role("dialog")
    expect(dialog.locator("h2")).to_contain_text(MARKUP)
    assert "".join(dialog.locator("td").all_text_contents()) == STORY
    assert page.locator("[onerror]").count() == 0
    page.keyboard.press("Escape")
    expect(page).to_have_url(f"{url}/")

    page.locator("#rows .lines").nth(1).click()
    expect(dialog.locator("td").first).to_have_text("1700003000.0")
    dialog.get_by_role("spinbutton").fill("299")
    page.keyboard.press("Enter")
    expect(dialog.locator("td").last).to_have_text("1700005999.0")
    page.reload()
    expect(dialog.locator("th")).to_have_text("[2990]")
    assert_fits_a_phone(page)
    page.get_by_role("button", name="Close").click()
    expect(dialog).to_be_hidden()


def test_the_open_row_stays_while_columns_change_and_the_constants_follow_it(page, url):
    page.goto(f"{url}?start=19&source=f0.h5")
    expect(page.locator("#constants")).to_contain_text("Value in f0.h5")
    click(page, "19")
    expect(page.locator("#constants")).to_contain_text("Value in f1.h5")
    click(page, "Next")
    expect(page.locator("#constants")).to_contain_text("Value in f2.h5")
    click(page, "Later columns")
    expect(page.locator("#rows dl > div", has_text="x44").locator("dd")).to_have_text("64")
    expect(page.locator("#rows h2")).to_have_text("Row 20")
    send(page, "Find columns", "X0")
    expect(page.locator("#schema dt")).to_have_count(10)
    expect(page.locator("#rows dd")).to_have_text([*map(str, range(20, 30)), "f2.h5"])
    expect(page.locator("#statistics tbody tr")).to_have_count(10)
    send(page, "Find columns", MARKUP)
    expect(page.locator("#schema")).to_contain_text(f"No column has “{MARKUP}”")
    settle(page)


def test_a_filter_finds_rows_and_a_wrong_one_can_be_mended(page, url):
    page.expected = ["409"]
    page.goto(f"{url}?where=m>1&source=f9.h5")
    expect(page.locator("#rows").get_by_role("alert")).to_contain_text("There is no column 'm'")
    expect(page.locator("#constants").get_by_role("alert")).to_contain_text("There is no source 'f9.h5'")
    send(page, "Source", "f2.h5")
    expect(page.locator("#constants")).to_contain_text("Value in f2.h5")
    send(page, "Filter rows", MARKUP)
    settle(page)
    expect(page.get_by_label("Filter rows")).to_have_value(MARKUP)
    assert page.locator("[onerror]").count() == 0

    send(page, "Filter rows", "n % 2 == 1")
    expect(row_numbers(page)).to_have_text([str(n) for n in range(1, 20, 2)])
    expect(page.locator("#rows .tag")).to_have_text("15 match")
    expect(page.locator("#statistics tbody tr").first.locator("td")).to_contain_text(
        ["n", "15", "0", "1", "29"]
    )
    click(page, "Next")
    expect(row_numbers(page)).to_have_text([str(n) for n in range(21, 30, 2)])
    send(page, "Filter rows", "n > 99")
    expect(page.locator("#rows")).to_contain_text("No row passes")
    settle(page)
    assert_fits_a_phone(page)


def test_a_late_answer_leaves_what_is_being_typed(page, url):
    page.goto(url)
    settle(page)
    held = []
    page.route("**/constants?start=10", lambda route: held.append(route))
    with page.expect_request("**/constants?start=10"):
        click(page, "Next")
    page.get_by_label("Source").fill("f2.h5")
    held.pop().continue_()
    expect(page.locator("#constants")).to_contain_text("Value in f1.h5")
    page.keyboard.press("Enter")
    expect(page.locator("#constants")).to_contain_text("Value in f2.h5")


def test_every_section_follows_an_append_and_sources_are_paged_and_searched(page, served, shown, tmp_path):
    convert(write_numbered(tmp_path / "in", [20]), shown)
    page.goto(served[0].url)
    settle(page)
    write_numbered(tmp_path / "in/more", [1] * 210)
    convert(tmp_path / "in", shown, mode="append")
    click(page, "Next")
    expect(page.locator("#rows header")).to_contain_text("of 230")
    expect(page.locator(".figures dd").first).to_have_text("230")
    expect(page.locator("#statistics tbody tr").first).to_contain_text("230")

    page.get_by_text("211 sources").click()
    click(page, "Later")
    expect(page.locator("#sources .entries a")).to_have_count(11)
    send(page, "Search sources", "F209")
    expect(page.locator("#sources .entries a")).to_have_count(1)
    click(page, "more/f209.h5")
    expect(page.locator("#constants")).to_contain_text("Value in more/f209.h5")


def test_a_dataset_on_s3_is_searched_behind_a_proxy(bucket, page, tmp_path):
    convert(write_numbered(tmp_path / "in", [20, 20], width=30), f"{bucket}/out")
    with Dashboard(f"{bucket}/out") as dashboard, under_prefix(dashboard, "/user/mill") as url:
        page.goto(url)
        settle(page)
        send(page, "Filter rows", "n >= 38")
        expect(row_numbers(page)).to_have_text(["38", "39"])
        expect(page.locator("#statistics")).to_contain_text("38.5")
        expect(page.locator("#constants")).to_contain_text("Value in f1.h5")
        page.locator("#rows .lines").last.click()
        expect(page.get_by_role("dialog").locator("td")).to_have_text(["39.0"] * 30)
