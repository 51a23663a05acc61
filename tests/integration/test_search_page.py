"""The search screen in a browser."""

import re

import trimesh
from playwright.sync_api import expect

from tests.support.browser import click_button, dispatch_file_event, poll_status


def test_text_query_shows_match_reasons_filters_and_similarity_divider(page, api_client):
    page.goto("/search")
    expect(page.get_by_text("Find a shape")).to_be_visible()
    page.keyboard.press("/")
    page.keyboard.type("Brick-Moved\n")
    cards = page.locator(".card")
    expect(cards.first.locator(".name")).to_have_text("brick moved.stl")
    expect(cards.first.locator(".note")).to_contain_text("By name")
    expect(cards.first.locator(".extents")).to_have_text("40 × 20 × 10")
    expect(page.locator(".card + .list-divider")).to_have_text("Less similar")
    click_button(page, "GLB")
    expect(cards.locator(".name")).to_have_text(["brick in metres.glb"])
    page.reload()
    expect(cards).to_have_count(1)
    page.goto("/search?text=brick&folder=nowhere")
    expect(page.get_by_role("alert").filter(has_text="matches no indexed shape")).to_be_visible()
    click_button(page, "In nowhere")
    page.get_by_label("More like brick in metres.glb").click()
    expect(page.locator("h1")).to_have_text("Like brick in metres.glb")
    page.goto(f"/search?like={api_client.get_key('parts/brick moved.stl')}")
    page.get_by_label("Size within 20%").click()
    expect(page.locator(".card:not(:has-text('brick'))")).to_have_count(0)
    expect(cards.first.locator(".name")).to_have_text(re.compile(r"brick( \(1\))?\.off"))


def test_dropped_file_results_show_current_labels(page, api_client, served_directories):
    page.goto("/search")
    expect(page.get_by_text("Find a shape")).to_be_visible()
    mesh_bytes = (served_directories.library / "chair/2.off").read_bytes()
    dispatch_file_event(page, "drop", {"query.off": mesh_bytes})
    first_card = page.locator(".card").first
    expect(first_card.locator(".name")).to_have_text("2.off")
    api_client.set_label("seat", "chair/2.off")
    poll_status(page)
    expect(first_card.locator(".tag")).to_have_text("seat")
    api_client.set_label("stool", "chair/2.off")
    page.reload()
    expect(first_card.locator(".tag")).to_have_text("stool")

    image_bytes = api_client.get(f"/shapes/{api_client.get_key('lamp/0.off')}/thumbnail").content
    dispatch_file_event(page, "paste", {"image.png": image_bytes})
    expect(page.locator(".title:has(img) h1")).to_have_text("Like image.png")
    dispatch_file_event(page, "drop", {"bad.off": b"OFF\n1"})
    expect(page.locator(".state-view[role=alert]")).to_contain_text("bad.off: ")
    for name in ("image.png", "query.off"):
        page.go_back()
        expect(page.locator(".title:has(img) h1")).to_have_text(f"Like {name}")


def test_dropped_gltf_requires_its_external_buffer(page):
    files = trimesh.creation.box([4, 2, 1]).scene().export(file_type="gltf", merge_buffers=True)
    buffer_name = next(name for name in files if name.endswith(".bin"))
    gltf = files["model.gltf"].replace(buffer_name.encode(), b"data/a%20b+c.bin")
    page.goto("/search")
    expect(page.get_by_text("Find a shape")).to_be_visible()
    dispatch_file_event(page, "drop", {"box.gltf": gltf})
    expect(page.get_by_text("box.gltf needs a b+c.bin")).to_be_visible()
    dispatch_file_event(
        page, "drop", {"a b+c.bin": files[buffer_name], "box.gltf": gltf, "texture.png": b""}
    )
    expect(page.locator("h1")).to_have_text("Like box.gltf")
    expect(page.locator(".card .name").first).to_contain_text("brick")
