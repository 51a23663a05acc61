"""Resolution of the options, the epoch count and the micro-batch size before training."""

import inspect
from dataclasses import replace
from types import SimpleNamespace

import pytest

import gluon_car
from gluon_car import UserError
from gluon_car.cli.evaluate import COMMANDS as EVALUATION_COMMANDS
from gluon_car.cli.train import COMMANDS as TRAINING_COMMANDS
from gluon_car.training import memory_estimation
from gluon_car.training.backend import select_backend
from gluon_car.training.config import create_config
from gluon_car.training.duration_estimation import Workload
from gluon_car.training.preparation import _resolve_run_micro_batch_size
from gluon_car.training.run_directory import RunSettings


@pytest.mark.parametrize(
    "command", [*TRAINING_COMMANDS, *EVALUATION_COMMANDS], ids=lambda command: command.name
)
def test_command_and_python_function_have_the_same_options(command):
    keywords = inspect.signature(getattr(gluon_car, command.name)).parameters
    assert {option.name for option in command.params} - {"as_json"} == set(keywords)
    assert all(keyword.annotation is not inspect.Parameter.empty for keyword in keywords.values())


def test_every_stored_setting_is_an_option():
    option_names = set(inspect.signature(gluon_car.train).parameters)
    # `source` is derived from the dataset.
    assert set(create_config().get_settings()) - option_names == {"source"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 3}, "unknown option: epoch; use epochs"),
        ({"epochs": "3"}, "epochs must be of type int"),
        ({"classes": "bed"}, "classes must be a list"),
        ({"recipe": "fast"}, "recipe must be one of"),
        ({"recipe": "refine"}, "recipe='refine' requires a trained model in params"),
        ({"workers": 2}, "require cluster"),
        ({"cluster": "host", "workers": 2, "rank": 0}, "HOST:PORT"),
    ],
)
def test_invalid_option_raises_user_error_that_names_it(options, message):
    with pytest.raises(UserError, match=message):
        gluon_car.train(**options)


def test_auto_is_the_default_recipe_for_user_data():
    configs = create_config(data="shapes"), create_config(labels="labels.csv"), create_config()
    assert [config.recipe.name for config in configs] == ["auto", "auto", "quick"]


def test_refine_recipe_trains_on_all_views_of_the_base_model():
    config = create_config(recipe="refine", params="modelnet10-20views")
    assert (config.view_settings.views, config.view_settings.style) == (20, "geometry")
    assert config.recipe.get_view_count(0, 20) == 20


def test_auto_recipe_chooses_more_epochs_for_fewer_samples_or_more_cores():
    config = create_config(data="shapes")
    workload = Workload(
        config.architecture, config.view_settings, config.recipe, 75, 0, 2, "float32"
    )
    epochs_by_size = [
        replace(workload, training_sample_count=count, core_count=None).choose_epoch_count()
        for count in (10, 75, 200, 4000)
    ]
    epochs_by_cores = [
        replace(workload, core_count=count).choose_epoch_count() for count in (1, 2, 16)
    ]
    assert epochs_by_size == sorted(set(epochs_by_size), reverse=True) and epochs_by_size[-1] == 8
    assert epochs_by_cores == sorted(epochs_by_cores) and epochs_by_cores[0] < epochs_by_cores[-1]
    assert workload.estimate_seconds(workload.choose_epoch_count()) < 360


def test_micro_batch_size_depends_on_memory_and_is_kept_on_resume(monkeypatch):
    def resolve_size(total_bytes, cgroup_limits=(), saved_size=None, requested_size=None):
        memory = SimpleNamespace(total=total_bytes, available=total_bytes)
        monkeypatch.setattr(memory_estimation.psutil, "virtual_memory", lambda: memory)
        monkeypatch.setattr(memory_estimation, "read_cgroup_limits", lambda: list(cgroup_limits))
        config = create_config(recipe="paper", views=20, micro_batch=requested_size)
        saved = RunSettings(settings={"micro_batch": saved_size} if saved_size else {})
        return _resolve_run_micro_batch_size(
            config, select_backend(devices="cpu"), saved, is_finished=False
        )

    assert resolve_size(6e9) == resolve_size(64e9, [6e9]) == 2 and resolve_size(64e9) == 30
    assert resolve_size(64e9, saved_size=2) == 2
    with pytest.raises(UserError, match="smaller micro_batch"):
        resolve_size(6e9, saved_size=30)
    assert resolve_size(6e9, saved_size=30, requested_size=2) == 2
    with pytest.raises(UserError, match="the run has micro_batch=30, got 2"):
        resolve_size(64e9, saved_size=30, requested_size=2)


@pytest.mark.parametrize(
    ("cgroup_line", "mount_line", "limit_file_name"),
    [
        ("0::/jobs/self", "/ {} rw - cgroup2 cgroup2 rw", "memory.max"),
        ("4:memory:/a/jobs/self", "/a {} rw - cgroup cgroup rw,memory", "memory.limit_in_bytes"),
    ],
)
def test_ancestor_cgroup_limit_applies(tmp_path, cgroup_line, mount_line, limit_file_name):
    mount_point = tmp_path / "mount"
    (tmp_path / "cgroup").write_text(f"9:cpu:/other\n{cgroup_line}\n")
    (tmp_path / "mountinfo").write_text(f"30 20 0:26 {mount_line.format(mount_point)}\n")
    (mount_point / "jobs/self").mkdir(parents=True)
    (mount_point / "jobs/self" / limit_file_name).write_text("max\n")
    (mount_point / "jobs" / limit_file_name).write_text("3000000000\n")
    assert memory_estimation.read_cgroup_limits(tmp_path) == [3_000_000_000]
