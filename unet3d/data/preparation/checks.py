"""Is this volume a scan of the expected modality, on a grid that makes sense?"""

import math

import numpy as np

from unet3d.data.findings import OR_NO_CT, UnusableError, show_shape
from unet3d.data.geometry.grid import spacing_of
from unet3d.data.preparation.values import Fault, ct_fault, looks_like_hu, relative_fault
from unet3d.structs import Modality, Volume

FEWEST_SLICES = 4
_FEW_LABELS = 8
_SPACING_MM = (0.01, 50.0)
_LONGEST_MM = 3000
_SAMPLE_VOXELS = 200_000
_DECLARE = "declare it with data.hu_slope and data.hu_intercept (HU = value * slope + intercept)"
_OVERRIDE = "data.check_hu=false takes the values as they are"


def check_grid(subject: object, volume: Volume) -> None:
    with np.errstate(all="ignore"):
        spacing = np.array(spacing_of(volume.affine))
        # 1 for axes at right angles, and still 0.87 at a gantry tilt of 30 degrees.
        squareness = abs(np.linalg.det(volume.affine[:3, :3] / spacing[::-1]))
    if (
        not (np.abs(volume.affine) < 1e7).all()
        or not ((spacing >= _SPACING_MM[0]) & (spacing <= _SPACING_MM[1])).all()
        or (spacing * volume.voxels.shape[1:]).max() > _LONGEST_MM
    ):
        shown = " x ".join(f"{each:.4g}" for each in spacing[::-1])
        found = f"has voxels of {shown} mm at {volume.affine[:3, 3].tolist()}"
        raise UnusableError("bad-spacing", subject, found, "Mend the header's spacing and units")
    if not squareness > 0.5:
        found = "has axes that are far from right angles"
        raise UnusableError("bad-spacing", subject, found, "Convert it again from DICOM")


def check_thickness(subject: object, volume: Volume) -> None:
    if min(volume.voxels.shape[1:]) < FEWEST_SLICES:
        found = f"has the size {show_shape(volume.voxels.shape[:0:-1])}: a scout or a single slice"
        raise UnusableError("too-thin", subject, found, "Leave it out")


def value_range(subject: object, voxels: np.ndarray) -> tuple[float, float]:
    low, high = float(voxels.min()), float(voxels.max())
    if not (math.isfinite(low) and math.isfinite(high)):
        count = voxels.size - np.count_nonzero(np.isfinite(voxels))
        found = f"has {count:,} voxels that are NaN or infinite"
        raise UnusableError(
            "not-finite", subject, found, "Replace them, with the value of air if they are air"
        )
    return low, high


def thin_out(voxels: np.ndarray) -> np.ndarray:
    """An even sample of a (depth, height, width) array, enough for its statistics."""
    stride = math.ceil((voxels.size / _SAMPLE_VOXELS) ** (1 / 3))
    sample = voxels[::stride, ::stride, ::stride].astype(np.float64)
    return np.clip(sample, -1e9, 1e9).astype(np.float32)


def _looks_like_labels(voxels: np.ndarray) -> bool:
    """Labels are whole numbers in flat patches; a scan has noise."""
    fullest = voxels[np.count_nonzero(voxels, axis=(1, 2)).argmax()]
    values, is_flat = fullest[:, 1:], fullest[:, 1:] == fullest[:, :-1]
    distinct, counts = np.unique(values[values != 0], return_counts=True)
    if (fullest % 1).any() or len(np.unique(fullest)) <= 3:
        return not (fullest % 1).any()
    if not len(distinct):
        return False
    # One flattened tissue can fill most of a scan, whose other values still lie alone.
    others = is_flat[(values != 0) & (values != distinct[counts.argmax()])]
    is_noisy = len(distinct) > _FEW_LABELS and others.mean() < 0.2
    return bool(is_flat[values != 0].mean() > 0.6 and not is_noisy)


def remedy(fault: Fault, is_declarable: bool) -> str:
    if fault.scaling is None:
        return fault.fix or (_DECLARE if is_declarable else "convert it to HU")
    slope, intercept = fault.scaling
    if not is_declarable:
        return f"convert it to HU, by value * {slope:g} {'-+'[intercept >= 0]} {abs(intercept):g}"
    key = f"data.hu_intercept={intercept:g}" if intercept else f"data.hu_slope={slope:g}"
    return f"set {key}, which leaves scans that are in HU as they are"


def _check_tag(subject: object, tag: str | None, expected: Modality, key: str) -> None:
    if tag not in (None, expected.dicom, "OT"):
        found = f"is not {expected.name}: its Modality tag says {tag}"
        other = "".join(f", or say {each} in {key}" for each in Modality if each.dicom == tag)
        if expected.is_absolute:
            raise UnusableError("not-hu", subject, found, f"Leave it out{other}. {_OVERRIDE}")
        raise UnusableError("wrong-modality", subject, found, f"Leave it out{other}")


def check_values(
    subject: object,
    voxels: np.ndarray,
    slope: float,
    intercept: float,
    check_hu: bool,
    tag: str | None = None,
    is_rescaled: bool = False,
    expected: Modality = Modality.CT,
    key: str = "data.modality",
    is_declarable: bool = True,
    is_accepted: bool = False,
) -> None:
    """Check stored (depth, height, width) values.

    A DICOM header gives the modality's `tag`, and says whether the values are in its unit. `key`
    is the config key that says what is `expected`. Only a training scan's slope and intercept
    can be declared. A scan that a run has accepted need only look like its modality.
    """
    if check_hu:
        _check_tag(subject, tag, expected, key)
    low, high = value_range(subject, voxels)
    if low == high:
        raise UnusableError("constant", subject, f"every voxel is {low:g}", "Export it again")
    if low >= 0 and tag is None and _looks_like_labels(voxels):
        fix = "Move it out of the images: into labelsTr, or a manifest's mask column"
        raise UnusableError("label-mask", subject, "is a label mask, not a scan", fix)
    if not check_hu:
        return
    stored, span = thin_out(voxels), f"its values, {low:.5g} to {high:.5g},"
    if not expected.is_absolute:
        if tag is None and -4000 < low < -500 and looks_like_hu(stored):
            found, fix = f"looks like CT, not {expected.name}", f"Leave it out, or say ct in {key}"
            raise UnusableError("wrong-modality", subject, found, f"{fix}. {_OVERRIDE}")
        if not is_accepted and (fault := relative_fault(stored)):
            found = f"{span} cannot be {expected.name}: it looks like {fault.looks_like}"
            raise UnusableError("wrapped", subject, found, f"To use it, {fault.fix}. {_OVERRIDE}")
        return
    values = stored * slope + intercept
    # The header is believed unless nothing is as thin as fat, as when a converter lost the offset.
    is_stated = tag == "CT" and is_rescaled and (slope, intercept) == (1, 0) and low < -30
    fault = ct_fault(values)
    is_believed = is_stated and (is_accepted or not (fault and (fault.fix or fault.scaling)))
    if fault is None or is_believed or (is_accepted and looks_like_hu(values)):
        return
    fault = ct_fault(stored) or fault
    found, fix = (
        f"{span} are not HU: it looks like {fault.looks_like}",
        remedy(fault, is_declarable),
    )
    if tag == "CT" or fault.fix:
        raise UnusableError("not-hu", subject, found, f"To use it, {fix}. {_OVERRIDE}")
    fix = f"If it is CT, {fix}; otherwise say mr or pet in {key}, or leave it out. {_OVERRIDE}"
    raise UnusableError("not-hu", subject, found + OR_NO_CT, fix)
