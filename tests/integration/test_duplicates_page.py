"""Duplicate review and shape comparison, in Chromium."""

import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.browser import click_button, download_link, poll_status
from tests.support.mesh_variants import write_mesh
from tests.support.parts import make_part, make_plate
from tests.support.serving import parse_csv

pytestmark = pytest.mark.slow


def test_revision_shows_date_and_distance_map(mutable_server, open_page):
    library = mutable_server.directories.library
    write_mesh(library / "plate.stl", make_part(make_plate))
    write_mesh(library / "old plate.stl", make_part(make_plate, bore=5))
    os.utime(library / "old plate.stl", (1_600_000_000, 1_600_000_000))
    mutable_server.update_index()
    page = open_page(mutable_server.server.url, timezone_id="UTC")
    page.goto(f"/shape/{mutable_server.client.get_key('plate.stl')}")
    rows = page.locator(".revisions li")
    expect(rows).to_contain_text(["This file", "old plate.stl"])
    expect(rows.last).to_contain_text("Sep 13, 2020")
    page.get_by_role("link", name="Compare with…").click()
    page.get_by_label("File name").fill("old")
    click_button(page, "Find")
    expect(page.locator(".card")).to_have_count(1)
    page.locator(".card").click()
    expect(page.get_by_text("Deviation 0.5, in the units")).to_be_visible()
    with page.expect_response("**/compare/geometry?*side=1") as response:
        page.get_by_label("Show old plate.stl").check()
    expect(page.locator(".viewer.ready")).to_be_visible()

    # The holes' walls, and no other surface, have the color of the largest distance.
    content = response.value.body()
    vertex_count = int.from_bytes(content[:4], "little")
    blue = np.frombuffer(content[-4 * vertex_count :], np.uint8)[2::4]
    assert 0 < np.mean(blue < 0x40) < 0.3 < 0.6 < np.mean(blue > 0xD0)


def test_keeper_is_stored_exported_undone_and_new_copy_resets_review(mutable_server, open_page):
    page = open_page(mutable_server.server.url)
    page.goto("/duplicates")
    relations, reviewed = page.locator(".relation"), page.locator(".reviewed")
    expect(relations).to_have_text(["suggested", "identical", "identical"])
    page.get_by_label("Keep parts/brick moved.stl").check()
    expect(relations).to_have_text(["identical", "identical", "keeper"])
    page.reload()
    expect(page.get_by_label("Keep parts/brick moved.stl")).to_be_checked()
    first_row = parse_csv(download_link(page, "Export CSV").decode())[0]
    assert first_row["path"].endswith("brick moved.stl") and first_row["relation"] == "keep"

    click_button(page, "Keep all")
    expect(page.get_by_text("0 bytes in spare copies")).to_be_visible()
    click_button(page, "Undo")
    expect(page.locator(".freeable")).to_have_count(2)
    click_button(page, "Clear")
    expect(reviewed).to_have_count(0)
    page.get_by_label("Unreviewed only").click()
    expect(page.get_by_label("Unreviewed only")).to_be_checked()
    click_button(page, "Keep the suggested one")
    expect(page.get_by_text("All reviewed")).to_be_visible()

    parts_directory = mutable_server.directories.library / "parts"
    shutil.copy(parts_directory / "brick.off", parts_directory / "b.off")
    mutable_server.update_index()
    poll_status(page)
    expect(page.locator(".member")).to_have_count(4)
    expect(page.get_by_label("Keep parts/brick.off")).to_be_checked()
    page.get_by_label("Scaled and mirrored too").click()
    expect(page.locator(".relation.scaled").first).to_be_visible()
