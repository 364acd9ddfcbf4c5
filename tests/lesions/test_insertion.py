"""A lesion model, from the audit to the export, on the command line and in Python."""

import json
import re
import runpy
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
import yaml
from monai.transforms import LoadImaged
from PIL import Image

from tests.support import pretend_card
from tests.support.forked import command
from tests.support.limbs import LABELS, RECIPE, SPACING, limb, write_limbs
from tests.support.paths import CHECKOUT
from tests.support.scans import save
from unet3d import InputError, NoRoomError, RandInsertLesiond, VolumePipeline
from unet3d.kinds.lesions.measures import grown


def files_of(limbs, index=0):
    return limbs / f"imagesTr/limb{index}_0000.nii.gz", limbs / f"labelsTr/limb{index}.nii.gz"


def voxels(path):
    return np.asarray(nib.load(path).dataobj).T


def test_the_audit_proposes_patches_at_the_scans_own_spacing(limbs, tmp_path):
    healthy = shutil.copytree(limbs, tmp_path / "limbs")
    mask = nib.load(files_of(healthy)[1])
    save(files_of(healthy)[1], np.asarray(mask.dataobj) % 2, mask.affine)
    files = ("--write-config", tmp_path / "mine.yaml", "--html", tmp_path / "audit.html")
    command("audit", healthy, "--insert", "tumour", *files).require(0, "has no tumour")
    proposed = yaml.safe_load((tmp_path / "mine.yaml").read_text())
    assert proposed["data"]["spacing"] == list(SPACING)
    assert proposed["data"]["on_error"] == "skip"
    assert proposed["model"]["factors"] == [2, 4, 4]


@pytest.mark.parametrize("index", range(5))
def test_only_the_new_lesion_and_its_rim_change(pipeline, limbs, samples, index):
    scan, mask = files_of(limbs, index)
    (path,) = samples.glob(f"limb{index}*.nii.gz")
    before, after = voxels(mask), voxels(samples / "labels" / path.name)
    new = before != after
    assert np.array_equal(nib.load(path).affine, nib.load(scan).affine)
    assert (set(before[new]), set(after[new])) == ({0}, {LABELS["tumour"]})
    changed, region = voxels(path) != voxels(scan), grown(new, pipeline.library.rim)
    assert not changed[~region].any()
    assert changed[region].mean() > 0.8

    (record,) = samples.glob(f"records/limb{index}*.json")
    lesion = json.loads(record.read_text())["lesion"]
    assert 0.3 <= lesion["ml"] <= 0.6
    assert lesion["ml"] == pytest.approx(new.sum() * np.prod(SPACING) / 1000, abs=1e-3)
    centre = nib.affines.apply_affine(np.linalg.inv(nib.load(path).affine), lesion["centre_mm"])
    assert new[tuple(centre.round().astype(int)[::-1])]
    assert set(re.findall(r"limb\d", record.read_text())) == {f"limb{index}"}
    assert nib.load(path).header["descrip"].item().startswith(b"PATIENT-DERIVED")


def test_the_montage_has_a_row_for_each_lesion(samples):
    assert Image.open(samples / "montage_0.png").height == 5 * 172


def test_the_contrast_is_the_users(pipeline, limbs):
    scan, mask = files_of(limbs)
    with pytest.warns(UserWarning, match="goes beyond that of the training lesions"):
        faint, bright = (pipeline.insert(scan, mask, volume=0.8, contrast=hu) for hu in (0, 120))
    new = faint.labels != voxels(mask)
    assert np.array_equal(faint.labels, bright.labels)
    assert np.median(bright.voxels[new]) - np.median(faint.voxels[new]) > 60


def test_a_healthy_scan_needs_no_mask_and_an_organ_can_hold_the_lesion(pipeline, limbs):
    scan, mask = files_of(limbs)
    assert set(np.unique(pipeline.insert(scan, volume=0.3).labels)) == {0, LABELS["tumour"]}
    organ = np.zeros_like(voxels(mask))
    organ[:, 18:32, 10:22] = LABELS["vessel"]
    given = nib.Nifti1Image(organ.T, nib.load(mask).affine)
    labels = pipeline.insert(scan, given, volume=0.3, within="vessel").labels[0]
    assert np.array_equal(labels > 0, organ > 0)
    assert (labels == LABELS["tumour"]).any()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"volume": 500}, NoRoomError, "no room for a tumour of 500"),
        ({"volume": (4, 1)}, InputError, "the lower one first"),
        ({"volume": 0}, InputError, "more than 0 ml"),
        ({"within": "liver"}, InputError, r"other labels are: 1 \(vessel\)"),
    ],
)
def test_what_cannot_be_inserted_is_explained(pipeline, limbs, options, error, words):
    with pytest.raises(error, match=words):
        pipeline.insert(*files_of(limbs), **options)


def test_the_exported_library_holds_no_name_or_checksum_of_a_patient(lesion_run):
    index = (lesion_run / "model" / "model_index.json").read_text()
    cases = json.loads((lesion_run / "split.json").read_text())["training"]
    assert not any(name[:5] in index or digest[:16] in index for name, digest in cases.items())


