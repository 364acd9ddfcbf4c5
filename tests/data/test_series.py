"""Series that hold several volumes, or something other than a scan."""

import numpy as np
import pytest

from tests.support import dicom
from tests.support.dicom import enhanced, item, save, slices
from unet3d.data.formats.volumes import read_scan
from unet3d.data.layouts import list_cohort
from unet3d.data.preparation.cache import Cache
from unet3d.pipeline.inputs.reading import open_image
from unet3d.runtime.errors import InputError
from unet3d.structs import Modality


def listed(folder, **options):
    return list_cohort(folder, Cache(folder.parent / ".cache"), **options)


def offsets(listing):
    """Each volume's offset, which must be the same in all of its slices."""
    found = []
    for case in listing.cases:
        scan = read_scan(case)
        found.append(next(o for o in range(0, 600, 100) if dicom.error_of(scan, o) <= 1))
    return sorted(found)


def passes(*tags, jumbled=True):
    made = [s for at, own in enumerate(tags) for s in slices(offset=100 * at, **own)]
    numbers = np.random.default_rng(0).permutation(len(made)) if jumbled else range(len(made))
    for data, number in zip(made, numbers, strict=True):
        data.InstanceNumber = int(number) + 1
    return made


@pytest.mark.parametrize(
    "tags",
    [
        [{"DiffusionBValue": 0.0}, {"DiffusionBValue": 800.0}],
        [{"EchoTime": echo, "FlipAngle": angle} for echo in (2, 5) for angle in (10, 30)],
        [{"InversionTime": 100}, {"InversionTime": 900}],
        [{"KVP": 80}, {"KVP": 140}],
        [{"SequenceName": "*ep_b0"}, {"SequenceName": "*ep_b50t"}, {"SequenceName": "*ep_b800t"}],
        [
            {"DiffusionBValue": 0.0},
            {"DiffusionBValue": 800.0, "DiffusionGradientOrientation": [1.0, 0.0, 0.0]},
            {"DiffusionBValue": 800.0, "DiffusionGradientOrientation": [0.0, 1.0, 0.0]},
        ],
    ],
)
def test_attributes_split_a_series_whose_numbers_are_jumbled(tmp_path, tags):
    save(tmp_path / "a", passes(*tags))
    assert offsets(listed(tmp_path / "a")) == [100 * at for at in range(len(tags))]


