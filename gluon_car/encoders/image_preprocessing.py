"""Reading a query image, and cropping it to resemble a shape's canonical view."""

from pathlib import Path

import numpy as np
from PIL import Image

from gluon_car.base.errors import FormatError
from gluon_car.base.images import decode_image
from gluon_car.data.samples import IMAGE_SUFFIXES

_HEIF_SUFFIXES = (".heic", ".heif")
QUERY_IMAGE_SUFFIXES = (*IMAGE_SUFFIXES, *_HEIF_SUFFIXES, ".avif", ".gif", ".jfif")
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
_MAX_SIDE = 1024  # in pixels; leaves enough resolution to crop a small object
_COLOR_TOLERANCE = 16  # in levels of 255
_OBJECT_FILL_FRACTION = 0.9  # of the side of a cropped image
_MAX_BORDER_FOREGROUND_FRACTION = 0.05  # above this, the background is not uniform


def is_image_file(path: Path) -> bool:
    """Return whether `path` has the suffix of a supported image format."""
    return path.suffix.lower() in QUERY_IMAGE_SUFFIXES


def read_query_image(path: Path) -> Image.Image:
    """Return the image at `path` as RGB, downscaled and with its EXIF orientation applied.

    Transparent pixels become white, or black if the opaque ones are white. Raises FormatError if
    the file is invalid or too large.
    """
    with path.open("rb") as file:
        formats: tuple[str, ...] = _PILLOW_FORMATS
        if path.suffix.lower() in _HEIF_SUFFIXES:
            _register_heif_decoder()
            formats += ("HEIF",)
        image = decode_image(file, formats=formats, draft_side=_MAX_SIDE)
    if image.mode.startswith(("I", "F")):  # `convert` would clip 16-bit and float pixels
        values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
        values -= values.min(initial=0)
        image = Image.fromarray((values * (255 / (values.max() or 1))).astype(np.uint8))
    rgba = image.convert("RGBA")
    rgba.thumbnail((_MAX_SIDE, _MAX_SIDE))
    pixels = np.asarray(rgba)
    opaque_pixels = pixels[pixels[..., 3] > 127, :3]
    is_white = opaque_pixels.size and opaque_pixels.min(axis=1).mean() > 255 - _COLOR_TOLERANCE
    background = Image.new("RGBA", rgba.size, "black" if is_white else "white")
    return Image.alpha_composite(background, rgba).convert("RGB")


def crop_to_object(image: Image.Image) -> Image.Image:
    """Return a square crop around the object, if the RGB `image` has a flat or gradient background.

    Any other image, such as a photograph, is only padded to an aspect ratio of at most 2. Raises
    FormatError if the image is blank.
    """
    pixels = np.asarray(image, np.float32)
    background = _estimate_background(pixels)
    mask = np.abs(pixels - background).max(axis=2) > _COLOR_TOLERANCE  # True for the foreground
    border_mask = np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])
    fill_color = np.median(background[::3, ::3], axis=(0, 1)).round()
    if border_mask.mean() > _MAX_BORDER_FOREGROUND_FRACTION:
        # SigLIP was trained on images resized to a square, but on few extreme aspect ratios.
        size = np.maximum(image.size, max(image.size) // 2).tolist()
    else:
        if not mask.any():
            raise FormatError(
                "image is blank: expected a pixel that differs from the background by more than "
                f"{_COLOR_TOLERANCE} of 255 levels, got none"
            )
        flattened = np.where(mask[..., None], pixels, pixels - background + fill_color).clip(0, 255)
        image = Image.fromarray(flattened.astype(np.uint8)).crop(Image.fromarray(mask).getbbox())
        size = [round(max(image.size) / _OBJECT_FILL_FRACTION)] * 2
    canvas = Image.new("RGB", size, tuple(fill_color.astype(int).tolist()))
    canvas.paste(image, ((canvas.width - image.width) // 2, (canvas.height - image.height) // 2))
    return canvas


def _estimate_background(pixels: np.ndarray) -> np.ndarray:
    """Return the background (H, W, 3) of `pixels`, interpolated bilinearly from the four corners.

    This models the gradient of a CAD viewport.
    """
    patch_size = max(min(pixels.shape[:2]) // 50, 1)
    ends = slice(patch_size), slice(-patch_size, None)
    corner_colors = np.array(
        [[np.median(pixels[rows, columns], axis=(0, 1)) for columns in ends] for rows in ends]
    )
    row_weights, column_weights = (
        np.linspace([1, 0], [0, 1], length, dtype=np.float32) for length in pixels.shape[:2]
    )
    return np.einsum("yi,xj,ijc->yxc", row_weights, column_weights, corner_colors, optimize=True)


def _register_heif_decoder() -> None:
    try:
        import pillow_heif
    except ImportError:  # it is optional because its wheels contain GPL code
        raise FormatError(
            "HEIC decoding requires the package pillow-heif, which is not installed; "
            "run `pip install pillow-heif`, or convert the image to JPEG"
        ) from None
    pillow_heif.register_heif_opener()
