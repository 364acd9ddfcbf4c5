"""One case to the volume that the model sees, with every check on the way."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from unet3d.data.findings import UnusableError
from unet3d.data.formats.dicom.series import Series
from unet3d.data.formats.volumes import read_scan, read_volume
from unet3d.data.geometry.framing import Box, body_box, box_around, spacing_for, target_affine
from unet3d.data.geometry.grid import subdivided, to_ras
from unet3d.data.geometry.resample import coverage, resample, resample_labels
from unet3d.data.intensity import IntensityScale, scale_beside
from unet3d.data.modality import Units, channel_modalities
from unet3d.data.preparation import checks, masks
from unet3d.data.preparation.profile import Profile, profile_of
from unet3d.data.preparation.values import looks_like_hu, needs_scaling
from unet3d.structs import MASK, SOURCE, Case, Finding, Modality, Shape, Spacing, Volume, Window


@dataclass(frozen=True)
class Preprocessing:
    """With `spacing`, scans are cropped and padded to `shape`; without it, resized."""

    shape: Shape
    window: Window
    spacing: Spacing | None = None
    crop: str | None = None
    crop_label: int | None = None  # What `crop` stands for in this cohort's label maps.
    crop_margin: float = 0.0
    hu_slope: float = 1.0
    hu_intercept: float = 0.0
    check_hu: bool = True
    trust: str = "auto"  # Which of a NIfTI header's two orientations to believe.
    structures: tuple[str, ...] = ()  # The labels to read from a folder with one mask each.
    mask_alignment: str = "auto"
    intensity: IntensityScale | None = None
    label_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    channels: Sequence[str] = ()  # Their names, if the config gives any. The first is the scan.
    source_modality: str | None = None  # By default, the scan's.
    spacing_tolerance: float = 0.0  # An axis this near to `spacing` is not resampled.
    pooling: Sequence[int] = (1, 1, 1)  # Each voxel is the mean of such a block of finer ones.
    is_accepted: bool = False  # A run has begun on these scans, so no finer check refuses them.

    @property
    def scale(self) -> IntensityScale:
        return self.intensity or IntensityScale(self.window)

    @property
    def modality(self) -> Modality:
        return self.scale.modality

    @property
    def modalities(self) -> dict[str, Modality]:
        """Return each channel's modality, by the channel's name."""
        return channel_modalities(self.channels, self.modality)

    def scale_of(self, name: str) -> IntensityScale:
        """Return the intensity scale of a further image."""
        own = self.modalities | {SOURCE: self.source_modality}
        return scale_beside(self.scale, Modality(own.get(name) or self.modality))

    @property
    def scales(self) -> list[IntensityScale]:
        """Return each channel's intensity scale."""
        return [self.scale, *map(self.scale_of, self.channels[1:])]

    @property
    def crop_structures(self) -> tuple[str, ...]:
        return () if self.crop is None or self.crop == masks.BODY else (self.crop,)


@dataclass(frozen=True)
class Preprocessed:
    image: Volume
    mask: Volume | None
    other_images: dict[str, Volume]  # Its extra channels and its condition's images, by name.
    label_values: list[int]  # In the source, where even the smallest label shows.
    profile: Profile
    digest: str  # Of the source, so that it is the same on every machine.
    mask_warning: Finding | None  # About the mask's grid. The mask was placed by its header.
    valid: np.ndarray | None  # Where both the scan and its source exist, if it has one.


def digest_of(stored: Volume) -> str:
    checksum = zlib.crc32(np.ascontiguousarray(stored.voxels).view(np.uint8).data)
    grid = zlib.crc32(stored.affine.round(3).tobytes() + repr(stored.voxels.shape).encode())
    return f"{checksum:08x}{grid:08x}"


def _region(subject: object, scan: Volume, mask: Volume | None, settings: Preprocessing) -> Box:
    if settings.crop is None:
        return Box.whole(scan)
    box = None
    if settings.crop == masks.BODY:
        box = body_box(scan, settings.modality)
    elif mask is not None:
        labels, wanted = mask.voxels[0], settings.crop_label
        box = box_around(labels > 0 if wanted is None else labels == wanted, mask.affine, scan)
    if box is None:
        lacks = "no mask" if mask is None and settings.crop != masks.BODY else "no such voxels"
        found = f"cannot be cropped to {settings.crop!r}: it has {lacks}"
        raise UnusableError("no-crop", subject, found, "Change data.crop, or leave it out")
    return box if settings.spacing else box.grown(scan, settings.crop_margin)