def test_a_makers_own_tag_and_each_slices_own_time_split_a_series(tmp_path):
    private, timed = passes({}, {}), passes({}, {})
    for at, (first, second) in enumerate(zip(private, timed, strict=True)):
        first.Manufacturer, second.AcquisitionTime = "SIEMENS", f"1200{at:02d}.5"
        first.add_new(0x00190010, "LO", "SIEMENS MR HEADER")
        first.add_new(0x0019100C, "IS", 1000 * (at // 8))
    for name, made in {"private": private, "timed": timed}.items():
        save(tmp_path / name, made)
        assert offsets(listed(tmp_path / name)) == [0, 100]


def test_an_enhanced_file_is_split_by_its_functional_groups(tmp_path):
    made = passes({}, {})
    order = np.random.default_rng(1).permutation(16)
    (data,) = enhanced([made[at] for at in order])
    for group, at in zip(data.PerFrameFunctionalGroupsSequence, order, strict=True):
        group.MRDiffusionSequence = [item(DiffusionBValue=1000.0 * (at // 8))]
    save(tmp_path / "a", [data])
    assert offsets(listed(tmp_path / "a")) == [0, 100]


def test_order_alone_is_trusted_only_if_it_is_orderly(tmp_path):
    save(tmp_path / "orderly", passes({}, {}, jumbled=False))
    assert offsets(listed(tmp_path / "orderly")) == [0, 100]
    save(tmp_path / "jumbled", passes({}, {}))
    with pytest.raises(InputError, match="no tag tells apart"):
        offsets(listed(tmp_path / "jumbled"))


def test_numbers_outrank_times_at_midnight_and_regular_turns_get_a_note(tmp_path):
    made = passes({}, {}, {}, jumbled=False)
    for at, data in enumerate(made):
        data.AcquisitionTime = f"2359{48 + at}" if at < 12 else f"0000{at:02d}"
        data.FlipAngle = 10 + at / 100
    save(tmp_path / "midnight", made)
    assert offsets(listed(tmp_path / "midnight")) == [0, 100, 200]
    made = passes({}, {})
    for at, data in enumerate(made):
        data.InstanceNumber = 1 + at % 8 * 2 + at // 8
    save(tmp_path / "turns", made)
    listing = listed(tmp_path / "turns")
    assert (offsets(listing), [each.code for each in listing.findings]) == ([0, 100], ["by-order"])


def typed(*words):
    return {"ImageType": ["ORIGINAL", "PRIMARY", *words]}


@pytest.mark.parametrize(
    ("modality", "tags", "cause"),
    [
        (Modality.MR, typed("P", "ND"), "phase map"),
        (Modality.MR, {"ComplexImageComponent": "IMAGINARY"}, "imaginary part"),
        (Modality.MR, typed("DIFFUSION", "ADC"), "computed map"),
        (Modality.MR, typed("M", "ND", "MOSAIC"), "Siemens mosaic"),
        (Modality.PET, {"CorrectedImage": ["DECY", "NORM"]}, "without attenuation correction"),
        (Modality.CT, typed("AXIAL", "MAT_SPECIFIC"), "material map"),
        (Modality.CT, {"RescaleType": "100ug/cm3"}, "material map"),
    ],
)
def test_another_quantity_is_set_aside_with_its_cause(tmp_path, modality, tags, cause):
    usual = {"Modality": modality.dicom, "CorrectedImage": ["ATTN"]}
    save(tmp_path / "a", passes(usual, usual | tags))
    listing = listed(tmp_path / "a", modality=modality)
    assert offsets(listing) == [0]
    assert [(each.code, cause in each.found) for each in listing.findings] == [("set-aside", True)]


def test_an_export_of_one_other_quantity_is_used_with_a_note(tmp_path):
    save(tmp_path / "a", slices(Modality="PT", CorrectedImage=["DECY"]))
    listing = listed(tmp_path / "a", modality=Modality.PET)
    assert (offsets(listing), [f.code for f in listing.findings]) == ([0], ["other-quantity"])
    (tmp_path / "cases.csv").write_text("image\na\n")
    assert [each.code for each in listed(tmp_path / "cases.csv").findings] == ["other-quantity"]


def test_contours_on_a_map_that_is_set_aside_are_named(tmp_path):
    adc = slices(series="adc", Modality="MR", **typed("ADC"))
    drawn = dicom.structure_set(adc, {"GTV": dicom.rod(0, 9)})
    save(tmp_path / "a", slices(Modality="MR") + adc + drawn)
    assert [each.code for each in listed(tmp_path / "a").findings] == ["set-aside", "unused-mask"]


@pytest.mark.parametrize(
    ("sequence", "tags", "cause"),
    [
        ("PixelValueTransformationSequence", {"RescaleType": "MGML"}, "material map"),
        ("CTImageFrameTypeSequence", {"FrameType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "scout"),
        ("CTImageFrameTypeSequence", {"VolumeBasedCalculationTechnique": "MAX_IP"}, "projection"),
    ],
)
def test_an_enhanced_files_frames_get_the_same_checks(tmp_path, sequence, tags, cause):
    (data,) = enhanced(passes({}, {}))
    for group in data.PerFrameFunctionalGroupsSequence[8:]:
        setattr(group, sequence, [item(**tags)])
    save(tmp_path / "a", [data])
    listing = listed(tmp_path / "a")
    assert offsets(listing) == [0]
    assert cause in listing.findings[0].found


def test_a_folder_that_is_given_as_a_scan_is_read_without_its_other_files(tmp_path):
    made = slices()
    scout = slices([0], series="scout", **typed("LOCALIZER"))
    save(tmp_path / "a", made + scout + dicom.structure_set(made, {"GTV": dicom.rod(0, 9)}))
    assert dicom.error_of(open_image("scan", str(tmp_path / "a"), None, "auto").volume) <= 1
    save(tmp_path / "b", passes({"KVP": 80}, {"KVP": 140}))
    with pytest.raises(InputError, match="holds 2 DICOM series"):
        open_image("scan", tmp_path / "b", None, "auto")
