"""Check an installed wheel's `serve` without MXNet: static files, search and classification."""

import importlib.util
import json
import os
import secrets
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
STATIC_DIRECTORY = CHECKOUT / "gluon_car/server/static"
LIBRARY = CHECKOUT / "tests/compatibility/stored/1-indexes/library"
TOKEN = secrets.token_urlsafe()


def fetch_bytes(url, body=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.addheaders = [("Authorization", f"Bearer {TOKEN}")]
    with opener.open(url, body, timeout=300) as response:
        return response.read()


def fetch_json(url, body=None):
    return json.loads(fetch_bytes(url, body))


def check_server(url):
    static_paths = [path for path in STATIC_DIRECTORY.rglob("*.*") if path.suffix != ".ts"]
    assert static_paths, f"no static files in {STATIC_DIRECTORY}"
    for path in static_paths:
        content = fetch_bytes(f"{url}static/{path.relative_to(STATIC_DIRECTORY).as_posix()}")
        assert content == path.read_bytes(), path
    while (update_status := fetch_json(f"{url}api/status")["activity"])["stage"] != "Watching":
        assert update_status["stage"] != "Failed", update_status
        time.sleep(1)
    mesh_bytes = (LIBRARY / "table.off").read_bytes()
    best_match = fetch_json(f"{url}api/search?name=a.off", mesh_bytes)["matches"][0]
    assert best_match["path"] == str(LIBRARY / "table.off"), best_match
    classification = fetch_json(f"{url}api/classify?name=a.off", mesh_bytes)
    assert classification["candidates"] and classification["matches"]
    print(f"Served, searched and classified; top candidate: {classification['candidates'][0]}")


def main():
    assert not importlib.util.find_spec("mxnet"), "expected an environment without MXNet"
    arguments = ["serve", LIBRARY, "--no-words", "--port", "0"]
    command = [sys.executable, "-I", "-m", "gluon_car", *arguments]
    environment = os.environ | {"GLUON_CAR_TOKEN": TOKEN}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            check_server(server.stdout.readline().partition("?")[0])
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
