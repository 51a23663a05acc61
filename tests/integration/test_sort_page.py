"""The Sort page in a browser: categories, repeated and stale label requests, and CSV import."""

from playwright.sync_api import expect

from gluon_car.data.loader import load_dataset
from gluon_car.data.selection import DatasetSource, Selection
from tests.support.browser import click_button, download_link
from tests.support.serving import SHAPE_COUNT


def expect_labeled_count(page, count):
    expect(page.locator(".title .count")).to_have_text(f"{count} of {SHAPE_COUNT} shapes labelled")


def type_category_name(page, name, new_name):
    click_button(page, f"Edit {name}")
    page.get_by_label("Name", exact=True).fill(new_name)


def test_rename_offers_to_merge_and_changes_the_prompt(page, api_client):
    api_client.send_json("POST", "/categories", names=["car", "seat", "chair"])
    api_client.set_label("seat", "chair/0.off")
    page.goto("/sort")
    type_category_name(page, "seat", "Chair")
    click_button(page, "Merge into chair")
    expect(page.locator(".category .name")).to_have_text(["car", "chair", "None fits"])
    assert api_client.get_labels() == {"chair/0.off": "chair"}
    type_category_name(page, "car", "guitar")
    click_button(page, "Save")
    expect(page.locator(".category .name")).to_have_text(["guitar", "chair", "None fits"])
    assert api_client.get_json("/proposals")["categories"][0]["words"] == "guitar"
    api_client.send_json("PUT", "/categories", name="guitar", new_name="drum", words="guitar")
    assert api_client.get_json("/proposals")["categories"][0]["words"] == "drum"


def test_double_click_labels_one_shape_and_accept_all_excludes_skipped(page, api_client):
    for category in ("airplane", "chair"):
        api_client.set_label(category, f"{category}/0.off")
    page.goto("/sort")
    page.get_by_role("button", name="Accept Enter").hover()
    for click_count in (1, 2):  # the second click arrives when the next shape is shown
        page.mouse.down(click_count=click_count)
        page.mouse.up(click_count=click_count)
        expect_labeled_count(page, 3)
    page.keyboard.press("u")
    expect_labeled_count(page, 2)

    skipped, *others = api_client.get_json("/proposals", category="chair")["proposals"]
    page.goto("/sort?category=chair")
    click_button(page, "Skip")
    click_button(page, f"Accept all {len(others)}")
    expect_labeled_count(page, 2 + len(others))
    assert skipped["shape"]["name"] not in api_client.get_labels()


def test_undo_in_older_toast_reverts_only_that_change(page, api_client):
    page.goto(f"/shape/{api_client.get_key('lamp/0.off')}")
    page.clock.install()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)  # the toast must not expire
    page.locator("main input[list]").first.fill("lamp")
    page.keyboard.press("Enter")
    expect(page.locator(".toast")).to_contain_text("as lamp")
    api_client.set_label("chair", "chair/0.off")
    click_button(page, "Undo")
    expect(page.locator(".toast")).to_contain_text("Undid: label 0.off as lamp")
    assert api_client.get_labels() == {"chair/0.off": "chair"}


def test_labeling_in_stale_tab_does_not_recreate_renamed_category(page, api_client):
    api_client.send_json("POST", "/categories", names=["car"])
    page.goto("/sort")
    choice = page.locator(".choice", has_text="car")
    expect(choice).to_be_visible()
    page.route("**/api/status", lambda _: None)  # blocks polling, so the tab stays stale
    api_client.send_json("PUT", "/categories", name="car", new_name="guitar", words="")
    choice.click()
    expect_labeled_count(page, 1)
    assert api_client.get_json("/status")["categories"] == ["guitar"]
    assert set(api_client.get_labels().values()) == {"guitar"}


def test_category_name_round_trips_through_csv_or_is_rejected(
    page, api_client, served_directories, tmp_path
):
    api_client.set_label("chair", "chair/0.off")
    page.goto("/sort")
    for name, expected_error in (
        ("   ", "must not be empty"),
        ("None fits", "reserved"),
        ("-misc", ""),
    ):
        page.get_by_label("Another category").fill(name)
        page.keyboard.press("Enter")
        if expected_error:
            expect(page.locator(".toast.error")).to_contain_text(expected_error)
    expect(page.locator(".category .name")).to_have_text(["chair", "-misc", "None fits"])
    page.get_by_text("Export CSV").click()
    (tmp_path / "labels.csv").write_bytes(download_link(page, "Your labels"))
    source = DatasetSource(str(served_directories.library), tmp_path / "labels.csv")
    labels = {sample.name: sample.label for sample in load_dataset(source, Selection()).samples}
    assert labels == api_client.get_labels() and set(labels.values()) == {"chair", "-misc"}


def test_csv_with_former_library_paths_imports_as_one_undo_step(page, api_client, tmp_path):
    rows = ["D:\\old\\chair\\0.off,chair", "D:\\old\\lamp\\0.off,'-misc", "D:\\old\\gone.off,chair"]
    (tmp_path / "old.csv").write_text("\n".join(["path,label", *rows]))
    page.goto("/sort")
    with page.expect_file_chooser() as chooser:
        click_button(page, "Import CSV")
    chooser.value.set_files(tmp_path / "old.csv")
    expect(page.locator(".toast")).to_contain_text("2 shapes; 1 row matched no shape")
    assert api_client.get_labels() == {"chair/0.off": "chair", "lamp/0.off": "-misc"}
    assert api_client.post("/undo").json()["name"] == "import old.csv"
    assert not api_client.get_labels()
    response = api_client.upload_file("/labels.csv", "empty.csv", b"path,label\nchair/0.off,\n")
    assert response.json()["detail"].startswith("every label in empty.csv is empty")
