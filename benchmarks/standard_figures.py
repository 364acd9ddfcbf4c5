"""Put sets of known quality through the standard figures, to see what each figure is blind to.

Each set is compared with the training scans of `benchmarks.cascade`. All must share one shape.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from benchmarks.common import write_results
from unet3d.data.formats.nifti import read_nifti
from unet3d.evaluation.metrics.descriptors import Descriptors, stack
from unet3d.evaluation.metrics.extractors import DEFAULT_NETWORK, load_network
from unet3d.evaluation.metrics.feature_metrics import feature_figures
from unet3d.evaluation.scans import Scan
from unet3d.evaluation.standard_figures import mean_ms_ssim

WINDOW = (-1000, 1000)


def volumes_in(folder: Path, count: int) -> np.ndarray:
    paths = sorted(folder.glob("imagesTr/*.nii*")) or sorted(folder.glob("*.nii*"))
    return np.stack([read_nifti(path).voxels[0] for path in paths[:count]]).clip(*WINDOW)


def as_scans(volumes: np.ndarray) -> list[Scan]:
    return [Scan.held(str(index), each) for index, each in enumerate(volumes)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cascade", type=Path, help="the output of benchmarks.cascade")
    add("short", type=Path, help="the samples of a short run")
    add("--count", type=int, default=24)
    add("--out", type=Path, default=Path("runs/benchmarks/standard-figures.json"))
    options = parser.parse_args()
    network = load_network(DEFAULT_NETWORK, torch.device("cpu"))

    def views_of(volumes: np.ndarray) -> Descriptors:
        distinct, places = np.unique(volumes, axis=0, return_inverse=True)
        views = stack(network.views(torch.from_numpy(each).float()) for each in distinct)
        return {view: features[places] for view, features in views.items()}

    real, unseen, good = (
        volumes_in(options.cascade / name, options.count)
        for name in ("training", "unseen", "samples")
    )
    sets = {
        "unseen patients": unseen,
        "a cascade": good,
        "a short run": volumes_in(options.short, options.count),
        "blurred scans": ndimage.gaussian_filter(unseen.astype(np.float32), (0, 1, 1, 1)),
        "one scan repeated": unseen[[0] * options.count],
    }
    reference, results = views_of(real), {}
    for name, volumes in sets.items():
        metrics = feature_figures(reference, views_of(volumes), network.family)
        metrics["ms_ssim"] = mean_ms_ssim(as_scans(real), as_scans(volumes), WINDOW)
        results[name] = {key: asdict(metric) for key, metric in metrics.items()}
        for each in metrics.values():
            beyond = "beyond" if each.beyond_baseline else "within"
            print(f"{name}: {each.title} is {each.estimate}, {beyond} {each.baseline}", flush=True)
    write_results(options.out, results)


if __name__ == "__main__":
    main()
