"""Routes for the library's status, its shapes and their files."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Body, Depends, HTTPException, Query, Request
from fastapi.responses import Response, StreamingResponse

from gluon_car.base.errors import require
from gluon_car.base.progress import Stage
from gluon_car.server.dependencies import (
    BINARY_MEDIA_TYPE,
    WorkspaceDependency,
    create_attachment_headers,
    create_file_route_options,
    run_with_concurrency_limit,
)
from gluon_car.server.services import downloads, library_status
from gluon_car.server.services.browsing import Facets, ShapeFilters, ShapePage
from gluon_car.server.services.downloads import FileDownload, ShapeDependencies
from gluon_car.server.services.library_status import (
    LibraryStatus,
    SkippedFiles,
    UnsupportedFilePage,
)
from gluon_car.server.services.shape_files import ShapeDetails
from gluon_car.server.services.workspace import Workspace

_MAX_KEY_COUNT = 100_000
# Request bodies are read into memory. 8 MiB is enough for _MAX_KEY_COUNT keys.
router = APIRouter(tags=["Library"], max_body_size=8 << 20)
# A thumbnail is cached only while the user scrolls: a changed texture does not change its URL.
_THUMBNAIL_HEADERS = {"Cache-Control": "private, max-age=10"}

type FiltersDependency = Annotated[ShapeFilters, Depends(ShapeFilters)]
type Offset = Annotated[int, Query(ge=0)]
type Stacked = Annotated[bool, Query(description="List one shape for all the files of an asset.")]


@router.get("/status")
def get_status(workspace: WorkspaceDependency) -> LibraryStatus:
    """Return the shape counts of the index and the progress of its update."""
    return library_status.get_library_status(workspace)


@router.post("/update", status_code=204)
def restart_index_update(
    workspace: WorkspaceDependency, prune: Annotated[bool, Body(embed=True)] = False
) -> None:
    """Restart the index update. With `prune`, it removes any number of missing files."""
    if workspace.watcher.status.stage is Stage.OFF:
        raise HTTPException(409, "cannot update the index: the server runs with watching disabled")
    workspace.watcher.start(prune)


@router.get("/skipped")
def list_skipped_files(workspace: WorkspaceDependency) -> SkippedFiles:
    """List the files that are not indexed, with the reasons."""
    return library_status.list_skipped_files(workspace)


@router.get("/unsupported")
def list_unsupported_files(
    workspace: WorkspaceDependency,
    extension: Annotated[
        str | None, Query(description='Such as ".sldprt", or "" for none.')
    ] = None,
    offset: Offset = 0,
    limit: Annotated[int, Query(ge=1)] = 1000,
) -> UnsupportedFilePage:
    """List one page of the paths of files in unsupported formats, filtered by `extension`."""
    return library_status.list_unsupported_files(workspace, extension, offset, limit)


@router.get("/shapes")
def list_shapes(
    workspace: WorkspaceDependency,
    filters: FiltersDependency,
    stacked: Stacked = False,
    offset: Offset = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> ShapePage:
    """List up to `limit` of the shapes that match all filters, starting at `offset`."""
    return workspace.browsing.get_page(filters, stacked, offset, limit)


@router.get("/keys")
def list_keys(
    workspace: WorkspaceDependency,
    filters: FiltersDependency,
    stacked: Stacked = False,
    offset: Offset = 0,
    limit: Annotated[int | None, Query(ge=1)] = None,
) -> list[str]:
    """List the keys of the `/shapes` page at `offset` and `limit`, with stacks expanded."""
    keys = workspace.browsing.list_keys(filters, stacked, offset, limit or _MAX_KEY_COUNT + 1)
    require(
        len(keys) <= _MAX_KEY_COUNT,
        f"at most {_MAX_KEY_COUNT:,} shapes can be selected, got at least {len(keys):,}",
        "narrow the filters",
    )
    return keys


@router.post("/keys/resolve")
def resolve_keys(
    workspace: WorkspaceDependency,
    keys: Annotated[list[str], Body(embed=True, max_length=_MAX_KEY_COUNT)],
) -> dict[str, str | None]:
    """Map each of `keys` that is outdated to its file's new key, or to null if it is deleted."""
    return workspace.browsing.resolve_keys(keys)


@router.get("/facets")
def count_facets(workspace: WorkspaceDependency, filters: FiltersDependency) -> Facets:
    """Count the matching shapes by directory, format and label."""
    return workspace.browsing.count_facets(filters)


@router.get("/shapes/{key}")
def get_shape_details(workspace: WorkspaceDependency, key: str) -> ShapeDetails:
    """Return the summary, absolute path, file size and searchability of the shape `key`."""
    return workspace.shape_files.get_details(key)


@router.get("/shapes/{key}/thumbnail", **create_file_route_options("image/png"))
def get_thumbnail(workspace: WorkspaceDependency, key: str) -> Response:
    """Return the PNG thumbnail of the shape `key`, with a transparent background."""
    png = workspace.shape_files.get_thumbnail(key)
    return Response(png, media_type="image/png", headers=_THUMBNAIL_HEADERS)


@router.get("/shapes/{key}/geometry", **create_file_route_options(BINARY_MEDIA_TYPE))
async def get_geometry(
    request: Request, workspace: WorkspaceDependency, key: str, color: bool = False
) -> Response:
    """Return the shape `key`, upright and scaled to the unit sphere, as little-endian arrays.

    The layout is uint32 counts V and F, float32 vertices (V, 3), then uint32 faces (F, 3). With
    `color`, any vertex colors and textures are appended.
    """
    content = await run_with_concurrency_limit(
        request, workspace.shape_files.read_geometry, key, color
    )
    return Response(content, media_type=BINARY_MEDIA_TYPE)


@router.get("/shapes/{key}/file", **create_file_route_options(BINARY_MEDIA_TYPE))
def download_file(workspace: WorkspaceDependency, key: str) -> Response:
    """Return the original file of the shape `key`, unmodified."""
    path = workspace.shape_files.get_verified_path(key)
    return _create_download_response(downloads.prepare_file_download(path))


@router.get("/shapes/{key}/download", **create_file_route_options(BINARY_MEDIA_TYPE))
async def download_asset(request: Request, workspace: WorkspaceDependency, key: str) -> Response:
    """Return a zip archive of the shape `key` and its dependencies, or its file if it has none."""
    download = await _call_with_shape_path(
        request, workspace, key, downloads.prepare_asset_download
    )
    return _create_download_response(download)


@router.get("/shapes/{key}/dependencies")
async def list_dependencies(
    request: Request, workspace: WorkspaceDependency, key: str
) -> ShapeDependencies:
    """List the buffers, layers, materials and textures in the download of the shape `key`."""
    return await _call_with_shape_path(request, workspace, key, downloads.describe_dependencies)


async def _call_with_shape_path[R](
    request: Request, workspace: Workspace, key: str, function: Callable[[Path, Path], R]
) -> R:
    """Return `function(path, library_directory)` for the shape `key`, under the read limit."""
    return await run_with_concurrency_limit(
        request,
        lambda: function(workspace.shape_files.get_verified_path(key), workspace.index.library),
    )


def _create_download_response(download: FileDownload) -> Response:
    headers = create_attachment_headers(download.file_name)
    if download.byte_count is not None:
        headers["Content-Length"] = str(download.byte_count)
    return StreamingResponse(download.chunks, media_type=BINARY_MEDIA_TYPE, headers=headers)
