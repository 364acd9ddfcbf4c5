"""Every tensor and generator is on the right device, as shown on a pretend card."""

from functools import partial
from itertools import cycle, product

import pytest
import torch

from tests.support import pretend_card
from tests.support.forked import command, train
from tests.support.limbs import write_limbs
from unet3d.diffusion import denoiser, samplers
from unet3d.pipeline import pipeline

BRIEF = ("train.steps=2", "data.shape=[4,8,8]", "train.preview_count=1", "train.validation_cases=1")
# Each condition's overrides, and what sampling it takes.
CONDITIONS = {
    "none": (("diffusion.autoguidance=2", "train.optimizer=muon", "train.quality_samples=4"), ()),
    "mask": (("condition=mask",), ("--masks={mask}", "--guidance=2")),
    "joint": (("condition=joint", "diffusion=flow"), ()),
    "head": (("condition=joint", "condition.label_head=true"), ("--scans={scan}", "--strength=.5")),
    "class": (("condition=class",), ("--class=venous",)),
    "inpaint": (("condition=inpaint",), ("--scans={scan}", "--regions={mask}")),
    "image": (("condition=image",), ("--sources={scan}",)),
    "thick": (("condition._target_=unet3d.ThickSlices",), ("--sources={thick}",)),
    "noisy": (("condition._target_=unet3d.NoisyScan",), ("--sources={scan}",)),
}
# Each operation is slow on this card, so only one condition has a network with two levels.
ONE_LEVEL = ("model.block_out_channels=[4]", "model.down_block_types=[DownBlock3D]")
ONE_LEVEL += ("model.up_block_types=[UpBlock3D]",)
SPACES = {
    "voxel": ("space=voxel",),
    "wavelet": ("space=wavelet",),
    "latent": ("space=latent", "space.autoencoder={autoencoder}"),
    "patches": ("space=voxel", "data.patch=[4,4,8]"),
}
CASCADE = ("cascade.factors=[[1,2,2]]", "cascade.steps=[1]", "cascade.sampling_steps=2")
CASCADE += ("cascade.widths=[2,2]", "cascade.blocks=1", "cascade.batch_size=1")
# These cover each condition once and each space twice. The slow tests have the other pairs.
USUAL = {
    *(("none", "latent"), ("mask", "wavelet"), ("joint", "latent"), ("head", "patches")),
    *(("class", "voxel"), ("inpaint", "wavelet"), ("image", "patches"), ("thick", "voxel")),
    ("noisy", "voxel"),
}
PAIRS = [
    pytest.param(*pair, marks=() if pair in USUAL else pytest.mark.slow)
    for pair in product(CONDITIONS, SPACES)
]


def on_card(run, *words):
    return run(*words, setup=pretend_card.insert).require(0, pretend_card.IN_USE)


@pytest.fixture(scope="module")
def files(once):
    def make(folder):
        command("phantom", "--out", folder / "scans", "--count=4", "--shape", 8, 16, 16).require(0)
        command("phantom", "--out", folder / "thick", "--count=1", "--shape", 2, 16, 16).require(0)
        rows = [
            f"imagesTr/{path.name},labelsTr/{path.name},imagesTr/{path.name},{phase}"
            for path, phase in zip(folder.glob("scans/imagesTr/*"), cycle(["arterial", "venous"]))
        ]
        (folder / "scans" / "cases.csv").write_text("\n".join(["image,mask,source,class", *rows]))
        small = ("train.part=autoencoder", "autoencoder.factors=[1,2,2]", "autoencoder.widths=[4]")
        on_card(train, folder / "autoencoder", *BRIEF, *small)

    folder = once("devices", make)
    return {
        "root": folder / "scans" / "cases.csv",
        "scan": folder / "scans" / "imagesTr" / "phantom_0000.nii.gz",
        "mask": folder / "scans" / "labelsTr" / "phantom_0000.nii.gz",
        "thick": folder / "thick" / "imagesTr" / "phantom_0000.nii.gz",
        "autoencoder": folder / "autoencoder",
    }


