"""The details, thumbnail, geometry and path of a shape. Only indexed files are opened."""

from dataclasses import dataclass
from pathlib import Path

from gluon_car.server.services.previews import load_viewer_geometry, remove_png_background
from gluon_car.server.services.shapes import (
    NotFoundError,
    ShapeRepository,
    ShapeSummary,
    to_display_name,
)
from gluon_car.shapes.file_access import get_file_size
from gluon_car.shapes.loader import wrap_file_errors


@dataclass(frozen=True)
class ShapeDetails:
    shape: ShapeSummary
    path: str
    bytes: int | None  # None if the file was deleted or modified after indexing
    searchable: bool  # False until its embeddings are computed


class ShapeFileService:
    """Reads indexed shapes by key. Each method raises NotFoundError for an unknown key."""

    def __init__(self, repository: ShapeRepository) -> None:
        self._repository, self._index = repository, repository.index

    def get_details(self, key: str) -> ShapeDetails:
        entry = self._repository.get_entry(key)
        path = self._index.get_path(entry)
        with wrap_file_errors(path):
            byte_count = get_file_size(path) if self._index.is_current(entry) else None
        (summary,) = self._repository.summarize_entries([entry])
        is_encoded = self._index.is_encoded(entry.id)
        return ShapeDetails(summary, to_display_name(path), byte_count, is_encoded)

    def get_thumbnail(self, key: str) -> bytes:
        """Return the thumbnail of the shape `key` as a PNG with a transparent background."""
        return remove_png_background(self._index.get_thumbnail(self._repository.get_entry(key).id))

    def read_geometry(self, key: str, with_color: bool = False) -> bytes:
        """Return `encode_viewer_geometry` of the shape `key`, with its colors if `with_color`."""
        path = self.get_verified_path(key)
        rotation = self._index.get_upright_rotation(self._repository.get_entry(key).id)
        with wrap_file_errors(path):
            return load_viewer_geometry(path, rotation, self._index.library if with_color else None)

    def get_verified_path(self, key: str) -> Path:
        """Return the path of the shape `key`, or raise NotFoundError if it changed after indexing.

        This prevents serving a replacement with the same name, such as a link to a private file.
        """
        entry = self._repository.get_entry(key)
        if not self._index.is_current(entry):
            raise NotFoundError(
                f"{to_display_name(entry.name)} was deleted or modified after it was indexed",
                "retry when the index is up to date",
            )
        return self._index.get_path(entry)
