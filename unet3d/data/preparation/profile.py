"""The few facts about a scan that outlive its preprocessing, and duplicates found from them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from unet3d.data.geometry.grid import spacing_of
from unet3d.structs import Modality, Volume

PERCENTILES = (0.5, 25, 50, 75, 99.9)
_SIGNATURE_VOXELS = 256
_SAME_WITHIN_HU = 1  # A float scan and its integer copy differ by rounding.


@dataclass(frozen=True)
class Profile:
    """Triples are (depth, height, width). `field_of_view` is in mm, after any crop."""

    shape: list[int]
    spacing: list[float]
    field_of_view: list[float]
    percentiles: list[float]
    signature: str  # Some of its voxels, in hex.


def profile_of(scan: Volume, sample: np.ndarray, field_of_view: np.ndarray) -> Profile:
    """Summarise a RAS scan from `sample`, an even sample of its voxels in the modality's unit."""
    values = np.clip(sample, Modality.CT.air, np.iinfo(np.int16).max)
    middle = values[tuple(slice(size // 4, size - size // 4) for size in values.shape)].ravel()
    picks = middle[np.linspace(0, len(middle) - 1, _SIGNATURE_VOXELS).astype(int)]
    return Profile(
        shape=list(scan.voxels.shape[1:]),
        spacing=list(spacing_of(scan.affine)),
        field_of_view=field_of_view.tolist(),
        percentiles=np.percentile(values, PERCENTILES).tolist(),
        signature=np.rint(picks).astype("<i2").tobytes().hex(),
    )


def duplicates(profiles: Mapping[str, Profile]) -> Iterator[tuple[str, str]]:
    """Yield (copy, original) names, whatever orientation and type each was saved in."""
    names = list(profiles)
    packed = bytes.fromhex("".join(profile.signature for profile in profiles.values()))
    signatures = np.frombuffer(packed, "<i2").reshape(-1, _SIGNATURE_VOXELS).astype(np.int32)
    totals = signatures.sum(axis=1)
    # A blank middle says nothing about the rest of a scan.
    for index in np.flatnonzero(np.ptp(signatures, axis=1) > _SAME_WITHIN_HU):
        near = np.flatnonzero(
            np.abs(totals[:index] - totals[index]) <= _SAME_WITHIN_HU * _SIGNATURE_VOXELS
        )
        alike = near[np.abs(signatures[near] - signatures[index]).max(axis=1) <= _SAME_WITHIN_HU]
        for other in alike:
            if profiles[names[other]].shape == profiles[names[index]].shape:
                yield names[index], names[other]
                break
