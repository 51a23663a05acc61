"""The smoke test for each supported platform. It needs only the package's own dependencies.

Usage: python .ci/smoke_test.py [CHECK...], where each CHECK is a key of CHECKS; by default, all.
The first run downloads the ImageNet weights. SigLIP is replaced by a tiny random checkpoint.
"""

import json
import os
import platform
import runpy
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import gluon_car
from gluon_car.base.hashing import get_stat_signature
from gluon_car.base.paths import get_canonical_path
from gluon_car.base.shell import join_command
from gluon_car.encoders.siglip import SiglipEncoder, load_siglip
from gluon_car.shapes.formats.off import write_off
from gluon_car.shapes.synthetic import generate_shape

CHECKOUT = Path(__file__).resolve().parents[1]
COMMAND = [sys.executable, "-m", "gluon_car"]
TIMEOUT_SECONDS = 600
LIBRARY, INDEX = Path("Modèles & pièces"), Path("répertoire.index")  # in the working directory
CHAIR, CHAIR_COPY = LIBRARY / "chaise à bras.off", LIBRARY / "copie.off"
ASSIMP_FILE = LIBRARY / "tétraèdre.dae"
COLLADA_TETRAHEDRON = """<?xml version="1.0"?>
<COLLADA xmlns="http://www.collada.org/2005/11/COLLADASchema" version="1.4.1">
<library_geometries><geometry id="g"><mesh>
<source id="s"><float_array id="a" count="12">0 0 0 1 0 0 0 2 0 0 0 3</float_array>
<technique_common><accessor source="#a" count="4" stride="3"><param name="X" type="float"/>
<param name="Y" type="float"/><param name="Z" type="float"/></accessor></technique_common></source>
<vertices id="v"><input semantic="POSITION" source="#s"/></vertices>
<triangles count="4"><input semantic="VERTEX" source="#v" offset="0"/>
<p>0 2 1 0 1 3 0 3 2 1 2 3</p></triangles></mesh></geometry></library_geometries>
<library_visual_scenes><visual_scene id="c"><node><instance_geometry url="#g"/></node>
</visual_scene></library_visual_scenes><scene><instance_visual_scene url="#c"/></scene></COLLADA>"""


def create_library():
    LIBRARY.mkdir()
    CHAIR.write_bytes(write_off(generate_shape("chair", "arm", 3)))
    shutil.copy(CHAIR, CHAIR_COPY)
    ASSIMP_FILE.write_text(COLLADA_TETRAHEDRON, "utf-8")


def run_command(*arguments):
    command = [*COMMAND, *map(str, arguments), "--json"]
    return json.loads(subprocess.check_output(command, timeout=TIMEOUT_SECONDS))


def wait_until(predicate, description, timeout_seconds=TIMEOUT_SECONDS):
    deadline = time.monotonic() + timeout_seconds
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"expected {description} within {timeout_seconds} s"
        time.sleep(0.2)
    return result


def get_file_names(rows):
    return [Path(row["path"]).name for row in rows]


def assert_parallel(actual, expected):
    cosine = actual @ expected / np.linalg.norm(actual) / np.linalg.norm(expected)
    assert cosine > 0.99, f"cosine with float32 is {cosine:.3f}"


def check_precision():
    """The default precision agrees with float32, whatever this CPU's int8 kernels compute."""
    model = gluon_car.Model(up="z")
    assert_parallel(model.embed(CHAIR), gluon_car.Model(precision="float32").embed(CHAIR))
    siglip, image = load_siglip(), Image.radial_gradient("L")
    reference = SiglipEncoder(siglip.directory, "float32")
    assert_parallel(siglip.encode_image(image), reference.encode_image(image))
    assert_parallel(*(encoder.encode_texts(["a chair"])[0] for encoder in (siglip, reference)))
    print(f"  modelnet10 runs in {model.engine.precision}, and SigLIP in {siglip.precision}")


