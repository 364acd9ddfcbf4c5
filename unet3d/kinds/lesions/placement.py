"""Choose a lesion's place in a user's scan, and cut a box around it. No voxel is resampled."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import nibabel as nib
import numpy as np
import torch

from unet3d.data.geometry.components import Spans, grown, widened
from unet3d.data.geometry.grid import spacing_of, to_ras, voxel_sides
from unet3d.data.geometry.resample import resample_labels
from unet3d.data.intensity import IntensityScale
from unet3d.data.modality import Units
from unet3d.data.sample import Sample
from unet3d.data.vocabulary import label_named, show_labels
from unet3d.kinds.lesions import measures
from unet3d.kinds.lesions.condition import LESION_LEVEL, LESION_NOISE
from unet3d.kinds.lesions.library import LesionLibrary
from unet3d.kinds.lesions.sites import Site
from unet3d.origin import Origin
from unet3d.pipeline.inputs.given import GivenInputs
from unet3d.pipeline.inputs.reading import checked_scan
from unet3d.pipeline.inputs.steps import NoRoomError, PlacedInputs, Reorient, Step
from unet3d.runtime.errors import InputError
from unet3d.structs import MASK, REGION, SCAN, Geometry, Tensors, Volume

Range = tuple[float, float]
_LARGEST = 1e6
_SPACING_TOLERANCE = 0.3


def _as_range(name: str, value: Any) -> Range | None:
    if value is None:
        return None
    with suppress(TypeError, ValueError):
        low, high = np.broadcast_to(np.asarray(value, float), 2).tolist()
        if -_LARGEST < low <= high < _LARGEST:
            return low, high
    raise InputError(f"The {name} is {value!r}. Give a number, or two with the lower one first.")


@dataclass(frozen=True)
class Insertion:
    """The lesion to insert. Whatever is None is as in the training lesions."""

    volume: Range | None = None  # In ml.
    contrast: Range | None = None  # In HU or RU.
    within: str | None = None  # The name or the number of the label that is to hold it.

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Insertion":
        """Check a user's values. The volume and the contrast are each a number or a pair."""
        ml, within = _as_range("volume", options.get("volume")), options.get("within")
        if ml and ml[0] <= 0:
            raise InputError(f"The volume is {options['volume']!r}. Use more than 0 ml.")
        contrast = _as_range("contrast", options.get("contrast"))
        return cls(ml, contrast, None if within is None else str(within))


@dataclass(frozen=True)
class Host:
    """The scan that gets a lesion."""

    subject: object  # What to call it in a message.
    stored: Volume  # On its file's axes, in its file's units.
    units: Units
    labels: np.ndarray  # In RAS on the scan's grid, as `region` is.
    names: Mapping[str, int]  # Of those labels, with the lesion's own.
    region: np.ndarray | None = None

    @classmethod
    def of(cls, given: GivenInputs, names: Mapping[str, int]) -> "Host":
        stored, units = checked_scan(given.opened[SCAN], given.settings)
        scan = to_ras(stored)
        given.require_overlap(scan)
        labels, region = (
            None if each is None else resample_labels(each, scan.affine, scan.shape).voxels[0]
            for each in (given.kept_labels, given.label_maps.get(REGION))
        )
        labels = np.zeros(scan.shape, np.uint8) if labels is None else labels
        region = None if region is None else region > 0
        return cls(given.opened[SCAN].subject, stored, units, labels, names, region)

    @property
    def scan(self) -> Volume:
        """The scan in RAS, and in HU or RU."""
        return self.units.applied(to_ras(self.stored))


@dataclass(frozen=True)
class LesionBox(Step):
    """Between a RAS scan and a box around its new lesion."""

    host: Host
    box: Spans
    values: np.ndarray  # The scan within the box, in HU or RU within the model's window.
    lesion: np.ndarray
    library: LesionLibrary
    scale: IntensityScale

    @property
    def region(self) -> np.ndarray:
        """The lesion and its rim, which are all that changes."""
        return grown(self.lesion, self.library.rim)

    def tensors(self, block: Sequence[int]) -> Tensors:
        """The network takes whole blocks of voxels, so the box's far sides are repeated."""
        padding = [(0, -size % side) for size, side in zip(self.lesion.shape, block, strict=True)]
        normalised = self.scale.normalise(self.values[None].astype(np.float32))[0]
        arrays = {
            SCAN: np.pad(normalised.astype(np.float32), padding, mode="edge"),
            MASK: np.pad(self.lesion, padding).astype(np.uint8),
            REGION: np.pad(self.region, padding),
        }
        return {name: torch.from_numpy(each)[None, None] for name, each in arrays.items()}

    def level_and_noise(self, contrast: float | None, rng: np.random.Generator) -> Tensors:
        """Choose both in HU or RU, and return them on the model's scale."""
        library, scale = self.library, self.scale
        shell = measures.shell_of(self.lesion, library.rim)
        shell = shell if shell.any() else ~shell
        around = measures.Surroundings.of(self.values, shell, scale.modality)
        level = library.level_in(around.level, rng) if contrast is None else around.level + contrast
        noise = around.noise * float(np.median(library.column("noise_ratio")))
        values = np.clip([[[[level - noise, level, level + noise]]]], *scale.window)
        low, middle, high = scale.normalise(values.astype(np.float32)).ravel().tolist()
        return {LESION_LEVEL: torch.tensor([middle]), LESION_NOISE: torch.tensor([high - low]) / 2}

    def _drawn(self, sample: Sample) -> np.ndarray:
        depth, height, width = self.lesion.shape
        return sample.voxels[0, :depth, :height, :width]

    def undo(self, sample: Sample) -> Sample:
        host, region = self.host, self.region
        scan, drawn = to_ras(host.stored), host.units.undone(self._drawn(sample))
        # The wider of the two types holds the scan's own values unchanged.
        voxels = scan.voxels.astype(np.result_type(scan.voxels, drawn))
        voxels[0][self.box][region] = drawn[region]
        labels = host.labels[None].astype(np.uint16)
        labels[0][self.box][self.lesion] = label_named(self.library.name, host.names)
        return replace(sample, voxels=voxels, affine=scan.affine, labels=labels)

    def record(self, sample: Sample) -> dict[str, Any]:
        affine, corner = to_ras(self.host.stored).affine, [span.start for span in self.box]
        centre, spacing = (corner + measures.central_voxel(self.lesion))[::-1], voxel_sides(affine)
        values = np.where(self.region, self._drawn(sample), self.values)
        found = measures.measure(
            values, self.lesion, spacing, self.library.rim, self.scale.modality
        )
        lesion = {
            "centre_mm": nib.affines.apply_affine(affine, centre).round(2).tolist(),
            "ml": round(int(self.lesion.sum()) * float(np.prod(spacing)) / 1000, 4),
            "contrast": found and round(found.contrast, 1),
        }
        return {"lesion": lesion}


