"""MR and PET, from the audit to the written sample."""

import json
import re
import shutil
import subprocess
from dataclasses import replace

import nibabel as nib
import numpy as np
import pydicom
import pytest

from tests.support.forked import command, train
from tests.support.scans import as_mr, codes, save, save_dicom, scan, surveyed, tensor
from unet3d import DicomWriter, Sample, Vocabulary, VolumePipeline
from unet3d.config.data import preprocessing
from unet3d.config.load import load_config
from unet3d.data.formats.volumes import read_origin, read_volume
from unet3d.data.layouts.listing import Listing
from unet3d.data.modality import modality_named
from unet3d.jobs.evaluate.folders import samples_in
from unet3d.jobs.propose.data import propose_modality
from unet3d.structs import Case, Geometry, Modality


def settings(*overrides):
    return preprocessing(load_config(["data.shape=[7,16,20]", *overrides]).data)


@pytest.fixture(scope="module")
def mr_run(two_channels, tmp_path_factory):
    """With the audit's own config, but for its size."""
    folder = tmp_path_factory.mktemp("mr-run")
    config, page = folder / "mine.yaml", folder / "audit.html"
    audited = command("audit", two_channels, "--write-config", config, "--html", page).require(0)
    assert not re.search(r"\bHU\b", audited.output + page.read_text() + config.read_text())
    small = ("model=tiny", "data.shape=[6,12,16]", "train.steps=2", "train.quality_samples=0")
    brief = ("condition=joint", "diffusion.sampling_steps=2", "train.preview_steps=2")
    command(
        "train", f"experiment={config}", "hardware=cpu", *small, *brief, f"run.dir={folder / 'run'}"
    ).require(0)
    return folder / "run"


@pytest.mark.parametrize("modality", ["mr", "pet"])
@pytest.mark.parametrize("factor", [1e-3, 1000])
def test_a_scans_own_scale_changes_its_tensor_only_by_rounding(tmp_path, modality, factor):
    values, _, affine = scan()
    plain = save(tmp_path / "a.nii", as_mr(values), affine)
    scaled = save(tmp_path / "b.nii", as_mr(values) * np.float32(factor), affine)
    first, second = (
        tensor(path, settings(f"data.modality={modality}")) for path in (plain, scaled)
    )
    assert len(np.unique(first)) > 100
    np.testing.assert_allclose(first, second, atol=2e-3)


def test_a_bright_artefact_and_a_wide_background_hardly_move_the_scale(tmp_path):
    values, _, affine = scan()
    spiked = as_mr(values)
    spiked[0, 0, 0] = 1e6
    mr = settings("data.modality=mr")
    first, second = (
        tensor(save(tmp_path / f"{name}.nii", each, affine), mr)
        for name, each in {"plain": as_mr(values), "spiked": spiked}.items()
    )
    assert np.percentile(np.abs(first - second), 99) < 0.01


def test_padding_is_dark(tmp_path):
    values, _, affine = scan()
    path = save(tmp_path / "a.nii", as_mr(values) * 500, affine)
    padded = tensor(path, settings("data.modality=mr", "data.spacing=[40,40,40]"))
    assert padded[0, 0].max() == -1 < padded.max()


def test_mr_taken_for_ct_is_refused_or_noted(tmp_path):
    values, _, affine = scan()
    save(tmp_path / "scans/a.nii", as_mr(values), affine)
    (refusal,) = surveyed(tmp_path / "scans", settings()).errors
    assert "data.modality" in str(refusal)
    assert "few-values" in codes(surveyed(tmp_path / "scans", settings("data.check_hu=false")))


def test_a_window_in_an_mrs_stored_values_is_noted(tmp_path):
    values, _, affine = scan()
    save(tmp_path / "scans/a.nii", np.pad(as_mr(values), ((8, 8), (8, 8), (0, 0))), affine)
    assert "few-values" not in codes(surveyed(tmp_path / "scans", settings("data.modality=mr")))
    stored = settings("data.modality=mr", "data.window=[0,1]")
    assert "few-values" in codes(surveyed(tmp_path / "scans", stored))


def test_a_dim_sample_off_the_models_grid_is_judged_as_dim(tmp_path):
    values, _, affine = scan()
    path, mr = tmp_path / "a.nii.gz", settings("data.modality=mr", "data.spacing=[16,16,16]")
    Sample(200 * as_mr(values).T[None], affine, None, "SYNTHETIC unet3d seed=0 index=0").save(path)
    geometry = Geometry(mr.shape, mr.spacing, mr.window, Modality.MR)
    (read,) = samples_in(
        Listing("none", [Case(path.name, path, origin=read_origin(path))]), mr, geometry
    )
    assert 100 < read.load().max() <= 201


def test_a_further_channel_does_not_make_the_scan_a_pet(tmp_path):
    values, _, affine = scan()
    save(tmp_path / "ct.nii", values, affine)
    save(tmp_path / "pet.nii", as_mr(values), affine)
    (tmp_path / "cases.csv").write_text("image,PET\nct.nii,pet.nii\n")
    data = load_config([f"data.root={tmp_path / 'cases.csv'}", "data.channels=[image,PET]"]).data
    assert propose_modality(data, {}).modality == "ct"


def test_a_narrow_window_is_not_rounded_to_its_few_whole_values():
    scale = settings("data.window=[0,1]", "data.check_hu=false").scale
    assert len(np.unique(scale.denormalise(np.linspace(-1, 1, 50)))) == 50


