"""Time start-up and sampling of 512x512x26 scans beside MONAI's CacheDataset, on one core."""

import argparse
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from monai import transforms
from monai.data import CacheDataset

from benchmarks.common import show, spread, write_results
from unet3d.data.cohort.survey import survey
from unet3d.data.phantom import write_phantoms
from unet3d.data.preparation.cache import Cache
from unet3d.data.preparation.preprocess import Preprocessing
from unet3d.data.stream.augment import Augmentation
from unet3d.data.stream.examples import ExampleStream

_SCANS, _SAMPLES = 12, 200


def ours(scans: Path, cache: Path) -> Callable[[int], object]:
    found = survey(scans, Preprocessing((26, 256, 256), (-1000, 1000)), Cache(cache))
    stream = ExampleStream(list(found.cached.values()), Augmentation(0.5, 0.5, (0.9, 1.1)), seed=0)
    return lambda position: stream[[position]]


def theirs(scans: Path) -> Callable[[int], object]:
    steps = [
        transforms.LoadImage(ensure_channel_first=True),
        transforms.Resize((256, 256, 26)),
        transforms.ScaleIntensity(-1, 1),
        transforms.RandFlip(prob=0.5, spatial_axis=0),
        transforms.RandZoom(prob=0.5, min_zoom=0.9, max_zoom=1.1),
    ]
    chain = transforms.Compose(steps).set_random_state(0)
    dataset = CacheDataset(sorted(scans.iterdir()), chain, progress=False)
    return lambda position: dataset[position % len(dataset)]


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return work(*arguments), time.perf_counter() - began


def one_round(scans: Path, cache: Path) -> dict[str, float]:
    shutil.rmtree(cache, ignore_errors=True)
    _, cold = timed(ours, scans, cache)
    (our_sample, warm), (their_sample, start) = timed(ours, scans, cache), timed(theirs, scans)
    our_time, their_time = (
        timed(lambda fetch=fetch: all(fetch(at) is not None for at in range(_SAMPLES)))[1]
        for fetch in (our_sample, their_sample)
    )
    return {
        "cold start, ms a volume": 1e3 * cold / _SCANS,
        "warm start, ms a volume": 1e3 * warm / _SCANS,
        "MONAI start, ms a volume": 1e3 * start / _SCANS,
        "sample, ms": 1e3 * our_time / _SAMPLES,
        "MONAI sample, ms": 1e3 * their_time / _SAMPLES,
        "cold start, times faster": start / cold,
        "warm start, times faster": start / warm,
        "samples a second, times more": their_time / our_time,
    }


def private_mib(scans: Path, cache: Path | None) -> float:
    """After one pass over the cohort, in a process that has done nothing else."""
    fetch = ours(scans, cache) if cache else theirs(scans)
    for position in range(len(list(scans.iterdir()))):
        fetch(position)
    return psutil.Process().memory_full_info().uss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/data.json"))
    options, cores = parser.parse_args(), os.sched_getaffinity(0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        files = list(write_phantoms(folder, list(range(_SCANS)), 0, (26, 512, 512)))
        os.sched_setaffinity(0, {min(cores)})
        rounds = [one_round(files[0].parent, folder / "cache") for _ in range(options.rounds)]
        os.sched_setaffinity(0, cores)
        results: dict[str, Any] = {key: spread([r[key] for r in rounds]) for key in rounds[0]}
        for key, values in results.items():
            print(f"{key}: {show(values)}", flush=True)

        for name, count in [("ours", 100), ("ours", 1000), ("MONAI", 12), ("MONAI", 60)]:
            (scans := folder / f"{name}-{count}").mkdir()
            for index in range(count):  # Hard links: each gets a cache entry of its own.
                (scans / f"{index}.nii.gz").hardlink_to(files[index % _SCANS])
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                used = pool.submit(private_mib, scans, folder / "cache" if name == "ours" else None)
            results[f"private MiB, {name}, {count} scans"] = used.result()
            print(f"private memory, {name}, {count} scans: {used.result():.0f} MiB", flush=True)
    write_results(options.out, results)


if __name__ == "__main__":
    main()
