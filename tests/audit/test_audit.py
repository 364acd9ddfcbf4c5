import json
import math
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support import scans
from tests.support.forked import command
from unet3d.config import build
from unet3d.config.data import preprocessing, volume_cache
from unet3d.config.keys import as_keys
from unet3d.config.load import load_config
from unet3d.data.cohort.survey import survey
from unet3d.data.geometry.framing import kept_spacing
from unet3d.data.preparation.profile import Profile
from unet3d.jobs.propose import sizing
from unet3d.jobs.propose.data import CLINICAL_VOXELS, CPU_VOXELS, propose_window
from unet3d.jobs.propose.experiment_file import experiment_yaml
from unet3d.jobs.propose.sizing import count_weights
from unet3d.kinds.cascade.grids import propose_final_grid
from unet3d.kinds.single import strategies
from unet3d.kinds.single.proposal import propose_grid
from unet3d.kinds.single.strategies import block_axes, choose_strategy

NO_CARD = {"PATH": ""}


def audit(root, *options):
    return command("audit", root, "--html", root.parent / "audit.html", *options, env=NO_CARD)


def test_a_written_config_trains_as_it_is(tmp_path):
    root, config = tmp_path / "my ${data} é", tmp_path / "my config.yaml"
    command("phantom", "--count=4", "--out", root).require(0)
    audit(root, "data.crop=body", "--write-config", config).require(
        0, "Usable cases: 4, 4 with a mask"
    )
    data = load_config([f"experiment={config}"]).data
    assert (data.crop, data.intensity.class_name) == ("body", "unet3d.StretchedScale")
    centre, width = (data.intensity.options[key] for key in ("centre", "width"))
    assert centre - width < -100 < 50 < centre + width < 200  # The phantoms' fat and muscle.
    short = (
        "train.steps=1",
        "train.preview_every=0",
        "train.validate_every=0",
        f"run.dir={tmp_path / 'run'}",
    )
    result = command("train", f"experiment={config}", *short).require(0, "Done at step 1")
    assert "caching" not in result.output
    audit(root, "--write-config", config).require(2, "--overwrite")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", {"condition.name": "joint", "data.augment.affine_probability": 0.5}),
        (
            "condition=none space=wavelet seed=3 train.lr=0.004 train.steps=77 hardware=cpu "
            "diffusion.target=flow model.dropout=0.1 data.augment.affine_probability=0",
            {"condition.name": "none", "space.name": "wavelet", "seed": 3, "train.steps": 77}
            | {"hardware.device": "cpu", "diffusion.target": "flow", "model.dropout": 0.1}
            | {"data.augment.affine_probability": 0},
        ),
        (
            "experiment=demo model=tiny condition=mask train.epochs=3",
            {"diffusion.target": "clean", "model.block_out_channels": [8, 8]}
            | {"condition.name": "mask", "train.epochs": 3},
        ),
    ],
)
def test_the_file_alone_holds_all_that_was_asked(labelled, tmp_path, words, expected):
    files = ("--html", tmp_path / "audit.html", "--write-config", file := tmp_path / "mine.yaml")
    result = command("audit", labelled, *words.split(), *files, env=NO_CARD).require(0)
    assert result.output.rstrip().endswith(f"experiment={file}")
    keys = as_keys(load_config([f"experiment={file}"]))
    assert {key: keys[key] for key in expected} == expected
    assert load_config([f"experiment={file}", "condition=inpaint"]).condition.name == "inpaint"


def test_masks_that_are_all_empty_give_a_model_without_labels(tmp_path):
    for index in range(3):
        values, labels, affine = scans.scan(index)
        scans.save(tmp_path / f"scans/imagesTr/{index}.nii", values, affine)
        scans.save(tmp_path / f"scans/labelsTr/{index}.nii", 0 * labels, affine)
    audit(tmp_path / "scans", "--write-config", tmp_path / "mine.yaml").require(0, "3 with a mask")
    assert load_config(["experiment=mine"], tmp_path).condition.name == "none"


