"""Same scan, same tensor."""

import gzip
import random
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from tests.support import scans
from tests.support.scans import ORIENTATIONS, SETTINGS, save, surveyed, tensor
from unet3d.data.formats.volumes import read_scan
from unet3d.structs import Case

HALF_HU = 0.5 / 1012
VALUES, _, AFFINE = scans.scan()
VALUES[:3, :3] = -1000
FORMS_OF_AIR = (-1000, -2000, -2048, -3024, -32768)
GRIDS = [SETTINGS, replace(SETTINGS, spacing=(8.0, 13.0, 21.0))]


def write_in_some_form(folder, orientation, rng):
    values = VALUES.astype(float)
    values[:3, :3] = air = rng.choice(FORMS_OF_AIR)
    turned = nib.Nifti1Image(values, AFFINE).as_reoriented(orientation)
    dtype = np.dtype(rng.choice(["i2", "i4", "i8", "u2", "u4", "f4", "f8"]))
    slope, intercept = rng.choice([(1, 0), (0, 0), (np.nan, np.nan), (0, 500)])
    stored = np.asarray(turned.dataobj)
    if dtype.kind == "u" or (air > -32768 and rng.random() < 0.3):
        slope, intercept = (1, -32768) if air == -32768 else (0.5, -3024)
        stored = (stored - intercept) / slope

    kind, pair = rng.choice([nib.Nifti1Header, nib.Nifti2Header]), rng.random() < 0.25
    header = kind(endianness=rng.choice("<>"))
    header.set_data_dtype(dtype)
    header.set_data_shape((*stored.shape, *[1] * rng.choice([0, 0, 1, 2])))
    unit, scale = rng.choice([("mm", 1), ("unknown", 1), ("meter", 1e-3), ("micron", 1e3)])
    header.set_xyzt_units(unit, "sec")
    affine = np.diag([scale, scale, scale, 1]) @ turned.affine
    for form in rng.choice([["qform"], ["sform"], ["qform", "sform"]]):
        getattr(header, f"set_{form}")(affine, code=1)
    header["scl_slope"], header["scl_inter"] = slope, intercept
    header["magic"] = header.pair_magic if pair else header.single_magic
    header["vox_offset"] = 0 if pair else header.single_vox_offset
    head = header.binaryblock + bytes(4)
    body = stored.astype(header.get_data_dtype()).tobytes(order="F")

    stem = rng.choice(["ct", "my scan v1.2", "[CT] (1)", "Müller_患者", "a.nii.b"])
    folder = folder / rng.choice([".", "site 1/deep"])
    folder.mkdir(parents=True, exist_ok=True)
    parts = {".hdr": head, ".img": body} if pair else {".nii": head + body}
    case, gz_name = rng.choice([str.upper, str.lower]), rng.choice(["", ".gz"])
    for suffix, content in parts.items():
        path = folder / (stem + case(suffix + gz_name))
        content = gzip.compress(content, 1) if rng.random() < 0.5 else content
        if rng.random() < 0.2:
            (target := folder / f".blob{suffix}").write_bytes(content)
            path.symlink_to(target)
        else:
            path.write_bytes(content)
    (folder / f"._{stem}.nii").write_bytes(b"\0\5\26\7")


@pytest.mark.parametrize("seed", range(4))
def test_every_form_of_a_nifti_scan_gives_the_same_tensor(tmp_path, seed):
    rng, settings = random.Random(seed), GRIDS[seed % 2]
    for index, orientation in enumerate(ORIENTATIONS):
        write_in_some_form(tmp_path / "scans" / str(index), orientation, rng)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    clean = tensor(save(tmp_path / "clean.nii", VALUES, AFFINE), settings)
    found = surveyed(tmp_path / "scans", settings)
    assert scans.codes(found) == ["duplicate"] * 47
    for cached in found.cached.values():
        np.testing.assert_allclose(cached.load(), clean, atol=HALF_HU, err_msg=cached.name)
    assert all(path.read_bytes() == content for path, content in before.items())


def test_itk_formats_and_dicom_give_the_same_tensor(tmp_path):
    rng, root = random.Random(0), tmp_path / "scäns [1]"
    root.mkdir()
    for index, name in enumerate(["a.nrrd", "b.nhdr", "c.mha", "d.mhd", "e.nrrd", "f.mha"]):
        turned = nib.Nifti1Image(VALUES, AFFINE).as_reoriented(rng.choice(ORIENTATIONS))
        image = scans.to_itk(np.asarray(turned.dataobj), turned.affine)
        sitk.WriteImage(image, root / name, useCompression=index % 3 == 0)
    for name in ("e.nrrd", "f.mha"):
        (root / name).rename(root / name.upper())
    shuffled = [f"IM{index}" for index in rng.sample(range(12), 12)]
    scans.save_dicom(root / "dicom", VALUES, AFFINE, names=shuffled)
    other, _, affine = scans.scan(1)
    scans.save_dicom(root / "dicom", other, affine, uid="1.2.3.5")

    found = surveyed(root)
    assert scans.codes(found) == ["duplicate"] * 6
    expected = {False: VALUES, True: other}
    assert len(found.cached) == 8
    for name, cached in found.cached.items():
        clean = tensor(save(tmp_path / "clean.nii", expected[name.endswith(".5")], AFFINE))
        np.testing.assert_allclose(cached.load(), clean, atol=HALF_HU, err_msg=name)


