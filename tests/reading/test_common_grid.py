"""Whatever grids the files have, a ball is shown as that ball, and the sides look alike."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

from tests.support.studies import cases_of, grid_of, volumes_in
from unet3d.data.formats.nifti import write_nifti
from unet3d.data.geometry.grid import centred_affine
from unet3d.data.preparation.preprocess import Preprocessing
from unet3d.jobs.reading import sides
from unet3d.jobs.reading.study import write_study
from unet3d.runtime.errors import InputError
from unet3d.structs import Geometry, Volume

SHAPE, SPACING, WINDOW = (24, 32, 32), (4.0, 3.0, 3.0), (-1000, 1000)
RADIUS, NOISE = 20, 20
USUAL = [(SHAPE, SPACING)] * 3
VARIED = [(SHAPE, (2.4, 3, 3)), (SHAPE, (4, 1.8, 2)), (SHAPE, (5, 4.5, 4.5))]


def write_balls(folder, grids, has_header=True):
    folder.mkdir()
    for index, (shape, spacing) in enumerate(grids):
        axes = [(np.arange(n) - (n - 1) / 2) * mm for n, mm in zip(shape, spacing, strict=True)]
        distance = np.linalg.norm(np.meshgrid(*axes, indexing="ij"), axis=0)
        voxels = np.interp(distance, (RADIUS - 5, RADIUS + 5), (50, -930))
        voxels += np.random.default_rng([index, *folder.name.encode()]).normal(0, NOISE, shape)
        affine = centred_affine(shape, spacing) if has_header else np.eye(4)
        write_nifti(folder / f"{index}.nii.gz", Volume(voxels[None].astype("i2"), affine), "")
    return folder


def check_study(found, out):
    write_study(found, None, 0, out)
    spacing, noise = grid_of(out / "reading.html")["spacing"], {"real": [], "synthetic": []}
    for case, volume in zip(cases_of(out), volumes_in(out / "reading.html"), strict=True):
        radii = np.sqrt(5) * np.argwhere(volume > -440).std(axis=0) * spacing
        assert radii == pytest.approx([RADIUS] * 3, rel=0.06)
        assert np.mean(volume == -1000) < 0.01  # Nothing is padded.
        noise[case["truth"]].append(volume[~ndimage.maximum_filter(volume > -800, 5)].std())
    return np.mean(noise["real"]) / np.mean(noise["synthetic"])


@pytest.mark.parametrize(
    ("real", "synthetic"),
    [
        (VARIED, USUAL),
        (USUAL, VARIED),
        ([(SHAPE, (2.5, 2, 2))] * 3, USUAL),
        ([(SHAPE, (6, 3, 3))] * 3, USUAL),
        ([((14, 40, 20), SPACING), ((30, 24, 40), SPACING), (SHAPE, SPACING)], USUAL),
    ],
)
def test_other_grids_keep_their_proportions_and_their_noise(real, synthetic, tmp_path):
    folders = write_balls(tmp_path / "real", real), write_balls(tmp_path / "made", synthetic)
    ratio = check_study(sides.sides_as_sampled(*folders, None, "ct"), tmp_path)
    assert ratio == pytest.approx(1, abs=0.1)  # Interpolating one side alone gives 0.8 or less.


@pytest.mark.parametrize("spacing", [None, SPACING])
def test_so_do_the_proportions_with_a_run_that_resizes_or_pads(spacing, tmp_path, monkeypatch):
    pipeline = SimpleNamespace(
        preprocessing=Preprocessing(SHAPE, WINDOW, spacing),
        geometry=Geometry(SHAPE, SPACING, WINDOW),
    )
    run = SimpleNamespace(pipeline=lambda: pipeline, training_cases=None)
    monkeypatch.setattr(sides, "TrainedRun", lambda *_, **__: run)
    monkeypatch.setattr(sides, "run_folder_of", lambda _: None)
    folders = write_balls(tmp_path / "real", VARIED), write_balls(tmp_path / "made", USUAL)
    check_study(sides.sides_as_trained(*folders, tmp_path / "export", False), tmp_path)


def test_samples_without_a_spacing_get_that_of_the_real_scans(tmp_path):
    folders = write_balls(tmp_path / "real", USUAL), write_balls(tmp_path / "made", USUAL, False)
    check_study(sides.sides_as_sampled(*folders, None, "ct"), tmp_path)


def test_a_scan_that_would_leave_little_to_see_is_named(tmp_path):
    real = write_balls(tmp_path / "real", [*USUAL[:2], (SHAPE, (0.5, 3, 3))])
    found = sides.sides_as_sampled(real, write_balls(tmp_path / "made", USUAL), None, "ct")
    with pytest.raises(InputError, match=r"2\.nii\.gz covers 12 mm from head to foot"):
        write_study(found, None, 0, tmp_path)
