"""Check samples first, so that no slip in saving them passes for a poor model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from unet3d.data.findings import UnusableError
from unet3d.data.formats.nifti import contradiction
from unet3d.data.formats.volumes import read_scan
from unet3d.data.geometry.grid import is_placeholder
from unet3d.data.preparation.checks import remedy, thin_out, value_range
from unet3d.data.preparation.preprocess import Preprocessing
from unet3d.data.preparation.values import SCALED, UNKNOWN, ct_fault, relative_fault
from unet3d.structs import Case, Finding, Volume


def _of_values(case: Case, scan: Volume, settings: Preprocessing) -> Finding | None:
    """A poor model's noise must be evaluated too, so only a known cause is an error."""
    (low, high), (floor, ceiling) = value_range(case.image, scan.voxels), settings.window
    values, is_ct = thin_out(scan.voxels[0]), settings.modality.is_absolute
    is_inside = floor - 1 <= low and high <= ceiling + 1
    is_as_written = is_inside and scan.voxels.itemsize > 1 and not (values % 1).any()
    if not settings.check_hu or low == high or (case.origin.is_sample and is_as_written):
        return None
    fault = ct_fault(values) if is_ct else relative_fault(values)
    fills_window = is_inside and high - low > (ceiling - floor) / 4
    if fault is None or (fault is SCALED and fills_window):
        return None
    found = f"its values, {low:.5g} to {high:.5g}, do not look like {settings.modality.name}'s"
    if fault is UNKNOWN:
        fix = "It is measured as HU. If it is in another unit, convert it"
        return Finding("not-hu", str(case.image), found, fix, fatal=False)
    fix = f"To measure it, {remedy(fault, is_declarable=False)}"
    fix += ". If it is MR or PET, give --modality" * (fault is SCALED)
    return Finding("not-hu", str(case.image), f"{found}: it seems to be {fault.looks_like}", fix)


def _findings(case: Case, settings: Preprocessing) -> Iterator[Finding | None]:
    scan = read_scan(case)
    if doubt := contradiction(case.image, "auto"):
        yield replace(doubt, fix="Mend its header")
    yield _of_values(case, scan, settings)
    if is_placeholder(scan.affine) and not case.origin.is_sample:
        found = "has a placeholder for a header, with voxels of 1 mm at the origin"
        fix = (
            "If it has the model's shape, it is taken to lie on the model's grid, turned as that "
            "header says. To be sure, save it with its true spacing and orientation"
        )
        yield Finding("lost-geometry", str(case.image), found, fix, fatal=False)


def check_samples(cases: Sequence[Case], settings: Preprocessing) -> list[Finding]:
    findings: list[Finding] = []
    for case in cases:
        try:
            findings += filter(None, _findings(case, settings))
        except UnusableError as error:
            findings.append(error.finding)
    return findings
