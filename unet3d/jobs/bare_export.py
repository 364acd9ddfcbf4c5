"""An exported model without its run, beside the scans that the user names."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from unet3d.config.data import volume_cache
from unet3d.config.load import load_config
from unet3d.config.schema import Config
from unet3d.data.cohort.cases import Cohort
from unet3d.data.preparation.preprocess import Preprocessing
from unet3d.data.vocabulary import require_known
from unet3d.evaluation.scans import RealScans
from unet3d.jobs.evaluate.folders import cohort_in
from unet3d.jobs.trained_run import TrainedRun
from unet3d.pipeline import VolumePipeline
from unet3d.pipeline.export import find_export
from unet3d.runtime.errors import InputError
from unet3d.structs import MASK


@dataclass(frozen=True)
class BareExport(TrainedRun):
    """The scans in `root` stand for its training scans, and are prepared as those were."""

    held_out: Path | None = None

    def __post_init__(self) -> None:
        if self.root is None:
            raise InputError(
                f"{self.path} is a model without its run folder, which records its scans. Give the "
                "run folder, or scans to judge it against with --real DIR."
            )
        if self.checkpoint not in (None, "latest"):
            raise InputError(f"{self.path} holds the weights of one step. Drop --checkpoint.")

    @cached_property
    def folder(self) -> Path:
        return find_export(self.path)

    @cached_property
    def config(self) -> Config:
        """The defaults, since an export holds none."""
        return load_config()

    @cached_property
    def _pipeline(self) -> VolumePipeline:
        return super().pipeline()

    def pipeline(self) -> VolumePipeline:
        return self._pipeline

    @property
    def settings(self) -> Preprocessing:
        return self._pipeline.preprocessing

    @property
    def knows_every_case(self) -> bool:
        """The user vouches for that."""
        return True

    @cached_property
    def cohort(self) -> Cohort:
        assert self.root is not None
        conditioner, cache = self._pipeline.denoiser.conditioner, volume_cache(self.config.data)
        known, optional = conditioner.vocabulary, [] if conditioner.needs_every_mask else [MASK]
        found = cohort_in(self.root, self.held_out, self.settings, cache, known.reads, optional)
        for case in (*found.training, *found.validation) if known.labels else ():
            require_known(f"The mask of {case.source}", case.label_values, known)
        found = replace(found, vocabulary=known, crop_label=self.settings.crop_label)
        if not (training := found.examples(found.training)):
            raise InputError(
                f"--real: no scan in {self.root} is of a class that the model knows: "
                f"{', '.join(known.classes)}."
            )
        # Pairs are judged one by one, and need no second set.
        unseen = found.validation or (training if conditioner.translates_images else ())
        return replace(found, training=training, validation=unseen)

    def real_scans(self) -> RealScans:
        return replace(super().real_scans(), geometry=self._pipeline.geometry)