def ball_in_water(affine, shape):
    """A 60 mm ball of bone at (10, -15, 5) in fat, sampled on any grid."""
    world = np.einsum("ij,j...->i...", affine[:3, :3], np.indices(shape)).T + affine[:3, 3]
    distance = np.linalg.norm(world - (10, -15, 5), axis=-1).T
    return np.rint(np.interp(distance, (27, 33), (900, -100))).astype(np.int16)


@pytest.mark.parametrize("form", ["oblique", "tilted", "tilted dicom"])
def test_oblique_and_tilted_scans_are_not_sheared(tmp_path, form):
    shape, turn = (64, 64, 40), nib.eulerangles.euler2mat(0.5, 0.2, 0.3)
    axes = turn @ np.diag([2.5, 2.5, 4])
    if form != "oblique":
        axes = nib.eulerangles.euler2mat(x=0.4) @ np.diag([2.5, 2.5, 0]) + np.diag([0, 0, 4])
    affine = nib.affines.from_matvec(axes, -axes @ (np.array(shape) - 1) / 2)
    values = ball_in_water(affine, shape)
    if form == "tilted dicom":
        scans.save_dicom(tmp_path / "scans", values, affine)
    else:
        save(tmp_path / "scans" / "ct.nii", values, affine)
    settings = replace(SETTINGS, shape=(31, 31, 31), spacing=(3.0, 3.0, 3.0))
    (cached,) = surveyed(tmp_path / "scans", settings).cached.values()
    bone = cached.load()[0].T > (400 + 12) / 1012
    points = (np.argwhere(bone) - 15) * 3.0
    np.testing.assert_allclose(points.mean(axis=0), (10, -15, 5), atol=0.3)
    np.testing.assert_allclose(np.cov(points.T), np.eye(3) * 30**2 / 5, atol=5)


def test_metal_is_clipped_before_it_can_bleed_into_its_neighbours(tmp_path):
    metal, bone = VALUES.copy(), VALUES.copy()
    metal[20, 15, 6], bone[20, 15, 6] = 30000, 1000
    first, second = (tensor(save(tmp_path / "ct.nii", each, AFFINE)) for each in (metal, bone))
    np.testing.assert_array_equal(first, second)


def test_real_files_load_as_simpleitk_loads_them(real_ct):
    series = sorted((real_ct / "dicom" / "STS_019").glob("0*.dcm"))
    sources = [(path, ()) for path in sorted(real_ct.rglob("*.nii.gz"))]
    assert len(sources) == 78
    for path, slices in [*sources, (series[0].parent, series)]:
        names = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(path) if slices else path
        theirs, ours = sitk.ReadImage(names), read_scan(Case(path.name, path, slices))
        np.testing.assert_allclose(ours.voxels[0], sitk.GetArrayViewFromImage(theirs), rtol=1e-6)
        size = theirs.GetSize()
        for index in [(0, 0, 0), (size[0], 0, 0), (0, size[1], 0), (0, 0, size[2])]:
            in_ras = np.multiply(theirs.TransformIndexToPhysicalPoint(index), (-1, -1, 1))
            np.testing.assert_allclose((ours.affine @ [*index, 1])[:3], in_ras, atol=0.01)


def test_real_files_get_the_findings_that_their_readme_lists(real_ct, tmp_path):
    (tmp_path / "all").mkdir()
    for name in ("single", "dicom", "cohort/imagesTr"):
        (tmp_path / "all" / name.replace("/", "-")).symlink_to(real_ct / name)
    found = surveyed(tmp_path / "all")
    assert {each.subject.rpartition("/")[2]: each.code for each in found.findings} == {
        "abdomen_mr.nii.gz": "not-hu",
        "STS_019_mr.nii.gz": "not-hu",
        "STS_019_pet.nii.gz": "not-hu",
        "STS_019_mask_on_pet_grid.nii.gz": "label-mask",
        "STS_019_ct_float.nii.gz": "duplicate",
        "STS_019": "duplicate",
    }
    assert len(found.cached) == 36 + 3


def test_a_real_mask_on_the_pet_grid_lands_where_simpleitk_puts_it(real_ct):
    image = real_ct / "cohort" / "imagesTr" / "STS_019.nii.gz"
    mask = real_ct / "single" / "STS_019_mask_on_pet_grid.nii.gz"
    settings = replace(SETTINGS, shape=(47, 134, 136))
    ours = scans.preprocess(scans.Case("", image).with_mask(mask), settings).mask.voxels[0]
    theirs = sitk.Resample(
        sitk.ReadImage(mask), sitk.ReadImage(image), interpolator=sitk.sitkNearestNeighbor
    )
    assert ours.sum() > 5000
    np.testing.assert_array_equal(ours, sitk.GetArrayFromImage(sitk.DICOMOrient(theirs, "RAS")))
