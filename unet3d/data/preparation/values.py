"""Whether values can be a modality's, and if not, what was likely done to them."""

from dataclasses import dataclass

import numpy as np

from unet3d.structs import Modality

_AIR = Modality.CT.air
_TRUE_AIR, _FAT, _SOFT_TISSUE = (-1050, -950), (-125, -80), (20, 75)
NOTICEABLE_HU = 80  # Scanners and windows move air by less.


@dataclass(frozen=True)
class Fault:
    looks_like: str
    scaling: tuple[float, float] | None = None  # The slope and the intercept that undo it.
    fix: str | None = None  # If no scaling can.


SCALED = Fault("a scan that was already scaled, or cast to bytes")
UNKNOWN = Fault("rescaled CT")


def _share(values: np.ndarray, low: float, high: float) -> float:
    return int(np.count_nonzero((values >= low) & (values <= high))) / max(values.size, 1)


def _has_tissue_near_1024(values: np.ndarray) -> bool:
    """Bone is spread over all higher values. A peak there is soft tissue, shifted."""
    peak = _share(values, 850, 1150)
    return peak > 0.08 and peak > 3 * _share(values, 400, 700) + 3 * _share(values, 1400, 1700)


def _is_mostly_air(values: np.ndarray) -> bool:
    """Recognise a scan that is nearly all air, as masked lungs are, whatever the mask's fill."""
    fills = values.min(), 0
    return any(
        _share(each, -1100, -400) > 0.7 and _share(each, -np.inf, -1100) < 0.005
        for each in (values, values[~np.isin(values, fills)])
    )


def looks_like_hu(values: np.ndarray) -> bool:
    """CT has air or fat, which are negative, and is mostly soft tissue or nearly all air."""
    has_negatives = _share(values, -np.inf, -500) > 0.005 or _share(values, -200, -30) > 0.01
    soft_share = _share(values[values > -500], -200, 300)
    is_plausible = soft_share > 0.35 or _is_mostly_air(values)
    return has_negatives and is_plausible and not _has_tissue_near_1024(values)


def _fits_better(mended: np.ndarray, values: np.ndarray, ratio: float = 3) -> bool:
    """Whether `ratio` times as much of `mended` lies where both fat and soft tissue must."""
    after, before = ((_share(e, *_FAT), _share(e, *_SOFT_TISSUE)) for e in (mended, values))
    # In a lean patient, a wrong scaling finds more "fat" too, but loses the muscle.
    keeps_muscle = after[1] > 0.9 * before[1]
    return min(after) > max(ratio * min(before), 0.01) and keeps_muscle and looks_like_hu(mended)


def _miscalibration(values: np.ndarray) -> Fault | None:
    """Try the offset and the factor that would make air of the darkest values.

    Those may as well be padding, lung or a window's edge, so the tissues have to agree.
    """
    low, high = np.percentile(values, (1, 95))
    darkest = values[values <= low + (high - low) / 5]
    lower, air = np.percentile(darkest, (5, 35)).tolist()
    is_lung = _AIR < air < -600 and air - lower > 50
    if abs(air - _AIR) < NOTICEABLE_HU or is_lung:
        return None
    offset = 1024 * round((air - _AIR) / 1024)  # As a scanner or an unsigned type would add.
    if abs(air - _AIR - offset) > NOTICEABLE_HU / 2:
        offset = int(round(air - _AIR, -1))
    # After so large a shift, muscle alone tells, however little fat there is.
    has_muscle = _share(values - offset, *_SOFT_TISSUE) > 0.08 > 4 * _share(values, *_SOFT_TISSUE)
    if (offset % 1024 == 0 and has_muscle) or _fits_better(values - offset, values):
        return Fault(f"CT with an offset of {offset}", (1, -offset))
    # Padding leaves a gap below true air, or else true air is there too.
    below = _share(values, 0.95 * air, _AIR - NOTICEABLE_HU)
    is_stretched = below > max(_share(values, *_TRUE_AIR), 0.002)
    is_far = air < 0 and abs(air - _AIR) > 2 * NOTICEABLE_HU
    if is_far and _fits_better(values * (_AIR / air), values, 0.8 if is_stretched else 2):
        slope = float(f"{_AIR / air:.2g}")
        return Fault(f"CT that was multiplied by {1 / slope:.2g}", (slope, 0))
    return None


def _wrapping(values: np.ndarray, bits: int) -> Fault | None:
    is_high = values >= 2 ** (bits - 1)
    signed = values - is_high * np.float32(2**bits)
    # Dense bone reaches 2048, so with 12 bits the tissues have to agree.
    if is_high.mean() > 0.005 and (
        looks_like_hu(signed) if bits == 16 else _fits_better(signed, values)
    ):
        fix = (
            f"subtract {2**bits} from its values above {2 ** (bits - 1) - 1}, and save it as int16"
        )
        return Fault("CT whose negative values have wrapped around in an unsigned type", fix=fix)
    return None


def ct_fault(values: np.ndarray) -> Fault | None:
    """Return None for HU, and `UNKNOWN` for values that are not HU for no known reason."""
    if looks_like_hu(values):
        is_in_place = _share(values, *_TRUE_AIR) > 0.05 and _share(values, *_SOFT_TISSUE) > 0.02
        return _wrapping(values, 16) or (None if is_in_place else _miscalibration(values))
    if values.min() > -50 and values.max() < 300:
        return SCALED
    if _has_tissue_near_1024(values) and _share(values, -1100, -500) < 0.01:
        return Fault("CT with an offset of 1024", (1, -1024))
    return _wrapping(values, 16) or _wrapping(values, 12) or _miscalibration(values) or UNKNOWN


def relative_fault(values: np.ndarray) -> Fault | None:
    """MR and PET may have any scale. Only a cluster at the far end of 16 bits is impossible."""
    low, high = values.min(), values.max()
    if low >= 0 and high < 2**16:
        if _share(values, 60_000, high) > 0.001 and not _share(values, 2**15, 60_000):
            fix = "subtract 65536 from its values above 32767, and save it as int16"
            return Fault("a scan whose negative values have wrapped around", fix=fix)
    elif low >= -(2**15) and 30_000 < high < 2**15:
        wrapped = _share(values, low, -(2**14))
        if 3 * _share(values, -(2**13), -500) < wrapped < 0.25:
            fix = "add 65536 to its negative values, and save it as uint16"
            return Fault("a scan whose highest values have wrapped around", fix=fix)
    return None


def needs_scaling(values: np.ndarray, slope: float, intercept: float) -> bool:
    """A declared scaling spares scans that are in HU, unless it is too slight to tell them by."""
    moved = max(abs(_AIR * slope + intercept - _AIR), abs(intercept))
    return moved > 0 and (moved < NOTICEABLE_HU or ct_fault(values) is not None)
