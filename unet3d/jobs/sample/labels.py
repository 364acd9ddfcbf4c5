"""Which samples get a label map, and what its labels are called."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from unet3d.data.formats.records import record_of
from unet3d.data.layouts.decathlon import read_description, read_labels
from unet3d.data.preparation.masks import label_values, read_stored_mask
from unet3d.data.vocabulary import distinct_names
from unet3d.diffusion.conditions.base import Conditioner
from unet3d.jobs.sample.requests import SampleRequest
from unet3d.pipeline.inputs.reading import labels_file_of
from unet3d.runtime.errors import InputError
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.structs import SCAN, SOURCE, Vocabulary


def _recorded_names(sample: Path) -> dict[str, int]:
    folder = sample.absolute().parent
    if folder.name == "imagesTr":
        return read_labels(read_description(folder.parent / "dataset.json"))
    recorded = record_of(sample).get("labels", {})
    return {name: value for name, value in recorded.items() if isinstance(value, int)}


def _labels_of(samples: dict[Path, Path], heartbeat: Heartbeat) -> dict[str, int]:
    """`samples` holds each sample's label map."""
    names, values = {0: "background"}, {0}
    for sample, label_map in samples.items():
        heartbeat.beat("load", str(label_map))
        values.update(label_values(read_stored_mask(label_map, "auto")))
        for name, value in _recorded_names(sample).items():
            if value and names.setdefault(value, name) != name:
                raise InputError(
                    f"{sample} calls its label {value} {name!r}, and an earlier input calls it "
                    f"{names[value]!r}. Sample them into separate folders."
                )
    return distinct_names((names.get(v, f"label_{v}"), v) for v in sorted(values | names.keys()))


def with_labels(
    requests: Sequence[SampleRequest], conditioner: Conditioner, heartbeat: Heartbeat
) -> tuple[list[SampleRequest], Vocabulary]:
    """Mark the requests that get a label map, and return them with the labels to write.

    A model that gives no labels passes on those of a sample that is its scan or its source.
    """
    if conditioner.gives_labels:
        return [replace(each, has_labels=True) for each in requests], conditioner.vocabulary
    inputs = [each.files.get(SCAN) or each.files.get(SOURCE) for each in requests]
    found = {path: labels_file_of(path) for path in dict.fromkeys(inputs) if path}
    labelled = {sample: label_map for sample, label_map in found.items() if label_map}
    marked = [replace(r, has_labels=p in labelled) for r, p in zip(requests, inputs, strict=True)]
    labels = _labels_of(labelled, heartbeat) if labelled else {}
    return marked, replace(conditioner.vocabulary, labels=labels)
