"""Train a segmenter on real scans, or take it from their cache, and score label maps by it."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from unet3d.evaluation.scans import Scan
from unet3d.evaluation.stored import Arrays, digest_of, remembered
from unet3d.evaluation.utility.scans import LabelledScan
from unet3d.evaluation.utility.segmenter import Plan, Segmenter, dice, one_of
from unet3d.runtime.console import progress_bar


def _digest(scans: Sequence[LabelledScan]) -> str:
    return digest_of(array for scan in scans for array in (scan.values, scan.labels))


class StoredSegmenter(Segmenter):
    """Learns from `scans`. Its weights and its results are stored with the `patients`."""

    def __init__(
        self,
        plan: Plan,
        device: torch.device,
        precision: str,
        scans: Sequence[LabelledScan],
        patients: Sequence[Scan],
    ) -> None:
        super().__init__(plan, 0, device, precision)
        self._patients, self._key = patients, (plan, precision, repr(self._network), _digest(scans))
        weights = remembered(patients, self._key, partial(self._trained, scans))
        self._network.load_state_dict({name: torch.tensor(each) for name, each in weights.items()})

    def _trained(self, scans: Sequence[LabelledScan]) -> Arrays:
        with progress_bar("Training a segmenter on real scans", self._plan.steps, "step") as bar:
            self.train([one_of(scans)], bar.update)
        return {name: each.cpu().numpy() for name, each in self._network.state_dict().items()}

    def _dice_table(self, scans: Sequence[LabelledScan]) -> Arrays:
        table = np.full((len(scans), len(self._plan.labels)), np.nan)
        with progress_bar("Segmenting", len(scans), "scan") as bar:
            for row, scan in zip(table, scans, strict=True):
                found = self.segment(scan)
                for label in np.unique(scan.labels[scan.labels > 0]):
                    row[label - 1] = dice(found == label, scan.labels == label)
                bar.update()
        return {"dice": table}

    def dice_by_label(self, scans: Sequence[LabelledScan]) -> list[np.ndarray]:
        """Return each label's Dice, from 0 to 100, in each scan that has the label."""
        key, compute = (self._key, _digest(scans)), partial(self._dice_table, scans)
        return [
            each[~np.isnan(each)] for each in remembered(self._patients, key, compute)["dice"].T
        ]