def check_system():
    """Change detection, path identity and command quoting agree with the operating system."""
    status, signature = CHAIR.stat(), get_stat_signature(CHAIR)
    time.sleep(0.05)
    CHAIR.write_bytes(CHAIR.read_bytes())
    os.utime(CHAIR, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert get_stat_signature(CHAIR) != signature, "an edit that keeps the mtime is not detected"

    if (other_spelling := Path(LIBRARY.name.upper())).exists():
        assert str(get_canonical_path(other_spelling)) == str(get_canonical_path(LIBRARY))

    arguments = [f"{LIBRARY}{os.sep}", "Bob's (2) $x"]
    script = "import json, sys; print(json.dumps(sys.argv[1:]))"
    shell = "cmd" if sys.platform == "win32" else "posix"
    command = join_command([sys.executable, "-c", script, *arguments], shell)
    assert json.loads(subprocess.check_output(command, shell=True)) == arguments


def check_classify():
    (row,) = run_command("classify", CHAIR)
    assert (row["candidates"][0]["label"], row["up"]) == ("chair", "z"), row


def check_library():
    """Index, search by shape and by name, and find duplicates."""
    result = run_command("index", LIBRARY, "--out", INDEX)
    assert result["shapes"] == 3 and not result["skipped"], result
    query_path = shutil.copy(ASSIMP_FILE, "requête.dae")
    (result,) = run_command("search", query_path, "--index", INDEX)
    assert get_file_names(result["matches"])[0] == ASSIMP_FILE.name, result
    (result,) = run_command("search", "--text", "chaise", "--index", INDEX)
    assert get_file_names(result["matches"])[0] == CHAIR.name, result
    (group,) = run_command("duplicates", "--index", INDEX)
    assert set(get_file_names(group)) == {CHAIR.name, CHAIR_COPY.name}, group


def check_serve():
    """The server indexes and searches, and leaves no process behind when it is killed."""
    token = secrets.token_urlsafe()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.addheaders = [("Authorization", f"Bearer {token}")]

    def fetch_json(route, body=None):
        with opener.open(url + route, body, timeout=TIMEOUT_SECONDS) as response:
            return json.load(response)

    def is_indexed():
        activity = fetch_json("api/status")["activity"]
        assert activity["stage"] != "Failed", activity
        return activity["stage"] == "Watching"

    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    launcher = psutil.Popen(
        [*COMMAND, "serve", LIBRARY, "--port", "0"],
        stdout=subprocess.PIPE,
        env=os.environ | {"GLUON_CAR_TOKEN": token},
    )
    processes = [launcher]
    try:
        url = launcher.stdout.readline().decode().partition("?")[0]
        wait_until(is_indexed, "a complete index")
        result = fetch_json("api/search?name=a.dae", ASSIMP_FILE.read_bytes())
        assert get_file_names(result["matches"])[0] == ASSIMP_FILE.name, result

        # In a virtual environment on Windows, the server is the child of a launcher.
        has_launcher = sys.platform == "win32" and sys.prefix != sys.base_prefix
        server = launcher.children()[0] if has_launcher else launcher
        children = server.children(recursive=True)
        processes += [server, *children]
        assert children, "expected an indexer process"
        server.kill()
        wait_until(lambda: not any(map(is_alive, children)), "the children to exit", 30)
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


CHECKS = {
    "precision": check_precision,
    "system": check_system,
    "classify": check_classify,
    "library": check_library,
    "serve": check_serve,
}


def main():
    checks = {name: CHECKS[name] for name in sys.argv[1:] or CHECKS}
    print(sys.platform, platform.machine(), "Python", platform.python_version())
    write_tiny_siglip = runpy.run_path(CHECKOUT / "tests/support/tiny_siglip.py")[
        "write_tiny_siglip"
    ]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory, chdir(directory):
        os.environ["GLUON_CAR_DATA"] = str(Path(directory, "data"))
        os.environ["GLUON_CAR_SIGLIP"] = str(write_tiny_siglip(Path(directory, "siglip")))
        create_library()
        for name, check in checks.items():
            start_time = time.monotonic()
            check()
            print(f"{name}: passed in {time.monotonic() - start_time:.0f} s", flush=True)


if __name__ == "__main__":
    main()
