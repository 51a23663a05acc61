"""Access control and input validation. Every request goes to the test's own loopback server."""

import http.client
import json
import socket
from urllib.parse import urlsplit

import pytest

from gluon_car import UserError, build_index
from gluon_car.base.messages import Interface
from gluon_car.server.access_token import get_environment_token, load_stored_token
from gluon_car.server.runner import run_server_in_background
from gluon_car.server.security import AccessPolicy
from gluon_car.server.services import uploads
from tests.support.serving import create_client
from tests.support.writers import encode_zip

GLTF_WITH_EXTERNAL_BUFFER = json.dumps(
    {"asset": {"version": "2.0"}, "buffers": [{"uri": "../a.bin"}]}
).encode()


@pytest.mark.parametrize(
    ("host_header", "expected_status"),
    [
        ("localhost:1", 200),
        ("[::1]:1", 200),
        ("other.example", 403),
        ("localhost.other.example", 403),
        ("127.0.0.1.other.example", 403),
        ("localhost@other.example", 403),
        ("192.0.2.1", 403),
    ],
)
def test_only_loopback_host_headers_are_accepted(api_client, host_header, expected_status):
    for url in ("/status", api_client.origin, f"{api_client.origin}/openapi.json"):
        assert api_client.get(url, headers={"Host": host_header}).status_code == expected_status


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_cross_origin_reads_and_writes_are_rejected(api_client, headers):
    body = {"names": ["chair"]}
    assert api_client.post("/categories", json=body, headers=headers).status_code == 403
    assert api_client.get("/shapes", headers=headers).status_code == 403
    assert api_client.get_json("/status")["categories"] == []
    same_origin_headers = {"Origin": api_client.origin}
    assert api_client.post("/categories", json=body, headers=same_origin_headers).is_success


def test_cross_site_navigation_returns_page_with_content_security_policy(api_client):
    response = api_client.get(f"{api_client.origin}/sort", headers={"Sec-Fetch-Site": "cross-site"})
    assert response.status_code == 200
    assert response.headers["content-security-policy"].startswith("default-src 'self';")
    assert api_client.get(f"{api_client.origin}/docs").status_code == 404


def test_exposed_server_accepts_ip_addresses_but_no_unknown_name():
    policy = AccessPolicy.from_host("token", "0.0.0.0")
    assert policy.is_allowed_host("192.0.2.1:1") and not policy.is_allowed_host("other.example")


@pytest.mark.parametrize(
    ("origin", "host_header", "is_allowed"),
    [
        ("https://shapes.example", "127.0.0.1:8642", True),
        ("https://shapes.example:8443", "localhost:8642", True),
        ("https://shapes.example:8443", "shapes.example", True),
        ("https://shapes.example", "shapes.example:443", True),
        ("http://localhost", "localhost", True),
        ("https://shapes.example:1", "shapes.example:8443", False),
        ("https://shapes.example.other.example", "127.0.0.1:8642", False),
        ("http://localhost:1", "127.0.0.1:8642", False),
        ("http://localhost:1", "localhost", False),
    ],
)
def test_origin_of_allowed_host_is_accepted_behind_a_proxy(origin, host_header, is_allowed):
    for allowed_host in ("Shapes.example", "https://shapes.example:8443/"):
        policy = AccessPolicy.from_host("token", "127.0.0.1", [allowed_host])
        assert policy.is_allowed_origin(origin, host_header) == is_allowed


def test_token_is_required_on_loopback_and_moves_from_url_to_cookie(shared_server):
    token = shared_server.url.partition("?token=")[2]
    with create_client(shared_server.url, authenticate=False) as client:
        for url in ("/status", "/status?token=é", client.origin, f"{client.origin}/static/main.js"):
            assert client.get(url).status_code == 401
        assert client.post("/categories", json={"names": ["chair"]}).status_code == 401
        headers = {"Authorization": f"Bearer {token}x"}
        assert client.get("/status", headers=headers).status_code == 401
        redirect = client.get(f"{client.origin}/search?text=lamp&token={token}")
        assert redirect.headers["location"] == "/search?text=lamp"
        assert "HttpOnly" in redirect.headers["set-cookie"]
        assert client.get("/status").status_code == 200


