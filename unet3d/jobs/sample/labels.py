"""Which samples get a label map, and what its labels are called."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from unet3d.data.formats.records import record_of
from unet3d.data.layouts.decathlon import read_description, read_labels
from unet3d.data.preparation.masks import as_labels, label_values
from unet3d.data.vocabulary import distinct_names
from unet3d.jobs.sample.requests import SampleRequest
from unet3d.pipeline.inputs.placing import InputPlacer
from unet3d.pipeline.inputs.reading import labels_file_of
from unet3d.runtime.errors import InputError
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.structs import MASK, SCAN, SOURCE, Vocabulary


def _kept_label_map(request: SampleRequest, placer: InputPlacer) -> Path | None:
    """Return the label map of a request's scan or source, if the sample keeps it."""
    files = request.files
    if not placer.keeps_labels(request.prompt):
        return None
    if MASK in files or placer.conditioner.gives_labels:
        return files.get(MASK)
    return labels_file_of(files.get(SCAN) or files[SOURCE])


def _recorded_names(label_map: Path) -> dict[str, int]:
    folder = label_map.absolute().parent
    if folder.name == "labelsTr":
        return read_labels(read_description(folder.parent / "dataset.json"))
    recorded = record_of(label_map).get("labels", {})
    return {name: value for name, value in recorded.items() if isinstance(value, int)}


def _names_in(
    label_maps: Sequence[Path], placer: InputPlacer, heartbeat: Heartbeat
) -> dict[int, str]:
    """Return every label that these maps hold or name, by its value."""
    names, values = {0: "background"}, set[int]()
    for path in label_maps:
        heartbeat.beat("load", str(path))
        values.update(label_values(as_labels(path, placer.open_label_map(MASK, path).volume)))
        for name, value in _recorded_names(path).items():
            if value and names.setdefault(value, name) != name:
                raise InputError(
                    f"{path} calls its label {value} {name!r}, and an earlier input calls it "
                    f"{names[value]!r}. Sample them into separate folders."
                )
    trained = {value: name for name, value in placer.conditioner.vocabulary.labels.items()}
    return {value: trained.get(value, f"label_{value}") for value in values} | names


def with_labels(
    requests: Sequence[SampleRequest], placer: InputPlacer, heartbeat: Heartbeat
) -> tuple[list[SampleRequest], Vocabulary]:
    """Mark the requests that get a label map, and return them with the labels to write.

    Those are the model's own, and those of the scans or the sources that keep theirs.
    """
    vocabulary, gives_labels = placer.conditioner.vocabulary, placer.conditioner.gives_labels
    kept = [_kept_label_map(request, placer) for request in requests]
    label_maps = list(dict.fromkeys(filter(None, kept)))
    names = _names_in(label_maps, placer, heartbeat) if label_maps else {}
    if gives_labels:
        names |= {value: name for name, value in vocabulary.labels.items()}
    elif len(names) == 1:
        raise InputError(f"{label_maps[0]} and any other masks hold no label. Leave --masks out.")
    marked = [
        replace(request, has_labels=gives_labels or path is not None)
        for request, path in zip(requests, kept, strict=True)
    ]
    labels = distinct_names((names[value], value) for value in sorted(names))
    return marked, replace(vocabulary, labels=labels)
