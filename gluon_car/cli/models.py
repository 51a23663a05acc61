"""The `pretrained` and `export` commands."""

from pathlib import Path

import click

from gluon_car.cli import options
from gluon_car.cli.output import format_percent, print_json, print_table
from gluon_car.store.architecture import BACKBONES


@click.group()
def pretrained() -> None:
    """List, download and import pretrained weights."""


@pretrained.command("list")
@options.json_option
def list_models(as_json: bool) -> None:
    """List the pretrained models and their test metrics."""
    from gluon_car.store.registry import read_manifest

    manifest = read_manifest()
    if as_json:
        print_json([{"name": name, **entry} for name, entry in manifest.items()])
        return
    metric_names = ("accuracy", "map", "map_unit_length")
    rows = [
        [name, entry["summary"], *(format_percent(entry["test"][key]) for key in metric_names)]
        for name, entry in manifest.items()
    ]
    print_table([["name", "", "accuracy", "mAP", "unit-length mAP"], *rows], left_column_count=2)
    click.echo("\nScores are on each test split, with `--precision float32`.")
    click.echo(f"ImageNet backbones, for `pretrained get`: {', '.join(BACKBONES)}")


@pretrained.command("get")
@click.argument("name")
@options.make_choice_option(
    "--source", ("huggingface", "gluoncv"), "Where to download a backbone.", default="huggingface"
)
def download_weights(name: str, source: str) -> None:
    """Download a model (a name, a URL or hf:owner/repository) or a backbone, and print its path."""
    from gluon_car.models.pretrained import read_weights_file, resolve_weights_path
    from gluon_car.store.model_file import read_model
    from gluon_car.store.registry import resolve_model_path

    # Reading the file validates it: both readers raise UserError if it is corrupt.
    if name in BACKBONES:
        path = resolve_weights_path(name, source)
        read_weights_file(path)
    else:
        path = resolve_model_path(name)
        read_model(path)
    click.echo(path)


@pretrained.command("import")
@click.argument("file", type=options.PATH)
def import_weights(file: Path) -> None:
    """Use a ResNet's .params or .safetensors file as this machine's ImageNet weights."""
    from gluon_car.models.pretrained import import_backbone_weights

    backbone, path = import_backbone_weights(file)
    click.echo(f"Training now initializes {backbone} from these weights. To undo, delete {path}")


@click.command()
@options.make_params_option(required=True)
@options.make_out_option("model.onnx, or model.safetensors for a float16 copy.", required=True)
@options.force_option
def export(params: str, out: Path, force: bool) -> None:
    """Export a model to ONNX, or to a float16 model file for publishing."""
    from gluon_car.api import models
    from gluon_car.base.hashing import compute_sha256

    path = models.export(params, out, force=force)
    click.echo(f"Wrote {path}: {path.stat().st_size / 1e6:.1f} MB, SHA-256 {compute_sha256(path)}")


COMMANDS = (pretrained, export)
