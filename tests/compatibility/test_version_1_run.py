"""A run that release 0.1.0 started with COMMAND, and that was killed in its second epoch.

Its convolutions start at zero, so that its files compress well. The classifier and the last
BatchNorm offsets still train, with momentum and dropout. `unbroken.json` has the results of an
uninterrupted run of the same release.
"""

import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from gluon_car import UserError, evaluate, train
from gluon_car.store.model_file import read_weights
from gluon_car.store.pretrained_backbones import load_imagenet_weights
from tests.support.helpers import invoke_cli
from tests.support.networks import read_losses

FIXTURE_DIRECTORY = Path(__file__).with_name("stored") / "1-run"
RUN_DIRECTORY = Path("runs/shapes-baseline-2v-paper")
COMMAND = (
    "train --data shapes --model baseline --views 2 --image-size 32 --epochs 3 --batch-size 4 "
    "--imagenet flat.safetensors --no-calibrate"
)


def write_constant_weights(path):
    values_by_suffix = {"beta": 0.05, "running_var": 1}
    weights = {
        name: np.full_like(weight, values_by_suffix.get(name.rpartition(".")[2], 0))
        for name, weight in load_imagenet_weights("resnet18").items()
    }
    safetensors.numpy.save_file(weights, path)


@pytest.fixture(autouse=True)
def interrupted_run(tmp_path, monkeypatch):
    """Unpack the run and its dataset into the working directory."""
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "work"))
    for compressed_path in RUN_DIRECTORY.glob("*.xz"):
        compressed_path.with_suffix("").write_bytes(lzma.decompress(compressed_path.read_bytes()))
        compressed_path.unlink()
    write_constant_weights("flat.safetensors")


def test_run_resumes_with_recipe_paper_and_keeps_its_split():
    expected = json.loads(Path("unbroken.json").read_text())
    initial_log = (RUN_DIRECTORY / "log.jsonl").read_text()
    # The current split rule would hold out no shape.
    assert evaluate(RUN_DIRECTORY, "shapes", engine="gluon").shapes == 2
    result = invoke_cli(*COMMAND.split(), "--recipe", "paper", "--json")
    assert (result["run"], result["settings"]["recipe"]) == (str(RUN_DIRECTORY), "paper")
    assert (RUN_DIRECTORY / "log.jsonl").read_text().startswith(initial_log)
    np.testing.assert_allclose(read_losses(RUN_DIRECTORY), expected["losses"], rtol=1e-4)
    bias = read_weights(RUN_DIRECTORY / "model.safetensors")["classifier.bias"]
    np.testing.assert_allclose(bias, expected["bias"], rtol=1e-3)
    assert result["example"] == expected["example"]
    assert result["test"]["shapes"] == evaluate(RUN_DIRECTORY, "shapes").shapes == 2


def test_default_recipe_in_the_run_directory_raises_and_names_recipe_paper():
    with pytest.raises(UserError, match="pass recipe='paper' to resume it"):
        invoke_cli(*COMMAND.split(), "--out", RUN_DIRECTORY)


def test_default_recipe_without_out_prints_a_notice_that_names_recipe_paper(capsys):
    # The missing weights file stops the new run before it trains.
    with pytest.raises(UserError, match="does not exist"):
        train(data="shapes", model="baseline", views=2, imagenet="missing.safetensors")
    stderr = capsys.readouterr().err
    assert str(RUN_DIRECTORY) in stderr and "pass recipe='paper' to resume it" in stderr
