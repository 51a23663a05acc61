"""Test helpers: small synthetic datasets, and running commands in this process or a child."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from click.testing import CliRunner

from gluon_car.cli import gluon_car
from gluon_car.shapes import synthetic
from gluon_car.shapes.formats.off import write_off

REPOSITORY_ROOT = Path(__file__).parents[2]
TINY_TRAINING_OPTIONS = {
    "views": 3, "image_size": 32, "recipe": "quick", "epochs": 1, "batch_size": 6,
    "imagenet": "none", "calibrate": False, "arithmetic": "float32",
}  # fmt: skip
# Without dropout or batch statistics, the result must not depend on how a batch is sharded.
DETERMINISTIC_TRAINING_OPTIONS = TINY_TRAINING_OPTIONS | {
    "recipe": "paper", "epochs": 2, "batch_size": 7, "rate": 1e-4, "imagenet": "huggingface",
    "dropout": 0, "fixed_batchnorm": True,
}  # fmt: skip
# (category, subcategory) pairs.
SHAPE_KINDS = [
    kind for kind in synthetic.SUBCATEGORIES if kind[0] in ("airplane", "bottle", "chair")
]


def write_shape(path, kind=("chair", "arm"), seed=0):
    """Write a synthetic mesh of `kind` to `path` as OFF, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(write_off(synthetic.generate_shape(*kind, seed)))
    return path


def write_dataset(root, layout="{0}/{split}/{1}/{0}_{1}_{n}.off", kinds=SHAPE_KINDS):
    """Write three training and two test shapes of each kind, and return `root`.

    `layout` formats each path from the category, the subcategory, `split` and the seed `n`.
    """
    for kind in kinds:
        for seed in range(5):
            split = "train" if seed < 3 else "test"
            write_shape(root / layout.format(*kind, split=split, n=seed), kind, seed)
    return root


def create_random_rotation(rng):
    matrix = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    return matrix * np.sign(np.linalg.det(matrix))


def format_cli_flags(options):
    """Return the command-line arguments that correspond to the Python keywords `options`."""
    arguments = []
    for name, value in options.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{name}" if value else f"--no-{name}")
        else:
            arguments += [f"--{name}", value]
    return arguments


def invoke_cli(*arguments):
    """Run a command in this process and return its output, parsed if JSON. UserError propagates."""
    result = CliRunner().invoke(gluon_car, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def start_process(arguments, env=None, **popen_options):
    """Start the command `arguments` with the extra variables `env`, and piped text output.

    The child has SIGINT at its default action. A shell's background job ignores SIGINT, and
    children inherit that. `exec` resets a handled signal to its default, so a handler is installed
    while the child starts.
    """
    is_ignored = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
    if is_ignored:
        signal.signal(signal.SIGINT, lambda *_: None)
    try:
        return subprocess.Popen(
            list(map(str, arguments)),
            env=_build_environment(env),
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | popen_options,
        )
    finally:
        if is_ignored:
            signal.signal(signal.SIGINT, signal.SIG_IGN)


def start_cli_process(*arguments, env=None, **popen_options):
    return start_process([sys.executable, "-m", "gluon_car", *arguments], env, **popen_options)


def wait_for_process(process, timeout=180):
    """Return the exit status, stdout and stderr of `process`, which must print no traceback."""
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert "Traceback" not in stderr, stderr
    return process.returncode, stdout, stderr


def run_python(code, *arguments, env=None):
    """Run `code` in a new interpreter, assert that it succeeds, and return its stdout."""
    result = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=_build_environment(env),
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def wait_while_running(predicate, process, timeout=120):
    """Poll until `predicate()` is true. Fail if `process` exits or `timeout` seconds elapse."""
    deadline = time.monotonic() + timeout
    while not predicate():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline, f"predicate still false after {timeout} s"
        time.sleep(0.005)


def _build_environment(overrides):
    return os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)} | (overrides or {})
