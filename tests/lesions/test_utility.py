"""Whether samples help a segmenter: the interval, copy-paste, the leaks and the command."""

import json
import shutil
from argparse import Namespace
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch

from tests.support.forked import command
from tests.support.limbs import limb, write_limbs
from unet3d import InputError
from unet3d.config.data import volume_cache
from unet3d.config.load import load_config
from unet3d.evaluation.metrics.statistics import crossed_mean
from unet3d.evaluation.utility.scans import CopyPaste, LabelledScan
from unet3d.evaluation.utility.segmenter import Plan, Segmenter, annotated_only, dice, one_of
from unet3d.evaluation.utility.verdict import BASELINE, CEILING, SAMPLES, utility_section
from unet3d.jobs.evaluate.samples import list_samples
from unet3d.jobs.utility.folders import ScanReader, surveyed
from unet3d.jobs.utility.job import UtilityOptions, measure_utility
from unet3d.structs import Modality


def labelled(index):
    values, labels = limb(index)
    return LabelledScan(str(index), values, (labels == 2).astype(np.uint8))


@pytest.mark.parametrize("spreads", [(3, 0, 1), (0, 3, 1), (1, 3, 3), (0, 0, 1)])
def test_the_interval_covers_the_luck_of_seeds_and_of_patients(spreads):
    rng, shapes = np.random.default_rng(0), ((3, 1), (1, 12), (3, 12))
    tables = (sum(map(rng.normal, (0, 0, 0), spreads, shapes)) for _ in range(400))
    assert np.mean([each.low < 0 < each.high for each in map(crossed_mean, tables)]) > 0.92


def test_the_verdict_is_paired_and_needs_an_interval_that_excludes_zero():
    rng = np.random.default_rng(0)
    baseline, luck = rng.uniform(20, 80, (1, 12)) + np.zeros((3, 1)), rng.normal(0, 1, (3, 12))

    def verdict(gain, ceiling):
        scores = {BASELINE: baseline, CEILING: baseline + ceiling, SAMPLES: baseline + gain + luck}
        return " ".join(utility_section(scores).findings)

    assert "are better than classic augmentation: +2.9" in verdict(3 - luck.mean() - 0.1, 10)
    assert "are not shown to differ" in verdict(0.1, 10)
    assert "are worse" in verdict(-3, 10)
    assert ("little room" in verdict(3, 4.9), "little room" in verdict(3, 5.1)) == (True, False)


def test_copy_paste_adds_a_real_lesion_to_soft_tissue():
    host = labelled(0)
    pasted = CopyPaste([labelled(1)], Modality.CT)(host, np.random.default_rng(0))
    new = pasted.labels > host.labels
    assert (pasted.labels >= host.labels).all()
    assert np.median(host.values[new]) > 40
    assert np.median(pasted.values[new]) < 30


def test_the_segmenter_learns():
    scans = [labelled(index) for index in range(3)]
    segmenter = Segmenter(
        Plan.of(scans, {"tumour": 1}, (1, 1, 1), 8, 60), 0, torch.device("cpu"), "fp32"
    )
    segmenter.train([one_of(scans)])
    assert dice(segmenter.segment(labelled(7)), labelled(7).labels) > 40


@pytest.fixture
def options(lesion_run, limbs, samples, tmp_path):
    folders = {"labelled": limbs, "test": write_limbs(tmp_path / "test", (7, 8))}
    folders |= {"synthetic": samples, "run": lesion_run, "ceiling": None, "out": tmp_path / "out"}
    return UtilityOptions.of(Namespace(**folders, steps=1, seeds=2, voxel=4.5, patch=8))


def measure(options, **changes):
    return measure_utility(replace(options, **changes), load_config(["data.labels=[tumour]"]).data)


def test_the_command_compares_its_arms_and_goes_on_where_it_stopped(options, monkeypatch):
    folders = (options.labelled, "--test", options.test, "--out", options.out)
    small = ("data.labels=[tumour]", "--steps=1", "--seeds=2", "--voxel=4.5", "--patch=8")
    command("utility", *folders, *small).require(0, "2 test patients and 2 seeds")
    before, trained, train = (options.out / "utility.json").read_text(), [], Segmenter.train
    monkeypatch.setattr(Segmenter, "train", lambda *given: trained.append(train(*given)))
    assert "copy-paste: " in str(measure(options))
    arms = json.loads((options.out / "utility.json").read_text())["arms"]
    assert len(trained) == 4
    assert {name: arm["scans"] for name, arm in arms.items()} == {
        BASELINE: 5,
        "copy-paste": 5,
        SAMPLES: 10,
    }
    assert arms[BASELINE] == json.loads(before)["arms"][BASELINE]
    with pytest.raises(InputError, match="differs in steps"):
        measure(options, steps=2)


def test_the_modality_is_the_one_that_the_data_set_states(options, tmp_path, monkeypatch):
    folders = {"labelled": write_limbs(tmp_path / "mr", (0, 1)), "test": options.test}
    for folder in folders.values():
        (folder / "dataset.json").write_text(
            (folder / "dataset.json").read_text().replace('"CT"', '"MRI"')
        )
        for path in (folder / "imagesTr").iterdir():
            scan = nib.load(path)
            nib.save(nib.Nifti1Image((scan.get_fdata() + 1000).clip(0) / 7, scan.affine), path)
    monkeypatch.setattr(Segmenter, "train", lambda *given: None)
    assert "2 test patients" in str(measure(options, **folders, synthetic=None, run=None))


