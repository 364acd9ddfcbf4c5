"""The data sets and recipes that are compared, as config overrides."""

from pathlib import Path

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
RECIPES: dict[str, list[str]] = {
    "classic": [],
    "monai": [],
    "muon": _MUON,
}
