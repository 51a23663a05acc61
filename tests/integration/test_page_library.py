"""Browser tests of the library page: selection, stacks, focus and scroll position."""

import re
from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE_VIEWPORT, click_button
from tests.support.serving import SHAPE_COUNT, SPECIAL_CHARACTERS_NAME

_BRICK_NAMES = {"parts/brick.off", "parts/brick (1).off", "parts/brick moved.stl"}


@pytest.fixture
def stacked_page(page, api_client):
    """A page of a server that has verified the three bricks as copies."""
    api_client.wait_for_duplicates()
    return page


def test_filters_persist_after_reload_and_back_navigation(stacked_page):
    page = stacked_page
    page.goto("/")
    card_names = page.locator(".card .name")
    expect(page.locator(".title .count")).to_have_text(f"{SHAPE_COUNT} shapes")
    special_basename = SPECIAL_CHARACTERS_NAME.rpartition("/")[2]
    expect(card_names.filter(has_text="<img")).to_have_text(special_basename)
    expect(page.locator(".card img").first).to_have_js_property("naturalWidth", 192)
    click_button(page, "parts")
    expect(card_names).to_have_count(2)
    click_button(page, "STL")
    expect(card_names).to_have_text(["brick moved.stl"])
    page.reload()
    expect(card_names).to_have_text(["brick moved.stl"])
    page.go_back()
    page.get_by_label("Smallest size").fill("50")
    expect(card_names).to_have_text(["brick in metres.glb"])
    expect(page.locator(".card .extents")).to_have_text("80 × 40 × 20 mm")
    page.get_by_label("Name", exact=True).fill("no such")
    page.get_by_role("link", name="Clear the filters").click()
    skipped_link = page.get_by_role("link", name="1 file skipped")
    expect(skipped_link).to_be_in_viewport()
    skipped_link.click()
    expect(page.locator("dt")).to_have_text("broken.off")


def test_labeling_a_stack_labels_each_of_its_files(stacked_page, api_client):
    page = stacked_page
    page.goto("/?folder=parts")
    page.locator(".stack .card-checkbox").check()
    page.get_by_label("Category").fill("<b>brick")
    page.keyboard.press("Enter")
    expect(page.locator(".card .tag")).to_have_text(["<b>brick"])
    assert api_client.get_labels() == dict.fromkeys(_BRICK_NAMES, "<b>brick")
    page.get_by_label("Show the 3 files").click()
    expect(page.locator(".card .tag")).to_have_text(["<b>brick"] * 3)
    expect(page.locator(".card")).to_have_count(3)


def test_selection_persists_after_navigation_and_extends_on_shift_click(page):
    page.goto("/")
    checkboxes, count = page.locator(".card-checkbox"), page.locator(".selection-bar b")
    checkboxes.nth(4).check()
    checkboxes.nth(1).click(modifiers=["Shift"])
    expect(count).to_have_text("4 selected")
    page.locator(".card-link").first.click()
    expect(page.locator(".shape-details")).to_be_visible()
    page.go_back()
    expect(page.locator(".card-checkbox:checked")).to_have_count(4)
    click_button(page, "Select all")
    expect(count).to_have_text(f"{SHAPE_COUNT} selected")
    click_button(page, "Select none")
    click_button(page, "lamp")
    expect(checkboxes).to_have_count(3)
    page.keyboard.press("ControlOrMeta+a")
    expect(count).to_have_text("3 selected")


def test_virtual_grid_renders_few_cards_and_keeps_focus_and_scroll_position(page, api_client):
    template_shape, total_count = api_client.list_shapes()["lamp/0.off"], 1_000_000
    focused_index = total_count - 2
    real_keys = {focused_index: template_shape["key"]}

    def fulfill_shape_page(route):
        query = dict(parse_qsl(urlsplit(route.request.url).query))
        indices = range(total_count)[int(query["offset"]) :][: int(query["limit"])]
        shapes = [
            template_shape | {"name": f"{index}.off", "key": real_keys.get(index, f"{index}")}
            for index in indices
        ]
        route.fulfill(
            json={"total": total_count, "files": total_count, "shapes": shapes, "stacks": {}}
        )

    page.route(re.compile(r"/api/shapes\?"), fulfill_shape_page)
    page.goto("/")
    page.locator(".card .card-link").first.focus()
    page.keyboard.press("End")
    focused_name = page.locator(".card-link:focus .name")
    expect(focused_name).to_have_text(f"{total_count - 1}.off")
    page.keyboard.press("ArrowLeft")
    expect(focused_name).to_have_text(f"{focused_index}.off")
    expect(focused_name).to_be_in_viewport()
    assert page.locator(".card").count() < 60
    scroll_y = page.evaluate("scrollY")
    page.keyboard.press("Enter")
    expect(page.locator(".shape-details")).to_be_visible()
    page.go_back()
    expect(focused_name).to_have_text(f"{focused_index}.off")
    assert page.evaluate("scrollY") == scroll_y

    page.keyboard.type("/a")
    expect(page.get_by_label("Search by words")).to_be_focused()
    page.keyboard.press("Escape")
    expect(focused_name).to_have_text(f"{focused_index}.off")
    assert page.evaluate("scrollY") == scroll_y


def test_mobile_viewport_preserves_filter_panel_and_scroll_position(page):
    page.set_viewport_size(PHONE_VIEWPORT)
    page.goto("/")
    click_button(page, "Filters")
    card_link = page.locator(".card-link").nth(4)
    card_link.evaluate("link => link.scrollIntoView({block: 'center'})")
    card_box = card_link.bounding_box()
    card_link.click()
    expect(page.locator(".shape-details")).to_be_visible()
    page.go_back()
    expect(card_link).to_be_focused()
    assert card_link.bounding_box() == card_box

    page.evaluate("scrollTo(0, 60)")
    size_input = page.get_by_label("Smallest size")
    input_box = size_input.bounding_box()
    size_input.press_sequentially("50")
    expect(page.locator(".card")).to_have_count(1)
    expect(size_input).to_be_focused()
    assert size_input.bounding_box() == input_box
