"""What `unet3d sample` asks of an output format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from unet3d.data.sample import Sample
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.structs import Modality, Vocabulary, Window

LABEL_ROLES = ("labels", "structure set")


@dataclass(frozen=True)
class TrainingScans:
    """What a model has learnt from, with its cascade's parts and the models that it builds on."""

    run: str | None = None  # Its run's identity, as in the samples' records.
    names: Collection[str] = ()
    digests: Collection[str] = ()  # Of the scans alone.
    samples: Collection[str] = ()  # The names of those that a model made.
    gap: str | None = "it has no run folder"  # Why there may be more. None if these are all.
    retraining: Sequence[str] = ()  # The arguments that train such a model from the start.


class Writer(ABC):
    """Names and fills a sample's files. The job keeps the records, and refuses to overwrite."""

    learnt_from = TrainingScans()
    spacing: Sequence[float] | None = None  # The model's own, whatever grid a sample is written on.
    heartbeat: Heartbeat | None = None
    is_clipped = True  # Whether the samples' values all lie within the model's window.
    channels: Mapping[str, Modality] = {"CT": Modality.CT}  # Of a sample's voxels, by name.

    def __init__(self, folder: Path, vocabulary: Vocabulary) -> None:
        self.folder, self.vocabulary = folder, vocabulary

    @abstractmethod
    def paths(self, name: str, suffix: str) -> dict[str, Path]:
        """A sample's files inside `folder`, by their role, with the scan first.

        `suffix` is that of the sample's input. The role "labels" counts only if the model has any.
        """

    @abstractmethod
    def write(self, paths: Mapping[str, Path], sample: Sample) -> None:
        """Fill these files. They have temporary names, and the job then moves them into place."""

    def channel_roles(self) -> list[str]:
        """Name each channel's role, for a format that gives each channel a file."""
        return ["scan", *(f"channel {number}" for number in range(1, len(self.channels)))]

    def label_names(self) -> Mapping[str, int]:
        """The value that each label has in the files."""
        return self.vocabulary.labels

    def open(self, window: Window) -> None:  # noqa: B027
        """Called once before any sampling, to refuse a folder that the samples do not suit."""

    def close(self) -> None:  # noqa: B027
        """Called once when all samples are written."""
