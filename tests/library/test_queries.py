"""Scan and image queries, and label prediction. Only the last test uses pretrained SigLIP."""

import shutil
import sys

import numpy as np
import pytest
import trimesh
from PIL import Image, ImageDraw

from gluon_car import (
    Category,
    Index,
    UserError,
    ViewSettings,
    Words,
    build_index,
    read_shape,
    render,
)
from gluon_car.base.distances import l2_normalize
from gluon_car.base.messages import Interface
from gluon_car.data.loader import load_dataset
from gluon_car.data.selection import DatasetSource, Selection
from gluon_car.encoders.image_preprocessing import crop_to_object, read_query_image
from gluon_car.encoders.siglip import (
    encode_class_names,
    get_vocabulary_embeddings,
    load_siglip,
    read_vocabulary,
)
from gluon_car.library.label_prediction import (
    CategoryEmbeddings,
    SiglipFeatures,
    classify_embeddings,
)
from gluon_car.rendering.cameras import ROTATIONS_TO_Z_UP
from gluon_car.shapes import synthetic
from gluon_car.shapes.formats.off import write_off
from gluon_car.shapes.structures import replace_vertices
from tests.support.helpers import create_random_rotation, invoke_cli, write_shape

EXIF_ORIENTATION_TAG = 0x0112


def write_scan(path, shape, seed, point_count=4000):
    """Write a noisy, rotated, scaled and translated point sample of `shape`, and return `path`."""
    rng, mesh = np.random.default_rng(seed), trimesh.Trimesh(shape.vertices, shape.faces)
    points = trimesh.sample.sample_surface(mesh, point_count, seed=seed)[0]
    points += rng.normal(0, 0.002 * mesh.scale, points.shape)
    np.savetxt(path, points @ create_random_rotation(rng) * 30 + 1000)
    return path


def draw_letter(mode="RGB", foreground="black", background="white"):
    """Return a `mode` image of an asymmetric letter L, in `foreground` on `background`."""
    image = Image.new(mode, (120, 80), background)
    ImageDraw.Draw(image).line([(30, 10), (30, 60), (60, 60)], foreground, width=9)
    return image


def crop_to_gray_array(image):
    return np.asarray(crop_to_object(image).convert("L").resize((24, 24)), float)


def measure_letter_error(pixels):
    """Return the mean absolute difference between `pixels` and the cropped reference letter."""
    return np.abs(pixels - crop_to_gray_array(draw_letter())).mean()


def test_noisy_transformed_scan_ranks_its_source_mesh_first(indexed_library, tmp_path):
    index = Index(indexed_library / "index")
    for seed, path in enumerate(sorted((indexed_library / "library").glob("*/1.off"))):
        result = index.ask(write_scan(tmp_path / "scan.xyz", read_shape(path), seed), top=5)
        distances = [match.distance for match in result.matches]
        assert result.matches[0].path == path and result.close
        assert len(distances) == 5 and distances == sorted(distances)


def test_query_with_indexed_content_reuses_stored_features(indexed_library, tmp_path, monkeypatch):
    indexed_path, index = indexed_library / "library/chair/2.off", Index(indexed_library / "index")
    (tmp_path / "edited.off").write_bytes(indexed_path.read_bytes() + b"\n")
    expected = index.ask(tmp_path / "edited.off")
    monkeypatch.delattr("gluon_car.library.search.shape_query.extract_features")
    actual = index.ask(shutil.copy(indexed_path, tmp_path / "same.off"))
    assert actual.query == str(tmp_path / "same.off") and actual.size == expected.size
    assert [match.path for match in actual.matches] == [match.path for match in expected.matches]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "heic"])
def test_exif_orientation_is_applied(tmp_path, suffix):
    if suffix == "heic":
        import pillow_heif

        pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = 6  # a phone in portrait orientation
    path = tmp_path / f"photo.{suffix.upper()}"
    draw_letter().rotate(90, expand=True).save(path, exif=exif.tobytes(), quality=95)
    assert measure_letter_error(crop_to_gray_array(read_query_image(path))) < 6


@pytest.mark.parametrize(
    "image",
    [
        draw_letter("RGBA", "black", (0, 0, 0, 0)),
        draw_letter("LA", (0, 255), (0, 0)),
        draw_letter("RGBA", "black", (0, 0, 0, 0)).quantize(),
        draw_letter("1"),
        Image.fromarray(np.asarray(draw_letter("L"), np.uint16) * 200 + 300),
        draw_letter().resize((360, 240), Image.Resampling.NEAREST).crop((0, 0, 300, 240)),
    ],
)
def test_preprocessing_is_invariant_to_image_mode_and_size(tmp_path, image):
    image.save(tmp_path / "a.png")
    assert measure_letter_error(crop_to_gray_array(read_query_image(tmp_path / "a.png"))) < 3