def test_restarted_server_keeps_token_and_accepts_proxy_origin(shared_server, served_directories):
    settings = {"port": 0, "watch": False, "allow_hosts": ["shapes.example"]}
    with (
        run_server_in_background(*served_directories, **settings) as server,
        create_client(server.url) as client,
    ):
        assert shared_server.url.endswith(f"?token={client.token}")
        for headers in ({"Host": "shapes.example"}, {"Origin": "https://shapes.example"}):
            assert client.get("/status", headers=headers).status_code == 200


def test_stored_token_is_private_and_is_replaced_once_exposed(tmp_path, monkeypatch):
    monkeypatch.setenv("GLUON_CAR_DATA", str(tmp_path))
    token, path = load_stored_token(), tmp_path / "token"
    assert len(token) >= 32 and token == path.read_text() == load_stored_token()
    path.chmod(0o644)
    assert load_stored_token() != token
    assert path.stat().st_mode & 0o777 == 0o600
    monkeypatch.setenv("GLUON_CAR_TOKEN", "short")
    with pytest.raises(UserError, match="at least 16"):
        get_environment_token()


def test_only_indexed_files_are_served(served_directories_copy, tmp_path):
    library, index = served_directories_copy
    build_index(library, index)
    (tmp_path / "private").write_text("private")
    with (
        run_server_in_background(library, index, port=0, watch=False) as server,
        create_client(server.url) as client,
    ):
        replaced_key = client.get_key("lamp/0.off")
        (library / "lamp/0.off").unlink()
        (library / "lamp/0.off").symlink_to(tmp_path / "private")
        paths = [f"/api/shapes/{key}/file" for key in (replaced_key, "notes.txt", "..%2Fprivate")]
        for path in (*paths, "/static/../app.py", "/static/%2e%2e/app.py", "/notes.txt"):
            # Unlike httpx2, http.client does not normalize dot segments.
            connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
            connection.request("GET", path, headers={"Authorization": f"Bearer {client.token}"})
            assert connection.getresponse().status == 404, path
            connection.close()


@pytest.mark.parametrize(
    ("name", "content", "expected_detail"),
    [
        ("empty.stl", b"", "empty"),
        ("../../cut.off", b"OFF\n3 1 0\n0 0 0\n", ""),
        ("many.off", b"OFF\n4000000000 4000000000 0\n", ""),
        ("a.exe", b"MZ", ""),
        ("a.png", b"not an image", ""),
        ("a.zip", encode_zip({"a.off": b""}), "archive"),
        ("a.gltf", GLTF_WITH_EXTERNAL_BUFFER, "external files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_upload_is_reported_by_name_and_deleted(
    api_client, shared_server, name, content, expected_detail
):
    response = api_client.upload_file("/search", name, content)
    detail = response.json()["detail"]
    assert response.status_code == 400
    assert detail.startswith(f"{name}: ") and expected_detail in detail
    state_directory = shared_server.workspace.paths.state_directory
    assert str(state_directory) not in detail
    assert not list((state_directory / "uploads").iterdir())


def test_body_size_is_limited_with_and_without_content_length(
    api_client, shared_server, monkeypatch
):
    monkeypatch.setattr(uploads, "MAX_UPLOAD_BYTES", 1000)
    for body in (b"0" * 1001, iter([b"0" * 600] * 2)):
        assert api_client.upload_file("/search", "a.off", body).status_code == 413
    assert not list((shared_server.workspace.paths.state_directory / "uploads").iterdir())
    assert api_client.put("/labels", json={"keys": ["0" * (5 << 20)]}).status_code == 413


def test_invalid_settings_fail_before_any_write(served_directories, tmp_path, monkeypatch):
    monkeypatch.setenv("GLUON_CAR_DATA", str(tmp_path / "data"))
    library = served_directories.library
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        for arguments, settings, expected_message in (
            ([], {}, "expected a library directory"),
            ([library / "missing"], {}, "an existing directory"),
            ([library, library / "index"], {}, "inside the library"),
            ([tmp_path], {}, "GLUON_CAR_DATA"),
            ([library], {"params": "no-such-model"}, "no-such-model"),
            ([library], {"port": occupied_socket.getsockname()[1]}, "--port"),
        ):
            with (
                pytest.raises(UserError) as raised,
                run_server_in_background(*arguments, **{"port": 0} | settings),
            ):
                pass
            assert expected_message in raised.value.format(Interface.CLI)
    assert not list(tmp_path.iterdir()) and not (library / "index").exists()
