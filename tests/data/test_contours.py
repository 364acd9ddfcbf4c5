from dataclasses import replace

import highdicom
import numpy as np
import pytest
import SimpleITK as sitk
from matplotlib.path import Path as Polygon
from pydicom.sr.codedict import codes as concepts

from tests.support import dicom, scans
from tests.support.dicom import circle, points_of, rod, save, slices, structure_set
from tests.support.scans import SETTINGS, codes, surveyed
from unet3d.config.load import load_config, to_yaml
from unet3d.config.stored import stored_config
from unet3d.data.cohort.stored import StoredSplit
from unet3d.data.cohort.survey import list_labelled
from unet3d.data.formats.dicom.contours import fill
from unet3d.data.formats.volumes import read_scan
from unet3d.data.geometry.grid import spacing_of
from unet3d.data.preparation.cache import Cache
from unet3d.data.preparation.masks import draw_structures
from unet3d.diffusion.conditions import make_conditioner
from unet3d.pipeline.inputs.given import InputReader
from unet3d.pipeline.inputs.placing import with_other_inputs
from unet3d.pipeline.inputs.prompt import Prompt
from unet3d.pipeline.inputs.scan import in_scan
from unet3d.pipeline.inputs.source import over_source
from unet3d.runtime.errors import InputError
from unet3d.structs import Geometry, Vocabulary


@pytest.fixture
def root(tmp_path):
    return tmp_path / "scans"


def listed(root, stored=None, **settings):
    cache = Cache(root.parent / ".cache")
    return list_labelled(root, replace(SETTINGS, **settings), cache, stored=stored)[0]


def masks(root, **settings):
    """The first case's, by name, and its voxels' positions."""
    listing = listed(root, **settings)
    scan = read_scan(listing.cases[0])
    labels = draw_structures(listing.cases[0].structures, scan).voxels[0]
    return {name: labels == value for name, value in listing.labels.items()}, points_of(scan)


def drawn(root, structures, made=None, **settings):
    save(root, made := made or slices())
    save(root, structure_set(made, structures), "rs.dcm")
    return masks(root, **settings)


def segmentation(made, truth, kind, names):
    tissue, new = concepts.SCT.Tissue, highdicom.UID
    segments = [
        highdicom.seg.SegmentDescription(number, name, tissue, tissue, "MANUAL")
        for number, name in enumerate(names, 1)
    ]
    return highdicom.seg.Segmentation(made, truth, kind, segments, new(), 2, new(), 1, *"abcd")


def dice(one, other):
    return 2 * (one & other).sum() / (one.sum() + other.sum())


def test_polygons_are_filled_as_matplotlib_fills_them():
    rng, pixels = np.random.default_rng(0), np.indices((20, 24))[::-1].reshape(2, -1).T
    for _ in range(50):
        polygon = rng.uniform(-5, 28, (rng.integers(3, 12), 2))
        expected = Polygon(polygon).contains_points(pixels).reshape(20, 24)
        np.testing.assert_array_equal(fill([polygon], (20, 24)), expected)


def test_holes_islands_and_skipped_slices_are_kept(root):
    heights = [3, 6, 15]
    contours = [*rod(-15, 25, heights), *rod(-15, 11, heights), *rod(35, 9, heights)]
    found, points = drawn(root, {"wall": contours, "isocentre": [np.zeros((1, 3))]})
    x, y, z = np.moveaxis(points, -1, 0)
    ring = (np.hypot(x + 15, y) > 11) & (np.hypot(x + 15, y) < 25)
    assert list(found) == ["wall"]
    assert dice(found["wall"], (ring | (np.hypot(x - 35, y) < 9)) & np.isin(z, heights)) > 0.99


@pytest.mark.parametrize("slices_are", ["tilted alike", "uneven", "finer", "oblique"])
def test_a_ball_is_a_ball_whatever_planes_it_was_drawn_on(root, slices_are):
    heights = np.arange(0, 61, 2.0)
    if slices_are == "uneven":
        heights = np.r_[0:30:2, 30:61:5]
    cosines = dicom.tilted(25) if slices_are in ("tilted alike", "oblique") else dicom.AXIAL
    normal, centre = np.cross(*np.reshape(cosines, (2, 3))), np.array([0, 0, 30.0])
    planes = np.arange(0.7, 61, 5) if slices_are in ("finer", "oblique") else heights
    offsets = (planes - 30) * normal[2]
    ball = [
        circle(centre + d * normal, np.sqrt(24**2 - d**2), cosines) for d in offsets if abs(d) < 24
    ]
    made = slices(heights, cosines if slices_are == "tilted alike" else dicom.AXIAL)
    found, points = drawn(root, {"ball": ball}, made)
    assert dice(found["ball"], np.linalg.norm(points - centre, axis=-1) < 24) > 0.94


