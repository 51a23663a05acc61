"""The ASGI application: API routes, the static page, error responses and security checks."""

import importlib
import mimetypes
import pkgutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from gluon_car.base.errors import UserError
from gluon_car.base.messages import Interface
from gluon_car.server import routes
from gluon_car.server.dependencies import AsciiJsonResponse
from gluon_car.server.security import AccessPolicy, SecurityMiddleware
from gluon_car.server.services.shapes import NotFoundError
from gluon_car.server.services.workspace import Workspace

_STATIC_DIRECTORY = Path(__file__).with_name("static")
# Paths that serve index.html. static/main.js selects the page by the first path segment.
_PAGE_PATHS = (
    "/",
    "/classify",
    "/cleanup",
    "/compare",
    "/duplicates",
    "/search",
    "/shape/{key}",
    "/skipped",
    "/sort",
)
_MAX_WORKER_THREADS = 12
_MAX_CONCURRENT_SHAPE_READS = 2


def create_app(workspace: Workspace, access_policy: AccessPolicy) -> ASGIApp:
    """Return the application that serves `workspace` to the requests `access_policy` allows."""
    app = FastAPI(
        title="gluon-car",
        summary="Browse, search and label a library of 3D shapes.",
        version="1",
        docs_url=None,  # Swagger UI and ReDoc load scripts from a third-party host
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        default_response_class=AsciiJsonResponse,
        lifespan=_configure_concurrency_limits,
        exception_handlers=dict.fromkeys(
            [UserError, RequestValidationError, ClientDisconnect, OSError, Exception], _handle_error
        ),
    )
    app.state.workspace = workspace
    app.add_exception_handler(404, _handle_unknown_path)
    for module_info in pkgutil.iter_modules(routes.__path__, f"{routes.__name__}."):
        router = importlib.import_module(module_info.name).router
        app.include_router(router, prefix="/api")
    for path in _PAGE_PATHS:
        app.add_route(path, _get_page, include_in_schema=False)
    mimetypes.add_type("text/javascript", ".js")  # the Windows registry may map it to text/plain
    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))
    return SecurityMiddleware(app, access_policy)


@asynccontextmanager
async def _configure_concurrency_limits(app: FastAPI) -> AsyncIterator[None]:
    anyio.to_thread.current_default_thread_limiter().total_tokens = _MAX_WORKER_THREADS
    app.state.shape_read_limiter = anyio.CapacityLimiter(_MAX_CONCURRENT_SHAPE_READS)
    yield


async def _get_page(_: Request) -> FileResponse:
    return FileResponse(_STATIC_DIRECTORY / "index.html")


async def _handle_unknown_path(request: Request, error: Exception) -> Response:
    """Return a 404 response: JSON under /api, otherwise index.html, which displays the error."""
    if request.scope["path"].startswith("/api/"):
        assert isinstance(error, HTTPException)
        return AsciiJsonResponse({"detail": error.detail}, 404)
    return FileResponse(_STATIC_DIRECTORY / "index.html", 404)


async def _handle_error(_: Request, error: Exception) -> AsciiJsonResponse:
    """Convert `error` to a response whose `detail` is a message for the page."""
    match error:
        case NotFoundError():
            status_code, detail = 404, error.format(Interface.PAGE)
        case UserError():
            status_code, detail = 400, error.format(Interface.PAGE)
        case RequestValidationError():
            messages = (f"{item['loc'][-1]}: {item['msg']}" for item in error.errors())
            status_code, detail = 422, "; ".join(messages)
        case ClientDisconnect():
            status_code, detail = 400, "the client disconnected before the upload was complete"
        case OSError():
            status_code, detail = 500, f"I/O error on the server: {error.strerror or error}"
        case _:
            status_code, detail = 500, "internal server error; the server's log has the traceback"
    return AsciiJsonResponse({"detail": detail}, status_code)
