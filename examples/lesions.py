"""Train a MONAI segmenter that sees fresh lesions in every epoch. See docs/editing.md.

python examples/lesions.py runs/lesions Dataset001_Sarcoma --epochs 100
"""

import argparse
from pathlib import Path

import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

from unet3d import RandInsertLesiond

KEYS = ("image", "label")
PATCH = (32, 32, 16)


def cases_in(dataset: Path) -> list[dict[str, Path]]:
    return [
        {"image": image, "label": dataset / "labelsTr" / image.name.replace("_0000.nii", ".nii")}
        for image in sorted(dataset.glob("imagesTr/[!.]*.nii.gz"))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the run or the export of a lesion model")
    parser.add_argument("dataset", type=Path, help="a folder with imagesTr and labelsTr")
    parser.add_argument("--label", type=int, default=1, help="the lesions' value in the masks")
    parser.add_argument("--epochs", type=int, default=100)
    options = parser.parse_args()

    prepare = transforms.Compose(
        [
            transforms.LoadImaged(KEYS, ensure_channel_first=True),
            # It needs HU and the scan's own voxels, so it comes before scaling and cropping.
            RandInsertLesiond(KEYS, options.model, prob=0.5),
            transforms.ScaleIntensityRanged("image", -200, 250, -1, 1, clip=True),
            transforms.SpatialPadd(KEYS, PATCH),
            transforms.RandCropByPosNegLabeld(KEYS, "label", PATCH, num_samples=4),
        ]
    )
    loader = DataLoader(CacheDataset(cases_in(options.dataset), prepare), shuffle=True)

    network = UNet(3, 1, 1, channels=(8, 16, 32), strides=(2, 2))
    criterion, optimizer = DiceCELoss(sigmoid=True), torch.optim.AdamW(network.parameters())
    for epoch in range(1, options.epochs + 1):
        losses = []
        for batch in loader:
            loss = criterion(network(batch["image"]), (batch["label"] == options.label).float())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"Epoch {epoch}: loss {sum(losses) / len(losses):.3f}")


if __name__ == "__main__":
    main()