def test_in_an_overlap_the_smaller_wins_or_else_the_later_of_the_chosen(root):
    structures = {"Body": rod(0, 40), "aorta": rod(0, 9), "zone": rod(0, 20)}
    found, _ = drawn(root, structures)
    assert [mask.any() for mask in found.values()] == [True] * 3
    assert list(found) == ["aorta", "Body", "zone"]
    found, _ = masks(root, structures=("AORTA", "zone"))
    assert {name: mask.any() for name, mask in found.items()} == {"aorta": False, "zone": True}


def test_spellings_merge_and_unmerged_ones_are_pointed_out(root):
    dicom.export(root)
    (note,) = listed(root).findings
    assert "GTV (1), gtv_1 (2)" in note.found
    merged = listed(root, label_names={"tumour": ["gtv*"]})
    assert (merged.labels, merged.findings) == ({"cord": 1, "tumour": 2}, [])
    with pytest.raises(InputError, match=r"'liver'\. They have: GTV, cord, gtv_1"):
        listed(root, structures=("liver",))


def test_a_begun_run_keeps_its_labels_when_a_new_structure_appears(root):
    dicom.export(root)
    stored = StoredSplit({}, {}, [], ("GTV", "cord"), [], [])
    assert listed(root, stored).labels == {"GTV": 1, "cord": 2}


def test_contours_go_to_the_series_that_they_were_drawn_on(root):
    plain, contrast, mr = (
        slices(series=n, Modality=m) for n, m in zip("abc", ("CT", "CT", "MR"), strict=True)
    )
    for name, made in {"plain": plain, "contrast": contrast, "mr": mr}.items():
        save(root / name, made)
    save(root, structure_set(contrast, {"GTV": rod(0, 9)}), "one.dcm")
    save(root, structure_set(contrast, {"cord": rod(20, 9)}), "two.dcm")
    save(root, structure_set(mr, {"on MR": rod(0, 9)}), "three.dcm")
    save(root, structure_set(slices(series="gone"), {"lost": rod(0, 9)}), "four.dcm")
    listing = listed(root)
    names = {c.image.name: c.structures and set(c.structures.names) for c in listing.cases}
    assert names == {"contrast": {"GTV", "cord"}, "plain": None}
    assert [f.subject for f in listing.findings] == [str(root / "four.dcm")]


def test_contours_beside_their_scan_are_refused(root):
    save(root, made := slices())
    save(root, structure_set(made, {"GTV": rod(500, 9)}), "rs.dcm")
    assert codes(surveyed(root)) == ["bad-mask"]


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_a_dicom_segmentation_keeps_its_names_and_voxels(root, kind):
    save(root, made := slices())
    truth = np.zeros((8, dicom.ROWS, dicom.COLUMNS), np.uint8)
    truth[[1, 2, 5], 3:9, 20:31], truth[6, 12:20, 2:7] = 1, 2
    save(root / "seg", [segmentation(made, truth, kind, ["spleen", "liver"])])
    found, _ = masks(root)
    np.testing.assert_array_equal(found["spleen"] + 2 * found["liver"], truth)


