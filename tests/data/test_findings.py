"""Named, never guessed."""

import gzip
import os
import random
import tracemalloc
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from tests.support import scans
from tests.support.forked import train
from tests.support.scans import SETTINGS, codes, edit_header, save, save_scan, surveyed, tensor

VALUES, LABELS, AFFINE = scans.scan()
MIRRORED = AFFINE @ np.diag([-1, 1, 1, 1])
RGB = np.dtype([("R", "u1"), ("G", "u1"), ("B", "u1")])
SCALED = (np.clip(VALUES, -1000, 1000) + 1000) / 2000


def with_values(values):
    return lambda path: save(path, values, AFFINE)


def with_header(**fields):
    return lambda path: edit_header(save_scan(path), **fields)


def with_bytes(change):
    return lambda path: path.write_bytes(change(save_scan(path).read_bytes()))


def with_conflict(path):
    image = nib.Nifti1Image(VALUES, AFFINE)
    image.set_qform(MIRRORED, code=1)
    image.set_sform(AFFINE, code=1)
    nib.save(image, path)


def flip_a_bit(content):
    return content[:-6] + bytes([content[-6] ^ 1]) + content[-5:]


PROBLEMS = {
    "qform against sform": ("orientation-conflict", "data.trust", with_conflict),
    "no orientation": ("no-orientation", "left and right", with_header(qform_code=0, sform_code=0)),
    "Analyze": ("no-orientation", "Analyze format", with_header(magic=b"")),
    "offset": ("not-hu", "data.hu_intercept=-1024", with_values(VALUES + 1024)),
    "offset and padding": (
        *("not-hu", "data.hu_intercept=-1024"),
        with_values(np.where(np.indices(VALUES.shape)[0] < 2, -2000, VALUES + 1024)),
    ),
    "0 to 1": ("not-hu", "already scaled", with_values(SCALED)),
    "-1 to 1": ("not-hu", "already scaled", with_values(SCALED * 2 - 1)),
    "0 to 255": ("not-hu", "already scaled", with_values((SCALED * 255).astype("u1"))),
    "z-scores": ("not-hu", "data.hu_slope", with_values((VALUES - VALUES.mean()) / VALUES.std())),
    "4D": ("not-3d", "48x32x12x2", with_values(np.stack([VALUES] * 2, -1))),
    "RGB": ("not-scalar", "RGB", with_values(np.zeros(VALUES.shape, RGB))),
    "complex": ("not-scalar", "complex", with_values(VALUES.astype("c8"))),
    "NaN": ("not-finite", "NaN", with_values(np.where(VALUES.max() == VALUES, np.nan, VALUES))),
    "constant": ("constant", "every voxel is 7", with_values(np.full_like(VALUES, 7))),
    "2D": ("too-thin", "48x32x1", with_values(VALUES[:, :, 5])),
    "scout": ("too-thin", "48x2x12", with_values(VALUES[:, 15:17])),
    "zero spacing": ("bad-spacing", "0 x", with_header(sform_code=0, qform_code=1, pixdim=0)),
    "absurd spacing": ("bad-spacing", "8000", with_header(xyzt_units=1)),
    "cut": ("truncated", "fewer than", with_bytes(lambda content: content[:-1])),
    "cut gzip": ("truncated", "cut short", with_bytes(lambda c: gzip.compress(c)[:-500])),
    "bad checksum": ("truncated", "damaged", with_bytes(lambda c: flip_a_bit(gzip.compress(c)))),
    "empty": ("unreadable", "no NIfTI header", with_bytes(lambda content: b"")),
    "too large": ("too-large", "9000x9000x9000", with_header(dim=[3, *[9000] * 3, 1, 1, 1, 1])),
    "lying": ("truncated", "fewer than", with_header(dim=[3, 1024, 1024, 3000, 1, 1, 1, 1])),
    "LFS": (
        *("lfs-pointer", "git lfs pull"),
        with_bytes(lambda content: b"version https://git-lfs.github.com/spec/v1\n"),
    ),
    "mask": ("label-mask", "labelsTr", with_values(LABELS)),
    "float mask": ("label-mask", "labelsTr", with_values((LABELS == 6).astype("f4"))),
    "broken link": ("missing", "mend the link", lambda path: path.symlink_to("nowhere")),
    "pipe": ("unreadable", "not a regular file", os.mkfifo),
}


