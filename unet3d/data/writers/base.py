"""What `unet3d sample` asks of an output format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path

from unet3d.data.sample import Sample
from unet3d.structs import Modality, Vocabulary, Window

LABEL_ROLES = ("labels", "structure set")


class Writer(ABC):
    """It only names and fills files. The job keeps the records, and refuses to overwrite."""

    learnt_from: Collection[str] | None = None  # The model's training cases, where they are known.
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
        """For a format that gives each channel a file."""
        return ["scan", *(f"channel {number}" for number in range(1, len(self.channels)))]

    def label_names(self) -> Mapping[str, int]:
        """The value that each label has in the files."""
        return self.vocabulary.labels

    def open(self, window: Window) -> None:  # noqa: B027
        """Called once before any sampling, to refuse a folder that the samples do not suit."""

    def close(self) -> None:  # noqa: B027
        """Called once when all samples are written."""