def test_cropping_handles_transparent_gradient_and_cluttered_backgrounds(tmp_path):
    draw_letter("RGBA", "white", (255, 255, 255, 0)).save(tmp_path / "a.png")
    assert measure_letter_error(255 - crop_to_gray_array(read_query_image(tmp_path / "a.png"))) < 3
    gradient = np.asarray(draw_letter()) * np.linspace(0.4, 1, 80)[:, None, None]
    cropped = crop_to_gray_array(Image.fromarray(gradient.astype(np.uint8)))
    assert measure_letter_error(cropped / 0.7) < 6
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8))
    np.testing.assert_array_equal(crop_to_object(noise), noise)


def test_batch_reports_invalid_queries_and_runs_the_rest(indexed_library, tmp_path, monkeypatch):
    draw_letter().save(tmp_path / "valid.png")
    (tmp_path / "short.png").write_bytes((tmp_path / "valid.png").read_bytes()[:90])
    Image.new("RGB", (1, 1)).save(tmp_path / "blank.png")
    (tmp_path / "phone.heic").write_bytes(b"ftyp")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    expected_causes = {
        "short.png": "truncated",
        "blank.png": "is blank",
        "phone.heic": "pip install pillow-heif",
        "absent.jpg": "",
        "absent.off": "",
    }
    index = Index(indexed_library / "index")
    queries = [tmp_path / name for name in (*expected_causes, "valid.png")]
    *errors, result = index.search_batch(queries, top=3)
    for (name, cause), error in zip(expected_causes.items(), errors, strict=True):
        assert error.name == str(tmp_path / name) and cause in error.cause
    assert len(result.matches) == 3
    with pytest.raises(UserError, match="must contain a letter or a digit"):
        index.ask(Words(" ? "))


def test_cli_lists_file_results_before_text_results(indexed_library, tmp_path):
    draw_letter().save(tmp_path / "a.jpg")
    paths = [tmp_path / "a.jpg", indexed_library / "library/nut.off"]
    results = invoke_cli(
        "search", "--text", "nut", *paths, "--index", indexed_library / "index", "--json"
    )
    assert [result["query"] for result in results] == [*map(str, paths), "nut"]
    assert all(len(result["matches"]) == 10 for result in results)


def test_classification_combines_text_and_examples_and_rejects_outliers():
    embeddings = l2_normalize(
        np.array([[1, 0, 0], [9, 1, 0], [0, 1, 0], [1, 9, 0], [0, 0, 1], [9, 0, 1.0]])
    )
    siglip_features, no_rows = SiglipFeatures(embeddings, np.full(6, 0.14)), np.empty(0, int)
    example_category = CategoryEmbeddings(None, embeddings[:1], np.array([0]))
    text_category = CategoryEmbeddings(np.array([0, 0.14, 0]), embeddings[:0], no_rows)
    empty_category = CategoryEmbeddings(None, embeddings[:0], no_rows)
    categories = [example_category, text_category, empty_category]
    predictions = classify_embeddings([], embeddings, siglip_features, categories)
    assert predictions.is_accepted.tolist() == [True, True, True, True, False, True]
    assert predictions.category_indices[predictions.is_accepted, 0].tolist() == [0, 0, 1, 1, 0]
    np.testing.assert_allclose(predictions.probabilities.sum(axis=1), 1, 1e-5)

    categories = [example_category, text_category._replace(example_rows=np.array([5]))]
    corrected = classify_embeddings([], embeddings, siglip_features, categories)
    assert corrected.category_indices[5, 0] == 1  # an explicit example overrides the prediction


def test_single_class_library_is_accepted_by_image_similarity():
    pooled_embeddings = np.eye(5)  # centering leaves them mutually dissimilar
    siglip_features = SiglipFeatures(l2_normalize(np.eye(5) + 2), None)
    category = CategoryEmbeddings(None, pooled_embeddings[:1], np.array([0]))
    predictions = classify_embeddings([], pooled_embeddings, siglip_features, [category])
    assert predictions.is_accepted.sum() == 1
    category = category._replace(mean_image=siglip_features.embeddings[0])
    assert classify_embeddings([], pooled_embeddings, siglip_features, [category]).is_accepted.all()


