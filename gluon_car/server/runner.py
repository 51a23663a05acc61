"""Starting and stopping the HTTP server."""

import html
import os
import socket
import threading
import webbrowser
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvicorn

from gluon_car.base.errors import UserError, require
from gluon_car.base.messages import Option
from gluon_car.base.progress import print_notice
from gluon_car.base.system import limit_malloc_arenas
from gluon_car.server.access_token import (
    get_environment_token,
    load_stored_token,
    write_private_file,
)
from gluon_car.server.app import create_app
from gluon_car.server.security import AccessPolicy, parse_allowed_host
from gluon_car.server.services.workspace import Workspace

_DEFAULT_PORTS = range(8642, 8662)
_WILDCARD_ADDRESSES = ("0.0.0.0", "::")


@dataclass(frozen=True)
class RunningServer:
    url: str  # includes the token
    workspace: Workspace
    thread: threading.Thread


def serve(
    library: str | Path | None = None,
    index: str | Path | None = None,
    *,
    open_browser: bool = False,
    **settings: Any,
) -> None:
    """Serve a library's web page and HTTP API until Ctrl-C. The URL is printed to standard output.

    The library is indexed in the background, and is never modified unless `allow_cleanup`.

    Args:
        library: The directory of shapes. It can be omitted if `index` exists.
        index: The index directory. By default it is in the user's data directory.
        open_browser: Open the page in the default browser.
        **settings: Any of these keywords:
            port: The TCP port; 0 selects any free one. By default, the first free one from 8642.
            host: The address to bind, by default 127.0.0.1. Clients always need the URL's token.
            allow_hosts: Additional host names of the server, such as a reverse proxy's.
            params: A model to offer for classification besides the bundled ones, as for `Model`.
            words: False indexes without SigLIP, which text and image search need.
            watch: False serves the index without updating it.
            allow_cleanup: True lets the page apply and undo a `cleanup`, which moves files.

    Raises:
        UserError: A directory or the model is invalid, or the address cannot be bound.
    """
    limit_malloc_arenas()
    with (
        suppress(KeyboardInterrupt),
        run_server_in_background(library, index, **settings) as server,
    ):
        print_notice(f"Serving {server.workspace.paths.library_directory}. Press Ctrl-C to stop.")
        print(server.url, flush=True)
        if open_browser:
            _open_browser(server)
        while server.thread.is_alive():
            server.thread.join(0.5)  # on Windows, Ctrl-C cannot interrupt a join with no timeout


@contextmanager
def run_server_in_background(
    library: str | Path | None = None,
    index: str | Path | None = None,
    *,
    port: int | None = None,
    host: str = "127.0.0.1",
    allow_hosts: Sequence[str] = (),
    params: str | Path | None = None,
    words: bool | None = None,
    watch: bool = True,
    allow_cleanup: bool = False,
) -> Iterator[RunningServer]:
    """Serve `library` and `index` in a thread, and yield the `RunningServer`.

    The server stops when the `with` block exits. The keywords are the `settings` of `serve`.
    """
    require(host, t"{Option('host')} must be an address such as 127.0.0.1, got {host!r}")
    environment_token = get_environment_token()
    allow_hosts = list(map(parse_allowed_host, allow_hosts))
    with (
        _create_listener(host, port) as listener,
        closing(
            Workspace(library, index, words=words, params=params, allow_cleanup=allow_cleanup)
        ) as workspace,
    ):
        access_policy = AccessPolicy.from_host(
            environment_token or load_stored_token(), host, allow_hosts
        )
        config = uvicorn.Config(
            create_app(workspace, access_policy),
            log_level="warning",
            access_log=False,
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=5,
        )
        server = uvicorn.Server(config)
        url = _format_url(host, listener.getsockname()[1], access_policy.token)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            workspace.start(watch)
            yield RunningServer(url, workspace, thread)
        finally:
            server.should_exit = True
            thread.join()


def _open_browser(server: RunningServer) -> None:
    """Open `server.url` via a private redirect file, to keep its token out of process arguments."""
    path, url = server.workspace.paths.state_directory / "open.html", html.escape(server.url)
    redirect = f'<meta http-equiv="refresh" content="0;url={url}">'
    write_private_file(path, f'<!doctype html>{redirect}<a href="{url}">Open gluon-car</a>')
    threading.Thread(target=webbrowser.open, args=[path.as_uri()], daemon=True).start()


def _create_listener(host: str, port: int | None) -> socket.socket:
    """Return a socket that listens on `port`, or on the first free default port if it is None."""
    require(0 <= (port or 0) <= 65535, t"{Option('port')} must be from 0 to 65535, got {port}")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for candidate_port in _DEFAULT_PORTS if port is None else [port]:
        try:
            listener = socket.create_server((host, candidate_port), family=family)
        except OSError as error:
            error_code = error.errno or 0
            reason = os.strerror(error_code) if error_code > 0 else "cannot resolve the address"
        else:
            # Accepted sockets inherit this. Nagle's algorithm would delay each body by 40 ms.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return listener
    raise UserError(
        f"cannot listen on {host}, port {candidate_port}: {reason}",
        t"change {Option('port')} or {Option('host')}",
    )


def _format_url(host: str, port: int, token: str) -> str:
    if host in _WILDCARD_ADDRESSES:
        host = socket.gethostname()
    elif ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}/?token={token}"