def _within(wanted: str | None, names: Mapping[str, int], lesion: int | None) -> int | None:
    if wanted is None:
        return None
    value = int(wanted) if wanted.isdecimal() else label_named(wanted, names)
    if value is None or value in (0, lesion):
        others = {name: value for name, value in names.items() if value not in (0, lesion)}
        raise InputError(
            f"--within is {wanted!r}. Give the name or the number of the organ that is to hold "
            f"the lesions. The masks' other labels are: {show_labels(others) or 'none'}."
        )
    return value


def around_new_lesion(
    host: Host,
    insertion: Insertion,
    library: LesionLibrary,
    scale: IntensityScale,
    block: Sequence[int],
    rng: np.random.Generator,
) -> PlacedInputs:
    """The network takes multiples of `block`."""
    scan, names = host.scan, host.names
    within = _within(insertion.within, names, label_named(library.name, names))
    described = (scan.voxels[0], voxel_sides(scan.affine), scale.window, scale.modality)
    site = Site.of(library, *described, host.labels, names, within, host.region)
    low, high = insertion.volume or library.range_of("ml")
    if (new := site.new_lesion((low, high), rng)) is None:
        where = "where real ones lie"
        if site.confines is not None:
            where = "in its region" if within is None else f"within {insertion.within}"
        size = f"{low:g}" if low == high else f"{round(low, 2):g} to {round(high, 2):g}"
        raise NoRoomError(
            f"{host.subject} had no room for a {library.name} of {size} ml {where}, clear of "
            "air, bone and other labels. Try a smaller --volume."
        )
    contrast = insertion.contrast and float(rng.uniform(*insertion.contrast))
    box = widened(new.box, measures.reach_of(library.rim), scan.shape)
    margins = [(a.start - b.start, b.stop - a.stop) for a, b in zip(new.box, box, strict=True)]
    values, lesion = scan.voxels[0][box].clip(*scale.window), np.pad(new.mask, margins)
    cut = LesionBox(host, box, values, lesion, library, scale)
    tensors = cut.tensors(block) | cut.level_and_noise(contrast, rng)
    depth, height, width = tensors[SCAN].shape[2:]
    steps = [Reorient(host.stored.affine), cut]
    # The shape comes from patients' lesions, whatever the scan and its labels are.
    origins = [Origin()]
    return PlacedInputs(scan.affine, (depth, height, width), tensors, steps, (), origins, origins)


def notices_for(
    host: Host, insertion: Insertion, library: LesionLibrary, geometry: Geometry
) -> list[str]:
    notices = []
    ratios = np.divide(spacing_of(to_ras(host.stored).affine), geometry.spacing)
    if np.abs(np.log(ratios)).max() > _SPACING_TOLERANCE:
        trained = " x ".join(f"{each:.3g}" for each in geometry.spacing)
        notices.append(
            f"Some scans have other voxels than the model's, which are {trained} mm. Their "
            "lesions have the right size, but a finer or coarser texture than real ones."
        )
    low, high = library.range_of("contrast")
    if insertion.contrast and (insertion.contrast[0] < low or high < insertion.contrast[1]):
        notices.append(
            f"--contrast goes beyond that of the training lesions, {low:.0f} to {high:.0f} "
            f"{geometry.modality.unit}. Each record says what its lesion got."
        )
    organs = library.host_labels
    is_hosted = np.isin(host.labels, [label_named(name, host.names) or -1 for name in organs]).any()
    if organs and not (is_hosted or insertion.within or host.region is not None):
        notices.append(
            f"The training lesions lie in {', '.join(organs)}, which some scans have no label "
            "for. Theirs go into any tissue of like values. Give --within or --regions."
        )
    return notices
