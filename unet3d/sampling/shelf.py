"""Where samples are written, and which are already there."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unet3d.data.formats.nifti import write_nifti
from unet3d.data.layouts.decathlon import read_description
from unet3d.data.layouts.folders import LABELS
from unet3d.data.vocabulary import label_indices
from unet3d.errors import InputError
from unet3d.runtime.atomic import write_text
from unet3d.runtime.formats import read_record, write_record
from unet3d.sampling.orders import Order
from unet3d.structs import Sample, Vocabulary, Volume

FORMAT_VERSION = 1
_MARK = "SYNTHETIC unet3d"


@dataclass(frozen=True)
class Shelf:
    """A sample's record is written first and its scan last, so a scan that exists is whole."""

    folder: Path
    vocabulary: Vocabulary
    nnunet: bool

    def scan_path(self, order: Order) -> Path:
        if self.nnunet:
            return self.folder / "imagesTr" / f"{order.stem}_0000.nii.gz"
        return self.folder / f"{order.stem}{order.suffix}"

    def _labels_path(self, order: Order) -> Path:
        if self.nnunet:
            return self.folder / "labelsTr" / f"{order.stem}.nii.gz"
        return self.folder / LABELS / f"{order.stem}{order.suffix}"

    def _record_path(self, order: Order) -> Path:
        return self.folder / "records" / f"{order.stem}.json"

    def volumes(self, order: Order) -> list[Path]:
        return [self.scan_path(order), self._labels_path(order)]

    def record(self, order: Order) -> dict[str, Any]:
        path = self._record_path(order)
        return read_record(path, FORMAT_VERSION) if path.exists() else {}

    def is_done(self, order: Order, request: dict[str, Any], overwrite: bool) -> bool:
        """Raises an error if its place is taken by something else."""
        stored = self.record(order)
        taken = [path for path in self.volumes(order) if path.exists()]
        if taken and not stored:
            raise InputError(
                f"{taken[0]} exists and has no record, so it may be a real scan and is never "
                "replaced. Choose another --out, or names of their own with --count 2."
            )
        changed = [key for key in request if stored.get("request", {}).get(key) != request[key]]
        if taken and changed and not overwrite:
            raise InputError(
                f"{taken[0]} exists and was made with another {', '.join(changed)}. Choose "
                "another --out, or pass --overwrite."
            )
        whole = self.scan_path(order).exists() or bool(stored.get("withheld"))
        return whole and not changed and not overwrite

    def write(self, order: Order, sample: Sample, record: dict[str, Any], note: str) -> None:
        for path in self.volumes(order):
            path.unlink(missing_ok=True)
        self._record_path(order).parent.mkdir(exist_ok=True)
        write_record(self._record_path(order), FORMAT_VERSION, record)
        if record.get("withheld"):
            return
        volumes: dict[Path, Volume] = {}
        if (labels := sample.labels) is not None:
            if self.nnunet:  # It takes only consecutive labels.
                labels = label_indices(labels, self.vocabulary)
            narrow = labels.astype(np.min_scalar_type(max(self.vocabulary.labels.values())))
            volumes[self._labels_path(order)] = Volume(narrow, sample.affine)
        for path, volume in {**volumes, self.scan_path(order): sample}.items():
            path.parent.mkdir(exist_ok=True)
            write_nifti(path, volume, f"{_MARK} {note}")

    def _description(self) -> dict[str, Any]:
        return {
            "description": f"{_MARK} samples. records/ says how each was made.",
            "channel_names": {"0": "CT"},
            "labels": {name: index for index, name in enumerate(self.vocabulary.labels)},
            "file_ending": ".nii.gz",
        }

    def open(self, orders: Sequence[Order]) -> None:
        prompts = [order.prompt for order in orders]
        inputs = {p.resolve() for each in prompts for p in (each.mask, each.scan, each.region) if p}
        for path in (path for order in orders for path in self.volumes(order)):
            if path.resolve() in inputs:
                raise InputError(f"A sample would replace the input {path}. Choose another --out.")
        if self.nnunet:
            self._require_fit()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"--out: cannot create {self.folder}: {error.strerror}.") from None

    def _require_fit(self) -> None:
        if len(self.vocabulary.labels) < 2:
            raise InputError("--format nnunet needs a model trained with condition=mask or joint.")
        stored, own = read_description(self.folder / "dataset.json"), self._description()
        for key in ("labels", "file_ending"):
            if stored and stored.get(key) != own[key]:
                raise InputError(
                    f"{self.folder / 'dataset.json'} has the {key} {stored.get(key)}, and the "
                    f"samples have {own[key]}. Choose another --out."
                )

    def close(self) -> None:
        """In an existing nnU-Net dataset, only the number of cases changes."""
        if self.nnunet:
            cases = len(list(self.folder.glob("imagesTr/[!.]*_0000.nii.gz")))
            description = (
                read_description(self.folder / "dataset.json") or self._description()
            ) | {"numTraining": cases}
            write_text(self.folder / "dataset.json", json.dumps(description, indent=1) + "\n")