@pytest.mark.parametrize(("condition", "space"), PAIRS)
def test_training_sampling_and_evaluation_keep_to_one_device(condition, space, files, tmp_path):
    overrides, inputs = CONDITIONS[condition]
    overrides = [each.format(**files) for each in (*overrides, *SPACES[space], "data.root={root}")]
    if condition != "class":
        overrides += ONE_LEVEL
    on_card(train, tmp_path / "run", *BRIEF, *overrides, "data.validation_fraction=0.25")
    inputs = [each.format(**files) for each in inputs]
    brief = (tmp_path / "run", "--steps=2")
    on_card(command, "sample", *brief, *inputs, "--count=1", "--out", tmp_path / "samples")
    on_card(command, "evaluate", *brief, "--count=2")


def test_a_cascade_keeps_to_one_device(files, tmp_path):
    data = (f"data.root={files['root']}", "data.validation_fraction=0.25", "condition=joint")
    on_card(train, tmp_path / "run", *BRIEF, *ONE_LEVEL, *CASCADE, *data, "train.preview_every=0")
    on_card(command, "evaluate", tmp_path / "run", "--steps=2", "--count=2")


def test_the_segmenter_keeps_to_one_device(tmp_path):
    folders = write_limbs(tmp_path / "few", (0,)), "--test", write_limbs(tmp_path / "test", (1, 2))
    small = ("--steps=1", "--seeds=2", "--voxel=9", "--patch=8")
    on_card(command, "utility", *folders, *small, "--out", tmp_path / "out")


@pytest.mark.slow
def test_the_other_verbs_that_run_a_model_keep_to_one_device(files, tmp_path):
    runs, out = [tmp_path / "a", tmp_path / "b"], ("--out", tmp_path / "samples")
    for run in runs:
        on_card(train, run, *BRIEF, *ONE_LEVEL, f"data.root={files['root']}")
    on_card(command, "anomaly", runs[0], "--scans", files["scan"], "--out", tmp_path / "maps")
    on_card(command, "export", runs[0], "--steps=2", "--out", tmp_path / "export")
    on_card(
        command, "sample", tmp_path / "export", "--steps=2", "--count=2", "--format=dicom", *out
    )
    on_card(command, "evaluate", runs[0], "--synthetic", out[1], "--out", tmp_path / "judged")
    on_card(command, "evaluate", *runs, "--steps=2", "--count=2", "--out", tmp_path / "compared")


@pytest.mark.slow
def test_the_audit_times_its_proposal_on_one_device(files, tmp_path):
    written = ("--write-config", tmp_path / "mine.yaml", "--html", tmp_path / "audit.html")
    small = ("experiment=smoke", "data.shape=[4,8,8]", "--minutes=1e1")
    on_card(command, "audit", files["root"], *small, *written)


def _noise_stays_on_the_host():
    samplers.send = lambda tensor, device: tensor


def _generator_is_the_hosts():
    def draw(shape, generators):
        return torch.randn(1, *shape, generator=torch.Generator(), device=pretend_card.CARD)

    denoiser.draw_noise = draw


def _result_is_not_fetched():
    reverse = pipeline.reverse_process
    pipeline.reverse_process = lambda *arguments: reverse(*arguments).numpy()


def _with_fault(plant):
    plant()
    pretend_card.insert()


@pytest.mark.parametrize(
    ("plant", "words"),
    [
        (_noise_stays_on_the_host, "got tensors on the card and on the host"),
        (_generator_is_the_hosts, "got a generator of the other device"),
        (_result_is_not_fetched, "NumPy cannot read"),
    ],
)
def test_a_planted_mismatch_is_found(plant, words, tmp_path):
    train(tmp_path, *BRIEF, setup=partial(_with_fault, plant)).require(1, words)
