"""Small scans, written in the many forms in which real ones arrive."""

import itertools
import locale

import nibabel as nib
import numpy as np
import SimpleITK as sitk

from unet3d.data.cohort.survey import survey
from unet3d.data.phantom import draw_phantom
from unet3d.data.preparation.cache import Cache
from unet3d.data.preparation.preprocess import Preprocessing, preprocess
from unet3d.structs import Case

SETTINGS = Preprocessing(shape=(7, 16, 20), window=(-1024, 1000))
ORIENTATIONS = [
    np.column_stack([order, signs])
    for order in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
]


def scan(index=0, shape=(12, 32, 48)):
    """Return HU, labels (both width first, as nibabel has them) and an affine off the origin."""
    image, labels = draw_phantom(7, index, shape)
    affine = image.affine.copy()
    affine[:3, 3] += (12.5, -40, 300)
    return image.voxels[0].T.copy(), labels.voxels[0].T.copy(), affine


def as_mr(values):
    """Another contrast, from 0 to 1: fat is bright, and bone as dark as air."""
    return np.interp(values, (-1000, -100, 60, 700), (0, 1, 0.4, 0.05)).astype(np.float32)


def save(path, values, affine, orientation=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nib.Nifti1Image(values, affine, dtype=values.dtype)
    nib.save(image if orientation is None else image.as_reoriented(orientation), path)
    return path


def save_scan(path, index=0):
    values, _, affine = scan(index)
    return save(path, values, affine)


def edit_header(path, **fields):
    """Change an uncompressed NIfTI-1 file behind nibabel's back."""
    content = path.read_bytes()
    header = nib.Nifti1Header(content[:348], check=False)
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock + content[348:])
    return path


def to_itk(values, affine):
    lps = np.diag([-1, -1, 1, 1]) @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    image = sitk.GetImageFromArray(values.T)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(lps[:3, 3].tolist())
    image.SetDirection((lps[:3, :3] / spacing).ravel().tolist())
    return image


def save_dicom(folder, values, affine, uid="1.2.3.4", names=None, tags=None):
    """One file a slice. `affine` may be sheared, as with a tilted gantry."""
    folder.mkdir(parents=True, exist_ok=True)
    lps = np.diag([-1, -1, 1, 1]) @ affine
    spacing = np.linalg.norm(lps[:3, :2], axis=0)
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    writer.SetImageIO("GDCMImageIO")
    paths = []
    for index in range(values.shape[2]):
        plane = sitk.GetImageFromArray(values[:, :, index].T)
        plane.SetSpacing(spacing.tolist())
        own = {
            "0008|0060": "CT",
            "0020|000d": "1.2.3",
            "0020|000e": uid,
            "0020|0032": "\\".join(f"{v:.5f}" for v in (lps @ [0, 0, index, 1])[:3]),
            "0020|0037": "\\".join(f"{v:.7f}" for v in (lps[:3, :2] / spacing).T.ravel()),
        }
        for tag, value in (own | (tags or {})).items():
            plane.SetMetaData(tag, value)
        paths.append(folder / (names[index] if names else f"{uid}-{index:03d}.dcm"))
        writer.SetFileName(str(paths[-1]))
        language = locale.setlocale(locale.LC_ALL)
        writer.Execute(plane)
        locale.setlocale(locale.LC_ALL, language)  # GDCM leaves it at "C".
    return paths


def tensor(path, settings=SETTINGS, mask=None, **case):
    return preprocess(Case(path.name, path, **case).with_mask(mask), settings).image.voxels


def surveyed(root, settings=SETTINGS):
    return survey(root, settings, Cache(root.parent / ".cache"))


def codes(found):
    return sorted(finding.code for finding in found.findings)
