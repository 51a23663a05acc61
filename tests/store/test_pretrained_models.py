"""The bundled models in params/."""

import json
import re

import numpy as np
import pytest

from gluon_car import Model, train
from gluon_car.base.errors import UserError
from gluon_car.shapes import read_shape
from gluon_car.shapes.structures import sample_points
from gluon_car.store.registry import read_manifest
from tests.support.helpers import REPOSITORY_ROOT, invoke_cli, run_python, write_shape
from tests.support.networks import generate_noise_views

METRIC_NAMES = ("accuracy", "map", "map_unit_length")


def test_classify_needs_no_flags_network_or_mxnet(tmp_path):
    code = """
import sys
sys.modules["mxnet"] = None
connections = []
sys.addaudithook(lambda event, args: event == "socket.connect" and connections.append(args[1]))
from gluon_car.cli import main
sys.argv[:1] = ["gluon-car", "classify", "--json"]
main()
assert not connections, connections
"""
    chair = write_shape(tmp_path / "shape.off", ("chair", "side"))
    (row,) = json.loads(run_python(code, chair, env={"GLUON_CAR_HOME": str(tmp_path / "home")}))
    assert row["label"] == "chair"


@pytest.mark.parametrize("name", read_manifest())
def test_bundled_model_classifies_synthetic_furniture(name, tmp_path):
    model = Model(name, engine="gluon")
    subcategories = [("chair", "side"), ("table", "legged"), ("chair", "arm")]
    # Measured, and stated in its card: this model calls the box-shaped sofa a night stand.
    if name != "modelnet10-20views":
        subcategories.append(("sofa", "straight"))
    for subcategory in subcategories:
        assert (
            model.classify(write_shape(tmp_path / "shape.off", subcategory)).label == subcategory[0]
        )


@pytest.mark.parametrize("name", read_manifest())
def test_bundled_graph_matches_gluon_network(name):
    graph_model, gluon_model = Model(name, precision="float32"), Model(name, engine="gluon")
    views = generate_noise_views(graph_model.view_settings.views, 3, 112, 112).astype(np.uint8)
    for expected, actual in zip(
        gluon_model.engine.infer(views), graph_model.engine.infer(views), strict=True
    ):
        assert np.linalg.norm(expected - actual) < 1e-3 * np.linalg.norm(expected)


def test_mesh_model_error_suggests_the_point_cloud_model(tmp_path):
    chair = read_shape(write_shape(tmp_path / "chair.off", ("chair", "side")))
    np.save(cloud_path := tmp_path / "cloud.npy", sample_points(chair, 5000).vertices)
    with pytest.raises(UserError, match="point cloud") as error_info:
        Model("modelnet10", engine="gluon").classify(cloud_path)
    (suggested_model,) = re.findall(r"params='([\w-]+)'", str(error_info.value))
    assert Model(suggested_model, engine="gluon").classify(cloud_path).label == "chair"


def test_manifest_scores_match_committed_results():
    entries = invoke_cli("pretrained", "list", "--json")
    assert [entry["name"] for entry in entries] == [
        "modelnet10",
        "modelnet10-20views",
        "modelnet40-points",
    ]
    for entry in entries:
        result = json.loads((REPOSITORY_ROOT / "docs/results" / entry["result"]).read_text())
        assert entry["test"] == {metric: result["test"][metric] for metric in METRIC_NAMES}
    # `.ci/run` checks the 80 MB limit on the built wheel. The models' total size overstates it:
    # 75.9 MB of models gave a wheel of 71.1 MB.


def test_run_resumes_only_if_it_began_from_a_release_of_its_bundled_model(
    dataset_directory, tmp_path
):
    options = {"data": dataset_directory, "params": "modelnet40-points", "out": tmp_path}
    options |= {"recipe": "refine", "views": 3, "image_size": 32, "calibrate": False}
    train(**options)
    settings_path, manifest = tmp_path / "settings.json", read_manifest()
    document = json.loads(settings_path.read_text())

    def resume_run(base_sha256):
        document["settings"]["start"] = base_sha256
        settings_path.write_text(json.dumps(document))
        (tmp_path / "result.json").unlink(missing_ok=True)
        return train(**options)

    with pytest.raises(UserError, match="start: the run has"):
        resume_run(manifest["modelnet10"]["previous_sha256"][0])
    previous_sha256 = manifest["modelnet40-points"]["previous_sha256"][-1]
    assert resume_run(previous_sha256)["settings"]["start"] == previous_sha256
