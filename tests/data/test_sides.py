import numpy as np
import pytest
import torch

from unet3d.data.stream.positions import positions_in
from unet3d.data.stream.sides import find_sides
from unet3d.evaluation.utility.scans import LabelledScan
from unet3d.evaluation.utility.segmenter import Plan, Segmenter

# Each organ's centre, as (depth, height, width from the midline), and its radius.
ORGANS = {
    "a": ((4, 8, -8), 3),
    "b": ((5, 8, 8), 3),
    "upper a": ((12, 8, -7), 2),
    "upper b": ((12, 8, 7), 2),
    "liver": ((10, 17, 7), 5),
    "spleen": ((10, 17, -9), 2),
    "cord": ((8, 4, 0), 2),
}


def scans_with(labels, count=10):
    """Each body lies elsewhere, and none in the middle. A tumour may be on either side."""
    scans = []
    for number in range(count):
        depth, height, width = np.indices((16, 24, 48))
        width -= 15 + number
        organs = ORGANS | {"tumour": ((3, 18, 6 * (-1) ** number), 2)}
        mask = np.zeros(width.shape, np.uint8)
        for name, value in labels.items():
            (z, y, x), radius = organs[name]
            mask[(depth - z) ** 2 + (height - y) ** 2 + (width - x) ** 2 <= radius**2] = value
        scans.append(LabelledScan(str(number), np.where(abs(width) < 14, mask, -1000.0), mask))
    return scans


def test_twins_and_lone_organs_are_found_by_where_they_lie():
    labels = {name: value for value, name in enumerate([*ORGANS, "tumour"], start=1)}
    masks = [positions_in(each.labels, each.values, (1, 1, 1)) for each in scans_with(labels)]
    twins, one_sided = find_sides(labels, [], masks)
    assert sorted(twins) == [["a", "b"], ["upper a", "upper b"]]
    assert one_sided == ["liver", "spleen"]


@pytest.mark.parametrize(("probability", "sides"), [(0, {True}), (1, {False})])
def test_the_segmenter_flips_as_often_as_it_is_told(probability, sides):
    scans = scans_with({"liver": 1, "spleen": 2}, count=3)
    plan = Plan.of(scans, {"liver": 1, "spleen": 2}, (1, 1, 1), 48, 1, probability)
    segmenter = Segmenter(plan, 0, torch.device("cpu"), "fp32")
    masks = [segmenter._example(scan)[1][0] for scan in scans]
    places = [
        [(mask == value).nonzero()[:, 2].float().mean() for value in (1, 2)] for mask in masks
    ]
    assert {
        bool(liver > spleen) for liver, spleen in places if (liver + spleen).isfinite()
    } == sides


def test_hemispheres_are_sides():
    labels, classes = {"lh-cortex": 1, "rh-cortex": 2, "Lung_L": 3, "Lung_R": 4}, ["left knee"]
    both = [["lh-cortex", "rh-cortex"], ["Lung_L", "Lung_R"]]
    assert find_sides(labels, classes, []) == (both, classes)


@pytest.mark.parametrize("names", [("b", "a"), ("liver", "spleen")])
def test_the_segmenter_never_sees_a_label_on_the_wrong_side(names):
    labels = {name: value for value, name in enumerate(names, start=1)}
    scans = scans_with(labels)
    plan = Plan.of(scans, labels, (1, 1, 1), 48, 1)
    segmenter = Segmenter(plan, 0, torch.device("cpu"), "fp32")
    for scan in scans:
        mask = segmenter._example(scan)[1][0]
        right, left = ((mask == value).nonzero()[:, 2].float().mean() for value in (1, 2))
        assert not right < left