def test_no_time_goes_to_samples_if_all_the_labels_do_not_help(options, tmp_path, monkeypatch):
    monkeypatch.setattr(Segmenter, "train", lambda *given: None)
    report = str(measure(options, ceiling=write_limbs(tmp_path / "more", (0, 5))))
    assert "little room to help" in report
    assert "Samples" not in report
    assert json.loads((options.out / "utility.json").read_text())["arms"][CEILING]["scans"] == 6


def test_leaks_are_refused(options, tmp_path):
    seen = write_limbs(tmp_path / "seen", (7, 2))
    for path in list(seen.glob("*/limb2*")):
        shutil.move(path, path.with_name(path.name.replace("limb2", "other")))
    with pytest.raises(InputError, match=r"(?s)also in .*other_0000"):
        measure(options, test=seen)
    with pytest.raises(InputError, match="labels that the baseline lacks"):
        measure(options, labelled=write_limbs(tmp_path / "fewer", (0, 1)))
    with pytest.raises(InputError, match="no record says"):
        measure(options, synthetic=write_limbs(tmp_path / "foreign", (9,)))
    assert not (options.out / "utility.json").exists()


def test_samples_of_other_files_than_the_baselines_are_refused(options, tmp_path):
    given = ("--scans", options.test / "imagesTr", "--format=nnunet", "--out", tmp_path / "leaky")
    command("sample", options.run, *given, "--volume=0.4", "--steps=1").require(0)
    with pytest.raises(InputError, match=r"limb7_0000\.nii\.gz, which is no file of LABELLED"):
        measure(options, synthetic=tmp_path / "leaky")

    # This dataset numbers its tumours 1, and the labelled scans number theirs 2.
    data = load_config(["data.labels=[tumour]"]).data
    reader = ScanReader.fitted_to(surveyed(options.labelled, data), data, 0)
    listing = list_samples(tmp_path / "leaky", reader.settings, volume_cache(data))
    scans = reader.read(listing.cases, listing.labels, {})
    assert [scan.labels.sum() for scan in scans] == [59, 59]  # The voxels in 0.4 ml.


def test_unannotated_voxels_are_neither_learnt_nor_scored(tmp_path, monkeypatch):
    folders = write_limbs(tmp_path / "few", (0,)), write_limbs(tmp_path / "test", (1, 2))
    for path in tmp_path.glob("*/labelsTr/*"):
        mask = nib.load(path)
        sparse = np.where(np.arange(12) % 2, 3, mask.dataobj).astype(np.uint8)
        nib.save(nib.Nifti1Image(sparse, mask.affine), path)
    for folder in folders:
        (folder / "dataset.json").write_text('{"labels": {"vessel": 1, "tumour": 2, "ignore": 3}}')

    def train(segmenter, sources, on_step):
        mask = segmenter._example(sources[0](segmenter._rng))[1][None]
        logits = torch.zeros(1, 3, *mask.shape[2:], requires_grad=True)
        scores, labels = annotated_only(logits, mask)
        torch.nn.functional.cross_entropy(scores, labels[:, 0].long()).backward()
        assert 0.2 < (mask < 0).float().mean() < 0.8
        assert torch.equal(logits.grad.any(1, keepdim=True), mask >= 0)

    monkeypatch.setattr(Segmenter, "train", train)
    monkeypatch.setattr(Segmenter, "segment", lambda _, scan: scan.labels + scan.unknown)
    given = {"labelled": folders[0], "test": folders[1], "out": tmp_path / "out", "seeds": 2}
    unset = dict.fromkeys(["ceiling", "synthetic", "run"])
    measure_utility(UtilityOptions(**given, **unset, voxel=0, patch=8), load_config().data)
    record = json.loads((tmp_path / "out" / "utility.json").read_text())
    assert record["settings"]["labels"] == ["vessel", "tumour"]
    assert set(record["arms"][BASELINE]["dice"][0].values()) == {100}


def test_the_users_flip_probability_holds_and_other_augmentation_is_refused(options, monkeypatch):
    plans = []
    monkeypatch.setattr(Segmenter, "train", lambda segmenter, *_: plans.append(segmenter._plan))
    overrides = ["data.augment.flip_probability=0.25"]
    options = replace(options, synthetic=None, run=None, overrides=overrides)
    measure_utility(options, load_config(overrides).data)
    assert plans[0].flip_probability == 0.25
    with pytest.raises(InputError, match="zoom_probability does not apply"):
        measure(options, overrides=["data.augment.zoom_probability=0"])


def test_copy_paste_puts_a_lungs_nodules_into_lung():
    def chest(index):
        scan = labelled(index)
        is_lung = (scan.labels == 0) & (np.arange(44) < 24)
        return replace(scan, values=np.where(is_lung, -850, scan.values))

    pasted = CopyPaste([chest(1)], Modality.CT)(chest(0), np.random.default_rng(0))
    assert np.median(chest(0).values[pasted.labels > chest(0).labels]) < -800
