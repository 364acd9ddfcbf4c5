"""The audit as one HTML file that needs nothing else."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape

import numpy as np
from PIL import Image

from unet3d.audit.result import Audit
from unet3d.data.cache import CachedCase
from unet3d.data.grid import to_hounsfield
from unet3d.runtime.console import printable
from unet3d.sampling.montage import display_window, planes
from unet3d.structs import Geometry, Volume

MARK = '<!doctype html>\n<meta name="generator" content="unet3d audit, format 1">'
_SIZE = 128
_OUTLINE = (255, 176, 0)
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2rem auto; max-width: 84rem;
  padding: 0 1rem; }
h1, td, figcaption { overflow-wrap: anywhere; }
h1 { font-size: 1.4rem; }
table { border-collapse: collapse; }
th, td { border-bottom: 1px solid #ccc; padding: .35rem .9rem .35rem 0;
  text-align: left; vertical-align: top; }
.error { color: #b00020; font-weight: 600; white-space: nowrap; }
.note { color: #7a5200; font-weight: 600; white-space: nowrap; }
main { display: grid; gap: 1.2rem;
  grid-template-columns: repeat(auto-fill, minmax(min(392px, 100%), 1fr)); }
figure { margin: 0; }
figure div { align-items: center; background: #222; display: flex; gap: 4px;
  justify-content: space-around; }
img { min-width: 0; }
small { color: #555; display: block; }
"""


def _text(value: object) -> str:
    return escape(printable(str(value)))


def _outlined(picture: Image.Image, mask: Image.Image) -> Image.Image:
    inside = np.pad(np.array(mask) > 127, 1, mode="edge")
    interior = inside[:-2, 1:-1] & inside[2:, 1:-1] & inside[1:-1, :-2] & inside[1:-1, 2:]
    pixels = np.array(picture.convert("RGB"))
    pixels[inside[1:-1, 1:-1] & ~interior] = _OUTLINE
    return Image.fromarray(pixels)


def _pictures(cached: CachedCase, audit: Audit) -> Iterable[str]:
    settings, (depth, height, width) = audit.settings, cached.spacing
    volume = to_hounsfield(
        cached.load(), Geometry(settings.shape, (depth, height, width), settings.window)
    )
    pictures = planes(volume, display_window(settings.window), _SIZE)
    if (mask := cached.load_mask()) is not None:
        outlines = planes(Volume(mask > 0, volume.affine), (0, 1), _SIZE)
        pictures = list(map(_outlined, pictures, outlines))
    for picture, plane in zip(pictures, ("axial", "coronal", "sagittal"), strict=True):
        picture.save(content := io.BytesIO(), "PNG")
        encoded = base64.b64encode(content.getvalue()).decode()
        yield f'<img alt="{plane}" src="data:image/png;base64,{encoded}">'


def _figure(cached: CachedCase, audit: Audit) -> str:
    profile = audit.survey.profiles[cached.name]
    shape = " &times; ".join(map(str, profile.shape))
    spacing = " &times; ".join(f"{each:.2f}" for each in profile.spacing)
    notes = [each.code for each in audit.findings if each.subject in (cached.name, cached.source)]
    return (
        f"<figure><div>{''.join(_pictures(cached, audit))}</div><figcaption>{_text(cached.name)} "
        f'<span class="note">{_text(", ".join(notes))}</span>'
        f"<small>{audit.sides[cached.name]}; stored as {shape} at {spacing} mm</small>"
        "</figcaption></figure>"
    )


def _row(cells: Sequence[str], tag: str = "td") -> str:
    return "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in cells)


def render(audit: Audit) -> str:
    parts = [
        f'{MARK}\n<html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>Audit of {_text(audit.data.root)}</title><style>{_STYLE}</style>",
        f"<h1>Audit of {_text(audit.data.root)}</h1>",
        f"<p>{_text(audit.summary())}</p><h2>Findings</h2>",
    ]
    if audit.findings:
        parts.append(f"<table><tr>{_row(['Kind', 'File', 'Found', 'Fix'], 'th')}</tr>")
        for each in audit.findings:
            kind = f'<td class="{"error" if each.fatal else "note"}">{each.code}</td>'
            parts.append(f"<tr>{kind}{_row([each.subject, each.found, each.fix])}</tr>")
        parts.append("</table>")
    else:
        parts.append("<p>None.</p>")
    if audit.fingerprint is not None:
        header, *rows = audit.fingerprint.rows()
        parts += [f"<h2>Fingerprint</h2><table><tr>{_row(header, 'th')}</tr>"]
        parts += [*(f"<tr>{_row(row)}</tr>" for row in rows), "</table>"]
        parts += [
            f"<h2>As the model will see them</h2><p>{_text(audit.grid())} Middle axial, coronal "
            "and sagittal slices, with the patient's right on the left. Masks are outlined.</p>",
            "<main>",
            *(_figure(cached, audit) for cached in audit.survey.cached.values()),
            "</main>",
        ]
    return "\n".join([*parts, "</html>\n"])
