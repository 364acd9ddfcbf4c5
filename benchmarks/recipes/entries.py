"""The data sets and recipes that are compared, as config overrides."""

from pathlib import Path

from benchmarks.contenders import MONAI

SHARED = Path("../shared")
DATA = {
    "phantoms": ["data=phantom", "data.shape=[8,16,24]"],
    "cohort": [
        "data=folder",
        f"data.root={SHARED}/ct/cohort/imagesTr",
        "data.shape=[8,24,24]",
        "data.window=[-300,500]",
    ],
}
# A constant rate lets one run stand for every shorter one.
COMMON = [
    "experiment=prostate",
    "model=small",
    "hardware=cpu",
    "train.batch_size=4",
    "train.warmup_steps=30",
    "train.lr_schedule=constant",
    "train.lr=1e-3",
]
_MUON = ["train.optimizer=muon", "train.lr=4e-3", "train.betas=[0.9,0.99]"]
_FAST = [
    *_MUON,
    "diffusion=v",
    "space=wavelet",
    "model=small-wavelet",
    "model.zero_init=true",
    "model.input_skip=true",
]
AUTOENCODER_SECONDS = 40
AUTOENCODER = [
    *_MUON,
    "train.part=autoencoder",
    "train.batch_size=2",
    "autoencoder.factors=[2,2,2]",
    "autoencoder.widths=[24]",
    "autoencoder.patch=[8,16,16]",
]
# The two baselines, the winner, and the winner with one choice changed.
RECIPES: dict[str, list[str]] = {
    "classic": [],
    "monai": [MONAI],
    "fast": _FAST,
    "latent": [*_FAST, "space=latent"],
    "voxel": [*_FAST, "space=voxel", "model=small"],
    "adamw": [*_FAST, "train.optimizer=adamw", "train.lr=3e-3"],
    "flow": [*_FAST, "diffusion=flow"],
    "clean": [*_FAST, "diffusion=clean"],
    "noise": [*_FAST, "diffusion.target=noise", "diffusion.schedule=linear"],
    "zero-snr": [*_FAST, "diffusion.schedule=linear", "diffusion.zero_terminal_snr=true"],
    "min-snr": [*_FAST, "diffusion.min_snr=5"],
    "equal-bands": [*_FAST, "space.detail_gain=1"],
    "default-init": [*_FAST, "model.zero_init=false", "model.input_skip=false"],
}