def _finer(settings: Preprocessing) -> Preprocessing:
    """Return the settings of the grid that is pooled."""
    (depth, height, width), (a, b, c) = settings.shape, settings.pooling
    spacing = settings.spacing
    if spacing is not None:
        spacing = (spacing[0] / a, spacing[1] / b, spacing[2] / c)
    shape = (depth * a, height * b, width * c)
    return replace(settings, shape=shape, spacing=spacing, pooling=(1, 1, 1))


def place_scan(scan: Volume, affine: np.ndarray, settings: Preprocessing) -> Volume:
    """Bring a RAS scan onto the model's grid, in [-1, 1]."""
    scale, (a, b, c) = settings.scale, settings.pooling
    if max(settings.pooling) == 1:
        return resample(scan, affine, settings.shape, scale)
    linear = IntensityScale(scale.window)  # Blocks are averaged in HU or RU, as a scanner would.
    linear.padding_value = scale.padding_value
    fine = resample(scan, subdivided(affine, settings.pooling), _finer(settings).shape, linear)
    depth, height, width = settings.shape
    means = fine.voxels.reshape(1, depth, a, height, b, width, c).mean(axis=(2, 4, 6))
    low, high = scale.window
    return Volume(scale.normalise((means + 1) * ((high - low) / 2) + low), affine)


def frame(
    subject: object,
    scan: Volume,
    mask: Volume | None,
    settings: Preprocessing,
    is_scan: bool = True,
    source: Volume | None = None,
) -> tuple[np.ndarray, Box]:
    """The affine of the model's grid in this scan, and the part of the scan that it is aimed at."""
    if max(settings.pooling) > 1:  # The blocks of the finer grid, wherever that would lie.
        affine, region = frame(subject, scan, mask, _finer(settings), is_scan, source)
        return subdivided(affine, [1 / factor for factor in settings.pooling]), region
    no_body = settings.crop == masks.BODY and not is_scan
    region = Box.whole(scan) if no_body else _region(subject, scan, mask, settings)
    if source and (shared := box_around(np.ones(source.shape, bool), source.affine, scan)):
        region = region.within(shared)
    spacing = settings.spacing
    if spacing is not None:
        spacing = spacing_for(scan, spacing, settings.spacing_tolerance)
    return target_affine(scan, region, settings.shape, spacing), region


def read_masks(
    case: Case, stored: Volume, settings: Preprocessing, doubts: list[UnusableError]
) -> tuple[Volume | None, Volume | None]:
    """The case's labels, and the mask to crop to. They differ only in a folder of structures."""

    def read(path: Path) -> Volume:
        mask = masks.read_stored_mask(path, stored, settings.trust, settings.mask_alignment)
        mask, doubt = masks.align_mask(path, mask, stored, settings.mask_alignment)
        doubts.extend(filter(None, [doubt]))
        return masks.with_values_merged(mask, case.merged)

    if case.structures:
        drawn = to_ras(masks.draw_structures(case.structures, stored))
        return drawn, drawn
    scan, crop, labels = to_ras(stored), None, None
    if paths := masks.mask_files(case, settings.crop_structures):
        crop = labels = read(paths[0])
        masks.check_overlap(paths[0], crop, scan)
    if case.mask is not None and case.mask.is_dir() and settings.structures:
        labels = masks.merge_structures(map(read, masks.mask_files(case, settings.structures)))
        masks.check_overlap(case.mask, labels, scan)
    return labels, crop


def _dicom_facts(stored: Volume) -> tuple[str | None, bool]:
    """Return a series' Modality tag, and whether its header gives the values' unit."""
    return (stored.modality, stored.is_rescaled) if isinstance(stored, Series) else (None, False)


def in_units(name: str, path: object, stored: Volume, settings: Preprocessing) -> Volume:
    """Check an image other than the scan, and return it in RAS and in its modality's unit."""
    checks.check_grid(path, stored)
    checks.value_range(path, stored.voxels)
    image, modality = to_ras(stored), settings.scale_of(name).modality
    if name == SOURCE or name in settings.channels:  # A user's own input may be anything.
        key = "data.source_modality" if name == SOURCE else "the channel's name"
        tag, is_rescaled = _dicom_facts(stored)
        checks.check_values(
            path,
            image.voxels[0],
            slope=1,
            intercept=0,
            check_hu=settings.check_hu,
            tag=tag,
            is_rescaled=is_rescaled,
            expected=modality,
            key=key,
            is_declarable=False,
            is_accepted=settings.is_accepted,
        )
    return Units.of(image, modality).applied(image)