def test_slicers_layers_keep_their_names_on_a_cropped_grid(root):
    values, _, affine = scans.scan()
    scans.save(root / "a" / "ct.nii.gz", values, affine)
    layers = np.zeros((6, 10, 12, 2), np.uint8)
    layers[..., 0], layers[2:4, 2:5, 3:6, 1] = 1, 7
    image = sitk.GetImageFromArray(layers, isVector=True)
    image.CopyInformation(scans.to_itk(values, affine)[5:17, 4:14, 3:9])
    for at, fields in enumerate([("Leber ä", 0, 1), ("tumour", 1, 7)]):
        for key, value in zip(("Name", "Layer", "LabelValue"), fields, strict=True):
            image.SetMetaData(f"Segment{at}_{key}", str(value))
    sitk.WriteImage(image, root / "a" / "Segmentation.seg.nrrd")
    found, _ = masks(root)
    assert (found["Leber ä"].sum(), found["tumour"].sum()) == (720 - 18, 18)
    assert found["tumour"][5:7, 6:9, 8:11].all()

    # A model that numbers them otherwise is given them by name.
    vocabulary = Vocabulary({"background": 0, "tumour": 1, "leber ä": 2})
    mask = {"mask": root / "a" / "Segmentation.seg.nrrd"}
    geometry = Geometry((6, 10, 12), (1, 1, 1), SETTINGS.window)
    settings = replace(SETTINGS, shape=(6, 10, 12))
    reader = InputReader(make_conditioner({"name": "mask"}, vocabulary), settings, geometry)
    given = reader.read(Prompt(mask))
    placed = with_other_inputs(in_scan(given), given)
    assert placed.tensors["mask"].flatten().bincount().tolist() == [0, 18, 702]

    # So is one that takes the mask beside a source, here at the source's own spacing.
    translator = make_conditioner({"_target_": "unet3d.ByImage", "with_mask": True}, vocabulary)
    geometry = replace(geometry, spacing=spacing_of(affine))
    reader = InputReader(translator, settings, geometry)
    given = reader.read(Prompt(mask | {"source": root / "a" / "ct.nii.gz"}))
    placed = with_other_inputs(over_source(given), given)
    assert placed.tensors["mask"].flatten().bincount().tolist()[1:] == [18, 702]

    (root / "a" / "ct.nii.gz").unlink()
    scans.save_dicom(root / "a" / "series", values, affine)
    assert masks(root)[0]["tumour"].sum() == 18


def test_a_manifest_takes_a_structure_set_as_a_mask(root):
    dicom.export(root, 2)
    (root / "cases.csv").write_text("image,mask\nP1/ct,P1/rs\nP0/ct,\n")
    found = surveyed(root / "cases.csv")
    assert {name: c.label_values for name, c in found.cached.items()} == {
        "P0/ct": [],
        "P1/ct": [0, 1, 2],
    }


def test_a_label_maps_values_are_named_and_merged(root):
    values, labels, affine = scans.scan()
    scans.save(root / "a.nii", values, affine)
    scans.save(root / "labels" / "a.nii", labels, affine)
    found = surveyed(root, replace(SETTINGS, label_names={"bone": ["3", "4"], "fat": ["1"]}))
    assert found.listing.labels == {"fat": 1, "bone": 3}
    assert set(found.cached["a.nii"].label_values) == set(np.unique(labels)) - {4}


def test_label_names_survive_the_command_line_and_the_runs_config(tmp_path):
    config = load_config(["data.label_names={GTV:[gtv_1,'GTV *'],liver:3}"])
    assert config.data.label_names == {"GTV": ["gtv_1", "GTV *"], "liver": ["3"]}
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert stored_config(tmp_path / "config.yaml") == config


def test_a_structure_set_that_is_cut_short_is_named(root):
    save(root / "ct", made := slices())
    (path,) = save(root / "rs", structure_set(made, {"GTV": rod(0, 9)}))
    path.write_bytes(path.read_bytes()[:-900])
    assert [error.subject for error in surveyed(root).errors] == [str(path)]


def rounded(step, digits, count=16):
    made = slices(step * np.arange(count))
    for data in made:
        data.ImagePositionPatient[2] = round(data.ImagePositionPatient[2], digits)
    return made


STACKS = {
    "rounded": lambda: rounded(2.5, 0),
    "thin and rounded": lambda: rounded(0.625, 1),
    "uneven": lambda: slices([0, 2, 4, 6, 8, 13, 18, 23, 28]),
    "tilted": lambda: slices(cosines=dicom.tilted(20)),
}


@pytest.mark.parametrize("kind", ["rounded", "thin and rounded", "uneven"])
def test_no_slice_is_lost_from_a_structure_that_runs_past_the_scan(root, kind):
    heights = [float(data.ImagePositionPatient[2]) for data in STACKS[kind]()]
    structures = {"cord": rod(-20, 9, [*heights, heights[-1] + 3.3])}
    structures["clips"] = rod(20, 9, [heights[1], heights[-1] + 9.3])
    found, _ = drawn(root, structures, STACKS[kind]())
    assert found["cord"].any(axis=(1, 2)).all()
    assert found["clips"].any(axis=(1, 2)).sum() == 1


@pytest.mark.parametrize("kind", STACKS)
def test_a_segmentation_follows_any_stack_that_can_be_read(root, kind):
    save(root, made := STACKS[kind]())
    truth = np.zeros((len(made), dicom.ROWS, dicom.COLUMNS), np.uint8)
    truth[1:, 3:9, 20:31] = 1
    save(root / "seg", [segmentation(made, truth, "BINARY", ["liver"])])
    liver = masks(root)[0]["liver"]
    assert not liver[0].any()
    assert (liver[1:] == truth[1]).all()


