"""Reading and writing a shape's views as numbered image files."""

import itertools
import zlib
from pathlib import Path

import numpy as np

from gluon_car.base.atomic_write import write_bytes
from gluon_car.base.errors import FormatError
from gluon_car.base.limits import MAX_IMAGE_SIDE
from gluon_car.base.subprocess_pool import run_in_subprocess
from gluon_car.base.system import import_native
from gluon_car.data.samples import Sample

ROLLED_VIEW_COUNT = 80  # one public dataset has four in-plane rotations of each of 20 cameras
GENERATOR_SIGNATURE = "gluon-car render"
_PNG_HEADER_BYTES = 33  # the PNG signature and the IHDR chunk


def read_views(sample: Sample, view_count: int, side: int) -> np.ndarray:
    """Decode `sample.images` to uint8 (view_count, C, side, side). C is 1 if all are gray, else 3.

    Raises FormatError if an image is invalid, or the set has missing or extra views.
    """
    import_native("cv2")
    paths = [path.absolute() for path in _select_view_paths(sample, view_count)]
    return run_in_subprocess(_decode_views, paths, side)


def get_view_path(stem: Path, view_number: int) -> Path:
    return stem.with_name(f"{stem.name}_{view_number:03}.png")


def write_views(views: np.ndarray, stem: Path) -> None:
    """Write uint8 `views` (view, channel, height, width) to `<stem>_001.png` and so on.

    Each file's metadata contains GENERATOR_SIGNATURE.
    """
    # OpenCV encodes faster than Pillow but cannot write text, so the tEXt chunk is inserted here.
    cv2 = import_native("cv2")
    payload = b"tEXtSoftware\0" + GENERATOR_SIGNATURE.encode()
    text_chunk = (len(payload) - 4).to_bytes(4) + payload + zlib.crc32(payload).to_bytes(4)
    options = [cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE]  # fastest for flat shading
    for view_number, view in enumerate(views, 1):
        png = cv2.imencode(".png", view[::-1].transpose(1, 2, 0), options)[1].tobytes()
        png = png[:_PNG_HEADER_BYTES] + text_chunk + png[_PNG_HEADER_BYTES:]
        write_bytes(get_view_path(stem, view_number), png, durable=False)


def _select_view_paths(sample: Sample, view_count: int) -> list[Path]:
    numbers = [number for number, _ in sample.images]
    if len(set(numbers)) < len(numbers):
        duplicate = next(number for number in numbers if numbers.count(number) > 1)
        count = numbers.count(duplicate)
        raise FormatError(f"view number {duplicate} has {count} images, expected 1")
    start = min(numbers[0], 1)
    has_rolls = view_count == 20 and numbers[-1] - start >= ROLLED_VIEW_COUNT - 4
    expected_count = ROLLED_VIEW_COUNT if has_rolls else view_count
    expected_numbers = range(start, start + expected_count, 4 if has_rolls else 1)
    paths_by_number = dict(zip(numbers, sample.list_files(), strict=True))
    steps = {second - first for first, second in itertools.pairwise(numbers)}
    if len(numbers) == view_count and len(steps) == 1:
        return list(paths_by_number.values())  # any constant step is accepted, such as degrees
    count_mismatch = f"expected {view_count} views, got {len(numbers)}"
    if missing := [str(number) for number in expected_numbers if number not in paths_by_number]:
        raise FormatError(f"{count_mismatch}; missing: {', '.join(missing)}")
    if len(numbers) > expected_count:
        raise FormatError(count_mismatch)
    return [paths_by_number[number] for number in expected_numbers]


def _decode_views(paths: list[Path], side: int) -> np.ndarray:
    views = np.stack([_decode_view(path, side) for path in paths]).transpose(0, 3, 1, 2)
    return np.ascontiguousarray(views[:, :1] if (views == views[:, :1]).all() else views)


def _decode_view(path: Path, side: int) -> np.ndarray:
    """Return RGB pixels (side, side, 3), composited on white and padded to a square."""
    import cv2
    from PIL import Image

    from gluon_car.base.images import decode_image

    Image.MAX_IMAGE_PIXELS = None  # MAX_IMAGE_SIDE is the stricter limit
    try:
        image = decode_image(path, max_side=MAX_IMAGE_SIDE)
        if image.mode == "F":
            raise FormatError("expected 8-bit or 16-bit integer pixels, got floating-point pixels")
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
        image = image.convert("RGBA")
    except (FormatError, ValueError) as error:  # ValueError: Pillow cannot convert the pixel mode
        raise FormatError(f"{path.name}: {error}") from error
    padded_side = max(image.size)
    square = Image.new("RGB", (padded_side, padded_side), "white")
    offset = (padded_side - image.width) // 2, (padded_side - image.height) // 2
    square.paste(image, offset, image)
    interpolation = cv2.INTER_AREA if padded_side > side else cv2.INTER_LINEAR
    return cv2.resize(np.asarray(square), (side, side), interpolation=interpolation)
