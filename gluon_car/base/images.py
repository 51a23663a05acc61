"""Image decoding with size limits. Pillow is used because OpenCV accepts a truncated JPEG."""

from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from PIL import Image, ImageOps

from gluon_car.base.errors import FormatError
from gluon_car.base.limits import MAX_IMAGE_SIDE


def decode_image(
    source: Path | BinaryIO,
    *,
    formats: Sequence[str] | None = None,
    draft_side: int | None = None,
    max_side: int | None = None,
) -> Image.Image:
    """Return the image in `source`, in its stored pixel mode, with its EXIF orientation applied.

    `formats` restricts Pillow's decoders. With `draft_side`, a large JPEG is decoded at a reduced
    scale of at least that many pixels per side. Raises FormatError if the data is invalid, a side
    exceeds `max_side`, or the pixel count exceeds `MAX_IMAGE_SIDE` squared.
    """
    area_limit = f"exceeds the limit of {MAX_IMAGE_SIDE} x {MAX_IMAGE_SIDE} px"
    try:
        with Image.open(source, formats=None if formats is None else tuple(formats)) as image:
            if draft_side:
                image.draft("RGB", (draft_side, draft_side))
            size = f"image size {image.width} x {image.height} px"
            if max_side and max(image.size) > max_side:
                raise FormatError(f"{size} exceeds the limit of {max_side} px per side")
            if image.width * image.height > MAX_IMAGE_SIDE**2:
                raise FormatError(f"{size} {area_limit}")
            return ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        raise FormatError(f"image size {area_limit}") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        # Pillow's text for an unidentified file is only the representation of `source`.
        detail = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise FormatError(f"corrupt, truncated or unsupported image ({detail})") from error
