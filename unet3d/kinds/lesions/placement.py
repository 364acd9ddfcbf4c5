"""A box of a user's scan, with the mask of a new lesion in it. No voxel is resampled."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import nibabel as nib
import numpy as np
import torch

from unet3d.data.geometry.grid import from_ras, spacing_of, to_ras, voxel_sides
from unet3d.data.geometry.resample import resample_labels
from unet3d.data.lesions import measures
from unet3d.kinds.lesions.library import LesionLibrary
from unet3d.kinds.lesions.measures import Surroundings
from unet3d.kinds.lesions.sites import NewLesion, Site
from unet3d.data.modality import Units
from unet3d.data.preparation import masks
from unet3d.data.sample import Sample
from unet3d.data.vocabulary import label_named, show_labels
from unet3d.origin import Origin
from unet3d.pipeline.inputs.steps import Frame
from unet3d.pipeline.inputs.placing import InputPlacer, PlacedInputs
from unet3d.pipeline.inputs.prompt import Image, Insertion, Prompt
from unet3d.pipeline.inputs.reading import Input, checked_scan, open_mask
from unet3d.pipeline.inputs.scan import OWN_MASK
from unet3d.runtime.errors import InputError
from unet3d.structs import LESION_LEVEL, LESION_NOISE, MASK, REGION, SCAN, Volume

_SPACING_TOLERANCE = 0.3


class NoRoomError(InputError):
    """No place in a scan takes a lesion of the size that was asked for."""


@dataclass(frozen=True)
class Host:
    """The scan that gets a lesion."""

    subject: object  # What to call it in a message.
    stored: Volume  # On its file's axes, in its file's units.
    units: Units
    labels: np.ndarray  # In RAS on the scan's grid, as `region` is.
    region: np.ndarray | None = None

    @property
    def scan(self) -> Volume:
        """The scan in RAS, and in HU or RU."""
        return self.units.applied(to_ras(self.stored))


class LesionFrame(Frame):
    def __init__(
        self,
        host: Host,
        new: NewLesion,
        label: int,
        placer: "LesionPlacer",
        contrast: float | None,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(placer.settings, placer.geometry)
        self._host, self._label = host, label
        self._library, scan = placer.library, host.scan
        self._scan_affine, rim = scan.affine, placer.library.rim
        self._box = measures.widened(new.box, measures.reach_of(rim), scan.shape)
        self._values = scan.voxels[0][self._box].clip(*self.settings.window)
        sides = zip(new.box, self._box, strict=True)
        self.lesion = np.pad(new.mask, [(a.start - b.start, b.stop - a.stop) for a, b in sides])
        self._region = measures.grown(self.lesion, rim)

        # The network takes whole blocks of voxels, so the box's far sides are repeated.
        sizes = zip(self.lesion.shape, placer.block, strict=True)
        padding = [(0, -size % block) for size, block in sizes]
        normalised = self.settings.scale.normalise(self._values[None].astype(np.float32))[0]
        arrays = {
            SCAN: np.pad(normalised.astype(np.float32), padding, mode="edge"),
            MASK: np.pad(self.lesion, padding).astype(np.uint8),
            REGION: np.pad(self._region, padding),
        }
        self.tensors = {name: torch.from_numpy(each)[None, None] for name, each in arrays.items()}
        self.tensors |= self._level_and_noise(contrast, rng)
        self.settings = replace(self.settings, shape=arrays[SCAN].shape)

    def _level_and_noise(
        self, contrast: float | None, rng: np.random.Generator
    ) -> dict[str, torch.Tensor]:
        """Choose both in HU or RU, and return them on the model's scale."""
        library, scale = self._library, self.settings.scale
        shell = measures.shell_of(self.lesion, library.rim)
        around = Surroundings.of(self._values, shell if shell.any() else ~shell, scale.modality)
        level = library.level_in(around.level, rng) if contrast is None else around.level + contrast
        noise = around.noise * float(np.median(library.column("noise_ratio")))
        values = np.clip([[[[level - noise, level, level + noise]]]], *scale.window)
        low, middle, high = scale.normalise(values.astype(np.float32)).ravel().tolist()
        return {LESION_LEVEL: torch.tensor([middle]), LESION_NOISE: torch.tensor([high - low]) / 2}

    def _drawn(self, sample: Sample) -> np.ndarray:
        depth, height, width = self.lesion.shape
        return sample.voxels[0, :depth, :height, :width]

    def with_lesion(self, sample: Sample) -> np.ndarray:
        """Return the box with its new lesion, in HU or RU within the model's window."""
        return np.where(self._region, self._drawn(sample), self._values)

    def record(self, sample: Sample) -> dict[str, Any]:
        corner = [span.start for span in self._box]
        centre = (corner + measures.central_voxel(self.lesion))[::-1]
        spacing, modality = voxel_sides(self._scan_affine), self.settings.modality
        found = measures.measure(
            self.with_lesion(sample), self.lesion, spacing, self._library.rim, modality
        )
        lesion = {
            "centre_mm": nib.affines.apply_affine(self._scan_affine, centre).round(2).tolist(),
            "ml": round(int(self.lesion.sum()) * float(np.prod(spacing)) / 1000, 4),
            "contrast": found and round(found.contrast, 1),
        }
        return {"lesion": lesion}

    def restore(self, sample: Sample) -> Sample:
        host, stored = self._host, self._host.stored
        drawn = host.units.undone(self._drawn(sample))
        # The wider of the two types holds the scan's own values unchanged.
        voxels = to_ras(stored).voxels.astype(np.result_type(stored.voxels, drawn))
        voxels[0][self._box][self._region] = drawn[self._region]
        labels = host.labels[None].astype(np.uint16)
        labels[0][self._box][self.lesion] = self._label
        voxels, labels = from_ras(voxels, stored.affine), from_ras(labels, stored.affine)
        return Sample(voxels, stored.affine, labels, sample.description)


