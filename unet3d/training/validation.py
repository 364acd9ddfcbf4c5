"""Validation and previews. Every rank takes a share and joins the closing sums."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice, product

import numpy as np
import torch
from PIL import Image

from unet3d.data.geometry.grid import centred_affine
from unet3d.data.preparation.cache import CachedCase
from unet3d.data.sample import Sample
from unet3d.data.stream.examples import ExampleStream, plain_batch
from unet3d.diffusion.denoiser import Denoiser
from unet3d.evaluation.metrics.denoising import ErrorMeter
from unet3d.evaluation.scans import Scan
from unet3d.evaluation.scorecard import Scorecard
from unet3d.reports.montage import display_window, montage
from unet3d.runtime.devices import autocast
from unet3d.runtime.group import Group, sum_over_ranks
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.layer_heartbeat import beating
from unet3d.runtime.seeding import torch_generator
from unet3d.structs import Batch
from unet3d.training.state import TrainState, total_loss

_QUANTILES = (0.125, 0.375, 0.625, 0.875)
_ERROR_CASES = 8  # Each is decoded several times, which is costly in latent space.
_CONTROLS = 4


def _in_turn(cases: Sequence[CachedCase], count: int) -> list[CachedCase]:
    return list(islice(cycle(cases), count))


@dataclass(frozen=True)
class Validator:
    state: TrainState
    cases: Sequence[CachedCase]
    stream: ExampleStream
    seed: int
    precision: str
    preview_count: int
    preview_steps: int
    scorecard: Scorecard | None
    meter: ErrorMeter | None
    group: Group
    heartbeat: Heartbeat

    @property
    def _any_cases(self) -> list[CachedCase]:
        return [*self.cases, *self.stream.cases]

    def validate(self) -> dict[str, float]:
        """Return `val_loss` and `val_error` on held-out cases, and any scores. Noise is fixed."""
        if not self.cases and self.scorecard is None:
            return {}
        self.heartbeat.beat("validate")
        with (
            self.state.parallel.ready_to_run(self.state.ema, self.state.export.guide),
            torch.no_grad(),
        ):
            results = {"val_loss": self._mean_loss()} if self.cases else {}
            if self.cases and self.meter is not None:
                results["val_error"] = self._mean_error(self.meter)
            if self.scorecard is not None:
                results |= self._agreed_scores(self.scorecard)
        return results

    def preview(self) -> tuple[Image.Image, Image.Image | None]:
        """Return two pictures of the same few samples: beside one of the scans, and alone.

        The second may leave the machine, so it is None if the samples show or follow a patient.
        """
        self.heartbeat.beat("preview")
        with self.state.parallel.ready_to_run(self.state.ema, self.state.export.guide):
            samples = self.samples(_in_turn(self._any_cases, self.preview_count), "preview")
        geometry = self.state.export.geometry
        affine, step = centred_affine(geometry.shape, geometry.spacing), self.state.progress.step
        # Both were summed over the ranks as floats.
        volumes = [
            Sample(each[:1], affine, each[1:].astype(int) if each[1:].any() else None)
            for each in samples
        ]
        captions = [f"Step {step:,}, preview {index + 1}" for index in range(len(samples))]
        case, names = self._any_cases[0], self.stream.vocabulary.labels
        scan = self.state.export.scale.denormalise(case.load())
        scan_labels = case.load_mask() if names else None
        if scan_labels is not None:
            scan_labels = scan_labels * np.isin(scan_labels, [*names.values()])
        real, window = Sample(scan, affine, scan_labels), display_window(geometry)
        title = "A held-out scan" if self.cases else "A training scan"
        if case.is_generated:
            title = "A training sample"
        with_scan = montage([*volumes, real], window, captions=[*captions, title], names=names)
        task = self.state.task
        if not isinstance(task, Denoiser) or task.conditioner.follows_images:
            return with_scan, None
        return with_scan, montage(volumes, window, captions=captions, names=names)

    def _agreed_scores(self, scorecard: Scorecard) -> dict[str, float]:
        """Return the first rank's scores: the loop branches on them, and rounding may differ.

        A model that follows masks copies where it is given a training scan's. Samples for held-out
        masks show how much likeness a mask explains.
        """
        task, count = self.state.task, scorecard.samples
        cases = _in_turn(self._any_cases, count)
        if isinstance(task, Denoiser) and task.conditioner.follows_images:
            cases = [*_in_turn(self.stream.cases, count), *self.cases[:_CONTROLS]]
        volumes = zip(cases, self.samples(cases, "validate"), strict=True)
        scans = [Scan.held(case.name, volume[0]) for case, volume in volumes]
        found = scorecard(scans[:count], scans[count:], lambda: self.heartbeat.beat("validate"))
        return self.group.gather(found)[0]

    def _mean_loss(self) -> float:
        device = self.state.parallel.device
        items = list(product(self.cases, _QUANTILES))
        losses = torch.zeros(len(items), device=device)
        for index in self.group.placement.share(len(items)):
            cached, quantile = items[index]
            self.heartbeat.beat("validate", cached.describe())
            batch = self.stream.plain(cached, index)
            generator = torch_generator(self.seed, "validation", cached.name, str(quantile))
            quantiles, state = torch.tensor([quantile]), self.state
            with autocast(device, self.precision):
                loss = total_loss(state.task, state.ema, batch.to(device), [generator], quantiles)
            losses[index] = loss.item()
        self.heartbeat.beat("validate")
        return sum_over_ranks(losses).mean().item()

    def _mean_error(self, meter: ErrorMeter) -> float:
        device, cases = self.state.parallel.device, self.cases[:_ERROR_CASES]
        beat = partial(self.heartbeat.beat, "validate")

        def example(index: int) -> Batch:
            return self.stream.plain(cases[index], index).to(device)

        if not meter.ratios:
            meter.calibrate(example(0), beat)
        errors = torch.zeros(len(cases), device=device)
        for index in self.group.placement.share(len(cases)):
            with autocast(device, self.precision):
                errors[index] = meter(self.state.ema, example(index), beat)
        return sum_over_ranks(errors).mean().item()

    def samples(self, cases: Sequence[CachedCase], phase: str) -> list[np.ndarray]:
        """Return a sample for each case's condition. A second channel holds any labels."""
        device = self.state.parallel.device
        channels = 2 if self.stream.vocabulary.labels else 1
        shape = (channels, *self.state.export.geometry.shape)
        count, own = len(cases), {}
        for index in self.group.placement.share(count):
            example = plain_batch(cases[index], self.stream.vocabulary)
            with autocast(device, self.precision), beating(self.heartbeat, phase):
                volume = self.state.export.preview(self.seed, self.preview_steps, index, example)
            own[index] = torch.zeros(shape)
            own[index][:1] = torch.from_numpy(volume.voxels[:1])
            if isinstance(volume, Sample) and volume.labels is not None:
                own[index][1:] = torch.from_numpy(volume.labels.astype(np.float32))
        self.group.gather(None)  # A long sample elsewhere would outlast a collective's timeout.
        # One at a time, so that the device never holds them all.
        parts = (
            own.get(index, torch.zeros(shape)).to(device, torch.float32) for index in range(count)
        )
        return [sum_over_ranks(part).cpu().numpy() for part in parts]
