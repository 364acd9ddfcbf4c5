"""Fill one of the templates: an HTML file that needs nothing else, or Markdown."""

import base64
import io
import re
from collections.abc import Callable
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from PIL import Image

from unet3d.runtime.console import printable
from unet3d.runtime.ownership import page_mark


def _data_url(picture: Image.Image) -> str:
    picture.save(content := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"


def _prose(text: str) -> Markup:
    """Messages put commands in backticks, for a terminal. A page sets them as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(printable(text)))))


def _environment(as_text: Callable[[str], str], autoescape: bool) -> Environment:
    return Environment(
        loader=PackageLoader("unet3d.reports"),
        autoescape=autoescape,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else as_text(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render_page(verb: str, title: str, name: str | None = None, **values: Any) -> str:
    """Fill the verb's template, or that of this `name`. Every value is escaped, and stays text."""
    environment = _environment(printable, autoescape=True)
    environment.filters |= {"data_url": _data_url, "prose": _prose}
    template = environment.get_template(f"{name or verb}.html")
    return template.render(mark=Markup(page_mark(verb)), title=title, **values) + "\n"


def _markdown_text(text: str) -> str:
    """Escape a text for one line of Markdown. An underscore inside a word needs no escape."""
    one_line = printable(re.sub(r"\s+", " ", text))
    return re.sub(r"[\\`*\[\]<>|&~$#]|\b_|_\b|:(?=//)", r"\\\g<0>", one_line)


def render_markdown(template_name: str, **values: Any) -> str:
    template = _environment(_markdown_text, autoescape=False).get_template(f"{template_name}.md")
    return re.sub(r"\n{3,}", "\n\n", template.render(**values)) + "\n"
