"""Browser tests of the classification page."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import click_button, dispatch_file_event


@pytest.mark.slow
def test_hovering_over_region_highlights_its_correspondences(page, api_client, served_directories):
    page.goto("/classify")
    with page.expect_file_chooser() as chooser:
        click_button(page, "Choose a file")
    chooser.value.set_files(served_directories.library / "chair/2.off")
    expect(page.locator(".prediction h2")).to_have_text("chair")
    matches = api_client.get_json("/classify", key=api_client.get_key("chair/2.off"))["matches"]
    tiles = page.locator(".views .tile")
    expect(tiles).to_have_text([f"{number}" for number in range(1, 13)])
    expect(page.locator(".region-legend li")).to_have_count(3)
    tile_boxes = [tile.bounding_box() for tile in tiles.all()]
    region_width = tile_boxes[0]["width"] / len(matches[0])
    tiles.nth(5).hover(position={"x": 2.5 * region_width, "y": 1.5 * region_width})
    expect(page.get_by_text("View 6, row 2, column 3")).to_be_visible()
    expected_regions = [region for region in matches[5][1][2] if region[0] != 5]
    highlights = page.locator(".cross-view").all()
    for highlight, (view, row, column) in zip(highlights, expected_regions, strict=True):
        box, tile_box = highlight.bounding_box(), tile_boxes[view]
        assert box["x"] == pytest.approx(tile_box["x"] + column * region_width, abs=3)
        assert box["y"] == pytest.approx(tile_box["y"] + row * region_width, abs=3)
    tiles.nth(5).press("ArrowDown")
    expect(page.get_by_text("View 6, row 3, column 3")).to_be_visible()


@pytest.mark.slow
def test_selected_model_is_used_and_upload_persists_after_reload(page, served_directories):
    console_errors = []
    page.on("console", lambda message: message.type == "error" and console_errors.append(message))
    page.goto("/classify")
    model_select, model_title = page.get_by_label("Model"), page.locator(".model-title")
    model_select.select_option(label="10 kinds of furniture, from meshes")
    content = (served_directories.library / "airplane/0.off").read_bytes()
    dispatch_file_event(page, "drop", {"plane.off": content})
    expect(model_title).to_contain_text("10 kinds of furniture")
    # `modelnet10` has no airplane class, and misclassifies this out-of-distribution shape.
    expect(page.locator(".prediction h2")).to_have_text("chair")

    page.reload()
    model_select.select_option(label="Model: automatic")
    expect(page.locator(".prediction h2")).to_have_text("airplane")
    expect(model_title).to_contain_text("40 kinds of object")
    page.goto(f"{page.url}&model=modelnet10")
    expect(page.get_by_text("Choose the file again")).to_be_visible()  # the URL has no file
    assert not console_errors
