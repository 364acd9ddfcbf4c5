"""A small segmenter after nnU-Net (Isensee et al., 2021), with strong data augmentation.

It sees patches, and never their position. So a cohort that is cropped around its lesions does not
give their place away.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from monai import transforms
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.networks.nets import DynUNet
from torch import Tensor

from unet3d.data.stream.positions import MOST_MASKS, positions_in
from unet3d.data.stream.sides import Mirror, find_sides
from unet3d.evaluation.utility.scans import LabelledScan
from unet3d.runtime.console import OnProgress, no_progress
from unet3d.runtime.devices import autocast
from unet3d.runtime.seeding import numpy_generator

Source = Callable[[np.random.Generator], LabelledScan]  # Draws a scan to cut a patch from.

BATCH_SIZE = 4
_WIDTHS = (8, 16, 32, 64)
_HALVED_FROM = 8  # An axis is halved while it has this many voxels.
_ON_A_STRUCTURE = 0.5  # The share of patches that are centred near a labelled voxel.
_MARGIN = 1.4  # A patch is cut this much wider, so that it can be turned and shrunk.
_LEARNING_RATE = 5e-3
_SURE = 30.0  # A logit this far above the others leaves them no probability.


def one_of(scans: Sequence[LabelledScan]) -> Source:
    return lambda rng: scans[int(rng.integers(len(scans)))]


@dataclass(frozen=True)
class Plan:
    """Whatever the segmenters of one comparison have in common."""

    labels: Mapping[str, int]  # Numbered from 1 without gaps.
    patch: list[int]
    window: tuple[float, float]  # It is mapped to [-1, 1].
    steps: int
    twins: list[list[str]]  # A flip swaps these labels.
    one_sided: list[str]  # With any such label, nothing is flipped, unless the user says so.
    flip_probability: float

    @classmethod
    def of(
        cls,
        scans: Sequence[LabelledScan],
        labels: Mapping[str, int],
        spacing: Sequence[float],
        side: int,
        steps: int,
        flip_probability: float | None = None,
    ) -> "Plan":
        """The window is twice as wide as the labelled voxels' range, to show what is near it."""
        shape = np.median([scan.values.shape for scan in scans], axis=0)
        patch = np.maximum(np.minimum(shape, side) // _HALVED_FROM, 1).astype(int) * _HALVED_FROM
        values = np.concatenate([scan.values[scan.labels > 0] for scan in scans])
        low, high = np.percentile(values.astype(np.float32), (0.5, 99.5)).tolist()
        half = max(high - low, 1) / 2
        some = scans[:: len(scans) // MOST_MASKS + 1]
        sides = find_sides(labels, [], [positions_in(s.labels, s.values, spacing) for s in some])
        if flip_probability is None:
            flip_probability = 0.0 if sides[1] else 0.5
        window = low - half, high + half
        return cls(labels, patch.tolist(), window, steps, *sides, flip_probability)

    def normalised(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.interp(values, self.window, (-1, 1)).astype(np.float32))[None]


def _augmentation(patch: Sequence[int]) -> transforms.Compose:
    return transforms.Compose(
        [
            transforms.Rand3DElasticd(
                ("scan", "mask"),
                sigma_range=(3, 5),
                magnitude_range=(0, 60),
                spatial_size=tuple(patch),
                prob=0.6,
                rotate_range=(0.5, 0.2, 0.2),
                scale_range=(0.3, 0.3, 0.3),
                mode=("bilinear", "nearest"),
            ),
            transforms.RandScaleIntensityd("scan", 0.2, prob=0.3),
            transforms.RandShiftIntensityd("scan", 0.1, prob=0.3),
            transforms.RandAdjustContrastd("scan", 0.3, (0.7, 1.5)),
            transforms.RandGaussianSmoothd("scan", (0.3, 0.8), (0.3, 0.8), (0.3, 0.8), prob=0.15),
            transforms.RandGaussianNoised("scan", 0.2, std=0.08),
        ]
    )


def _network(plan: Plan) -> DynUNet:
    strides, sides = [[1, 1, 1]], np.array(plan.patch)
    for _ in _WIDTHS[1:]:
        strides.append(np.where(sides >= _HALVED_FROM, 2, 1).tolist())
        sides //= strides[-1]
    kernels = [3] * len(strides)
    # Instance norm would hide a patch's absolute values, which tell tissues apart.
    return DynUNet(
        3, 1, len(plan.labels) + 1, kernels, strides, strides[1:], _WIDTHS, norm_name="batch"
    )


def annotated_only(logits: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Make sure background of the voxels that `masks` marks as -1, so that they add no loss."""
    background = _SURE * (torch.arange(logits.shape[1], device=logits.device) == 0)
    return torch.where(masks < 0, background.view(-1, 1, 1, 1), logits), masks.clamp(min=0)


class Segmenter:
    def __init__(self, plan: Plan, seed: int, device: torch.device, precision: str) -> None:
        self._plan, self._device, self._precision = plan, device, precision
        self._rng = numpy_generator(seed, "segmenter")
        self._mirror = Mirror.of(plan.twins, plan.labels)
        self._augment = _augmentation(plan.patch).set_random_state(seed)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self._network = _network(plan).to(device, memory_format=torch.channels_last_3d)

    def _example(self, scan: LabelledScan) -> tuple[Tensor, Tensor]:
        rng, patch, shape = self._rng, np.array(self._plan.patch), np.array(scan.values.shape)
        centre = rng.integers(shape)
        if scan.structures and rng.random() < _ON_A_STRUCTURE:
            voxel = rng.choice(scan.structures[rng.integers(len(scan.structures))])
            centre = voxel + rng.integers(-patch // 4, patch // 4 + 1)
        centre = np.clip(centre, patch // 2, np.maximum(shape - patch // 2, patch // 2))
        # Beyond the scan its last voxels repeat, so that no padding says where the patch lies.
        reach = np.rint(_MARGIN * patch / 2).astype(int)
        spans = zip(centre - reach, centre + reach, shape, strict=True)
        box = np.ix_(*(np.arange(start, stop).clip(0, size - 1) for start, stop, size in spans))
        values, labels = scan.values[box], scan.labels[box]
        is_flipped = rng.random() < self._plan.flip_probability
        labels = (self._mirror.of_mask(labels) if is_flipped else labels).astype(np.float32)
        if scan.unknown is not None:
            labels[scan.unknown[box]] = -1
        if is_flipped:
            values, labels = values[..., ::-1], labels[..., ::-1].copy()
        mask = torch.from_numpy(labels)[None]
        changed = self._augment({"scan": self._plan.normalised(values), "mask": mask})
        return changed["scan"].as_tensor(), changed["mask"].as_tensor()

    def train(self, sources: Sequence[Source], on_step: OnProgress = no_progress) -> None:
        """Each source fills an equal share of every batch."""
        network, device, steps = self._network.train(), self._device, self._plan.steps
        criterion = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)
        optimizer = torch.optim.AdamW(network.parameters(), _LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, steps, power=0.9)
        scaler = torch.GradScaler(device.type, enabled=self._precision == "fp16")
        for _ in range(steps):
            scans = [sources[at % len(sources)](self._rng) for at in range(BATCH_SIZE)]
            patches, masks = map(torch.stack, zip(*map(self._example, scans), strict=True))
            loss = criterion(*annotated_only(self._logits(patches), masks.to(device)))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            on_step()

    def _logits(self, patches: Tensor) -> Tensor:
        with autocast(self._device, self._precision):
            return self._network(patches.to(self._device)).float()

    @torch.no_grad()
    def segment(self, scan: LabelledScan) -> np.ndarray:
        self._network.eval()
        values, patch = self._plan.normalised(scan.values)[None], self._plan.patch
        logits = sliding_window_inference(
            values,
            patch,
            BATCH_SIZE,
            self._logits,
            overlap=0.5,
            mode="gaussian",
            padding_mode="replicate",
            sw_device=self._device,  # The whole scan's logits stay on the host.
        )
        assert isinstance(logits, Tensor)
        return logits[0].argmax(0).numpy()


def dice(found: np.ndarray, truth: np.ndarray) -> float:
    """Return the mean Dice of the labels that `truth` holds, in points from 0 to 100."""
    pairs = ((found == label, truth == label) for label in np.unique(truth[truth > 0]))
    return float(np.mean([200 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs]))