def test_a_files_steps_beat_its_recipes_epochs(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [full, _self_]\ntrain:\n  steps: 7\n")
    assert load_config(["experiment=full"]).train.epochs == 200
    assert load_config(["experiment=mine"], tmp_path).train.epochs is None


def test_a_grid_keeps_what_all_scans_have_and_adds_no_slice_of_air():
    rng, data = np.random.default_rng(0), replace(load_config().data, spacing_tolerance=0.05)
    for _ in range(100):
        spacing = rng.uniform(0.7, 4, 3).round(2)
        shapes = rng.integers(20, 200, 3) + rng.integers(0, 3, (8, 3))
        profiles = {at: Profile(s, spacing, s * spacing, [], "") for at, s in enumerate(shapes)}
        for grid in (
            propose_grid(data, profiles, None),
            propose_final_grid(data, profiles, False, 2**12),
        ):
            kept = kept_spacing(spacing, np.array(grid.spacing), 0.05)
            assert (grid.shape * kept >= 0.998 * shapes.min(axis=0) * spacing).all()
            assert (grid.shape[0] - 1) * kept[0] < np.median(shapes[:, 0]) * spacing[0]


def test_a_network_is_as_large_as_its_cohort_calls_for(monkeypatch):
    monkeypatch.setattr(strategies, "JobPlan", lambda *given: SimpleNamespace(fits=True))
    data = load_config(["experiment=full"]).data
    few, many = (choose_strategy(data, [3, 1, 1], cases, 24).config for cases in (54, 2000))
    assert 10e6 < count_weights(few) < 27e6 < 250e6 < count_weights(many)


def test_problems_exit_2_and_names_stay_text(tmp_path):
    values, labels, affine = scans.scan()
    for index in range(6):
        scans.save_scan(tmp_path / "scans" / f"<script>{index}.nii", index + 1)
    scans.save(tmp_path / "scans" / "thick.nii", values, affine * [1, 1, 3, 1])
    scans.save(tmp_path / "scans" / "<img src=x>\x1b[2J.nii", labels, affine)
    assert "\x1b" not in audit(tmp_path / "scans").require(2, "[label-mask]").output
    page = (tmp_path / "audit.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;0.nii" in page
    assert re.findall(r'<img [^>]*src="?(\w+)', page) == ["data"] * 3 * 7

    output = audit(tmp_path / "scans", "--json").require(2).output
    report = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    assert [each["code"] for each in report["findings"]] == ["label-mask", "outlier"]
    assert report["findings"][1]["subject"] == "thick.nii"
    assert report["fingerprint"]["field_of_view"]["median"] == pytest.approx([96, 256, 384])


def test_scans_that_nearly_share_a_grid_are_cropped_and_never_interpolated(tmp_path):
    rng, originals = np.random.default_rng(0), {}
    for index in range(8):
        values, _, affine = scans.scan(index)
        values = values[: len(values) - index % 3] + rng.integers(0, 40, 1, np.int16)
        stretched = affine * [*rng.uniform(0.98, 1.02, 3), 1]
        scans.save(tmp_path / "scans" / f"{index}.nii", values[:, :, :10], stretched)
        originals[f"{index}.nii"] = values[:, :, :10].T
    audit(tmp_path / "scans", "--write-config", tmp_path / "mine.yaml").require(0)
    data = load_config([f"experiment={tmp_path / 'mine.yaml'}"]).data
    assert data.shape == [10, 32, 46]
    settings = preprocessing(data)
    for name, case in survey(tmp_path / "scans", settings, volume_cache(data)).cached.items():
        seen, scan = settings.scale.denormalise(case.load())[0], originals[name].clip(*data.window)
        crops = (scan[..., at : at + 46] for at in range(scan.shape[-1] - 45))
        assert min(np.abs(seen - crop).max() for crop in crops) <= 1


def with_native_bf16():
    sizing.cpu_has_bf16 = lambda: True


def without_native_bf16():
    sizing.cpu_has_bf16 = lambda: False


@pytest.mark.parametrize(
    ("setup", "precision"), [(with_native_bf16, "bf16"), (without_native_bf16, "auto")]
)
def test_a_cpu_trains_in_bf16_only_if_that_is_native(labelled, tmp_path, setup, precision):
    words = ("--html", tmp_path / "audit.html", "--write-config", tmp_path / "mine.yaml")
    command("audit", labelled, *words, env=NO_CARD, setup=setup).require(0)
    hardware = load_config([f"experiment={tmp_path / 'mine.yaml'}"]).hardware
    assert (hardware.precision, hardware.threads) == (precision, 1)


def test_another_page_is_not_overwritten(tmp_path):
    scans.save_scan(tmp_path / "scans" / "a.nii")
    (tmp_path / "audit.html").write_text("mine")
    audit(tmp_path / "scans").require(2, "was not written by `unet3d audit`")
    assert (tmp_path / "audit.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("spacing", "expected"),
    [([1, 1, 1], "3D 3D 3D 3D"), ([3, 1, 1], "2D 3D 3D 3D"), ([5, 0.7, 0.7], "2D 2D 3D 3D")],
)
def test_levels_are_planar_while_slices_are_thick(spacing, expected):
    assert block_axes([32, 256, 256], spacing, most_levels=4) == expected.split()


@pytest.mark.parametrize(
    ("shape", "spacing", "cases", "gpu_gib", "strategy"),
    [
        ([4, 4, 4], [1, 1, 1], 9, None, "voxels"),
        ([900, 512, 512], [0.6, 0.7, 0.7], 9, None, "voxels"),
        ([26, 256, 256], [3, 0.9, 0.9], 80, 24, "voxels"),
        pytest.param([26, 512, 512], [3, 0.9, 0.9], 80, 24, "wavelets", marks=pytest.mark.slow),
        pytest.param([900, 512, 512], [0.6, 0.7, 0.7], 80, 24, "latents", marks=pytest.mark.slow),
        pytest.param([900, 512, 512], [0.6, 0.7, 0.7], 20, 11, "patches", marks=pytest.mark.slow),
    ],
)
def test_a_proposal_takes_the_strategy_for_its_size_and_builds(
    tmp_path, shape, spacing, cases, gpu_gib, strategy
):
    view = [size * step for size, step in zip(shape, spacing, strict=True)]
    profiles = dict.fromkeys(
        range(cases), Profile(shape, spacing, view, [-1000, -900, 0, 40, 1234], "")
    )
    data = propose_grid(replace(load_config().data, root="/x", phantoms=0), profiles, gpu_gib)
    choice = choose_strategy(propose_window(data, profiles), data.spacing, cases, gpu_gib)
    (tmp_path / "mine.yaml").write_text(
        experiment_yaml("full" if gpu_gib else "quick", choice.config)
    )
    config = load_config(["experiment=mine"], tmp_path)
    assert (config, choice.reason.split(":")[0]) == (choice.config, strategy)
    assert config.data.window == [-1000, 1300]
    assert all(new >= old for new, old in zip(config.data.spacing, spacing, strict=True))
    budget = CLINICAL_VOXELS if gpu_gib else CPU_VOXELS
    assert min(0.8 * budget, math.prod(shape)) <= math.prod(config.data.shape) <= budget
    with torch.device("meta"):
        model = build.blueprint(config).network()
        volume = torch.empty(1, model.config.in_channels, *model.recorded_shape())
        assert model(volume, 1).sample.shape[2:] == volume.shape[2:]
