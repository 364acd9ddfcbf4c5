"""Write each scan's anomaly map, on its own grid, with a score and a picture."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from PIL import Image

from unet3d.data.formats.nifti import write_nifti
from unet3d.data.geometry.grid import from_ras, on_grid
from unet3d.data.geometry.resample import coverage, interpolated
from unet3d.data.geometry.shear import without_shear
from unet3d.diffusion.anomaly import PASSES, anomaly_map
from unet3d.jobs.options import ModelOptions
from unet3d.jobs.sample.requests import SampleRequest, list_requests
from unet3d.jobs.trained_run import TrainedRun
from unet3d.origin import Origin
from unet3d.pipeline import VolumePipeline
from unet3d.pipeline.inputs.examples import as_batch, place_example
from unet3d.pipeline.inputs.prompt import Prompt
from unet3d.pipeline.inputs.steps import PlacedInputs, Reorient, Resample
from unet3d.reports.heat_map import heat_map
from unet3d.reports.montage import display_window, save_picture
from unet3d.runtime.console import OnProgress, aligned, no_progress, progress_bar, say
from unet3d.runtime.devices import autocast
from unet3d.runtime.errors import InputError, bullet_list
from unet3d.runtime.formats import read_record, record_text
from unet3d.runtime.outputs import claim_folder
from unet3d.runtime.ownership import Ledger, checksum
from unet3d.runtime.seeding import torch_generator
from unet3d.structs import MASK, Volume

FORMAT_VERSION = 1
CAUTION = "A map is no diagnosis. It marks whatever is unlike the training scans, and misses much."
_SCORES, _PICTURES = "scores.json", "pictures"
_HOTTEST = 1.5  # The value at which a picture's colour is full.
_LISTED = 10


@dataclass(frozen=True)
class AnomalyOptions(ModelOptions):
    size: float = 24.0


def _require_inputs(pipeline: VolumePipeline, inputs: Mapping[str, Any]) -> None:
    pipeline.require_prior()
    denoiser = pipeline.denoiser
    if denoiser.extra_channels:
        raise InputError("Anomalies are mapped in one channel. Use a model that has only one.")
    needs = list(denoiser.conditioner.needs)
    if denoiser.generates_labels:
        needs.append(MASK)
    if unknown := [name for name in needs if name not in (MASK, "class")]:
        raise InputError(f"The model reads {unknown[0]}, which cannot be given here. Use another.")
    for name, flag in {MASK: "--masks", "class": "--class"}.items():
        if name in needs and name not in inputs:
            raise InputError(f"The model must be told each scan's {name}. Give {flag}.")
    if "class" in inputs and "class" not in needs:
        raise InputError("The model knows no classes. Drop --class.")


def _check(pipeline: VolumePipeline, requests: Sequence[SampleRequest]) -> None:
    """Check every scan before the first is mapped."""
    problems = []
    with progress_bar("Checking", len(requests), "scan") as bar:
        for request in requests:
            try:
                place_example(pipeline.reader, request.prompt.inputs)
            except InputError as error:
                problems.append(str(error))
            bar.update()
    if problems:
        raise InputError(f"No map was written:\n{bullet_list([*dict.fromkeys(problems)])}")


def map_of(
    pipeline: VolumePipeline,
    placed: PlacedInputs,
    size: float,
    seed: int,
    on_pass: OnProgress = no_progress,
) -> np.ndarray:
    """Return the map on the model's grid. All scans get the same noise, so their scores compare."""
    scan = as_batch(placed).to(pipeline.device)
    generator, network = torch_generator(seed, "anomaly"), pipeline.unet.for_sampling().eval()
    return anomaly_map(
        pipeline.denoiser, network, scan, pipeline.geometry, size, generator, on_pass
    )


def on_scan(found: np.ndarray, placed: PlacedInputs) -> tuple[Volume, float]:
    """Move a map to its scan's grid. Return it with the share that the model did not see."""
    (grid,) = (step.grid for step in placed.steps if isinstance(step, Resample))
    (affine,) = (step.affine for step in placed.steps if isinstance(step, Reorient))
    volume = Volume(found[None], placed.affine)
    voxels = from_ras(interpolated(volume, *grid, beyond=0).voxels, affine)
    return Volume(voxels, affine), float(1 - coverage(volume, *grid).mean())


