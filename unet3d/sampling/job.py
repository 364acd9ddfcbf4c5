"""Write samples on one process or several. The same command again finishes what is missing."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from unet3d.data.formats.nifti import read_nifti
from unet3d.data.grid import to_ras
from unet3d.data.stream import collate
from unet3d.errors import explained
from unet3d.evaluation.memorisation import Screen
from unet3d.evaluation.scans import Scan
from unet3d.generation import Generation
from unet3d.pictures.montage import montage, save_picture
from unet3d.pipeline import VolumePipeline
from unet3d.runtime.console import progress_bar, say
from unet3d.runtime.devices import autocast
from unet3d.runtime.digests import weights_digest
from unet3d.runtime.group import Group
from unet3d.sampling.orders import Order
from unet3d.sampling.shelf import Shelf
from unet3d.structs import Sample

_PICTURED = 6


def _file_record(path: Path | None) -> dict[str, str] | None:
    if path is None:
        return None
    with path.open("rb") as file:
        return {"name": path.name, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


@dataclass(frozen=True)
class SamplingJob:
    pipeline: VolumePipeline
    generation: Generation
    shelf: Shelf
    screen: Screen | None  # Samples that it flags are withheld.
    batch_size: int
    precision: str
    overwrite: bool

    @cached_property
    def _weights_digest(self) -> str:
        return weights_digest(self.pipeline.unet)

    def _request(self, order: Order) -> dict[str, Any]:
        """All that decides a sample."""
        settings, prompt = ("seed", "sampler", "steps", "guidance", "strength"), order.prompt
        return {
            "model": self._weights_digest,
            "index": order.index,
            **{key: getattr(self.generation, key) for key in settings},
            **{key: _file_record(getattr(prompt, key)) for key in ("mask", "scan", "region")},
            "class": prompt.category,
            "deformation": prompt.deformation,
            "screened": self.screen is not None,
        }

    @explained()
    def _pending(self, orders: Sequence[Order]) -> list[Order]:
        """Every input is read first, so that a bad one costs no sampling time."""
        pending, notices = [], set[str]()
        for order in orders:
            if not self.shelf.is_done(order, self._request(order), self.overwrite):
                notices.update(
                    self.pipeline.place(order.prompt, self.generation, order.index).notices
                )
                pending.append(order)
        for notice in sorted(notices):
            say(f"Warning: {notice}")
        return pending

    def _record(self, order: Order, sample: Sample) -> dict[str, Any]:
        record = {"request": self._request(order), "trained_on": self.pipeline.config["trained_on"]}
        if self.screen is not None:
            match = self.screen.match(Scan.held(order.stem, sample.voxels[0]))
            # Without the nearest scan's name: records travel with the samples.
            record |= {"withheld": self.screen.flags(match), "distance_ratio": match.ratio}
        return record

    @explained()
    def _write(self, orders: Sequence[Order], show: bool) -> None:
        generation, size = self.generation, self.batch_size
        batches = [orders[at : at + size] for at in range(0, len(orders), size)]
        with progress_bar("Sampling", len(batches) * generation.evaluations, "step", show) as bar:
            for batch in batches:
                placed = [
                    self.pipeline.place(each.prompt, generation, each.index) for each in batch
                ]
                condition = collate([each.condition for each in placed])
                with autocast(self.pipeline.device, self.precision):
                    samples = generation([each.index for each in batch], condition, bar.update)
                for order, place, sample in zip(batch, placed, samples, strict=True):
                    note = (
                        f"seed={generation.seed} index={order.index} {generation.sampler}/"
                        f"{generation.steps} from {self.pipeline.config['trained_on']}"
                    )
                    self.shelf.write(order, place.finish(sample), self._record(order, sample), note)

    def run(self, orders: Sequence[Order], group: Group) -> str:
        """Return a summary."""
        placement, shelf = group.placement, self.shelf
        mine = [orders[at] for at in placement.share(len(orders))]
        shares = group.together(lambda: [each.stem for each in self._pending(mine)])
        stems = {stem for share in shares for stem in share}
        pending = [order for order in orders if order.stem in stems]
        group.on_main(lambda: shelf.open(orders))
        mine = [pending[at] for at in placement.share(len(pending))]
        group.together(lambda: self._write(mine, placement.is_main))
        return group.on_main(lambda: self._close(orders, len(orders) - len(pending)))

    @explained()
    def _close(self, orders: Sequence[Order], found: int) -> str:
        self.shelf.close()
        written = [path for path in map(self.shelf.scan_path, orders) if path.exists()]
        summary = f"{len(written)} volumes are in {self.shelf.folder}."
        if found:
            summary += f" {found} were already done."
        if self.screen is not None:
            summary += f" {len(orders) - len(written)} were withheld as possible copies."
        if written:
            picture = self.shelf.folder / f"montage_{self.generation.seed}.png"
            first = [to_ras(read_nifti(path)) for path in written[:_PICTURED]]
            save_picture(montage(first, self.pipeline.geometry.window), picture)
            summary += f" Picture: {picture}"
        return summary
