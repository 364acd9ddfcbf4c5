"""Time a training step and a sampling step against the plain model and MONAI's UNet.

The contenders take turns, so a change in the machine's load hits all of them. The default needs
about 18 GiB of RAM on a CPU. Overrides apply to every job, as in `model=small`.
"""

import argparse
import multiprocessing
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import show, spread, write_results
from benchmarks.contenders import Contender, allocate_as_shipped, matmul_peak, serve
from unet3d.config.load import load_config
from unet3d.runtime.devices import capability_of, choose_precision


def jobs(overrides: list[str], on_gpu: bool) -> dict[str, tuple[list[str], list[str]]]:
    """Each job's overrides and contenders."""
    side, cube = (256, 128) if on_gpu else (64, 64)
    base = ["experiment=prostate", *overrides]
    model = load_config(base).model
    all_3d = [
        f"model.{key}=[{','.join(getattr(model, key)).replace('2D', '3D')}]"
        for key in ("down_block_types", "up_block_types")
    ]
    return {
        "thin": ([f"data.shape=[26,{side},{side}]", *base], ["ours", "plain", "monai"]),
        "cube": ([*base, *all_3d, f"data.shape=[64,{cube},{cube}]"], ["ours", "monai"]),
    }


def run_job(contenders: list[Contender], rounds: int) -> dict[str, Any]:
    context, lines, processes = multiprocessing.get_context("spawn"), {}, []
    for contender in contenders:
        lines[contender.name], other_end = context.Pipe()
        allocate_as_shipped(contender.name in ("ours", "compiled"))
        processes.append(context.Process(target=serve, args=(contender, other_end), daemon=True))
        processes[-1].start()
        other_end.close()
    flops = {contender.name: contender.flops() for contender in contenders}

    def ask(request: str) -> dict[str, float]:
        return {name: line.send(request) or line.recv() for name, line in lines.items()}

    ask("step")  # Warm-up.
    if "compiled" in lines or contenders[0].device == "cuda":
        ask("denoise")
    steps, denoisings, peak = [], [], 0.0
    for _ in range(rounds):
        steps.append(ask("step"))
        denoisings.append(ask("denoise"))
        peak = max(peak, matmul_peak(contenders[0].device, contenders[0].precision))
    memory = ask("memory")
    for line, process in zip(lines.values(), processes, strict=True):
        line.send(None)
        process.join()
    return {
        name: {
            "step_seconds": (seconds := spread([each[name] for each in steps])),
            "step_over_ours": spread([each[name] / each["ours"] for each in steps]),
            "sampling_step_seconds": spread([each[name] for each in denoisings]),
            "peak_memory_gib": memory[name] / 2**30,
            "tflop": flops[name] / 1e12,
            "matmul_peak_gflops": peak / 1e9,
            "share_of_matmul_peak": flops[name] / seconds["median"] / peak,
        }
        for name in lines
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--jobs", nargs="+", default=["thin", "cube"])
    parser.add_argument("--contenders", nargs="+", help="ours first, then plain, monai, compiled")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/step.json"))
    options = parser.parse_intermixed_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    precision = choose_precision("auto", [capability_of(torch.device(device))])
    results: dict[str, Any] = {"precision": precision}
    for job in options.jobs:
        overrides, names = jobs(options.overrides, device == "cuda")[job]
        contenders = [
            Contender(n, overrides, device, precision) for n in options.contenders or names
        ]
        results[job] = {"overrides": overrides, **run_job(contenders, options.rounds)}
        for contender in contenders:
            row = results[job][contender.name]
            print(
                f"{job} {contender.name}: step {show(row['step_seconds'], ' s')}, "
                f"{show(row['step_over_ours'], ' x ours')}; sampling step "
                f"{show(row['sampling_step_seconds'], ' s')}; {row['peak_memory_gib']:.2f} GiB; "
                f"{row['tflop']:.3f} TFLOP, {row['share_of_matmul_peak']:.0%} of "
                f"the matmul peak of {row['matmul_peak_gflops']:.0f} GFLOP/s",
                flush=True,
            )
    write_results(options.out, results, device)


if __name__ == "__main__":
    main()
