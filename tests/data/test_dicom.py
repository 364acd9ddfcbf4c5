import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid

from tests.support import dicom
from tests.support.dicom import HEIGHTS, enhanced, error_of, save, slices, tilted
from tests.support.scans import SETTINGS, codes, surveyed
from unet3d.data.formats.dicom import files
from unet3d.data.formats.volumes import read_scan
from unet3d.data.layouts import dicom_index, list_cohort
from unet3d.data.preparation.cache import Cache
from unet3d.runtime.errors import InputError

UNEVEN = [0, 2, 4, 6, 8, 11.5, 16.5, 21.5, 26.5]


@pytest.fixture
def root(tmp_path):
    return tmp_path / "scans"


def volumes(root):
    return [read_scan(case) for case in list_cohort(root, Cache(root.parent / ".cache")).cases]


@pytest.mark.parametrize("form", [list, enhanced])
@pytest.mark.parametrize("degrees", [0, 20])
@pytest.mark.parametrize("heights", [HEIGHTS, UNEVEN], ids=["even", "uneven"])
def test_every_voxel_lands_at_its_position(root, form, degrees, heights):
    made = slices(heights, tilted(degrees))
    save(root, form([made[at] for at in np.random.default_rng(0).permutation(len(made))]))
    (volume,) = volumes(root)
    assert error_of(volume) <= 1
    assert volume.shape[0] == (8 if heights is HEIGHTS else 14)


@pytest.mark.parametrize("form", [list, enhanced])
@pytest.mark.parametrize("heights", [HEIGHTS, [0, 2, 4, 6, 8, 10, 15, 20, 25, 30, 35, 40]])
def test_any_missing_inner_slice_is_an_error(tmp_path, form, heights):
    # Without instance numbers, a loss beside the change of thickness is a sound series too.
    sure = [1, 2, 6] if form is enhanced and heights is HEIGHTS else [2]
    for lost in range(1, len(heights) - 1) if form is list else sure:
        made = slices(heights)
        save(tmp_path / str(lost) / "scans", form(made[:lost] + made[lost + 1 :]))
        assert codes(surveyed(tmp_path / str(lost) / "scans")) == ["uneven-slices"], lost


@pytest.mark.parametrize(("step", "digits"), [(0.625, 1), (2.5, 0), (1.25, 0), (3.27, 1)])
def test_rounded_positions_are_even(root, step, digits):
    made = slices(step * np.arange(13))
    for data in made:
        data.ImagePositionPatient[2] = round(data.ImagePositionPatient[2], digits)
    save(root, made)
    np.testing.assert_array_equal(volumes(root)[0].voxels[0] + 1024, [s.pixel_array for s in made])


