"""Browser tests of pages that stay open while files, labels and the index change."""

import io
import re
import shutil
import zipfile

import pytest
import trimesh
from playwright.sync_api import expect

from gluon_car.server.app import _STATIC_DIRECTORY
from gluon_car.server.runner import run_server_in_background
from tests.support.browser import click_button, download_link, poll_status
from tests.support.writers import encode_off


@pytest.fixture
def mutable_page(mutable_server, open_page):
    return open_page(mutable_server.server.url)


@pytest.mark.slow
def test_open_pages_refresh_after_file_and_label_changes(mutable_page, mutable_server):
    page, client, library = mutable_page, mutable_server.client, mutable_server.directories.library
    skipped_page, library_page = page.context.new_page(), page.context.new_page()
    skipped_page.goto("/skipped")
    expect(skipped_page.locator("dt")).to_have_text("broken.off")
    library_page.goto("/?folder=lamp")
    for name in ("0.off", "1.off", "2.off"):
        library_page.get_by_label(f"Select {name}").check()
    page.goto(f"/shape/{client.get_key('chair/0.off')}")
    details = page.locator(".shape-details")
    expect(details).to_be_visible()
    client.set_label("seat", "chair/0.off")
    poll_status(page)
    expect(details.locator(".chip")).to_have_text("seat")

    # The original is copied, then edited. Its extents differ from its oriented bounding box.
    shutil.copy(library / "chair/0.off", library / "chair/0 backup.off")
    cone = trimesh.creation.cone(radius=30, height=60, sections=8)
    (library / "chair/0.off").write_bytes(edited := encode_off(cone.vertices, cone.faces.tolist()))
    (library / "lamp/1.off").unlink()
    (library / "lamp/2.off").rename(library / "lamp/renamed.off")
    (library / "broken.off").unlink()
    (library / "empty.obj").write_text("# no vertex")
    (library / "parts/bracket.SLDPRT").write_text("unsupported")
    gltf_contents = trimesh.Scene(trimesh.creation.box([1, 2, 3])).export(None, "gltf")
    for name, content in gltf_contents.items():
        (library / name).write_bytes(content)
    mutable_server.update_index()

    poll_status(page)
    expect(details).to_contain_text("60 × 60 × 60")
    expect(details.locator("h1")).to_have_text("0.off")
    expect(details.locator(".chip")).to_have_text("seat")
    assert download_link(page, "Download") == edited
    assert list(client.list_shapes(smallest=60, largest=60)) == ["chair/0.off"]

    poll_status(skipped_page)
    paths = skipped_page.locator(".path-list li")
    expect(paths.filter(has_text="bracket")).to_have_text("parts/bracket.SLDPRT")
    expect(skipped_page.locator("dt")).to_have_text(["empty.obj"])  # a list waits for the count
    expect(skipped_page.locator("dd")).not_to_contain_text("`")
    click_button(skipped_page, ".sldprt")
    expect(paths).to_have_text(["parts/bracket.SLDPRT"])

    poll_status(library_page)
    expect(library_page.get_by_label("Select renamed.off")).to_be_checked()
    expect(library_page.locator(".selection-bar b")).to_have_text("2 selected")
    library_page.get_by_label("Category").fill("light")
    library_page.keyboard.press("Enter")
    expect(library_page.locator(".card .tag")).to_have_text(["light"] * 2)

    page.goto(f"/shape/{client.get_key('model.gltf')}")
    expect(details).to_contain_text("1,000 × 2,000 × 3,000 mm")
    expect(details).to_contain_text("Downloads as a zip")
    with zipfile.ZipFile(io.BytesIO(download_link(page, "Download"))) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == gltf_contents

    (library / "model.gltf").unlink()
    mutable_server.update_index()
    poll_status(page)
    expect(page.locator(".state-view[role=alert]")).to_contain_text("not in the library")


@pytest.mark.slow
def test_files_are_marked_missing_until_library_is_remounted(
    mutable_page, mutable_server, tmp_path
):
    page, library = mutable_page, mutable_server.directories.library
    page.goto("/?folder=lamp")
    expect(page.locator(".card")).to_have_count(3)
    library.rename(tmp_path / "unmounted")
    library.mkdir()
    mutable_server.update_index()
    poll_status(page)
    expect(page.locator(".missing-badge")).to_have_count(3)
    page.locator(".card-link").first.click()
    expect(page.locator(".shape-details .notice")).to_contain_text("This file is missing")
    library.rmdir()
    (tmp_path / "unmounted").rename(library)
    mutable_server.update_index()
    poll_status(page)
    expect(page.get_by_role("link", name="Download")).to_be_visible()


def test_shape_is_shown_before_its_embeddings_exist(page, api_client, shared_server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shared_server.workspace.index, "is_encoded", lambda _entry_id: False)
        page.goto(f"/shape/{api_client.get_key('parts/brick.off')}")
        expect(page.locator(".shape-details")).to_contain_text("40 × 20 × 10")
        expect(page.get_by_label("Nearest")).to_contain_text("once this shape is indexed")
    api_client.set_label("changes the state version", "lamp/0.off")
    poll_status(page)
    expect(page.get_by_label("Nearest").locator(".card").first).to_be_visible()


@pytest.mark.slow
def test_empty_library_shows_welcome_message_without_error(open_page, tmp_path):
    (library := tmp_path / "library").mkdir()
    with run_server_in_background(library, tmp_path / "index", port=0, words=False) as server:
        page = open_page(server.url)
        page.goto("/")
        expect(page.locator(".status-dot")).to_be_attached()
        expect(page.get_by_text("Welcome to your library")).to_be_visible()
        assert page.locator("#error-banner").inner_text() == ""


def test_error_toast_disappears_after_a_success(page, api_client):
    page.goto(f"/shape/{api_client.get_key('lamp/0.off')}")
    label_input = page.get_by_label("Category, old or new")
    label_input.fill("   ")
    label_input.press("Enter")
    expect(page.locator(".toast.error")).to_contain_text("must not be empty")
    page.get_by_role("link", name="Library", exact=True).click()
    expect(page.locator(".toast")).to_have_count(0)

    page.go_back()
    page.route("**/api/labels", lambda route: route.abort(), times=1)
    label_input.fill("light")
    label_input.press("Enter")
    expect(page.locator(".toast.error")).to_contain_text("not responding")
    label_input.press("Enter")
    expect(page.locator(".shape-details .chip")).to_have_text("light")
    expect(page.locator(".toast.error")).to_have_count(0)


def test_unknown_path_returns_404_page(page, api_client):
    assert page.goto("/no/such/page").status == 404
    expect(page.get_by_role("heading", name="No such page")).to_be_visible()
    assert api_client.get("/no/such/route").json() == {"detail": "Not Found"}


def test_page_scripts_contain_no_cli_flag():
    for path in _STATIC_DIRECTORY.rglob("*.js"):
        code = re.sub(r"/\*.*?\*/|(?<!:)//[^\n]*", "", path.read_text(), flags=re.DOTALL)
        assert not re.findall(r"\w --[a-z][\w-]+", code), path.name
