"""Time `unet3d audit` on an export, with a cold and a warm cache, beside an earlier commit."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.common import checked_out, timed_command, write_results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("--against", default="a2b26d8", help="a commit")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    options, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, commit in {"earlier": options.against, "now": "HEAD"}.items():
            code = checked_out(commit, Path(scratch, name))
            words = ("audit", options.export.absolute(), "--html", code / "audit.html")
            for cache in ("cold", "warm"):
                results[f"{name}, {cache}"] = timed_command(code, *words)
    for cache in ("cold", "warm"):
        earlier, now = (results[f"{name}, {cache}"] for name in ("earlier", "now"))
        for clock in ("cpu", "wall"):
            times = f"{now[clock]:.1f} s against {earlier[clock]:.1f} s"
            print(f"{cache}, {clock}: {times}, a ratio of {now[clock] / earlier[clock]:.2f}")
        print(f"{cache}: exit status {now['status']} against {earlier['status']}")
    write_results(options.out / "audit.json", results)


if __name__ == "__main__":
    main()
