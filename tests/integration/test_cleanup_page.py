"""The cleanup page in a browser, with and without permission to move files."""

import pytest
from playwright.sync_api import expect

from gluon_car import build_index
from gluon_car.server.runner import run_server_in_background
from tests.support.browser import click_button
from tests.support.serving import create_client, snapshot_directory


@pytest.mark.slow
def test_page_shows_command_when_cleanup_is_disabled(page, api_client, served_directories):
    snapshot = snapshot_directory(served_directories.library)
    page.goto("/cleanup")
    expect(page.locator("code")).to_have_text(
        f"gluon-car cleanup --index {served_directories.index} --apply"
    )
    expect(page.get_by_role("cell", name="parts/brick (1).off")).to_be_visible()
    expect(page.get_by_role("button", name="to the trash")).to_have_count(0)
    body = {"id": api_client.get_json("/cleanup")["id"]}
    for action in ("apply", "undo"):
        assert api_client.post(f"/cleanup/{action}", json=body).status_code == 403
    assert snapshot_directory(served_directories.library) == snapshot


@pytest.mark.slow
def test_page_applies_and_undoes_cleanup(served_directories_copy, open_page):
    library = served_directories_copy.library
    build_index(*served_directories_copy)
    settings = {"port": 0, "watch": False, "allow_cleanup": True}
    with (
        run_server_in_background(*served_directories_copy, **settings) as server,
        create_client(server.url) as client,
    ):
        client.set_label("brick", "parts/brick moved.stl")
        snapshot, page = snapshot_directory(library), open_page(server.url)
        page.goto("/duplicates")
        page.get_by_role("link", name="Clean up").click()
        expect(page.get_by_role("button", name="Move 2 files to the trash")).to_be_visible()
        assert "has changed" in client.post("/cleanup/apply", json={"id": "old"}).json()["detail"]
        click_button(page, "Move 2 files to the trash")
        expect(page.get_by_text("Nothing to move")).to_be_visible()
        assert client.get_labels() == {"parts/brick.off": "brick"}
        assert not (library / "parts/brick (1).off").exists()
        click_button(page, "Restore 2 files")
        expect(page.get_by_role("button", name="Move 2 files to the trash")).to_be_visible()
        assert snapshot_directory(library) == snapshot
        assert client.get_labels() == {"parts/brick moved.stl": "brick"}
