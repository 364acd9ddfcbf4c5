"""What `unet3d sample` does otherwise for lesions: their label, and pictures before and after."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from unet3d.data.geometry.grid import to_ras
from unet3d.data.geometry.resample import interpolated
from unet3d.data.vocabulary import label_named, show_labels
from unet3d.jobs.sample.job import SamplingJob
from unet3d.jobs.sample.labels import LabelledRequests, by_name, completed, kept_label_map, names_in
from unet3d.jobs.sample.requests import SampleRequest
from unet3d.jobs.sample.views import read_back, save_picture
from unet3d.kinds.lesions.crops import Crop
from unet3d.kinds.lesions.pictures import lesion_row, lesion_window, stacked
from unet3d.kinds.lesions.pipeline import LesionPipeline
from unet3d.kinds.lesions.placement import Insertion
from unet3d.pipeline import VolumePipeline
from unet3d.pipeline.inputs.reading import checked_scan, open_image
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.structs import SCAN, Volume

_LESIONS_A_PAGE = 24


class InsertionJob(SamplingJob):
    keeps_scans = True

    @staticmethod
    def labelled(
        requests: Sequence[SampleRequest], pipeline: VolumePipeline, heartbeat: Heartbeat
    ) -> LabelledRequests:
        """The lesion takes the value that the scans' own labels give its name.

        Without such a name, it takes its value from training, or a new one if that is in use.
        """
        assert isinstance(pipeline, LesionPipeline)
        library, reader = pipeline.library, pipeline.reader
        kept = [kept_label_map(request, reader) for request in requests]
        given, values = names_in(list(dict.fromkeys(filter(None, kept))), reader, heartbeat)
        names, notices = completed(given, values, library.labels), []
        if None in kept:
            notices.append(
                f"Without --masks, the scans count as healthy: any {library.name} or other "
                "structure that they already have is labelled as background."
            )
        unnamed = {value: names[value] for value in values - given.keys()}
        if unnamed and (len(unnamed) > 1 or len(library.labels) > 2):
            notices.append(
                "The masks do not name their labels, so they are taken to be numbered as in "
                f"training: {show_labels(by_name(unnamed))}. If they are not, put them in a folder "
                "labelsTr, beside a dataset.json that names them."
            )
        if label_named(library.name, by_name(names)) is None:
            value = library.labels[library.name]
            if others := {value: name for value, name in given.items() if value}:
                notices.append(
                    f"The masks have no label named {library.name}, so the lesions get a new one, "
                    f"beside {show_labels(by_name(others))}. If one of them is it, rename that."
                )
            names[max(names) + 1 if value in names else value] = library.name
        labels = by_name(names)
        marked = [
            replace(request, prompt=replace(request.prompt, labels=labels), has_labels=True)
            for request in requests
        ]
        vocabulary = replace(reader.conditioner.vocabulary, labels=labels)
        return LabelledRequests(marked, vocabulary, notices)

    def recorded_options(self, request: SampleRequest) -> dict[str, Any]:
        asked = Insertion.of(request.prompt.options)
        volume, contrast = (each and list(each) for each in (asked.volume, asked.contrast))
        return {"volume": volume, "contrast": contrast, "within": asked.within}

    def _before_and_after(self, request: SampleRequest) -> Image.Image | None:
        records, settings = self.records, self.pipeline.preprocessing
        lesion, modality = records.stored(request)["lesion"], settings.modality
        self.heartbeat.beat("write", str(records.scan_path(request)))
        sample = read_back(records.paths(request), records.writer.label_names())
        if sample is None or sample.labels is None:
            return None
        if (crop := Crop.at_point(sample, sample.labels[0], lesion["centre_mm"])) is None:
            return None
        given = open_image(SCAN, request.files[SCAN], self.pipeline.geometry, settings.trust)
        before = to_ras(checked_scan(given, settings)[0])
        # A writer may have moved the sample to another grid, as it does to take a tilt out.
        unchanged = interpolated(before, sample.affine, sample.shape, modality.air).voxels
        volumes = [Volume(unchanged[:, *crop.box], sample.affine), crop.volume]
        caption = (
            f"{request.stem}: {lesion['ml']:.3g} ml, contrast {lesion['contrast']} "
            f"{modality.unit}. Before, after and outlined."
        )
        window = lesion_window(crop.volume.voxels[0], crop.lesion, modality)
        return lesion_row(caption, volumes, crop.lesion, window)

    def pictures(self, written: Sequence[SampleRequest]) -> list[Path]:
        """Show every new lesion before and after, on as many pages as that takes."""
        paths, seed = [], self.settings.seed
        for page, first in enumerate(range(0, len(written), _LESIONS_A_PAGE), start=1):
            shown = written[first : first + _LESIONS_A_PAGE]
            if rows := list(filter(None, map(self._before_and_after, shown))):
                name = f"montage_{seed}.png" if page == 1 else f"montage_{seed}_page{page}.png"
                paths.append(save_picture(self.records, shown, stacked(rows), name))
        return paths