def test_a_dataset_gains_cases_whose_folds_leak_neither_host_nor_donor(lesion_run, limbs, tmp_path):
    dataset = write_limbs(tmp_path / "Dataset001_Limbs", (0, 4, 7, 8))
    mask = nib.load(files_of(dataset, 4)[1])
    save(files_of(dataset, 4)[1], np.maximum(np.asarray(mask.dataobj), 1), mask.affine)
    inputs = ("--scans", dataset / "imagesTr", "--masks", dataset / "labelsTr", "--count=2")
    output = ("--volume=0.4", "--format=nnunet", "--out", dataset)
    command("sample", lesion_run, *inputs, *output).require(0, "limb4_0000.nii.gz had no room")
    samples = {path.stem for path in dataset.glob("records/*.json")}
    assert len(samples) == 6
    donors = {name[:5] for name in json.loads((lesion_run / "split.json").read_text())["training"]}
    for fold in json.loads((dataset / "splits_final.json").read_text()):
        (held_out,) = fold["val"]
        allowed = {name for name in samples if held_out not in {name[:5], *donors}}
        assert set(fold["train"]) & samples == allowed
    assert json.loads((dataset / "dataset.json").read_text())["labels"] == LABELS


def test_evaluation_sets_inserted_lesions_beside_real_ones(lesion_run, samples, tmp_path):
    judged = command("evaluate", lesion_run, "--synthetic", samples, "--out", tmp_path)
    judged.require(0, "5 real and 5 inserted", "Noise inside over noise outside")
    figures = json.loads((tmp_path / "evaluation.json").read_text())["lesions"]
    real = np.median([(limb(index)[1] == 2).sum() for index in range(5)]) * np.prod(SPACING) / 1000
    assert figures["ml"]["real"]["value"] == pytest.approx(real)
    assert 0.3 <= figures["ml"]["inserted"]["value"] <= 0.6
    assert figures["contrast"]["real"]["value"] == pytest.approx(-40, abs=4)


def test_an_export_inserts_lesions_and_holds_no_patients_outline(
    pipeline, lesion_run, limbs, tmp_path
):
    model = tmp_path / "model"
    command("export", lesion_run, "--out", model, "--count=2").require(0)
    assert "4 real lesions" in (model / "README.md").read_text()
    assert not any(b"limb" in path.read_bytes() for path in model.rglob("*.json"))
    index = (model / "model_index.json").read_text()
    assert not any(lesion.outline.cube in index for lesion in pipeline.library.lesions)
    sample = VolumePipeline.from_pretrained(model).insert(files_of(limbs)[0], volume=0.5)
    assert np.count_nonzero(sample.labels) * np.prod(SPACING) / 1000 == pytest.approx(0.5, rel=0.05)


def test_fine_tuning_and_evaluation_keep_to_one_device(lesion_run, limbs, tmp_path):
    start = (f"data.root={limbs}", f"run.dir={tmp_path}", f"train.init_from={lesion_run}")
    for words in (("train", *RECIPE, *start), ("evaluate", tmp_path, "--count=1", "--steps=1")):
        command(*words, setup=pretend_card.insert).require(0, pretend_card.IN_USE)


def test_the_monai_transform_gives_fresh_lesions_and_leaves_its_input_alone(pipeline, limbs):
    keys = ("image", "label")
    case = LoadImaged(keys, ensure_channel_first=True)(
        dict(zip(keys, files_of(limbs), strict=True))
    )
    transform = RandInsertLesiond(keys, pipeline, prob=1, volume=0.4, steps=1)
    first, second = transform.set_random_state(0)(case), transform(case)
    again = transform.set_random_state(0)(case)
    assert np.array_equal(case["label"][0].numpy().T, voxels(files_of(limbs)[1]))
    assert torch.equal(first["image"], again["image"])
    assert not torch.equal(first["label"], second["label"])
    new = (first["label"] != case["label"])[0].numpy()
    changed = (first["image"] != case["image"])[0].numpy()
    assert changed[new].mean() > 0.8
    assert not changed[~grown(new, pipeline.library.rim[::-1])].any()
    with pytest.warns(UserWarning, match="no room"):
        assert RandInsertLesiond(keys, pipeline, prob=1, volume=500)(case)["label"] is case["label"]


def test_the_monai_example_trains_a_segmenter(lesion_run, limbs, capsys, monkeypatch):
    example = CHECKOUT / "examples" / "lesions.py"
    monkeypatch.setattr(
        "sys.argv", [str(example), str(lesion_run), str(limbs), "--epochs=1", "--label=2"]
    )
    runpy.run_path(str(example), run_name="__main__")
    assert re.search(r"Epoch 1: loss \d", capsys.readouterr().out)


def test_the_volume_is_right_in_a_tilted_scan(pipeline):
    affine = np.diag([*SPACING[::-1], 1])
    affine[1, 2] = 1.5
    sample = pipeline.insert(nib.Nifti1Image(limb(0)[0].T, affine), volume=(0.5, 0.52))
    assert 0.5 <= (sample.labels > 0).sum() * np.linalg.det(affine) / 1000 <= 0.52


def test_labels_whose_names_are_in_doubt_get_a_warning(lesion_run, limbs, tmp_path):
    renamed = shutil.copytree(limbs, tmp_path / "renamed")
    described = renamed / "dataset.json"
    described.write_text(described.read_text().replace("tumour", "tumor"))
    scan, mask = files_of(renamed)
    cases = {"as in training: 1 (vessel), 2 (tumour)": shutil.copy(mask, tmp_path)}
    cases["get a new one, beside 1 (vessel), 2 (tumor)"] = mask
    for words, path in cases.items():
        given = ("--scans", scan, "--masks", path, "--overwrite", "--out", tmp_path / "out")
        command("sample", lesion_run, *given, "--volume=0.3").require(0, words)
    refused = command("sample", lesion_run, *given, "--volume=900")
    refused.require(2, "stays as it was", "nothing was written")