@pytest.mark.parametrize("problem", PROBLEMS)
def test_a_problem_is_named_with_its_file_and_its_fix(tmp_path, problem):
    code, words, write = PROBLEMS[problem]
    save_scan(tmp_path / "scans" / "good.nii", 1)
    write(tmp_path / "scans" / "bad.nii")
    found = surveyed(tmp_path / "scans")
    (finding,) = found.errors
    assert (finding.code, finding.subject) == (code, str(tmp_path / "scans" / "bad.nii"))
    assert words in str(finding)
    assert list(found.cached) == ["good.nii"]


@pytest.mark.parametrize(
    ("write", "declared"),
    [
        (with_values(VALUES + 1024), {"hu_intercept": -1024}),
        (with_values(SCALED), {"hu_slope": 2000, "hu_intercept": -1000}),
        (with_conflict, {"trust": "sform"}),
    ],
)
def test_a_declaration_gives_the_clean_tensor(tmp_path, write, declared):
    settings = replace(SETTINGS, window=(-1000, 1000))
    write(tmp_path / "odd.nii")
    clean = tensor(save_scan(tmp_path / "clean.nii"), settings)
    declared = tensor(tmp_path / "odd.nii", replace(settings, **declared))
    np.testing.assert_allclose(declared, clean, atol=1e-4)


def test_trusting_the_other_form_mirrors_the_scan(tmp_path):
    with_conflict(path := tmp_path / "ct.nii")
    by_sform, by_qform = (tensor(path, replace(SETTINGS, trust=f)) for f in ("sform", "qform"))
    np.testing.assert_allclose(by_qform, by_sform[..., ::-1], atol=1e-4)


def test_ct_without_air_and_unchecked_values_are_accepted(tmp_path):
    inner = save(tmp_path / "inner.nii", VALUES[12:36, 8:24], AFFINE)
    assert tensor(inner).mean() > 0
    shifted = save(tmp_path / "mri.nii", VALUES + 1024, AFFINE)
    assert tensor(shifted, replace(SETTINGS, check_hu=False)).min() > 0


def cut(path, count):
    path.write_bytes(path.read_bytes()[:-count])


def test_dicom_problems_are_named(tmp_path):
    root = tmp_path / "scans"
    scans.save_dicom(root / "gap", VALUES, AFFINE)[5].unlink()
    scans.save_dicom(root / "twice", VALUES, AFFINE)
    scans.save_dicom(root / "twice", VALUES, AFFINE, names=[f"{n}.dcm" for n in range(12)])
    cut(scans.save_dicom(root / "cut header", VALUES, AFFINE)[0], 3500)
    cut(scans.save_dicom(root / "cut pixels", VALUES, AFFINE)[-1], 1000)
    scans.save_dicom(root / "with scout", VALUES, AFFINE)
    scout = {"0008|0008": "ORIGINAL\\PRIMARY\\LOCALIZER"}
    scans.save_dicom(root / "with scout", VALUES[:, :, :1], AFFINE, names=["s.dcm"], tags=scout)
    found = surveyed(root)
    assert {each.subject.split("/")[-2]: each.code for each in found.errors} == {
        "gap": "uneven-slices",
        "twice": "uneven-slices",
        "cut header": "unreadable",
        "cut pixels": "unreadable",
    }
    assert [each.code for each in found.findings if not each.fatal] == ["set-aside"] * 2
    assert list(found.cached) == ["with scout/1.2.3.4"]


