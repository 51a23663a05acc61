"""End-to-end tests of each page of the web app, in the Chromium on PATH."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import click_button, download_link
from tests.support.serving import SPECIAL_CHARACTERS_NAME, parse_csv


def test_shape_page_rotates_zooms_and_downloads(page, api_client, served_directories):
    page.goto(f"/shape/{api_client.get_key('parts/brick.off')}")
    expect(page.locator(".shape-details")).to_contain_text("40 × 20 × 10")
    expect(page.get_by_label("Copies").locator(".card")).to_have_count(2)
    expect(page.get_by_label("Nearest").locator(".card")).to_have_count(12)
    canvas = page.locator(".ready canvas")
    canvas.hover()
    screenshots = {canvas.screenshot()}
    page.mouse.down()
    page.mouse.move(200, 200)
    page.mouse.up()
    screenshots.add(canvas.screenshot())
    page.mouse.wheel(0, -200)
    screenshots.add(canvas.screenshot())
    assert len(screenshots) == 3
    expected_bytes = (served_directories.library / "parts/brick.off").read_bytes()
    assert download_link(page, "Download") == expected_bytes

    page.goto("/shape/missing")
    expect(page.locator(".state-view[role=alert]")).to_contain_text("not in the library")


def test_keyboard_shortcuts_label_skip_and_undo(page, api_client):
    page.goto("/sort")
    click_button(page, "Name categories")
    page.keyboard.type("chair, lamp\n")
    shape_link = page.locator(".suggestion-prompt > a")

    def press_keys(*keys):
        """Press `keys`, wait for the next suggestion, and return the previous shape's summary."""
        shape_url = shape_link.get_attribute("href")
        for key in keys:
            page.keyboard.press(key)
        expect(shape_link).not_to_have_attribute("href", shape_url)
        return api_client.get_json(shape_url.replace("shape", "shapes"))["shape"]

    expect(shape_link).to_be_visible()
    suggestion = api_client.get_json("/proposals")["proposals"][0]
    assert press_keys("Enter") == suggestion["shape"] | {"label": suggestion["label"]}
    assert press_keys("2")["label"] == "lamp"
    assert press_keys("s")["label"] is None
    assert press_keys("c", *"box", "Enter")["label"] == "box"
    last_shape = press_keys("0")
    assert last_shape["label"] == ""
    press_keys("u")
    expect(shape_link).to_have_attribute("href", f"/shape/{last_shape['key']}")
    assert api_client.list_shapes()[last_shape["name"]]["label"] is None

    click_button(page, "Edit box")
    page.get_by_label("Name", exact=True).fill("crate")
    page.keyboard.press("Enter")
    expect(page.locator(".category .name")).to_have_text(["chair", "lamp", "crate", "None fits"])
    page.get_by_text("Export CSV").click()
    labels = sorted(row["label"] for row in parse_csv(download_link(page, "Your labels").decode()))
    assert labels == sorted(filter(None, api_client.get_labels().values())) and "crate" in labels


@pytest.mark.slow
def test_every_page_fits_mobile_viewport_in_dark_mode(page, api_client):
    api_client.set_label("a long name " * 8, "chair/0.off")
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    key = api_client.get_key(SPECIAL_CHARACTERS_NAME)
    for path, content_selector in {
        "/": ".card",
        "/skipped": "dt",
        f"/search?like={key}": ".card",
        f"/shape/{key}": ".card",
        "/duplicates": ".member",
        "/sort": ".choice",
        f"/classify?key={api_client.get_key('chair/0.off')}": ".views",
    }.items():
        page.goto(path)
        page.wait_for_selector(content_selector)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
    expect(page.locator("html")).to_have_css("background-color", "rgb(19, 21, 23)")
    click_button(page, "Switch between light and dark")
    expect(page.locator("html")).to_have_css("background-color", "rgb(251, 251, 250)")


def test_header_shows_indexing_progress_and_connection_errors(page, api_client):
    status = api_client.get_json("/status")
    status["activity"] |= {"stage": "Indexing", "done": 1200, "total": 5000}
    page.route("**/api/status", lambda route: route.fulfill(json=status))
    page.goto("/")
    expect(page.locator(".index-status")).to_have_text("Indexing 1,200 of 5,000")
    page.route("**/api/status", lambda route: route.abort())
    expect(page.locator("#error-banner")).to_contain_text("is not responding")
    page.unroute_all()
    expect(page.locator("#error-banner")).to_be_empty()


def test_prune_button_depends_on_can_prune_and_not_on_message(page, api_client):
    status = api_client.get_json("/status")
    status["activity"] |= {"stage": "Failed", "problem": "cannot read --prune", "can_prune": False}
    page.route("**/api/status", lambda route: route.fulfill(json=status))
    page.route("**/api/update", lambda route: route.fulfill(status=204))
    page.goto("/")
    expect(page.locator("#error-banner button")).to_have_text(["Try again"])
    status["activity"] |= {"problem": "20 files are missing", "can_prune": True}
    with page.expect_request("**/api/update") as request:
        click_button(page, "Drop them from the index")
    assert request.value.post_data_json == {"prune": True}
