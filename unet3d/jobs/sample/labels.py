"""Which samples get a label map, and what its labels are called."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from unet3d.data.formats.records import record_of
from unet3d.data.layouts.description import read_description, read_labels
from unet3d.data.preparation.masks import as_labels, label_values
from unet3d.data.vocabulary import distinct_names, label_named, show_labels
from unet3d.jobs.sample.requests import SampleRequest
from unet3d.kinds.lesions.placement import LesionPlacer
from unet3d.pipeline.inputs.placing import InputPlacer
from unet3d.pipeline.inputs.prompt import Insertion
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
) -> tuple[dict[int, str], set[int]]:
    """Return the names that come with these maps, by value, and the values that they hold."""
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
    return names, values


def _completed(
    names: dict[int, str], values: set[int], labels: Mapping[str, int]
) -> dict[int, str]:
    """A value that comes with no name has the one that it has in `labels`."""
    trained = {value: name for name, value in labels.items()}
    return {value: trained.get(value, f"label_{value}") for value in values} | names


def _by_name(names: Mapping[int, str]) -> dict[str, int]:
    return distinct_names((names[value], value) for value in sorted(names))


def _with_lesion_label(
    requests: Sequence[SampleRequest], placer: LesionPlacer, heartbeat: Heartbeat
) -> tuple[list[SampleRequest], Vocabulary]:
    """As `with_labels`, for a model that adds one label to those of the scans.

    The lesion takes the value that the scans' own labels give its name. If they have no such name,
    it takes its value from training, or a new one if that stands for something else.
    """
    library, kept = placer.library, [_kept_label_map(request, placer) for request in requests]
    label_maps = list(dict.fromkeys(filter(None, kept)))
    given, values = _names_in(label_maps, placer, heartbeat)
    names, notices = _completed(given, values, library.labels), []
    if None in kept:
        notices.append(
            f"Without --masks, the scans count as healthy: any {library.name} or other structure "
            "that they already have is labelled as background."
        )
    unnamed = {value: names[value] for value in values - given.keys()}
    if unnamed and (len(unnamed) > 1 or len(library.labels) > 2):
        notices.append(
            "The masks do not name their labels, so they are taken to be numbered as in training: "
            f"{show_labels(_by_name(unnamed))}. If they are not, put them in a folder labelsTr, "
            "beside a dataset.json that names them."
        )
    if label_named(library.name, _by_name(names)) is None:
        value = library.labels[library.name]
        if others := {value: name for value, name in given.items() if value}:
            notices.append(
                f"The masks have no label named {library.name}, so the lesions get a new one, "
                f"beside {show_labels(_by_name(others))}. If one of those is the same, rename it."
            )
        names[max(names) + 1 if value in names else value] = library.name
    labels, marked = _by_name(names), []
    for request in requests:
        insertion = replace(request.prompt.insertion or Insertion(), labels=labels, notices=notices)
        prompt = replace(request.prompt, insertion=insertion)
        marked.append(replace(request, prompt=prompt, has_labels=True))
    return marked, replace(placer.conditioner.vocabulary, labels=labels)


def with_labels(
    requests: Sequence[SampleRequest], placer: InputPlacer, heartbeat: Heartbeat
) -> tuple[list[SampleRequest], Vocabulary]:
    """Mark the requests that get a label map, and return them with the labels to write.

    Those are the model's own, and those of the scans or the sources that keep theirs.
    """
    if isinstance(placer, LesionPlacer):
        return _with_lesion_label(requests, placer, heartbeat)
    vocabulary, gives_labels = placer.conditioner.vocabulary, placer.conditioner.gives_labels
    kept = [_kept_label_map(request, placer) for request in requests]
    label_maps = list(dict.fromkeys(filter(None, kept)))
    names = {}
    if label_maps:
        names = _completed(*_names_in(label_maps, placer, heartbeat), vocabulary.labels)
    if gives_labels:
        names |= {value: name for name, value in vocabulary.labels.items()}
    elif len(names) == 1:
        raise InputError(f"{label_maps[0]} and any other masks hold no label. Leave --masks out.")
    marked = [
        replace(request, has_labels=gives_labels or path is not None)
        for request, path in zip(requests, kept, strict=True)
    ]
    return marked, replace(vocabulary, labels=_by_name(names))