@pytest.mark.parametrize(
    ("name", "modality"),
    {"T2w": "mr", "ADC": "mr", "CBCT": "ct", "SUV": "pet", "SPECT": None, "sector": None}.items(),
)
def test_a_channels_name_gives_its_modality(name, modality):
    assert modality_named(name) == modality


def test_the_audit_proposes_mr_from_dicom_tags(tmp_path):
    for index in range(2):
        values, _, affine = scan(index)
        mr, tags = (as_mr(values) * 900).astype(np.int16), {"0008|0060": "MR"}
        save_dicom(tmp_path / f"scans/{index}", mr, affine, f"1.2.3.{index + 5}", tags=tags)
    config = tmp_path / "mine.yaml"
    page = tmp_path / "audit.html"
    command("audit", tmp_path / "scans", "--write-config", config, "--html", page).require(0)
    assert load_config([f"experiment={config}"]).data.modality == "mr"


def test_channels_are_sampled_together_and_written_for_nnunet(mr_run, tmp_path):
    said = command("sample", mr_run, "--count", 2, "--format", "nnunet", "--out", tmp_path)
    assert "HU" not in said.require(0, "RU").output
    described = json.loads((tmp_path / "dataset.json").read_text())
    assert described["channel_names"] == {"0": "T2", "1": "ADC"}
    assert described["numTraining"] == 2
    t2, adc = (nib.load(tmp_path / f"imagesTr/sample_0_0000_000{n}.nii.gz") for n in range(2))
    assert t2.get_data_dtype() == adc.get_data_dtype() == np.float32
    assert len(np.unique(t2.get_fdata())) > 100
    assert not np.array_equal(t2.get_fdata(), adc.get_fdata())
    assert VolumePipeline.from_pretrained(mr_run)(1)[0].voxels.shape == (2, 6, 12, 16)


def test_no_report_says_hu_of_an_mr(mr_run, tmp_path):
    said = command("evaluate", mr_run, "--count", 4, "--out", tmp_path).require(0, "RU").output
    page = re.sub(r"base64,[^\"]*", "", (tmp_path / "evaluation.html").read_text())
    assert not re.search(r"\bHU\b|_hu\b", said + page + (tmp_path / "evaluation.json").read_text())


def test_channels_come_from_a_manifests_columns(two_channels, tmp_path):
    images = two_channels / "imagesTr"
    rows = [f"{images}/case{n}_0000.nii.gz,{images}/case{n}_0001.nii.gz" for n in range(3)]
    (tmp_path / "cases.csv").write_text("\n".join(["T2,ADC", *rows]))
    keys = (f"data.root={tmp_path / 'cases.csv'}", "data.modality=mr", "data.channels=[T2,ADC]")
    train(tmp_path / "run", *keys, "train.steps=1", "space=wavelet").require(0)
    (sample,) = VolumePipeline.from_pretrained(tmp_path / "run")(1)
    sample.save(tmp_path / "one.nii.gz")
    assert sorted(path.name for path in tmp_path.glob("one*")) == [
        "one_0000.nii.gz",
        "one_0001.nii.gz",
    ]


def test_inpainting_keeps_an_mrs_own_values(two_channels, tmp_path):
    root = shutil.copytree(
        two_channels / "imagesTr", tmp_path / "t2", ignore=shutil.ignore_patterns("*_0001*")
    )
    keys = (f"data.root={root}", "data.modality=mr", "condition=inpaint", "train.steps=1")
    train(tmp_path / "run", *keys).require(0)
    image = nib.load(root / "case5_0000.nii.gz")
    region = np.zeros(image.shape, np.uint8)
    region[16:32, 10:20, 4:8] = 1
    pipeline = VolumePipeline.from_pretrained(tmp_path / "run")
    (sample,) = pipeline(scan=image, region=nib.Nifti1Image(region, image.affine))
    made, own = sample.voxels[0].T, image.get_fdata()
    np.testing.assert_array_equal(made[region == 0], own[region == 0])
    assert 0.1 * own.max() < made[region == 1].max() < 1.3 * own.max()


@pytest.mark.parametrize(("modality", "tag"), [(Modality.MR, "MR"), (Modality.PET, "PT")])
def test_dicom_follows_the_modality(tmp_path, modality, tag):
    values, _, affine = scan()
    sample = Sample(1000 * as_mr(values).T[None], affine)
    writer = DicomWriter(tmp_path, Vocabulary())
    writer.channels = {modality.name: modality}
    writer.open(modality.window)
    paths = {"scan": writer.paths("one", ".nii.gz")["scan"]}
    writer.write(paths, replace(sample, description="SYNTHETIC unet3d seed=0 index=0"))
    first = min(paths["scan"].iterdir())
    assert pydicom.dcmread(first).Modality == tag
    assert "HU" not in str(pydicom.dcmread(first))
    if shutil.which("dciodvfy"):
        found = subprocess.run(["dciodvfy", first], capture_output=True, text=True, check=False)
        errors = [line for line in found.stderr.splitlines() if "Error" in line]
        assert all("0x001c" in line for line in errors)  # Older builds do not know Synthetic Data.
    read = read_volume(paths["scan"])
    assert abs(float(read.voxels.mean() - sample.voxels.mean())) < 0.1
