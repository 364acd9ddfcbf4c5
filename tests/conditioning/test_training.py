import shutil
from itertools import product

import nibabel as nib
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support.forked import train
from tests.support.runs import checkpoints, differences
from unet3d.config import build
from unet3d.config.load import load_config
from unet3d.data.phantom import Tissue, draw_phantom
from unet3d.data.stream.augment import Transform
from unet3d.data.stream.examples import plain_batch
from unet3d.diffusion.guidance import GuidedNetwork
from unet3d.diffusion.schedules import TARGETS
from unet3d.jobs.cohort import new_cohort, survey_data
from unet3d.runtime.errors import InputError
from unet3d.runtime.heartbeat import Heartbeat

SPACES = (
    "space=voxel",
    "space=wavelet",
    "space=latent",
    "data.patch=[3,5,7]",
    "space=wavelet data.patch=[5,4,6]",
)
MODES = ("mask", "joint", "class", "inpaint")


def assemble(root, *overrides):
    config = load_config(
        ["experiment=smoke", f"data.root={root}", "data.shape=[5,9,11]", *overrides]
    )
    blueprint = build.blueprint(config, new_cohort(config, survey_data(config, Heartbeat())))
    return blueprint.pipeline(blueprint.network()), build.stream(blueprint)


def generators(count):
    return [torch.Generator().manual_seed(index) for index in range(count)]


@pytest.mark.parametrize("mode", [*MODES, "joint condition.label_head=true model.input_skip=true"])
def test_every_target_and_space_trains_every_parameter_even_when_dropped_and_samples(
    labelled, mode
):
    for target, space in product(TARGETS, SPACES):
        choice = (*f"condition={mode}".split(), f"diffusion.target={target}", *space.split())
        pipeline, stream = assemble(
            labelled / "cases.csv", *choice, "condition.drop_probability=0.999"
        )
        pipeline.loss(stream[range(2)], generators(2)).sum().backward()
        assert all(each.grad.isfinite().all() for each in pipeline.unet.parameters())
        sample = pipeline.preview(0, 2, 0, plain_batch(stream.cases[0], stream.vocabulary))
        assert sample.voxels.shape == (1, 5, 9, 11)
        assert (sample.labels is not None) == mode.startswith(("mask", "joint"))


@pytest.mark.parametrize("mode", ["mask", "class", "inpaint"])
def test_the_condition_is_dropped_at_its_rate_in_training_only(labelled, mode):
    pipeline, stream = assemble(
        labelled / "cases.csv", f"condition={mode}", "condition.drop_probability=0.3"
    )
    told = []

    def watch(_module, inputs):
        volume, _, vector = inputs
        told.append(torch.cat([volume[:, 1:].flatten(1), vector[:, 3:]], 1).any(dim=1))

    pipeline.unet.register_forward_pre_hook(watch)
    with torch.no_grad():
        for training in (True, False):
            pipeline.unet.train(training)
            pipeline.loss(stream[range(150)], generators(150))
    assert [each.float().mean().item() for each in told] == pytest.approx([0.7, 1], abs=0.09)


def test_guidance_moves_from_the_unconditional_prediction_through_the_conditional_one(labelled):
    pipeline, stream = assemble(labelled / "cases.csv", "condition=class", "diffusion=clean")
    denoiser, batch = pipeline.denoiser, stream[range(1)]
    with torch.no_grad():
        conditioning, noisy, step = (
            denoiser.conditioning(batch.inputs),
            batch.voxels,
            torch.tensor(500),
        )
        unconditional, told, far = (
            GuidedNetwork(denoiser, pipeline.unet, g)(noisy, step, conditioning) for g in (0, 1, 3)
        )
        torch.testing.assert_close(unconditional, pipeline.unet(noisy, step).sample)
    torch.testing.assert_close(far - unconditional, 3 * (told - unconditional))
    assert (told - unconditional).abs().max() > 1e-3


def test_an_inpainting_model_sees_nothing_of_the_region(labelled):
    for regions in ("random", "labels"):
        pipeline, stream = assemble(
            labelled, "condition=inpaint", f"condition.regions={regions}", "space=wavelet"
        )
        conditioner, batch = pipeline.denoiser.conditioner, stream[range(20)]
        drawn = conditioner.draw(batch, generators(20))
        changed = drawn | {"scan": torch.where(drawn["region"], 5.0, drawn["scan"])}
        encoded = [pipeline.denoiser.conditioning(each).spatial for each in (drawn, changed)]
        assert torch.equal(*encoded)
        assert drawn["region"].flatten(1).any(dim=1).all()
        assert len(drawn["region"].flatten(1).unique(dim=0)) > 15
    for mask, region in zip(drawn["mask"], drawn["region"], strict=True):
        assert any(region[mask == label].all() for label in mask.unique()[1:])


