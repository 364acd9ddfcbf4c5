"""Time `unet3d sample` with its defaults beside an earlier commit, and compare their samples.

Start-up is left out: it is the CPU time of the same command when its samples are already done.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import checked_out, show, spread, timed_command, write_results
from unet3d.data.formats.nifti import read_nifti


def sampling_seconds(code: Path, run: Path, count: int, out: Path) -> float:
    words = ("sample", run, "--count", count, "--out", out)
    whole, start_up = (timed_command(code, *words, check=True)["cpu"] for _ in range(2))
    return whole - start_up


def largest_difference(first: Path, second: Path) -> float:
    pairs = ((path, second / path.name) for path in first.glob("*.nii.gz"))
    return max(
        float(np.abs(read_nifti(a).voxels.astype(float) - read_nifti(b).voxels).max())
        for a, b in pairs
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("run", type=Path, help="a run that the earlier commit can open")
    add("--against", default="5dcc57a", help="a commit")
    add("--count", type=int, default=16)
    add("--rounds", type=int, default=3)
    add("--out", type=Path, default=Path("runs/benchmarks/sampling.json"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        commits = {"earlier": options.against, "now": "HEAD"}
        codes = {name: checked_out(each, Path(scratch, name)) for name, each in commits.items()}
        seconds: dict[str, list[float]] = {name: [] for name in codes}
        for turn in range(options.rounds):
            for name, code in codes.items():
                out = code / f"samples{turn}"
                seconds[name].append(
                    sampling_seconds(code, options.run.absolute(), options.count, out)
                )
        difference = largest_difference(*(code / "samples0" for code in codes.values()))
    share = spread([now / earlier for earlier, now in zip(*seconds.values(), strict=True)])
    for name, each in seconds.items():
        print(f"{name}: {show(spread(each), ' CPU s')}")
    print(f"Now over earlier: {show(share)}. The samples differ by at most {difference:g}.")
    write_results(options.out, {"seconds": seconds, "share": share, "difference": difference})


if __name__ == "__main__":
    main()
