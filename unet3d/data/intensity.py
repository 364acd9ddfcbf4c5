"""Between a modality's unit, such as HU, and the range from -1 to 1 that a model sees."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from unet3d.runtime.errors import InputError
from unet3d.runtime.plugins import TARGET, instantiate, portable, source_of
from unet3d.structs import AIR_MARGIN, Modality, Window

AIR_HU = Modality.CT.air
FEWEST_LEVELS = 32  # A window with fewer whole values than this is never rounded to them.
_DENSE_BONE_HU = 1000
_TABLE = 4096
DEFAULT_SCALE = {TARGET: "unet3d.IntensityScale"}


class IntensityScale:
    """Spreads the window evenly. A subclass overrides both methods, as each other's inverse."""

    modality = Modality.CT
    padding_value: float = AIR_HU  # What lies beyond a scan.
    cache_key: str | None = None  # Set for a scale that is not the default one.

    def __init__(self, window: Window) -> None:
        self.window = window

    def normalise(self, values: np.ndarray) -> np.ndarray:
        """From a volume's HU or RU to [-1, 1]."""
        low, high = self.window
        return (np.clip(values, low, high) - low) * (2 / (high - low)) - 1

    def denormalise(self, voxels: np.ndarray) -> np.ndarray:
        """Back again, in the type that samples are written in. `voxels` may exceed [-1, 1]."""
        low, high = self.window
        return self.as_written((np.clip(voxels, -1, 1) + 1) * ((high - low) / 2) + low)

    def as_written(self, values: np.ndarray) -> np.ndarray:
        """Whole HU as int16, and anything else as float32."""
        if self.modality.is_absolute and self.window[1] - self.window[0] >= FEWEST_LEVELS:
            return np.rint(values).astype(np.int16)
        return values.astype(np.float32)


class StretchedScale(IntensityScale):
    """Gives soft tissue more of the range, by adding an S-curve to the linear scale.

    Fat and muscle differ by a twentieth of a wide window, which the noise would hide until the
    last steps. `share` of the range goes to the curve, which rises within `centre` ± `width` HU.

    The lowest value of the window lies `air_margin` below all others, and everything in that gap
    is read back as the lowest value. So a small error cannot lift flat air off it.
    """

    def __init__(
        self,
        window: Window,
        centre: float = 0.0,
        width: float = 110.0,
        share: float = 0.4,
        air_margin: float = 0.0,
    ) -> None:
        super().__init__(window)
        settings = (centre, width, share)
        if not ({type(v) for v in settings} <= {int, float} and width >= 1 and 0 <= share < 1):
            raise InputError(
                f"data.intensity has the centre, width and share {settings}. Use a centre in HU, a "
                "width of 1 HU or more, and a share from 0 to below 1."
            )
        if type(air_margin) not in (int, float) or not 0 <= air_margin <= 0.5:
            raise InputError(f"data.intensity.air_margin is {air_margin!r}. Use 0 to 0.5.")
        self._hounsfield = np.linspace(*window, _TABLE)
        curve = np.tanh((self._hounsfield - centre) / width)
        # Teeth and metal are rare, so values above dense bone get a quarter of the room.
        ramp = self._hounsfield - 0.75 * np.maximum(self._hounsfield - _DENSE_BONE_HU, 0)
        # A curve that lies outside the window is flat, and so adds nothing.
        mixed = (1 - share) * np.interp(ramp, (ramp[0], ramp[-1]), (-1, 1)) + share * curve
        self._voxels = np.interp(mixed, (mixed[0], mixed[-1]), (air_margin - 1, 1))
        if air_margin:
            self._hounsfield[0] += (self._hounsfield[1] - self._hounsfield[0]) / 2
            self._hounsfield = np.insert(self._hounsfield, 0, window[0])
            self._voxels = np.insert(self._voxels, 0, -1)

    def normalise(self, values: np.ndarray) -> np.ndarray:
        return np.interp(values, self._hounsfield, self._voxels).astype(np.float32)

    def denormalise(self, voxels: np.ndarray) -> np.ndarray:
        return self.as_written(np.interp(voxels, self._voxels, self._hounsfield))


class AirMarginScale(StretchedScale):
    """Has the margin below air, and does not stretch soft tissue."""

    def __init__(self, window: Window, air_margin: float = AIR_MARGIN) -> None:
        super().__init__(window, share=0.0, air_margin=air_margin)


def denormalise_tensor(scale: IntensityScale, voxels: torch.Tensor) -> torch.Tensor:
    """By interpolation in a table, so that any scale has gradients, and nothing is rounded."""
    values = np.linspace(*scale.window, _TABLE, dtype=np.float32)
    knots = scale.normalise(values.reshape(1, 16, 16, 16).copy()).ravel()
    knots, first = np.unique(knots.astype(np.float32), return_index=True)
    known, wanted = (torch.from_numpy(each).to(voxels.device) for each in (knots, values[first]))
    voxels = voxels.float().clamp(float(knots[0]), float(knots[-1]))
    below = torch.searchsorted(known, voxels.detach().contiguous()).clamp(1, len(known) - 1) - 1
    return wanted[below].lerp(wanted[below + 1], (voxels - known[below]) / known.diff()[below])


def _require_sound(scale: IntensityScale, window: Window) -> None:
    kind, ramp = type(scale), np.linspace(*window, 64, dtype=np.float32).reshape(1, 4, 4, 4)
    normalised, allowed = scale.normalise(ramp.copy()), min(np.ptp(ramp) / 2 / FEWEST_LEVELS, 1)
    if kind.normalise is IntensityScale.normalise:
        problem = "must define normalise and denormalise, spelt so"
    elif not np.abs(normalised).max() < 1.001:
        problem = "must bring data.window within -1 to 1"
    elif not (error := np.abs(scale.denormalise(normalised) - ramp).max()) <= allowed:
        moved = f"{error:.4g} {scale.modality.unit}"
        problem = f"moves values by up to {moved}. Its denormalise must undo its normalise"
    else:
        return
    raise InputError(f"data.intensity.{TARGET}: {kind.__name__} {problem}.")


def make_scale(
    settings: Mapping[str, Any], window: Window, modality: Modality = Modality.CT
) -> IntensityScale:
    scale = instantiate("data.intensity", settings, IntensityScale, window=window)
    if modality is not Modality.CT:
        scale.modality, scale.padding_value = modality, modality.air
    if type(scale) is not IntensityScale:
        _require_sound(scale, window)
        described = json.dumps({**settings, TARGET: portable(settings[TARGET])}, sort_keys=True)
        source = b"".join(source_of(type(scale)).values())
        scale.cache_key = hashlib.sha256(described.encode() + source).hexdigest()
    return scale


def scale_beside(scale: IntensityScale, modality: Modality) -> IntensityScale:
    """Return a further image's intensity scale: the scan's for one modality, else the default."""
    if modality is scale.modality:
        return scale
    return make_scale(DEFAULT_SCALE, modality.window, modality)