def _picture(pipeline: VolumePipeline, placed: PlacedInputs, found: np.ndarray) -> Image.Image:
    geometry = pipeline.geometry
    scan = pipeline.scale.denormalise(placed.tensors["scan"][0].numpy())
    return heat_map(on_grid(scan, geometry), display_window(geometry), found / _HOTTEST)


def _earlier_scores(path: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Maps of other settings would look like these, and could not be compared with them."""
    before = read_record(path, FORMAT_VERSION, ("settings", "scans")) if path.exists() else None
    if before and any(before["settings"].get(k) != settings[k] for k in ("model", "size", "seed")):
        raise InputError(
            f"--out: {path.parent} holds maps of another model, size or seed. Choose another place."
        )
    return dict(before["scans"]) if before else {}


def _require_same_scans(scores: Mapping[str, Any], sums: Mapping[str, str], out: Path) -> None:
    """Scans in a folder for each patient often share one name."""
    for name in sums.keys() & scores.keys():
        if scores[name].get("sha256") != sums[name]:
            raise InputError(
                f"--out: {out / name} is the map of another scan of that name. Choose another "
                "place, or give the scans names of their own."
            )


def _summary(scores: Mapping[str, Any], out: Path) -> str:
    rows = [
        [name, f"{each['score']:.2f}", ", ".join(f"{mm:.0f}" for mm in each["peak_ras_mm"])]
        for name, each in [*scores.items()][:_LISTED]
    ]
    table = aligned([["Scan, highest first", "Score", "Peak (RAS, mm)"], *rows])
    return "\n".join([*table, f"{out} holds {len(scores)} maps, and {_SCORES}.", CAUTION])


def map_anomalies(path: Path, inputs: Mapping[str, Any], out: Path, options: AnomalyOptions) -> str:
    """Return a summary. The paths among `inputs` may be folders."""
    requests = list_requests(Prompt(inputs), None, options.seed, out)
    ledger = Ledger(out, "anomaly")
    names = [request.stem + request.suffix for request in requests]
    for name in (*names, _SCORES):
        ledger.require(out / name, "--out")
    run = TrainedRun(path, options.checkpoint, trust_remote_code=options.trust_remote_code)
    pipeline = run.pipeline()
    device, precision = options.checked_hardware(pipeline.unet)
    _require_inputs(pipeline.to(device), inputs)
    settings = run.measured(pipeline.unet) | {"size": options.size, "seed": options.seed}
    _check(pipeline, requests)
    with ExitStack() as stack:
        stack.enter_context(claim_folder(out, "--out", [_PICTURES]))
        scores = _earlier_scores(out / _SCORES, settings)
        sums = {name: checksum(r.files["scan"]) for name, r in zip(names, requests, strict=True)}
        _require_same_scans(scores, sums, out)
        bar = stack.enter_context(progress_bar("Mapping", len(requests) * PASSES, "pass"))
        for name, request in zip(names, requests, strict=True):
            placed = place_example(pipeline.reader, request.prompt.inputs)
            with autocast(device, precision):
                found = map_of(pipeline, placed, options.size, options.seed, bar.update)
            own, unseen = on_scan(found, placed)
            origin = Origin.generated(placed.images, placed.masks, str(settings["model"]))
            with ledger.writing(out / name) as partial:
                write_nifti(
                    partial, without_shear(own, 0), replace(origin, note="anomaly map").mark
                )
            save_picture(
                _picture(pipeline, placed, found), ledger, f"{_PICTURES}/{request.stem}.png"
            )
            if unseen > 0:
                say(f"{unseen:.0%} of {name} is beyond the model's view, and is mapped as 0.")
            peak = np.unravel_index(own.voxels[0].argmax(), own.shape)[::-1]
            scores[name] = {
                "score": float(own.voxels.max()),
                "peak_ras_mm": nib.affines.apply_affine(own.affine, peak).round(1).tolist(),
                "unseen_share": unseen,
                "sha256": sums[name],
            }
            scores = dict(sorted(scores.items(), key=lambda each: -each[1]["score"]))
            record = {"caution": CAUTION, "settings": settings, "scans": scores}
            ledger.write_text(out / _SCORES, record_text(FORMAT_VERSION, record))
    return _summary(scores, out)
