"""Host, origin and token checks on every request, and security headers on every response."""

import ipaddress
import re
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.types import Message as AsgiMessage

from gluon_car.base.errors import require
from gluon_car.base.hashing import compute_fingerprint
from gluon_car.base.messages import Message, Option

_AUTHORITY_PATTERN = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::(\d+))?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}
_COOKIE_MAX_AGE_SECONDS = 400 * 24 * 3600  # the maximum that browsers accept
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; object-src 'none'; base-uri 'none'; "
        "form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class AccessPolicy:
    """The token that the server requires, and the `Host` and `Origin` values that it accepts."""

    token: str
    host_names: frozenset[str] = frozenset({"localhost"})
    proxy_names: frozenset[str] = frozenset()  # the subset of `host_names` from `allow_hosts`
    allows_any_ip_address: bool = False  # loopback addresses are always allowed

    @classmethod
    def from_host(cls, token: str, host: str, allow_hosts: Sequence[str] = ()) -> Self:
        """Return the policy for `token`, the bind address `host` and the names `allow_hosts`."""
        proxy_names = frozenset(map(parse_allowed_host, allow_hosts))
        host_names, is_exposed = {"localhost", *proxy_names}, not _is_loopback(host)
        if is_exposed:
            machine_name = socket.gethostname()
            host_names |= {host, machine_name, f"{machine_name.partition('.')[0]}.local"}
        return cls(token, frozenset(map(str.lower, host_names)), proxy_names, is_exposed)

    @property
    def cookie_name(self) -> str:
        """The cookie's name, derived from `token` because browsers share cookies across ports."""
        return f"gluon-car-{compute_fingerprint(self.token)[:8]}"

    def is_allowed_host(self, host_header: str) -> bool:
        """Return whether `host_header` names this server.

        This check prevents DNS rebinding, which needs a domain name, so IP addresses are safe.
        """
        host, _ = _split_authority(host_header)
        return (
            host in self.host_names
            or _is_loopback(host)
            or (self.allows_any_ip_address and bool(_parse_ip_address(host)))
        )

    def is_allowed_origin(self, origin_header: str, host_header: str) -> bool:
        """Return whether `origin_header` is the origin of this server's own page.

        A reverse proxy can replace the `Host` header with its upstream's address, or drop its port.
        """
        scheme, _, authority = origin_header.lower().partition("://")
        origin_name, origin_port = _split_authority(authority)
        host_name, host_port = _split_authority(host_header)
        if scheme not in _DEFAULT_PORTS or not origin_name:
            return False
        if origin_name == host_name and host_port:
            return host_port == (origin_port or _DEFAULT_PORTS[scheme])
        return origin_name in self.proxy_names or (origin_name == host_name and not origin_port)

    def is_valid_token(self, token: str | None) -> bool:
        """Compare `token` with the required token in constant time."""
        return secrets.compare_digest(quote(token or "", errors="replace"), self.token)


def parse_allowed_host(value: str) -> str:
    """Return the host name in `value`, which can also have a scheme and a port."""
    name, _ = _split_authority(value.rpartition("://")[2].removesuffix("/"))
    option = Option("allow_hosts", flag="--allow-host")
    require(name, t"{option} must be a host name such as shapes.example, got {value!r}")
    return name


def _split_authority(authority: str) -> tuple[str, str]:
    """Split `authority` ("host:port") into its lowercase host and its port.

    The port is "" if it is absent, and both are "" if `authority` is malformed.
    """
    match = _AUTHORITY_PATTERN.fullmatch(authority.lower())
    return (match[1] or match[2], match[3] or "") if match else ("", "")


def _is_loopback(host: str) -> bool:
    address = _parse_ip_address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


class SecurityMiddleware:
    """ASGI middleware that enforces an `AccessPolicy` and adds the security headers."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app, self._policy = app, policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: AsgiMessage) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_SECURITY_HEADERS)
                headers.setdefault("Cache-Control", "no-cache")
            await send(message)

        response = self._check_request(Request(scope)) if scope["type"] == "http" else None
        await (response or self._app)(scope, receive, send_with_headers)

    def _check_request(self, request: Request) -> Response | None:
        """Return a rejection or a redirect, or None if `request` may reach the application."""
        host = request.headers.get("host", "")
        if not self._policy.is_allowed_host(host):
            # The option is set at startup, so it is formatted for the server's default interface.
            option = Option("allow_hosts", flag="--allow-host")
            detail = Message(
                t"the Host header {host!r} is not an allowed name; add it with {option}"
            )
            return _create_rejection(request, 403, str(detail))
        if _is_cross_origin(request, self._policy):
            origin, site = request.headers.get("origin"), request.headers.get("sec-fetch-site")
            actual = f"Origin={origin!r}, Sec-Fetch-Site={site!r}"
            return _create_rejection(request, 403, f"expected a same-origin request, got {actual}")
        return self._check_token(request)

    def _check_token(self, request: Request) -> Response | None:
        """Return a 401 response unless `request`'s query, bearer header or cookie has the token.

        Otherwise return None, or a redirect that sets the cookie if a page's URL has the token.
        """
        cookie_name = self._policy.cookie_name
        query_token = request.query_params.get("token", "")
        if self._policy.is_valid_token(query_token):
            if request.method != "GET" or _is_api_request(request):
                return None
            # Move the token into a cookie, so that a URL copied from the browser does not leak it.
            url = request.url.remove_query_params("token")
            location = f"/{url.path.lstrip('/')}?{url.query}".removesuffix("?")
            redirect = RedirectResponse(location, 303)
            redirect.set_cookie(
                cookie_name, query_token, _COOKIE_MAX_AGE_SECONDS, httponly=True, samesite="lax"
            )
            return redirect
        scheme, _, bearer_token = request.headers.get("authorization", "").partition(" ")
        # A reverse proxy can set its own Authorization header, so the cookie is checked too.
        tokens = (
            bearer_token if scheme.lower() == "bearer" else "",
            request.cookies.get(cookie_name),
        )
        if any(map(self._policy.is_valid_token, tokens)):
            return None
        detail = "missing or invalid token; open the full URL that the server printed at startup"
        return _create_rejection(request, 401, detail, {"WWW-Authenticate": "Bearer"})


def _is_cross_origin(request: Request, policy: AccessPolicy) -> bool:
    """Return whether `request` is cross-origin under `policy`. Link navigations are exempt."""
    headers = request.headers
    if "origin" in headers and not policy.is_allowed_origin(headers["origin"], headers["host"]):
        return True
    is_navigation = request.method == "GET" and not _is_api_request(request)
    return headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_navigation


def _is_api_request(request: Request) -> bool:
    return request.scope["path"].startswith("/api/")


def _create_rejection(
    request: Request, status_code: int, detail: str, headers: dict[str, str] | None = None
) -> Response:
    if _is_api_request(request):
        return JSONResponse({"detail": detail}, status_code, headers)
    return PlainTextResponse(f"Request rejected: {detail}.", status_code, headers)