def test_nrrd_and_metaimage_problems_are_named(tmp_path):
    root, image = tmp_path / "scans", scans.to_itk(VALUES, AFFINE)
    root.mkdir()
    for name in ("cut.nrrd", "cut.mha", "zip.nrrd", "zip.mha", "lost.mhd", "bare.mha"):
        sitk.WriteImage(image, root / name, useCompression=name.startswith("zip"))
        if name.startswith(("cut", "zip")):
            cut(root / name, 100)
    (root / "lost.raw").unlink()
    content = (root / "bare.mha").read_bytes()
    (root / "bare.mha").write_bytes(content.replace(b"TransformMatrix", b"Unused"))
    (root / "huge.mha").write_bytes(content.replace(b"48 32 12", b"9000 9000 9000"))
    found = surveyed(root)
    named = {each.subject.rpartition("/")[2]: each.code for each in found.errors}
    assert found.cached == {}
    assert (named["lost.raw"], named["huge.mha"]) == ("missing", "too-large")
    assert named["bare.mha"] == "no-orientation"


def mutate(content, rng, span):
    content = bytearray(content)
    for _ in range(rng.randint(1, 6)):
        at = rng.randrange(span)
        extreme = rng.choice([b"\xff\x7f", b"\xff\xff\xff\x7f", b"\0\0\0\0", b"\0\0\x80\x7f"])
        piece = extreme if rng.random() < 0.5 else rng.randbytes(rng.randint(1, 4))
        content[at : at + len(piece)] = piece
    return bytes(content[: rng.randrange(len(content))] if rng.random() < 0.1 else content)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "kind", [nib.Nifti1Image, pytest.param(nib.Nifti2Image, marks=pytest.mark.slow)]
)
def test_fuzzed_nifti_headers_give_findings_and_no_large_allocation(tmp_path, kind):
    rng, image = random.Random(0), kind(VALUES, AFFINE)
    (tmp_path / "scans").mkdir()
    for index in range(500):
        image.set_qform(AFFINE, code=index % 2)
        image.set_sform(AFFINE, code=index % 4 != 1)
        content = mutate(image.to_bytes(), rng, image.header.sizeof_hdr)
        packed = gzip.compress(content, 1) if index % 3 == 0 else content
        (tmp_path / "scans" / f"{index}.nii").write_bytes(packed)
    tracemalloc.start()
    try:
        found = surveyed(tmp_path / "scans")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100e6
    assert len(found.cached) + len(found.errors) == 500
    assert len(set(codes(found))) > 6
    assert all(np.abs(each.load()).max() <= 1 for each in found.cached.values())


def test_fuzzed_itk_headers_give_findings(tmp_path):
    rng, root = random.Random(0), tmp_path / "scans"
    for name in ("a.nrrd", "a.mha"):
        sitk.WriteImage(scans.to_itk(VALUES, AFFINE), tmp_path / name)
    for index in range(5):
        victim = rng.choice(
            scans.save_dicom(root / str(index), VALUES[..., :5], AFFINE, f"1.{index}")
        )
        victim.write_bytes(mutate(victim.read_bytes(), rng, 900))
        for name in ("a.nrrd", "a.mha"):
            (root / f"{index}{name}").write_bytes(mutate((tmp_path / name).read_bytes(), rng, 300))
    found = surveyed(root)
    assert len(found.cached) + len(found.errors) >= 15
    assert len(found.errors) >= 5


def test_training_lists_every_problem_at_once_or_skips_and_records_them(tmp_path):
    for index in range(3):
        save_scan(tmp_path / "scans" / f"{index}.nii", index)
    for name in ("mask", "offset"):
        PROBLEMS[name][2](tmp_path / "scans" / f"{name}.nii")
    run, root = tmp_path / "run", f"data.root={tmp_path / 'scans'}"
    train(run, root, ranks=2).require(2, "mask.nii", "offset.nii", "data.on_error=skip")
    train(run, root, "data.on_error=skip").require(0, "2 training and 1 validation")
    assert all(word in (run / "split.json").read_text() for word in ("label-mask", "not-hu"))
