"""The options of `train`. Each is declared once, on the dataclass that uses and stores it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from gluon_car.base.errors import require, require_choice
from gluon_car.base.messages import Option
from gluon_car.base.options import Flag
from gluon_car.data.selection import DatasetSource, Selection
from gluon_car.rendering.settings import ViewSettings
from gluon_car.store.architecture import Architecture, CAROptions
from gluon_car.training.recipes import RECIPES, Recipe

TRAINING_ENGINES = ("auto", "gluon", "torch")


@dataclass(frozen=True)
class RunOptions:
    """A run's recipe, initial weights, seed and output directory."""

    config: Annotated[
        Path | str | None,
        Flag(
            "Options from a YAML, JSON or TOML file, or a run. Flags override them.",
            metavar="FILE",
        ),
    ] = None
    plugins: Annotated[
        Sequence[str],
        Flag(
            "Python files or modules that register blocks, poolings or backbones.",
            metavar="A,B",
            alias="--plugin",
        ),
    ] = ()
    recipe: Annotated[
        str | None,
        Flag(
            "Preset of view settings and hyperparameters. [auto; quick for the built-in set]",
            tuple(RECIPES),
        ),
    ] = None
    out: Annotated[
        Path | str | None, Flag("The run directory. [runs/<data>-<model>-<views>v-<recipe>]")
    ] = None
    force: Annotated[
        bool, Flag("Allow a run directory that contains other files.", negatable=False)
    ] = False
    params: Annotated[
        str | Path | None,
        Flag(
            "Fine-tune this model: a run, a file, a URL, hf:owner/repository or a name.",
            metavar="P",
        ),
    ] = None
    imagenet: Annotated[
        str | Path,
        Flag("Backbone weights: huggingface, gluoncv, a file, or none.", metavar="SOURCE"),
    ] = "huggingface"
    seed: Annotated[int, Flag("Random seed. [0]")] = 0
    skip_bad: Annotated[bool, Flag("Skip invalid files, and record them.", negatable=False)] = False
    calibrate: Annotated[
        bool, Flag("After training, find the fastest precision that preserves the metrics. [on]")
    ] = True

    def __post_init__(self) -> None:
        require(self.seed >= 0, t"{Option('seed')} must be at least 0, got {self.seed}")
        if self.recipe is not None:
            require_choice("recipe", self.recipe, RECIPES)


@dataclass(frozen=True)
class MachineOptions:
    """The engine, devices, memory and disk that training uses on this machine."""

    engine: Annotated[
        str, Flag("auto: gluon, or torch on a GPU that MXNet cannot use. [auto]", TRAINING_ENGINES)
    ] = "auto"
    compile: Annotated[
        bool | None, Flag("Compile the step of engine torch. [if the run is long enough]")
    ] = None
    devices: Annotated[
        str, Flag("auto, cpu, gpu0, or a list: gpu0,gpu1. [auto]", alias="--device")
    ] = "auto"
    micro_batch: Annotated[
        int | None, Flag("Shapes per forward pass on one device. [the most that fit in memory]")
    ] = None
    stem_cache: Annotated[
        Path | str | None,
        Flag("Cache a frozen stem's outputs: 100 KB per view. [off]", metavar="DIRECTORY"),
    ] = None
    checkpoint_seconds: Annotated[float, Flag("Interval between checkpoints. [60]")] = 60

    def __post_init__(self) -> None:
        require_choice("engine", self.engine, TRAINING_ENGINES)
        require(
            not self.compile or self.engine != "gluon",
            t"{Option('compile', True)} applies only to {Option('engine', 'torch')}, "
            t"got {self.engine}",
        )
        require(
            self.micro_batch is None or self.micro_batch > 0,
            t"{Option('micro_batch')} must be at least 1, got {self.micro_batch}",
        )


@dataclass(frozen=True)
class ClusterOptions:
    """The rendezvous address, worker count, rank and timeout for multi-machine training."""

    cluster: Annotated[
        str, Flag("Train on several machines; the address of rank 0.", metavar="HOST:PORT")
    ] = ""
    workers: Annotated[int, Flag("The number of machines.")] = 0
    rank: Annotated[int, Flag("This machine's index, from 0.")] = -1
    cluster_timeout: Annotated[float, Flag("Seconds to wait for the other workers. [300]")] = 300

    def __post_init__(self) -> None:
        require(
            self.cluster,
            t"{Option('workers')}, {Option('rank')} and {Option('cluster_timeout')} require "
            t"{Option('cluster')}",
        )
        host, _, port = self.cluster.rpartition(":")
        require(
            host and port.isdecimal() and 0 < int(port) < 65536,
            t"{Option('cluster')} must be HOST:PORT, got {self.cluster!r}",
        )
        require(
            self.workers >= 2,
            t"{Option('cluster')} requires {Option('workers')} of at least 2, got {self.workers}",
        )
        require(
            0 <= self.rank < self.workers,
            t"{Option('rank')} must be from 0 to {self.workers - 1}, got "
            t"{'none' if self.rank == -1 else self.rank}",
        )


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(
    ClusterOptions,
    MachineOptions,
    Recipe,
    CAROptions,
    Architecture,
    Selection,
    ViewSettings,
    RunOptions,
    DatasetSource,
):
    """The signature of `train`; never instantiated. `--help` lists the bases in reverse order."""

    # Inherited fields that are not options
    name: str = field(default="", init=False)
    source: str = field(default="", init=False)
    car: CAROptions = field(default=CAROptions(), init=False)