def as_declared(stored: Volume, settings: Preprocessing) -> Volume:
    """A scan for a trained model, in HU. It may be stored so, or as the training scans were."""
    slope, intercept = settings.hu_slope, settings.hu_intercept
    if not needs_scaling(checks.thin_out(stored.voxels[0]), slope, intercept):
        return stored
    return Volume(stored.voxels.astype(np.float32) * slope + intercept, stored.affine)


def place_image(
    name: str, path: object, image: Volume, affine: np.ndarray, settings: Preprocessing
) -> Volume:
    """A further image, in its units, meets the model's grid by world position."""
    grid = Volume(np.empty((1, *settings.shape), bool), affine)
    if box_around(np.ones(image.shape, bool), image.affine, grid) is None:
        fix = "Register it to its scan, and save it with that position in its header"
        raise UnusableError("no-overlap", path, "lies outside its scan", fix)
    return resample(image, affine, settings.shape, settings.scale_of(name))


def read_checked(case: Case, settings: Preprocessing) -> tuple[Volume, Volume]:
    """The scan as it is stored, and in RAS with any `hu_slope` and `hu_intercept` it needs."""
    subject = case.slices[0] if case.slices else case.image
    stored = read_scan(case, settings.trust)
    checks.check_thickness(subject, stored)
    checks.check_grid(subject, stored)
    scan, slope, intercept = to_ras(stored), settings.hu_slope, settings.hu_intercept
    (tag, is_rescaled), is_declared = _dicom_facts(stored), (slope, intercept) != (1, 0)
    if is_declared and settings.check_hu:
        values = checks.thin_out(scan.voxels[0])
        is_stated = is_rescaled and not looks_like_hu(values * slope + intercept)
        if is_stated or not needs_scaling(values, slope, intercept):
            slope, intercept = 1, 0
    checks.check_values(
        subject,
        scan.voxels[0],
        slope,
        intercept,
        settings.check_hu,
        tag,
        is_rescaled,
        settings.modality,
        is_declarable=not is_declared,
        is_accepted=settings.is_accepted,
    )
    if (slope, intercept) != (1, 0):
        scan = Volume(scan.voxels.astype(np.float32) * slope + intercept, scan.affine)
    return stored, scan


def preprocess(case: Case, settings: Preprocessing, is_in_units: bool = False) -> Preprocessed:
    """Read and check a case's files, lay the model's grid in its scan, and resample them to it."""
    stored, scan = read_checked(case, settings)
    if not is_in_units:
        scan = Units.of(scan, settings.modality).applied(scan)
    images, digests = {}, ""
    for name, path in case.images.items():
        if name != MASK:
            image = read_volume(path, settings.trust, case.components.get(name))
            images[name] = in_units(name, path, image, settings)
            digests += digest_of(image)
    source = images.get(SOURCE)

    grid_conflicts: list[UnusableError] = []  # Between a mask's header and its scan's.
    try:
        mask, crop = read_masks(case, stored, settings, grid_conflicts)
        affine, region = frame(case.image, scan, crop, settings, source=source)
    except UnusableError:
        if grid_conflicts and settings.mask_alignment != "world":
            raise grid_conflicts[0] from None  # The likelier cause.
        raise

    on_grid = resample_labels(mask, affine, settings.shape) if mask else None
    warning = None
    if grid_conflicts:
        warning = grid_conflicts[0].finding
    elif mask and on_grid and mask.voxels.any() and not on_grid.voxels.any():
        fix = "Check its header, and that data.shape and data.spacing can show it"
        warning = Finding(
            "empty-mask", str(case.mask), "has no label on the model's grid", fix, False
        )
    other_images = {
        name: place_image(name, case.images[name], image, affine, settings)
        for name, image in images.items()
    }
    grid = affine, settings.shape
    return Preprocessed(
        image=place_scan(scan, affine, settings),
        mask=on_grid,
        other_images=other_images,
        label_values=masks.label_values(mask) if mask else [],
        profile=profile_of(scan, checks.thin_out(scan.voxels[0]), region.extent(scan)),
        digest=digest_of(stored) + (digest_of(mask) if mask else "") + digests,
        mask_warning=warning,
        valid=coverage(scan, *grid) & coverage(source, *grid) if source else None,
    )