@pytest.mark.parametrize(
    "change", [Transform(True, 1.0), Transform(False, 0.9), Transform(True, 1.1)]
)
def test_a_mask_follows_its_scan_through_augmentation(change):
    image, mask = (torch.from_numpy(each.voxels) for each in draw_phantom(0, 0, (20, 48, 72)))
    dense, body = change(image.float()) > -500, ~np.isin(change.of_mask(mask), (0, Tissue.GAS))
    unmoved = ~np.isin(mask, (0, Tissue.GAS))
    assert (dense.numpy() != body).mean() < 0.4 * (dense.numpy() != unmoved).mean()


@pytest.mark.parametrize("mode", MODES)
def test_two_ranks_resume_exactly(labelled, tmp_path, mode):
    options = (
        *(f"condition={mode}", f"data.root={labelled / 'cases.csv'}", "condition.regions=both"),
        *("condition.drop_probability=0.5", "space=wavelet", "diffusion=flow", "train.steps=4"),
        *("diffusion.stratified=true", "data.augment.tell_model=true", "train.checkpoint_every=2"),
    )
    train(tmp_path / "whole", *options, ranks=2).require(0)
    cut = shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    shutil.rmtree(checkpoints(cut)[-1])
    train(cut, *options, ranks=2).require(0, "Resuming from step 2")
    assert differences(tmp_path / "whole", cut) == []


def test_frozen_parts_stay_and_the_rest_learns(smoke_run, labelled, tmp_path):
    options = (
        f"train.init_from={smoke_run}",
        "train.freeze=[down_blocks,mid_block.0]",
        "train.optimizer=muon",
    )
    train(
        tmp_path, "condition=mask", f"data.root={labelled}", "train.steps=2", *options, ranks=2
    ).require(0)
    before, after = (
        load_file(next(run.glob("model/unet/*.safetensors"))) for run in (smoke_run, tmp_path)
    )
    same = {name for name in before if torch.equal(before[name], after[name])}
    assert same == {name for name in before if name.startswith(("down_blocks", "mid_block.0"))}
    assert after["conv_in.weight"][:, 1:].any()


def test_labels_are_chosen_by_name_or_number_and_classes_ignore_case(labelled):
    known = assemble(labelled, "condition=mask", "data.labels=[Prostate,3]")[1].vocabulary
    assert known.labels == {"background": 0, "bone": 3, "prostate": 6}
    classes = assemble(labelled / "cases.csv", "condition=class")[1].vocabulary.classes
    assert [each.lower() for each in classes] == ["arterial", "venous"]


def test_a_folder_of_structures_becomes_one_label_map(labelled, tmp_path):
    for path in sorted(labelled.glob("imagesTr/*"))[:3]:
        (folder := tmp_path / path.name[:-7] / "segmentations").mkdir(parents=True)
        shutil.copy(path, folder.parent / "ct.nii.gz")
        mask = nib.load(labelled / "labelsTr" / path.name)
        for tissue in (Tissue.FAT, Tissue.MUSCLE, Tissue.BONE):
            binary = (mask.get_fdata() == tissue).astype(np.uint8)
            nib.save(nib.Nifti1Image(binary, mask.affine), folder / f"{tissue.name.lower()}.nii.gz")
    stream = assemble(tmp_path, "condition=mask", "data.labels=[muscle,fat]")[1]
    assert stream.vocabulary.labels == {"background": 0, "muscle": 1, "fat": 2}
    whole = {
        case.name[:-7]: case
        for case in assemble(labelled, "condition=mask", "data.validation_fraction=0")[1].cases
    }
    for case in stream.cases:
        expected = np.array([0, 2, 1, 0, 0, 0, 0, 0, 0])[whole[case.name.split("/")[0]].load_mask()]
        np.testing.assert_array_equal(case.load_mask(), expected)
    unchosen = assemble(tmp_path, "condition=mask")[1].vocabulary.labels
    assert unchosen == {"background": 0, "bone": 1, "fat": 2, "muscle": 3}
    cropped = assemble(tmp_path, "condition=mask", "data.labels=[fat,bone]", "data.crop=bone")[0]
    assert cropped.config["framing"]["crop_label"] == 2
    for overrides, words in {
        ("data.labels=[fat]", "data.crop=bone"): "Add it to data.labels",
        ("data.labels=[liver]",): "no mask named 'liver'",
    }.items():
        with pytest.raises(InputError, match=words):
            assemble(tmp_path, "condition=mask", *overrides)


@pytest.mark.parametrize(
    ("folder", "overrides", "words"),
    [
        ("imagesTr", ["condition=joint"], "has no mask"),
        (".", ["condition=class"], "class column"),
        (
            ".",
            ["condition=mask", "data.labels=[liver]"],
            r"no training mask holds 'liver'.*3 \(bone\)",
        ),
        (".", ["condition.guidance=2"], "condition.guidance needs"),
    ],
)
def test_data_that_lacks_the_condition_is_refused(labelled, folder, overrides, words):
    with pytest.raises(InputError, match=words):
        assemble(labelled / folder, *overrides)