@pytest.mark.parametrize("kind", ["tagged", "untagged", "enhanced", "step and shoot"])
def test_phases_are_split_where_positions_repeat(root, kind):
    made = slices() + slices(offset=50, first=9)
    for at, data in enumerate(made):
        data.AcquisitionNumber = {"tagged": at // 8, "step and shoot": at // 2}.get(kind)
    save(root, enhanced(made) if kind == "enhanced" else made)
    assert [error_of(v, offset) <= 1 for v, offset in zip(volumes(root), (0, 50), strict=True)] == [
        1,
        1,
    ]
    assert len(surveyed(root).groups) == 1


def test_acquisition_numbers_alone_split_nothing(root):
    made = slices()
    for at, data in enumerate(made):
        data.AcquisitionNumber = at // 4
    save(root, made)
    assert [volume.shape[0] for volume in volumes(root)] == [8]


def test_a_series_is_joined_across_folders_and_its_copies_are_set_aside(root):
    made = slices()
    save(root / "disc1", made[::2])
    save(root / "disc2", made[1::2])
    shutil.copytree(root / "disc1", root / "disc3")
    (volume,) = volumes(root)
    assert (volume.shape[0], error_of(volume) <= 1) == (8, True)
    (note,) = surveyed(root).findings
    assert note.subject.endswith("disc3/0.dcm and 3 more")


def test_one_modality_is_used_and_every_other_file_is_accounted_for(root):
    dicom.export(root, 2)
    save(root / "P7", slices(patient="P7", Modality="PT"))
    save(root / "P0", slices([0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]), "scout")
    save(root / "P0", slices([0], (0, 1, 0, 0, 0, -1), patient="P0"), "reference")
    picture = dicom.dataset(uid.SecondaryCaptureImageStorage, "dose", "P0", Modality="CT")
    picture.set_pixel_data(np.zeros((4, 4, 3), np.uint8), "RGB", 8)
    save(root, [picture, dicom.dataset(uid.RTPlanStorage, "plan", "P0")], "other{}")
    save(
        root / "P0",
        slices(series="m", patient="P0", ImageType=["DERIVED", "SECONDARY", "MIP"]),
        "mip{}",
    )
    (root / "more.zip").write_bytes(b"PK")
    found = surveyed(root)
    assert found.listing.census == "2 CT used; 2 MR and 1 PET skipped; 2 structure sets"
    assert not found.errors
    said = "\n".join(map(str, found.findings))
    for name in ("mip0", "scout", "reference", "other0", "other1", "more.zip", "P7"):
        assert name in said


def test_the_header_says_what_a_scan_is(tmp_path):
    save(tmp_path / "mr" / "scans", slices(Modality="MR"))  # With the values of a CT.
    assert "Modality tag says MR" in surveyed(tmp_path / "mr" / "scans").errors[0].found
    assert surveyed(tmp_path / "mr" / "scans", replace(SETTINGS, check_hu=False)).cached
    save(tmp_path / "ct" / "scans", slices(RescaleIntercept=0))
    (error,) = surveyed(tmp_path / "ct" / "scans").errors
    assert "hu_intercept=-1024" in error.fix
    assert "MRI" not in str(error)


def test_a_folder_of_scouts_is_refused_with_the_reason(root):
    save(root, slices([0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]))
    with pytest.raises(InputError, match="is a scout image"):
        surveyed(root)


@pytest.mark.parametrize(("stored", "vr", "stated"), [(63536, "SS", -2000), (4000, "US", 4000)])
def test_padding_is_air(root, stored, vr, stated):
    made = slices()
    for data in made:
        values = data.pixel_array.copy()
        values[:3] = stored
        data.PixelData = values.tobytes()
        data.add_new("PixelPaddingValue", vr, stated)
    save(root, made)
    assert (volumes(root)[0].voxels[0, :, :3] == -1000).all()


def test_a_tilted_scan_is_framed_whole(root):
    save(root, slices(cosines=tilted(25)))
    (cached,) = surveyed(root).cached.values()
    heights = dicom.points_of(volumes(root)[0])[..., 2]
    assert cached.spacing[0] * SETTINGS.shape[0] >= np.ptp(heights)


@pytest.mark.parametrize("codec", ["JPEG", "JPEG2000", "JPEGLS", "RLE"])
def test_compressed_slices_give_the_same_voxels(root, tmp_path, codec):
    made = slices()
    save(tmp_path / "plain", made)
    syntax = {"JPEGLS": uid.JPEGLSLossless, "RLE": uid.RLELossless}.get(codec)
    for data in made:
        if syntax:
            data.compress(syntax)
            continue
        writer = sitk.ImageFileWriter()
        writer.SetImageIO("GDCMImageIO")
        writer.SetCompressor(codec)
        image = sitk.GetImageFromArray(data.pixel_array)
        writer.Execute(image, str(tmp_path / "one.dcm"), True, -1)
        packed = pydicom.dcmread(tmp_path / "one.dcm")
        data["PixelData"], data.file_meta = packed["PixelData"], packed.file_meta
        assert data.file_meta.TransferSyntaxUID.is_compressed
    save(root, made)
    np.testing.assert_array_equal(volumes(root)[0].voxels, volumes(tmp_path / "plain")[0].voxels)


def test_compressed_frames_keep_their_own_rescaling(root):
    (data,) = enhanced(slices())
    data.compress(uid.RLELossless)
    save(root, [data])
    assert error_of(volumes(root)[0]) <= 1


def test_headers_are_read_once(root, monkeypatch):
    dicom.export(root, 2)
    first, opened = surveyed(root), []
    monkeypatch.setattr(files.pydicom, "dcmread", lambda *given, **_: opened.append(given))
    monkeypatch.setattr(dicom_index, "is_dicom", opened.append)
    monkeypatch.setattr(subprocess, "run", opened.append)
    assert (surveyed(root), opened) == (first, [])


def test_a_file_cut_anywhere_never_shortens_a_series_in_silence(root):
    last = save(root, slices())[-1]
    whole = last.read_bytes()
    for length in [0, 100, *range(132, len(whole) - 2000, 37), len(whole) - 2]:
        last.write_bytes(whole[:length])
        found = surveyed(root)
        assert found.errors, length
        assert not found.cached, length


def test_a_pseudonym_is_a_patient_and_a_slice_may_be_named_img_or_sent_twice(root):
    for at in range(2):
        made = slices(series=at, offset=9 * at, patient="ANON041")
        save(root / str(at), made, "{}.img")
    made[3].file_meta.SourceApplicationEntityTitle = "ARCHIVE"
    save(root / "1", made[3:4], "again")
    found = surveyed(root)
    assert (len(found.cached), list(found.groups), found.errors) == (2, ["patient ANON041"], [])


def test_a_padding_value_that_tissue_has_too_is_air_only_at_the_rim(root):
    made = slices()
    for data in made:
        values = np.full_like(data.pixel_array, 24)
        values[:3] = values[10:12, 10:12] = 1024
        data.PixelData = values.tobytes()
        data.add_new("PixelPaddingValue", "US", 1024)
    save(root, made)
    assert (volumes(root)[0].voxels == 0).sum() == 8 * 4


def test_a_manifest_row_takes_all_the_folders_of_its_series(root):
    made = slices()
    save(root / "P" / "a", made[:4])
    save(root / "P" / "b", made[4:])
    (root / "cases.csv").write_text("image\nP\n")
    assert surveyed(root / "cases.csv").profiles["P"].shape[0] == 8
