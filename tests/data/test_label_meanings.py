"""Labels are read as their makers meant them."""

import json
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from tests.data.test_datasets import converted
from tests.support.scans import SETTINGS, codes, save, save_scan, scan, surveyed
from unet3d.data.cohort.stored import StoredSplit
from unet3d.data.cohort.survey import survey
from unet3d.data.preparation import preprocess
from unet3d.data.preparation.cache import Cache
from unet3d.structs import MASK, Case, Kind

_, LABELS, AFFINE = scan()
ORGAN, OTHER = (LABELS == 2).astype(np.uint8), (LABELS == 3).astype(np.uint8)
SPARSE = np.where(np.arange(12) % 2, 3, ORGAN + 2 * OTHER).astype(np.uint8)
READS = {MASK: Kind.LABEL_MAP}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


def write(root, masks, tables=(), **labels):
    for at, mask in enumerate(masks):
        save_scan(root / "imagesTr" / f"a{at}.nii", at)
        save(root / "labelsTr" / f"a{at}.nii", mask, AFFINE)
    for at, table in enumerate(tables):
        rows = "".join(f'<Label Key="{key}"><![CDATA[{name}]]></Label>' for key, name in table)
        xml = f"<CaretExtension><LabelTable>{rows}</LabelTable></CaretExtension>"
        image = nib.Nifti1Image(masks[at], AFFINE)
        image.header.extensions.append(nib.nifti1.Nifti1Extension(0, xml.encode()))
        nib.save(image, root / "labelsTr" / f"a{at}.nii")
    if labels:
        (root / "dataset.json").write_text(json.dumps({"labels": {"background": 0, **labels}}))


def found_in(root, settings=SETTINGS, **options):
    return survey(root, settings, Cache(root.parent / ".cache"), **options)


def values_of(found):
    return [case.label_values[1:] for case in found.cached.values()]


def begun_with_the_files_own_values(root):
    digests = {
        file.name: preprocess.preprocess(
            Case("", file).with_mask(root / "labelsTr" / file.name), SETTINGS
        ).digest
        for file in root.glob("imagesTr/*")
    }
    return StoredSplit(digests, {}, [], None, None, [])


@pytest.mark.parametrize(
    ("values", "labels", "expected", "notes"),
    [
        ((1, 255, 255), {}, [1, 1, 1], ["bad-label"]),
        ((255, 255), {"organ": 1}, [1, 1], ["bad-label"]),
        ((255, 255), {}, [255, 255], []),
        ((1, 255), {"organ": 1, "implant": 255}, [1, 255], []),
        ((1, 1, 7), {}, [1, 1, 7], ["bad-label"]),
    ],
)
def test_one_organ_is_one_label(root, values, labels, expected, notes):
    write(root, [ORGAN * np.uint8(value) for value in values], **labels)
    found = surveyed(root)
    assert (values_of(found), codes(found)) == ([[value] for value in expected], notes)


def test_a_run_reads_its_masks_as_it_began_to(root):
    write(root, [ORGAN, ORGAN * np.uint8(255)])
    merged = {name: case.digest for name, case in surveyed(root).cached.items()}
    older = begun_with_the_files_own_values(root)
    assert values_of(found_in(root, stored=older)) == [[1], [255]]
    assert values_of(found_in(root, stored=replace(older, training=merged))) == [[1], [1]]


def test_names_in_a_header_are_read_and_another_numbering_is_matched_by_them(root):
    usual, other = [(1, "fat"), (2, "Blase ü")], [(1, "Blase ü"), (5, "fat")]
    write(root, [*[ORGAN + 2 * OTHER] * 2, 5 * ORGAN + OTHER], [usual, usual, other])
    description, files = converted(root)
    assert description["labels"] == {"background": 0, "fat": 1, "Blase ü": 2}
    np.testing.assert_array_equal(files["labelsTr/a2"], ORGAN + 2 * OTHER)
    assert values_of(surveyed(root, replace(SETTINGS, label_names={"both": ["*"]}))) == [[1]] * 3
    older = found_in(root, stored=begun_with_the_files_own_values(root))
    assert (older.listing.labels, values_of(older)[2]) == ({}, [1, 5])


def test_a_generator_never_learns_unannotated_voxels(root):
    write(root, [ORGAN, SPARSE], organ=1, other=2, ignore=3)
    (error,) = found_in(root, reads=READS).errors
    assert (error.code, error.subject) == ("partial-mask", str(root / "labelsTr" / "a1.nii"))
    optional = found_in(root, reads=READS, optional=[MASK])
    assert [MASK in case.images for case in optional.cached.values()] == [True, False]
    as_background = replace(SETTINGS, label_names={"background": ["ignore"]})
    assert values_of(found_in(root, as_background, reads=READS)) == [[1], [1, 2]]
    older = found_in(root, reads=READS, stored=begun_with_the_files_own_values(root))
    assert values_of(older) == [[1], [1, 2, 3]]


def test_conversion_keeps_ignore_as_the_highest_label(root):
    write(root, [SPARSE], organ=1, other=2, ignore=3)
    description, files = converted(root, "data.labels=[other]")
    assert description["labels"] == {"background": 0, "other": 1, "ignore": 2}
    np.testing.assert_array_equal(files["labelsTr/a0"], np.maximum(SPARSE, 1) - 1)
