"""Rendering of self-contained HTML pages from the Jinja templates in `templates`."""

import base64
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gluon_car.base.atomic_write import create_signature_predicate, write_bytes

type ThumbnailLoader = Callable[[int], bytes]  # an entry's ID -> its PNG

_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


def write_html_page(path: Path, template_name: str, generator: str, **context: Any) -> None:
    """Render `template_name` with `context`, escaping all values, and write it to `path`.

    The write is atomic. `generator` is stored in the meta tag that `is_generated_page` checks.
    """
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATE_DIRECTORY),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["basename"] = lambda text: Path(text).name
    html = environment.get_template(template_name).render(generator=generator, **context)
    write_bytes(path, html.encode(errors="replace"))


def is_generated_page(path: Path, generator: str) -> bool:
    """Return whether `write_html_page` wrote the file at `path` with `generator`."""
    return create_signature_predicate(f'name="generator" content="{generator}"')(path)
