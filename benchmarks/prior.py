"""A trained CT model as a prior, on the scans that its run held out.

It inverts each scan, looks for planted lesions, and extends scans whose lowest slices are removed.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from benchmarks.common import write_results
from unet3d import VolumePipeline
from unet3d.data.formats.volumes import read_volume
from unet3d.data.geometry.framing import body_mask
from unet3d.data.geometry.grid import spacing_of, to_ras
from unet3d.evaluation.metrics.statistics import mean_of
from unet3d.jobs.anomaly import map_of, on_scan
from unet3d.jobs.trained_run import TrainedRun
from unet3d.pipeline.inputs.examples import place_example
from unet3d.structs import Modality, Volume

REMOVED_MM = 24
Results = dict[str, object]


def inversion(pipeline: VolumePipeline, scans: list[Volume]) -> Results:
    """The mean absolute error in the body, on the model's grid."""
    errors = []
    for scan in scans:
        latents = pipeline.encode(scan)
        (back,) = pipeline(latents=pipeline.invert(latents), sampler="ddim")
        given = pipeline.decode(latents)[0, 0].numpy()
        errors.append(float(np.abs(back.voxels[0] - given)[body_mask(given, Modality.CT)].mean()))
    return {"error_hu": vars(mean_of(errors))}


def plant(scan: Volume, rng: np.random.Generator) -> tuple[Volume, np.ndarray]:
    """A ball of 16 to 32 mm, all inside the body, that is off by 100 to 300 HU either way."""
    radius, spacing = rng.uniform(8, 16), spacing_of(scan.affine)
    body = np.pad(body_mask(scan.voxels[0], Modality.CT), 1)
    room = ndimage.distance_transform_edt(body, spacing)[1:-1, 1:-1, 1:-1]
    centre = rng.choice(np.argwhere((room > radius) & (np.abs(scan.voxels[0]) < 200)))
    offsets = (np.moveaxis(np.indices(scan.shape), 0, -1) - centre) * spacing
    lesion = np.linalg.norm(offsets, axis=-1) <= radius
    change = rng.uniform(100, 300) * rng.choice([-1, 1])
    return Volume((scan.voxels + change * lesion).astype(np.float32), scan.affine), lesion


def average_precision(scores: np.ndarray, truth: np.ndarray) -> float:
    hits = truth[np.argsort(-scores, kind="stable")]
    return float((hits.cumsum() / np.arange(1, len(hits) + 1))[hits].mean())


def lesions(
    pipeline: VolumePipeline, scans: list[Volume], median: np.ndarray, seed: int
) -> Results:
    """Two lesions for each scan, one at a time. The bodies' voxels are pooled, on their own grids.

    Each baseline is also tried smoothed as the model's map is, and the filter at three sizes.
    """
    rng, widths = np.random.default_rng(seed), 0.3 * 24 / np.array(pipeline.geometry.spacing)
    maps: dict[str, list[np.ndarray]] = {}
    truths = []
    for scan in scans * 2:
        planted, lesion = plant(scan, rng)
        body, placed = (
            body_mask(scan.voxels[0], Modality.CT),
            place_example(pipeline.reader, {"scan": planted}),
        )
        seen = pipeline.scale.denormalise(placed.tensors["scan"][0].numpy())[0].astype(float)
        expected = {"cohort median": median}
        expected |= {f"median filter {n}": ndimage.median_filter(seen, n) for n in (3, 5, 7)}
        found = {"model": map_of(pipeline, placed, 24, seed)}
        for name, each in expected.items():
            found[name] = np.abs(seen - each)
            smoothed = ndimage.gaussian_filter(seen - each, widths, mode="constant")
            found[f"{name}, smoothed"] = np.abs(smoothed)
        for name, each in found.items():
            own, _ = on_scan(each.astype(np.float32), placed)
            maps.setdefault(name, []).append(own.voxels[0][body])
        truths.append(lesion[body])
    truth = np.concatenate(truths)
    clean = [
        map_of(pipeline, place_example(pipeline.reader, {"scan": scan}), 24, seed).max()
        for scan in scans
    ]
    scores = np.array([each.max() for each in maps["model"]])
    peaks = [own[each.argmax()] for own, each in zip(truths, maps["model"], strict=True)]
    return {
        "lesions": len(truths),
        "prevalence": float(truth.mean()),
        "average_precision": {
            name: average_precision(np.concatenate(each), truth) for name, each in maps.items()
        },
        "peak_in_lesion": float(np.mean(peaks)),
        "score_auc": float((scores[:, None] > clean).mean()),
        "scores_without_lesion": np.percentile(clean, (0, 50, 100)).tolist(),
    }


def extension(pipeline: VolumePipeline, scans: list[Volume], **settings: object) -> Results:
    """The mean absolute error in the true body, over the slices that were removed."""
    errors: dict[str, list[float]] = {"model": [], "last slice": [], "gain": []}
    changed = 0
    for index, scan in enumerate(scans):
        count, affine = (
            math.ceil(REMOVED_MM / spacing_of(scan.affine)[0] - 0.01),
            scan.affine.copy(),
        )
        affine[:3, 3] += count * affine[:3, 2]
        known = Volume(scan.voxels[:, count:], affine)
        (made,) = pipeline([index], scan=known, extend={"inferior": REMOVED_MM}, **settings)
        changed += int((made.voxels[:, count:] != known.voxels).sum())
        truth = scan.voxels[0, :count].astype(float).clip(*pipeline.geometry.window)
        body = body_mask(scan.voxels[0], Modality.CT)[:count]
        results = {"model": made.voxels[0, :count], "last slice": known.voxels[0, :1]}
        for name, each in results.items():
            errors[name].append(
                float(np.abs(each.clip(*pipeline.geometry.window) - truth)[body].mean())
            )
        errors["gain"].append(errors["last slice"][-1] - errors["model"][-1])
    return {name: vars(mean_of(each)) for name, each in errors.items()} | {"changed": changed}


def main() -> None:
    jobs = ("inversion", "lesions", "extension")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/prior.json"))
    options = parser.parse_args()
    torch.set_num_threads(1)

    run, results = TrainedRun(options.run), Results()
    pipeline = run.pipeline()
    scans = [to_ras(read_volume(Path(case.source))) for case in run.cohort.validation]
    if "inversion" in options.jobs:
        results["inversion"] = inversion(pipeline, scans)
    if "lesions" in options.jobs:
        median = np.median([scan.load() for scan in run.real_scans().training], axis=0)
        results["lesions"] = lesions(pipeline, scans, median, options.seed)
    if "extension" in options.jobs:
        results["extension"] = extension(pipeline, scans, seed=options.seed)
    print(results)
    write_results(options.out, results)


if __name__ == "__main__":
    main()
