"""FastAPI dependencies and response helpers that the routes share."""

import json
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import anyio
from fastapi import Depends, HTTPException, Query, Request
from fastapi.responses import JSONResponse, Response

from gluon_car.server.services import uploads
from gluon_car.server.services.workspace import Workspace

BINARY_MEDIA_TYPE = "application/octet-stream"


class AsciiJsonResponse(JSONResponse):
    """JSON with non-ASCII characters escaped, so that undecodable file names are serializable."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


def _create_binary_content_schema(media_type: str) -> dict[str, Any]:
    return {"content": {media_type: {"schema": {"type": "string", "format": "binary"}}}}


def create_file_route_options(media_type: str) -> dict[str, Any]:
    """Return the route options that declare, in OpenAPI, a file response of `media_type`."""
    return {
        "response_class": Response,
        "responses": {200: _create_binary_content_schema(media_type)},
    }


# The `openapi_extra` of a route whose request body is a file's bytes.
FILE_REQUEST_BODY = {
    "requestBody": {"required": True} | _create_binary_content_schema(BINARY_MEDIA_TYPE)
}


async def _get_workspace(request: Request) -> Workspace:
    return request.app.state.workspace


type WorkspaceDependency = Annotated[Workspace, Depends(_get_workspace)]
type UploadName = Annotated[
    str, Query(max_length=1000, description="The file name. Its extension selects the format.")
]


async def _receive_upload(
    request: Request, workspace: WorkspaceDependency, name: UploadName
) -> AsyncIterator[Path]:
    """Stream the body of `request` to a temporary file with `name`'s extension; yield its path."""
    max_bytes = uploads.MAX_UPLOAD_BYTES
    too_large_error = HTTPException(
        413,
        f"{name}: upload exceeds the limit of {max_bytes >> 20} MiB; use the command line instead",
    )
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large_error
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise HTTPException(415, "expected the file's raw bytes as the body, got a multipart form")
    with workspace.uploads.reserve_path(name) as path:
        async with await anyio.open_file(path, "wb") as file:
            received_bytes = 0
            async for chunk in request.stream():
                received_bytes += len(chunk)
                if received_bytes > max_bytes:
                    raise too_large_error
                await file.write(chunk)
        yield path


# With the function scope, the file is deleted before the response is sent.
type UploadedFile = Annotated[Path, Depends(_receive_upload, scope="function")]


async def run_with_concurrency_limit[R](
    request: Request, function: Callable[..., R], *arguments: Any
) -> R:
    """Run `function(*arguments)` in a thread, under the limit on concurrent shape reads."""
    limiter = request.app.state.shape_read_limiter
    return await anyio.to_thread.run_sync(function, *arguments, limiter=limiter)


def create_attachment_headers(file_name: str) -> dict[str, str]:
    return {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(file_name, safe='')}"}


def create_csv_response(file_name: str, content: bytes) -> Response:
    return Response(content, media_type="text/csv", headers=create_attachment_headers(file_name))


def set_undo_header(response: Response, step_id: int | None) -> None:
    """Set the `Undo-Id` header of `response` to `step_id`, for `/api/undo`, unless it is None."""
    if step_id:
        response.headers["Undo-Id"] = str(step_id)
