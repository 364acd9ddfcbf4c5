"""Which samples get a label map, and what its labels are called."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from unet3d.data.formats.records import record_of
from unet3d.data.layouts.description import read_description, read_labels
from unet3d.data.preparation.masks import as_labels, label_values
from unet3d.data.vocabulary import distinct_names
from unet3d.jobs.sample.requests import SampleRequest
from unet3d.pipeline.inputs.given import InputReader
from unet3d.pipeline.inputs.reading import labels_file_of
from unet3d.runtime.errors import InputError
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.structs import MASK, SCAN, SOURCE, Vocabulary


class LabelledRequests(NamedTuple):
    requests: Sequence[SampleRequest]
    vocabulary: Vocabulary  # With the labels to write.
    notices: Sequence[str] = ()


def kept_label_map(request: SampleRequest, reader: InputReader) -> Path | None:
    """Return the label map of a request's scan or source, if the sample keeps it."""
    files = request.files
    if not reader.keeps_labels(request.prompt):
        return None
    if MASK in files or reader.conditioner.gives_labels:
        return files.get(MASK)
    return labels_file_of(files.get(SCAN) or files[SOURCE])


def _recorded_names(label_map: Path) -> dict[str, int]:
    folder = label_map.absolute().parent
    if folder.name == "labelsTr":
        return read_labels(read_description(folder.parent / "dataset.json"))
    recorded = record_of(label_map).get("labels", {})
    return {name: value for name, value in recorded.items() if isinstance(value, int)}


def names_in(
    label_maps: Sequence[Path], reader: InputReader, heartbeat: Heartbeat
) -> tuple[dict[int, str], set[int]]:
    """Return the names that come with these maps, by value, and the values that they hold."""
    names, values = {0: "background"}, set[int]()
    for path in label_maps:
        heartbeat.beat("load", str(path))
        values.update(label_values(as_labels(path, reader.open_label_map(MASK, path).volume)))
        for name, value in _recorded_names(path).items():
            if value and names.setdefault(value, name) != name:
                raise InputError(
                    f"{path} calls its label {value} {name!r}, and an earlier input calls it "
                    f"{names[value]!r}. Sample them into separate folders."
                )
    return names, values


def completed(names: dict[int, str], values: set[int], labels: Mapping[str, int]) -> dict[int, str]:
    """A value that comes with no name has the one that it has in `labels`."""
    trained = {value: name for name, value in labels.items()}
    return {value: trained.get(value, f"label_{value}") for value in values} | names


def by_name(names: Mapping[int, str]) -> dict[str, int]:
    return distinct_names((names[value], value) for value in sorted(names))


def with_labels(
    requests: Sequence[SampleRequest], reader: InputReader, heartbeat: Heartbeat
) -> LabelledRequests:
    """Mark the requests that get a label map, and return them with the labels to write.

    Those are the model's own, and those of the scans or the sources that keep theirs.
    """
    vocabulary, gives_labels = reader.conditioner.vocabulary, reader.conditioner.gives_labels
    kept = [kept_label_map(request, reader) for request in requests]
    label_maps = list(dict.fromkeys(filter(None, kept)))
    names = {}
    if label_maps:
        names = completed(*names_in(label_maps, reader, heartbeat), vocabulary.labels)
    if gives_labels:
        names |= {value: name for name, value in vocabulary.labels.items()}
    elif len(names) == 1:
        raise InputError(f"{label_maps[0]} and any other masks hold no label. Leave --masks out.")
    marked = [
        replace(request, has_labels=gives_labels or path is not None)
        for request, path in zip(requests, kept, strict=True)
    ]
    return LabelledRequests(marked, replace(vocabulary, labels=by_name(names)))
