"""Loading pre-rendered views from numbered image files."""

import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from gluon_car import UserError, ViewSettings
from gluon_car.data.samples import collect_samples
from gluon_car.data.validation import find_most_common_view_count
from gluon_car.data.view_cache import create_views
from tests.support.datasets import load_split_dataset, write_view_images


@pytest.mark.parametrize(
    ("pattern", "view_numbers"),
    [
        ("bed_0516_{:03}.png", range(1, 13)),
        ("bed_0516_{:04}.JPG", range(1, 13)),
        ("bed_0516.obj.shaded_v{:03}.png", range(1, 13)),
        ("bed_0516.obj_whiteshaded_v{}.png", range(12)),
        ("床 étage {}.png", range(1, 21)),
        ("{}.png", range(0, 360, 30)),
    ],
)
def test_views_load_in_numeric_order(tmp_path, pattern, view_numbers):
    write_view_images(tmp_path / "bed" / "train", pattern, view_numbers, (40, 40))
    (sample,) = collect_samples([tmp_path])
    views = create_views(sample, ViewSettings(len(view_numbers), 16))
    assert views.shape == (len(view_numbers), 1, 16, 16)
    assert views[:, 0, 8, 8].tolist() == list(range(0, 3 * len(view_numbers), 3))


def test_every_fourth_of_eighty_views_is_used(tmp_path):
    write_view_images(tmp_path / "bed" / "train", "bed_1_{:03}.png", range(1, 81))
    dataset = load_split_dataset(tmp_path)
    assert find_most_common_view_count(dataset) == 20
    assert create_views(dataset.samples[0], ViewSettings(20, 16))[:, 0, 0, 0].tolist() == list(
        range(0, 240, 12)
    )


@pytest.mark.parametrize("missing_number", [1, 5, 12])
def test_missing_view_is_reported_and_affects_no_other_sample(tmp_path, missing_number):
    for name in ("a", "b"):
        write_view_images(tmp_path, f"{name}_{{}}.png", range(1, 13))
    (tmp_path / f"a_{missing_number}.png").unlink()
    incomplete, complete = collect_samples([tmp_path])
    assert create_views(complete, ViewSettings(12, 16))[0, 0, 0, 0] == 0
    with pytest.raises(UserError, match=f"/a: .*missing: {missing_number}$"):
        create_views(incomplete, ViewSettings(12, 16))
    with pytest.raises(UserError, match="expected 6 views, got 12"):
        create_views(complete, ViewSettings(6, 16))


def test_pixel_formats_and_sizes_decode_to_same_view(tmp_path):
    gray = np.full((16, 16), 255, np.uint8)
    gray[4:12, 6:10] = 100
    transparent = np.dstack([*[gray * (gray < 255)] * 3, 255 * (gray < 255)]).astype(np.uint8)
    images = [
        gray,
        np.dstack([gray] * 3),
        gray.astype(np.uint16) * 257,
        transparent,
        transparent[..., 2:],
    ]
    images += [gray.repeat(3, 0).repeat(3, 1), gray[:, 2:14]]
    for view_number, image in enumerate(images, 1):
        Image.fromarray(image).save(tmp_path / f"a_{view_number}.png")
    views = create_views(collect_samples([tmp_path])[0], ViewSettings(len(images), 16))
    assert (views == gray).all()


def test_model_trained_on_renders_rejects_other_image_styles(tmp_path):
    write_view_images(tmp_path, "on_black_{}.png", range(3))
    with pytest.raises(UserError, match="grey views on white"):
        create_views(collect_samples([tmp_path])[0], ViewSettings(3, 16, source="meshes"))


def test_truncated_and_oversized_images_raise_user_error(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "cropped_1.jpg")
    os.truncate(tmp_path / "cropped_1.jpg", 900)
    Image.new("L", (1, 1)).save(tmp_path / "huge_1.png")
    png = bytearray((tmp_path / "huge_1.png").read_bytes())
    png[16:24] = struct.pack(">II", 60000, 60000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "huge_1.png").write_bytes(png)
    for sample, cause in zip(
        collect_samples([tmp_path]), ("corrupt, truncated", "exceeds the limit"), strict=True
    ):
        with pytest.raises(UserError, match=cause):
            create_views(sample, ViewSettings(1, 16))
