"""Small limbs of fat, muscle and bone, each with a tumour in its muscle and a labelled vessel."""

import json

import numpy as np

from tests.support.scans import save

SHAPE, SPACING = (12, 40, 44), (3.0, 1.5, 1.5)
LABELS = {"background": 0, "vessel": 1, "tumour": 2}
TUMOUR_HU, MUSCLE_HU, NOISE_HU = 10, 50, 8
RECIPE = (
    *("experiment=lesions", "hardware=cpu", "hardware.preflight=false", "data.labels=[tumour]"),
    *("data.shape=[12,24,24]", f"data.spacing={list(SPACING)}", "data.patch=[4,8,8]"),
    *("data.validation_fraction=0.2", "data.crop=tumour", "model.factors=[1,2,2]"),
    *("model.widths=[4,4]", "model.coarse_blocks=1", "diffusion.sampling_steps=2"),
    *("train.steps=2", "train.batch_size=2", "train.validation_cases=1"),
    *("train.preview_count=1", "train.preview_steps=1"),
)


def limb(index):
    """Return HU and labels, as (depth, height, width)."""
    rng = np.random.default_rng(index)
    z, y, x = np.indices(SHAPE)
    radius = np.hypot(y - 20, x - 22)
    values = np.select([radius < 17, radius < 19], [MUSCLE_HU, -100], -1000)
    values[np.hypot(y - 30, x - 22) < 3] = 900
    labels = np.zeros(SHAPE, np.uint8)
    labels[np.hypot(y - 20, x - 35) < 2] = LABELS["vessel"]
    centre, radii = rng.uniform((5, 14, 14), (7, 16, 16)), rng.uniform(0.8, 1.2, 3) * (2, 4, 4)
    tumour = sum(((axis - c) / r) ** 2 for axis, c, r in zip((z, y, x), centre, radii, strict=True))
    values[tumour < 1], labels[tumour < 1] = TUMOUR_HU, LABELS["tumour"]
    return (values + rng.normal(0, NOISE_HU, SHAPE)).round().astype(np.int16), labels


def write_limbs(folder, indices):
    """Write an nnU-Net dataset. Its axes are LPS, so a slip in the orientation would show."""
    affine, lps = np.diag([*SPACING[::-1], 1]), np.array([[0, -1], [1, -1], [2, 1]])
    for index in indices:
        values, labels = limb(index)
        save(folder / "imagesTr" / f"limb{index}_0000.nii.gz", values.T, affine, lps)
        save(folder / "labelsTr" / f"limb{index}.nii.gz", labels.T, affine, lps)
    described = {"channel_names": {"0": "CT"}, "labels": LABELS, "file_ending": ".nii.gz"}
    (folder / "dataset.json").write_text(json.dumps(described | {"numTraining": len(indices)}))
    return folder
