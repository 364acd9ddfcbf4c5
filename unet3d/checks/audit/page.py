"""The audit as one HTML file that needs nothing else."""

from collections.abc import Iterable, Iterator
from functools import partial

from PIL import Image

from unet3d.checks.audit.result import Audit
from unet3d.data.geometry.grid import on_grid
from unet3d.data.preparation.cache import CachedCase
from unet3d.data.preparation.preprocess import Preprocessing
from unet3d.data.vocabulary import name_labels
from unet3d.reports.montage import display_window, legend, planes
from unet3d.reports.pages import render_page
from unet3d.structs import MASK, VALID, Geometry

_SIZE = 128


def _pictures(
    cached: CachedCase, settings: Preprocessing
) -> Iterator[Iterable[tuple[str, Image.Image]]]:
    """A row for the scan, and one for each further image."""
    depth, height, width = cached.spacing
    for name in (None, *(each for each in cached.images if each not in (MASK, VALID))):
        scale = settings.scale_of(name) if name else settings.scale
        geometry = Geometry(settings.shape, (depth, height, width), scale.window, scale.modality)
        volume = on_grid(scale.denormalise(cached.load(image=name)), geometry)
        pictures = planes(volume, display_window(geometry), _SIZE, cached.load_mask())
        yield zip(("axial", "coronal", "sagittal"), pictures, strict=True)


def render(audit: Audit) -> str:
    pictures = partial(_pictures, settings=audit.settings)
    found = audit.survey
    names = name_labels([*found.cached.values()], found.listing.labels)
    key = legend(names, 6 * _SIZE) if len(names) > 1 else None
    title = f"Audit of {audit.data.root}"
    settings = audit.settings
    window = display_window(Geometry(settings.shape, (1, 1, 1), settings.window, settings.modality))
    exhibits = [(each, planes(each.volume, window, 2 * _SIZE)) for each in audit.exhibits]
    return render_page(
        "audit", title, audit=audit, pictures=pictures, legend=key, exhibits=exhibits
    )
