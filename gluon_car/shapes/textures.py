"""Lookup and decoding of a shape's textures, confined to a library and limited in size."""

import io
import os
import threading
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path, PureWindowsPath

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.base.limits import MAX_IMAGE_SIDE
from gluon_car.shapes import file_access

type TextureSource = str | bytes  # a file name as the shape's file states it, or an encoded image

MAX_TEXTURE_SIDE = 1024  # a larger texture is downscaled
# Limits for one shape. A texture past a limit is treated as missing.
MAX_TEXTURE_COUNT = 256
MAX_DECODED_PIXELS = 4 * MAX_IMAGE_SIDE**2
MAX_STORED_PIXELS = 32 * MAX_TEXTURE_SIDE**2
_MAX_CONCURRENT_PIXELS = 2048**2  # larger images are decoded one at a time, to bound memory
_large_image_lock = threading.Lock()
_MAX_FILE_BYTES = 1 << 28
_SEARCH_DIRECTORIES = ("", "textures/", "Textures/", "../textures/", "../Textures/", "../texture/")
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "DDS", "TGA")


class TextureLoader:
    """Loads the textures and material files of the shape at `shape_path`, under `library_root`.

    No method raises an error for a missing, corrupt or oversized file; it returns None.
    `accessed_paths` lists each path that was tried, whether or not it exists.
    """

    def __init__(self, shape_path: Path, library_root: Path) -> None:
        self.accessed_paths: dict[Path, None] = {}
        self.directory = Path(os.path.abspath(shape_path)).parent  # noqa: PTH100 (keeps symlinks)
        root = Path(os.path.abspath(library_root))  # noqa: PTH100
        # A library includes the targets of its directory links, if they lead to this shape.
        ancestors = [self.directory, *self.directory.parents]
        self._root = root
        self._real_roots = {path.resolve() for path in ancestors if path.is_relative_to(root)}
        self._textures: dict[tuple[TextureSource, Path | None], np.ndarray | None] = {}
        self._decoded_pixel_count = self._stored_pixel_count = 0

    def load_texture(
        self, source: TextureSource, directory: Path | None = None
    ) -> np.ndarray | None:
        """Return the texture `source` as uint8 sRGB (height, width, 3), or None.

        A file name is relative to `directory`, by default that of the shape.
        """
        key = source, directory
        if key not in self._textures and len(self._textures) < MAX_TEXTURE_COUNT:
            if isinstance(source, str):
                source = (self.read_file(source, directory) or (None, b""))[1]
            self._textures[key] = self._decode_texture(source) if source else None
        return self._textures.get(key)

    def read_file(self, name: str, directory: Path | None = None) -> tuple[Path, bytes] | None:
        """Return the path and content of the file `name`, or None.

        `name` is relative to `directory`, by default the shape's.
        """
        with suppress(OSError, FormatError, ValueError):  # ValueError: a name with a NUL
            for path in list_candidate_paths(directory or self.directory, name):
                if self._is_in_library(path):
                    self.accessed_paths[path] = None
                    if file_access.exists(path):
                        if file_access.get_file_size(path) > _MAX_FILE_BYTES:
                            return None
                        return path, bytes(file_access.read_bytes(path))
        return None

    def _is_in_library(self, path: Path) -> bool:
        # The lexical test comes first: resolving a UNC path would contact its host.
        return path.is_relative_to(self._root) and any(
            map(path.resolve().is_relative_to, self._real_roots)
        )

    def _decode_texture(self, data: bytes) -> np.ndarray | None:
        from PIL import Image

        # Pillow's decoders raise many exception types for corrupt data.
        with suppress(Exception), Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS) as image:
            image.draft("RGB", (MAX_TEXTURE_SIDE, MAX_TEXTURE_SIDE))
            pixel_count = image.width * image.height
            width, height = (min(side, MAX_TEXTURE_SIDE) for side in image.size)
            if (
                pixel_count > min(MAX_IMAGE_SIDE**2, MAX_DECODED_PIXELS - self._decoded_pixel_count)
                or self._stored_pixel_count + width * height > MAX_STORED_PIXELS
            ):
                return None
            self._decoded_pixel_count += pixel_count
            self._stored_pixel_count += width * height
            with _large_image_lock if pixel_count > _MAX_CONCURRENT_PIXELS else nullcontext():
                is_16_bit = image.mode.startswith("I;16")  # `convert` would clip it
                source = Image.fromarray(np.uint8(np.asarray(image) >> 8)) if is_16_bit else image
                texture = source.convert("RGB").resize((width, height), Image.Resampling.BOX)
                return np.asarray(texture)
        return None


def list_candidate_paths(directory: Path, name: str) -> list[Path]:
    """Return the normalized paths to search for the texture `name`, relative to `directory`.

    Exporters often write an absolute path on the author's machine, so `name` is followed by its
    base name in common texture directories. Network paths are never returned.
    """
    name = name.strip().removeprefix("file://").replace("\\", "/")
    base_name = PureWindowsPath(name).name
    if not base_name or "\0" in name:
        return []
    names = [] if "//" in name[:2] or "://" in name else [name]
    names += [f"{prefix}{base_name}" for prefix in _SEARCH_DIRECTORIES]
    # A name from Windows may differ from the file's in letter case.
    stem, dot, suffix = base_name.rpartition(".")
    names += [base_name.lower(), stem + dot + suffix.lower()]
    return list(dict.fromkeys(Path(os.path.normpath(directory / name)) for name in names))


def find_texture_file(directory: Path, name: str) -> Path | None:
    """Return the first existing path of `list_candidate_paths(directory, name)`, or None."""
    return next(filter(file_access.exists, list_candidate_paths(directory, name)), None)


def find_texture_files(directory: Path, names: Iterable[str]) -> list[Path]:
    """Return the existing texture files that the distinct `names` resolve to in `directory`."""
    return [path for name in dict.fromkeys(names) if (path := find_texture_file(directory, name))]