@dataclass(frozen=True)
class LesionPlacer(InputPlacer):
    library: LesionLibrary
    block: list[int]  # The network takes multiples of these sides.

    def open_label_map(self, name: str, image: Image) -> Input:
        labels = {} if name == REGION else self.library.labels
        return open_mask(name, image, labels, self.geometry, self.settings.trust)

    def place(self, prompt: Prompt, rng: np.random.Generator | None = None) -> PlacedInputs:
        assert rng is not None
        inputs = {OWN_MASK if name == MASK else name: v for name, v in prompt.inputs.items()}
        images = self._open(inputs)
        if OWN_MASK not in images and (own := self._labels_of_sample(inputs)):
            images[OWN_MASK] = own
        given = images[SCAN]
        stored, units = checked_scan(given, self._settings_for(images))
        scan = to_ras(stored)
        maps = {}
        for name in images.keys() & {OWN_MASK, REGION}:
            labels = self._label_map(name, images)
            masks.check_overlap(images[name].subject, labels, scan)
            maps[name] = resample_labels(labels, scan.affine, scan.shape).voxels[0]
        own_labels = maps.get(OWN_MASK, np.zeros(scan.shape, np.uint8))
        region = maps[REGION] > 0 if REGION in maps else None
        insertion = prompt.insertion or Insertion()
        frame = self.frame_in(
            Host(given.subject, stored, units, own_labels, region), insertion, rng
        )

        notices = self._notices(scan, insertion) + self.segment_notices(images)
        names, hosts = insertion.labels or self.library.labels, self.library.host_labels
        is_hosted = np.isin(own_labels, [label_named(host, names) or -1 for host in hosts]).any()
        if hosts and not (is_hosted or insertion.within or region is not None):
            notices.append(
                f"The training lesions lie in {', '.join(hosts)}, which some scans have no label "
                "for. Theirs go into any tissue of like values. Give --within or --regions."
            )
        # The shape is a patient's, whatever the scan and its labels are.
        return PlacedInputs(frame, frame.tensors, [given.volume.origin], [Origin()], notices)

    def frame_in(self, host: Host, insertion: Insertion, rng: np.random.Generator) -> LesionFrame:
        library, scan, settings = self.library, host.scan, self.settings
        names = insertion.labels or library.labels
        label = label_named(library.name, names)
        assert label is not None
        within = self._within(insertion.within, names, label)
        spacing = voxel_sides(scan.affine)
        described = (scan.voxels[0], spacing, settings.window, settings.modality)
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
        return LesionFrame(host, new, label, self, contrast, rng)

    def _within(self, wanted: str | None, names: Mapping[str, int], lesion: int) -> int | None:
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

    def _notices(self, scan: Volume, insertion: Insertion) -> list[str]:
        notices, geometry = list(insertion.notices), self.geometry
        ratios = np.divide(spacing_of(scan.affine), geometry.spacing)
        if np.abs(np.log(ratios)).max() > _SPACING_TOLERANCE:
            trained = " x ".join(f"{each:.3g}" for each in geometry.spacing)
            notices.append(
                f"Some scans have other voxels than the model's, which are {trained} mm. Their "
                "lesions have the right size, but a finer or coarser texture than real ones."
            )
        low, high = self.library.range_of("contrast")
        if insertion.contrast and (insertion.contrast[0] < low or high < insertion.contrast[1]):
            notices.append(
                f"--contrast goes beyond that of the training lesions, {low:.0f} to {high:.0f} "
                f"{geometry.modality.unit}. Each record says what its lesion got."
            )
        return notices