def test_contours_of_a_thicker_series_fill_the_slices_between_them(root):
    save(root, slices(np.arange(20.0)))
    save(root, structure_set(slices(series="thick"), {"GTV": rod(0, 9, [3, 6, 9])}), "rs.dcm")
    assert np.flatnonzero(masks(root)[0]["GTV"].any(axis=(1, 2))).tolist() == [*range(2, 11)]
    assert codes(listed(root)) == ["other-series"]


def test_of_two_versions_of_a_structure_the_newer_is_used(root):
    save(root, made := slices())
    for name, x, date in (("a", -20, "20200101"), ("b", 20, "20210101")):
        (data,) = structure_set(made, {"GTV": rod(x, 9)})
        data.StructureSetDate = date
        save(root, [data], name)
    found, points = masks(root)
    assert points[found["GTV"]][:, 0].min() > 0
    assert codes(listed(root)) == ["several-masks"]


def test_a_contour_too_long_for_its_tag_is_read_and_a_covered_structure_is_named(root):
    long = [np.repeat(points, 80, axis=0) for points in rod(0, 30, [6])]
    assert drawn(root, {"a": rod(0, 30, [6]), "b": long})[0]["b"].any()
    assert [each.subject[:4] for each in surveyed(root).findings] == ["a in"]


def test_a_manifest_refuses_another_patients_structure_set(root):
    dicom.export(root, 2)
    (root / "cases.csv").write_text("image,mask\nP1/ct,P0/rs\n")
    assert codes(surveyed(root / "cases.csv")) == ["bad-mask"]


def test_interpolated_contours_count_and_whatever_is_skipped_is_named(root):
    save(root, made := slices())
    structures = {"GTV": rod(0, 20), "marker": [np.zeros((1, 3))], "wire": rod(30, 5), "new": []}
    (data,) = structure_set(made, structures)
    _, wire, _, tumour = (roi.ContourSequence for roi in data.ROIContourSequence)
    tumour[1].ContourGeometricType = "INTERPOLATED_PLANAR"
    for contour in wire:
        contour.ContourGeometricType = "OPEN_PLANAR"
    save(root, [data], "rs.dcm")
    assert masks(root)[0]["GTV"].any(axis=(1, 2)).sum() == 4
    (note,) = listed(root).findings
    assert note.found.endswith("wire (4 OPEN_PLANAR), marker (1 POINT), new (no contour)")


def test_outlines_through_the_centres_of_edge_voxels_keep_those_voxels(root):
    made, truth = slices(), np.zeros((8, dicom.ROWS, dicom.COLUMNS), bool)
    outlines = [
        [(4, 3), (12, 3), (12, 11), (4, 11)],
        [(7, 6), (9, 6), (9, 8), (7, 8)],  # Around a hole of one voxel.
        [(20, 3), (22, 5), (20, 7), (18, 5)],
        [(25, 20), (28, 20)],
        [(30, 9)],
    ]
    rows, columns = np.indices(truth.shape[1:])
    truth[2] = np.abs(rows - 5) + np.abs(columns - 20) <= 2
    truth[2, 3:12, 4:13] = truth[2, 20, 25:29] = truth[2, 9, 30] = True
    truth[2, 7, 8] = False
    corner = np.array(made[2].ImagePositionPatient, float)
    contours = [corner + dicom.PIXEL * np.c_[each, np.zeros(len(each))] for each in outlines]
    (data,) = structure_set(made, {"nodes": contours})
    data.ROIContourSequence[0].ContourSequence[-1].ContourGeometricType = "CLOSED_PLANAR"
    save(root, [*made, data])
    np.testing.assert_array_equal(masks(root)[0]["nodes"], truth)


@pytest.mark.parametrize(("inside", "rim"), [(1, 0), (128, 127)])
def test_a_fractional_segmentation_is_cut_at_half_unless_it_is_binary(root, inside, rim):
    save(root, made := slices())
    truth = np.zeros((8, dicom.ROWS, dicom.COLUMNS), np.uint8)
    truth[2:4, 3:9, 20:31] = 1
    data = segmentation(made, truth, "FRACTIONAL", ["lesion"])
    stored = np.where(np.frombuffer(data.PixelData, np.uint8), inside, rim)
    data.PixelData = stored.astype(np.uint8).tobytes()
    save(root / "seg", [data])
    np.testing.assert_array_equal(masks(root)[0]["lesion"], truth > 0)
