"""What values mean in each modality, and the modality that a channel's name stands for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unet3d.structs import Modality, Volume

# These percentiles of a scan become 0 and 1,000 RU. PET's lesions are small, and must not clip.
_PERCENTILES = {Modality.MR: (0.5, 99.5), Modality.PET: (0.5, 99.9)}
_FULL_SCALE = 1000
_MOST_VOXELS = 1_000_000
_BONE_ABOVE_HU = 200
# A structure lies in air or in bone if that makes up this share of its surroundings.
TISSUE_SHARE = 0.25
_WORDS = {
    Modality.CT: r"(cb|ce|nc|ld|p)?cta?",  # Not SPECT.
    Modality.PET: r"pe?t|suv|fdg|psma",
    Modality.MR: r"mr[ia]?|t[12](w|c|ce|gd|n|f)?|adc|dwi|flair|pd|swi|dce|hbv",
}


@dataclass(frozen=True)
class Units:
    """From one scan's stored values to its modality's unit, and back."""

    zero: float = 0.0
    step: float = 1.0

    @classmethod
    def of(cls, scan: Volume, modality: Modality) -> "Units":
        if modality.is_absolute:
            return cls()
        stride = int(np.ceil((scan.voxels.size / _MOST_VOXELS) ** (1 / 3)))
        values = scan.voxels[0, ::stride, ::stride, ::stride].astype(float)
        low = np.percentile(values, _PERCENTILES[modality][0])
        # Of what is above it, or the share of blank background would set the scale.
        above = values[values > low]
        high = np.percentile(above, _PERCENTILES[modality][1]) if above.size else low + 1
        return cls(float(low), float(high - low) / _FULL_SCALE)

    def applied(self, scan: Volume) -> Volume:
        if self == Units():
            return scan
        return Volume((scan.voxels.astype(np.float32) - self.zero) / self.step, scan.affine)

    def undone(self, voxels: np.ndarray) -> np.ndarray:
        return voxels if self == Units() else voxels * self.step + self.zero


def is_air(values: np.ndarray, modality: Modality) -> np.ndarray:
    return values < modality.body_above


def is_bone(values: np.ndarray, modality: Modality) -> np.ndarray:
    """Only in CT can bone be told by its value."""
    return values > (_BONE_ABOVE_HU if modality.is_absolute else np.inf)


def modality_named(name: str) -> Modality | None:
    for modality, words in _WORDS.items():
        if re.search(rf"(?<![a-z])({words})(?![a-z])", name, re.IGNORECASE):
            return modality
    return None


def is_contrast(word: str) -> bool:
    """Whether the whole word names a kind of image, as t1ce does and ct001 does not."""
    return any(re.fullmatch(words, word, re.IGNORECASE) for words in _WORDS.values())


def channel_modalities(names: Sequence[str], first: Modality) -> dict[str, Modality]:
    """The scan's own channel, and then the others. One whose name says nothing is like it."""
    further = {name: modality_named(name) or first for name in names[1:]}
    return {names[0] if names else first.name: first, **further}
