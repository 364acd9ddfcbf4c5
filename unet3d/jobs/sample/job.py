"""Write samples on one process or several. The same command again finishes what is missing."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import Any, ClassVar

from unet3d.data.geometry.grid import spacing_of
from unet3d.data.sample import Sample
from unet3d.evaluation.metrics.anatomy import AnatomyCheck, structures_in
from unet3d.jobs.sample.gate import ADVICE, ATTEMPTS, COPY, NOT_SCREENED, CopyingError, Gate
from unet3d.jobs.sample.labels import LabelledRequests, with_labels
from unet3d.jobs.sample.records import SampleRecords
from unet3d.jobs.sample.requests import SampleRequest, index_of
from unet3d.jobs.sample.views import (
    read_back,
    remove_views,
    write_montage,
    write_uncertainty,
)
from unet3d.origin import Origin
from unet3d.pipeline import VolumePipeline
from unet3d.pipeline.inputs.steps import NoRoomError, PlacedInputs
from unet3d.pipeline.settings import SamplingSettings
from unet3d.reports.montage import display_window
from unet3d.runtime.atomic import remove_partials
from unet3d.runtime.console import OnProgress, no_progress, progress_bar, say
from unet3d.runtime.devices import autocast
from unet3d.runtime.digests import weights_digest
from unet3d.runtime.errors import InputError, explained
from unet3d.runtime.group import Group
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.layer_heartbeat import beating
from unet3d.runtime.ownership import checksum
from unet3d.structs import MASK, REGION, SCAN

_USUAL_FILES = (MASK, SCAN, REGION)


def _file_record(path: Path, request: SampleRequest) -> dict[str, str]:
    return {"name": request.stem if request.is_anonymous else path.name, "sha256": checksum(path)}


def _shapes(placed: PlacedInputs) -> list[Sequence[int]]:
    return [tensor.shape for tensor in placed.tensors.values()]


@dataclass(frozen=True)
class SamplingJob:
    pipeline: VolumePipeline
    settings: SamplingSettings
    records: SampleRecords
    gate: Gate
    anatomy: AnatomyCheck | None  # Samples in which it finds a fault are withheld.
    batch_size: int
    precision: str
    overwrite: bool
    uncertainty: bool
    run_identity: str | None  # Names the training run, if the model lies in one.
    note_copying: Callable[[], None]  # Has the run's model say that it copies.
    notices: Sequence[str]  # On how the labels were named.
    heartbeat: Heartbeat

    # Whether each sample is its scan with all values kept, but for a place that the model chooses.
    keeps_scans: ClassVar[bool] = False

    @staticmethod
    def labelled(
        requests: Sequence[SampleRequest], pipeline: VolumePipeline, heartbeat: Heartbeat
    ) -> LabelledRequests:
        return with_labels(requests, pipeline.reader, heartbeat)

    def recorded_options(self, request: SampleRequest) -> dict[str, Any]:
        """Return those options of the model's own kind that decide a sample, as JSON has them."""
        return {}

    def pictures(self, written: Sequence[SampleRequest]) -> list[Path]:
        geometry = self.pipeline.geometry
        has_usual_unit = written and self._unit(written[0]) == geometry.modality.unit
        window = display_window(geometry) if has_usual_unit else None
        path = write_montage(self.records, written, window, self.settings.seed)
        return [path] if path else []

    @cached_property
    def _weights_digest(self) -> str:
        return weights_digest(self.pipeline.unet)

    @cached_property
    def _coarser_digests(self) -> list[str]:
        return [weights_digest(each.unet) for each in self.pipeline.pipelines[:-1]]

    def _request_record(self, request: SampleRequest) -> dict[str, Any]:
        """Return all that decides a sample. A setting that is not in use is None."""
        settings, given = self.settings, request.prompt.inputs
        keys = ("seed", "sampler", "steps", "guidance", "strength")
        files = {name: _file_record(path, request) for name, path in request.files.items()}
        values = {name: value for name, value in given.items() if name not in (*files, "class")}
        return {
            "model": self._weights_digest,
            "coarser_models": self._coarser_digests or None,
            "index": request.index,
            **{key: getattr(settings, key) for key in keys},
            **{name: files.pop(name, None) for name in _USUAL_FILES},
            "class": given.get("class"),
            "images": files or None,
            "values": values or None,
            "deformation": request.prompt.deformation,
            "extension": dict(request.prompt.extension) or None,
            **self.recorded_options(request),
            "placement": None if settings.placement == "quadratic" else settings.placement,
            "autoguidance": None if settings.autoguidance == 1 else settings.autoguidance,
            "screened": self.gate.needs_screen,
            "copies_allowed": self.gate.allows_copies or None,
            "anatomy_checked": None if self.anatomy is None else True,
        }

    def _prepare(self, request: SampleRequest) -> PlacedInputs:
        return self.pipeline.prepare(request.prompt, self.settings, request.index)

    def _patient_warnings(self, placed: PlacedInputs) -> list[str]:
        origin = Origin.generated(placed.images, placed.masks)
        if origin.voxels == "derived":
            fate = (
                "--withhold-copies lets none through"
                if self.gate.needs_screen
                else "They are marked so"
            )
            return [f"samples that are made from scans are still patient data. {fate}."]
        if origin.follows_patient:
            return ["the samples follow masks. If those are patients', so are their contours."]
        return []

    def _is_an_old_copy(self, request: SampleRequest) -> bool:
        """Screen a sample that is there already, if that could not be done when it was made."""
        stored = self.records.stored(request)
        if stored["screen"]["result"] != NOT_SCREENED or stored.get("withheld"):
            return False
        if stored["derived_from_patient"] or self.gate.screen is None:
            return False
        if (sample := read_back({"scan": self.records.scan_path(request)}, {})) is None:
            return False
        _, fields = self.gate.check(sample)
        if fields["screen"]["result"] != NOT_SCREENED:
            self.records.amend(request, fields)
        return fields["withheld"]

    @explained()
    def _pending(self, requests: Sequence[SampleRequest]) -> list[list[str]]:
        """Return the samples that are still to make, those with no room, and warnings about inputs.

        Every input is read first, so that a bad one costs no sampling time.
        """
        pending, without_room, notices = [], [], set[str]()
        for request in requests:
            self.heartbeat.beat("load", ", ".join(map(str, request.files.values())) or request.stem)
            is_done = self.records.is_done(request, self._request_record(request), self.overwrite)
            if is_done and not self._is_an_old_copy(request):
                continue
            try:
                placed = self._prepare(request)
            except NoRoomError as error:
                notices.add(str(error))
                without_room.append(request.stem)
                if (older := self.records.scan_path(request)).exists():
                    notices.add(f"{older} has no successor, and stays as it was.")
            else:
                notices.update(self.notices, placed.notices, self._patient_warnings(placed))
                pending.append(request.stem)
        return [pending, without_room, list(notices)]

    def _unit(self, request: SampleRequest) -> str:
        """A scan that is changed or restored keeps its own units, which for CT are HU anyway."""
        modality = self.pipeline.geometry.modality
        restores = self.pipeline.denoiser.conditioner.source_degradation is not None
        if not modality.is_absolute and (restores or SCAN in request.files):
            return "its scan's"
        return modality.unit

    def _record(
        self, request: SampleRequest, placed: PlacedInputs, sample: Sample
    ) -> dict[str, Any]:
        """`sample` is still on the model's grid, where the checks look at it."""
        record = {
            "request": self._request_record(request),
            "trained_on": self.pipeline.config["trained_on"],
            "unit": self._unit(request),
            "labels": self.records.writer.vocabulary.labels if request.has_labels else {},
            "run": self.run_identity,
            "step": self.pipeline.config["step"],
            "derived_from_patient": sample.origin.voxels != "synthetic",
            **placed.record(sample),
        }
        if self.anatomy is not None and sample.labels is not None:
            labels = self.pipeline.denoiser.conditioner.vocabulary.labels
            found = structures_in(sample.labels[0], labels, spacing_of(placed.affine))
            faults = self.anatomy.faults(found)
            record |= {"faults": faults, "withheld": bool(faults)}
        return record

    @explained()
    def _write(self, requests: Sequence[SampleRequest], show: bool) -> str | None:
        """Return why it stopped, if the model mostly copies."""
        if not requests:
            return None
        size = self.batch_size
        batches = [requests[at : at + size] for at in range(0, len(requests), size)]
        first = self._prepare(requests[0])
        if Origin.generated(first.images, first.masks).voxels == "synthetic":
            self._open_screen(show)
        steps = self.pipeline.step_count(self.settings, first)
        with progress_bar("Sampling", len(batches) * steps, "step", show) as bar:
            try:
                for batch in batches:
                    placed = [(request, self._prepare(request)) for request in batch]
                    for _, alike in groupby(placed, lambda pair: _shapes(pair[1])):
                        same_size, inputs = zip(*alike, strict=True)
                        drawn = self._draw(same_size, inputs, bar.update)
                        for each in zip(same_size, inputs, drawn, strict=True):
                            self._release(*each)
            except CopyingError as error:
                return str(error)
        return None

    def _open_screen(self, show: bool) -> None:
        if not self.pipeline.copies and self.gate.screen is None and show:
            say(f"Warning: the samples are not screened for copies. {self.gate.missing}")

    def _draw(
        self, batch: Sequence[SampleRequest], placed: Sequence[PlacedInputs], on_step: OnProgress
    ) -> list[Sample]:
        indices, model = [request.index for request in batch], self._weights_digest
        with autocast(self.pipeline.device, self.precision), beating(self.heartbeat, "sample"):
            return self.pipeline.generate(self.settings, placed, indices, model, on_step)

    def _release(self, request: SampleRequest, inputs: PlacedInputs, sample: Sample) -> None:
        """Screen a sample, and write it. For a copy, draw another with other noise."""
        for attempt in range(1, ATTEMPTS + 1):
            self.heartbeat.beat("sample", f"screening {request.stem}")
            sample, verdict = self.gate.check(sample)
            self.gate.require_new_patients()
            is_withheld_copy = verdict["withheld"] and verdict["screen"]["result"] == COPY
            if not is_withheld_copy or attempt == ATTEMPTS:
                break
            again = replace(request, index=index_of(f"{request.index}/{attempt}"))
            inputs = self._prepare(again)
            (sample,) = self._draw([again], [inputs], no_progress)
        self.heartbeat.beat("write", str(self.records.scan_path(request)))
        record = self._record(request, inputs, sample)
        verdict["withheld"] |= record.get("withheld", False)
        restored = inputs.restore(sample)
        square = restored.without_shear()
        if square.shape != restored.shape:
            say(f"{request.stem} has a gantry tilt, which ITK misreads. Its slices are shifted.")
        self.records.write(request, square, record | verdict | {"draws": attempt})

    @explained()
    def _withdraw(self, requests: Sequence[SampleRequest]) -> None:
        """Remove what this job has written, now that its model is known to copy."""
        made = [
            r for r in requests if self.records.stored(r).get("request") == self._request_record(r)
        ]
        for request in made:
            self.records.amend(request, {"withheld": True, "screen": {"result": COPY}})
        self._remove_outdated_views(made)
        for request in made:
            self.records.write(request, None, self.records.stored(request))
        self.note_copying()

    def run(self, requests: Sequence[SampleRequest], group: Group) -> str:
        """Return a summary."""
        placement = group.placement
        group.on_main(lambda: self._open(requests))
        mine = [requests[at] for at in placement.share(len(requests))]
        shares = group.together(lambda: self._pending(mine))
        stems, without_room, notices = (set(chain(*parts)) for parts in zip(*shares, strict=True))
        if placement.is_main:
            for notice in sorted(notices):
                say(f"Warning: {notice}")
        pending = [request for request in requests if request.stem in stems]
        group.on_main(lambda: self._remove_outdated_views(pending))
        mine = [pending[at] for at in placement.share(len(pending))]
        stops = group.together(lambda: self._write(mine, placement.is_main))
        if stop := next(filter(None, stops), None):
            group.on_main(lambda: self._withdraw(pending))
            raise InputError(stop)
        self.heartbeat.beat("write")
        made = [request for request in requests if request.stem not in without_room]
        if not made:
            raise InputError("No scan had room for what was asked, so nothing was written.")
        return group.on_main(lambda: self._close(made, len(made) - len(pending), len(without_room)))

    @explained()
    def _open(self, requests: Sequence[SampleRequest]) -> None:
        self.records.require_room(requests)
        for folder in self.records.subfolders(requests[0]):
            remove_partials(folder)
        self.records.writer.open(self.pipeline.geometry.window)
        if self.pipeline.config["trained_on"] == "phantoms":
            say("This model was trained on procedural phantoms, not on real scans.")

    @explained()
    def _remove_outdated_views(self, pending: Sequence[SampleRequest]) -> None:
        views = set[Path]()
        for request in pending:
            self.heartbeat.beat("write", request.stem)
            views.update(self.records.outdated_views(request, self._request_record(request)))
        remove_views(self.records.ledger, sorted(views))

    def _screen_in_words(self, requests: Sequence[SampleRequest]) -> str:
        counts = Counter[str]()
        for record in map(self.records.stored, requests):
            result, is_withheld = record["screen"]["result"], record.get("withheld", False)
            counts["copies were withheld and drawn again"] += record.get("draws", 1) - 1
            if is_withheld:
                cause = "for implausible labels" if record.get("faults") else "as possible copies"
                counts[f"were withheld {cause}"] += 1
            elif record["derived_from_patient"]:
                counts["are marked as patient data"] += 1
            elif result == NOT_SCREENED:
                counts[f"were not screened for copies, since {record['screen']['why']}"] += 1
            else:
                counts["passed the screen for copies"] += 1
        return "".join(f" {count} {words}." for words, count in counts.items() if count)

    @explained()
    def _close(self, requests: Sequence[SampleRequest], found: int, without_room: int) -> str:
        self.records.writer.close()
        written = [each for each in requests if self.records.scan_path(each).exists()]
        if not written and all(
            self.records.stored(r)["screen"]["result"] == COPY for r in requests
        ):
            raise InputError(f"Every sample was a copy of a patient, so none is kept. {ADVICE}")
        summary = f"{len(written)} volumes are in {self.records.folder}."
        if step := self.pipeline.config["step"]:
            summary += f" The model is that of step {step:,}."
        if self._unit(requests[0]) == "RU":
            summary += (
                " They are in RU: 0 and 1,000 stand for a scan's darkest and brightest tissue."
            )
        if found:
            summary += f" {found} were already done."
        if without_room:
            summary += f" {without_room} were not made, since no room was found for them."
        summary += self._screen_in_words(requests)
        if self.uncertainty and written:
            folder = write_uncertainty(self.records, written, self.heartbeat)
            summary += f" Their means and deviations are in {folder}."
        if paths := self.pictures(written):
            summary += f" Picture{'s' * (len(paths) > 1)}: {', '.join(map(str, paths))}"
        return summary