def test_labels_from_examples_are_written_as_training_csv(indexed_library, tmp_path):
    library, index_directory = indexed_library / "library", indexed_library / "index"
    examples, csv_path = tmp_path / "examples", tmp_path / "labels.csv"
    write_shape(examples / "seat/new.off", seed=77)
    (examples / "light").mkdir()
    shutil.copy(library / "lamp/0.off", examples / "light")
    command = "label", "--index", index_directory, "--examples", examples, "--out", csv_path
    rows = invoke_cli(*command, "--json")
    assert list(rows[0]) == ["path", "label", "probability", "up", "candidates"]
    top_labels = {row["path"]: row["candidates"][0]["label"] for row in rows}
    for directory_name, label in {"chair": "seat", "lamp": "light"}.items():
        assert {top_labels[str(path)] for path in (library / directory_name).iterdir()} == {label}
    dataset = load_dataset(DatasetSource(library, csv_path), Selection())
    accepted_labels = {row["path"]: row["label"] for row in rows if row["label"]}
    assert {str(sample): sample.label for sample in dataset.samples} == accepted_labels

    invoke_cli(*command)
    csv_path.write_text(csv_path.read_text().replace("seat", "stool"))
    with pytest.raises(UserError) as raised:
        invoke_cli(*command)
    assert "--force" in raised.value.format(Interface.CLI)
    write_shape(examples / "loose.off")
    with pytest.raises(UserError, match=r"loose\.off has no class"):
        invoke_cli(*command, "--force")


@pytest.mark.parametrize("flags", [[], ["--classes", "a", "--examples", "."], ["--classes", "a,?"]])
def test_label_requires_either_valid_classes_or_examples(indexed_library, flags):
    with pytest.raises(UserError) as raised:
        invoke_cli("label", "--index", indexed_library / "index", *flags)
    assert "--classes" in raised.value.format(Interface.CLI)


@pytest.mark.slow
def test_queries_and_labels_with_pretrained_siglip(tmp_path, monkeypatch):
    monkeypatch.delenv("GLUON_CAR_SIGLIP")
    library, subcategories = tmp_path / "library", dict(synthetic.SUBCATEGORIES[::2])
    library.mkdir()
    for name in ("airplane", "bottle", "chair", "lamp", "table"):
        shape = synthetic.generate_shape(name, subcategories[name], 0)
        rotated_shape = replace_vertices(shape, shape.vertices @ ROTATIONS_TO_Z_UP["y"])
        (library / f"{name}.off").write_bytes(write_off(rotated_shape))
    build_index(library, tmp_path / "index")
    index = Index(tmp_path / "index")

    chair_result, horse_result = index.ask(Words("a chair")), index.ask(Words("horse"), top=3)
    assert chair_result.matches[0].path.stem == "chair" and chair_result.close
    assert not horse_result.close and len(horse_result.matches) == 3
    output = invoke_cli("search", "--text", "horse", "--index", index.folder)
    assert "Nothing in the library is close" in output
    labels = {row.path.stem: row.label for row in index.label(["Chair", "airplane", "horse"])}
    assert labels == dict.fromkeys(labels) | {"chair": "Chair", "airplane": "airplane"}
    examples = tmp_path / "examples"
    write_shape(examples / "seat/new.off", ("chair", subcategories["chair"]), 7)
    rows = invoke_cli("label", "--index", index.folder, "--examples", examples, "--json")
    rows.sort(key=lambda row: row["path"])
    # The table is excluded: with only one class, a similar class is often a false positive.
    assert [row["label"] for row in rows[:4]] == [None, None, "seat", None]
    assert index.predict_labels([Category("seat", "chair")]).is_accepted.sum() == 1

    noise = np.random.default_rng(0).integers(90, 220, (14, 14, 3), np.uint8)
    background = Image.fromarray(noise).resize((224, 224), Image.Resampling.NEAREST)
    for name in ("airplane", "chair"):
        shape = synthetic.generate_shape(name, subcategories[name], 5)
        view = render(shape, ViewSettings(crop=True))[2, 0]
        Image.fromarray(view == 255).save(tmp_path / "silhouette.png")
        photo = np.where(view[..., None] < 255, view[..., None] * [0.6, 0.2, 0.1], background)
        Image.fromarray(photo.astype(np.uint8)).save(tmp_path / "photo.jpg")
        for image_name in ("silhouette.png", "photo.jpg"):
            assert index.search(tmp_path / image_name)[0].path.stem == name

    # The bundled embeddings must match the current vocabulary and weights.
    monkeypatch.delattr("gluon_car.encoders.siglip.encode_class_names")
    vocabulary, bundled = read_vocabulary(), get_vocabulary_embeddings.__wrapped__(load_siglip())
    assert len(vocabulary) == len(bundled)
    recomputed = encode_class_names(load_siglip(), vocabulary[::200])
    assert np.vecdot(bundled[::200], recomputed).min() > 0.995
