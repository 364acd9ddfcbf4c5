"""A run's scores over its training, and whether to go on."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from unet3d.evaluation.privacy.memorisation import MOST_COPIES
from unet3d.evaluation.verdicts import Verdict

CURVES = ("distance", "variety", "copies")
LEAST_GAIN = 0.03  # Below this, a change in the score is noise.


def logged(run: Path, name: str) -> Iterator[dict[str, float]]:
    """Yield the lines of a run's metrics.jsonl that have a value under this name."""
    path, quoted = run / "metrics.jsonl", json.dumps(name).encode()
    for text in path.read_bytes().splitlines() if path.is_file() else ():
        if quoted in text:
            with suppress(ValueError, KeyError, TypeError):  # A kill may have cut a line.
                line = json.loads(text)
                if line[name] is not None and "step" in line:
                    yield line


@dataclass(frozen=True)
class History:
    points: list[dict[str, float]]  # Each has the step, the score and its parts.

    @classmethod
    def read(cls, run: Path) -> "History":
        keys = ("step", "score", "copying", *CURVES)
        points = [{k: line[k] for k in keys if k in line} for line in logged(run, "score")]
        for point in points:  # Older runs logged only the share of copies.
            point.setdefault("copying", float(point.get("copies", 0) > MOST_COPIES))
        return cls(points)

    @property
    def best(self) -> dict[str, float]:
        return min(reversed(self.points), key=lambda point: point["score"])

    def verdict(self) -> Verdict | None:
        if not self.points:
            return None
        best, last = self.best, self.points[-1]
        use = f"Step {best['step']} is the best, and is the one that samples are drawn from."
        copying = [point for point in self.points if point["copying"]]
        if best in copying:
            return Verdict(
                "stop-copying",
                "Stop: the model copied its scans at every validation, so all that it draws is "
                "patient data. It needs more scans, or a shorter run that is validated sooner. "
                "`unet3d audit --write-config` sizes one for the cohort.",
            )
        if last in copying:
            return Verdict(
                "stop-copying",
                f"Stop: the model began to copy its scans by step {copying[0]['step']}, and "
                f"{last['copies']:.0%} of its samples were flagged at step {last['step']}. Those "
                f"checkpoints cannot be the best, however real they look. {use}",
            )
        if len(self.points) < 2 or "distance" not in last:
            return None
        # One validation to the next is too short a stretch in a long run.
        earlier = [point for point in self.points if point["step"] <= 0.75 * last["step"]]
        before = min(earlier or self.points[:1], key=lambda point: point["score"])
        if before["score"] - best["score"] > LEAST_GAIN:
            return Verdict(
                "go-on",
                f"Go on: the score fell from {before['score']:.2f} at step {before['step']} to "
                f"{best['score']:.2f} at step {best['step']}, without copying. A longer run should "
                "give better samples.",
            )
        text = f"Stop: the score has hardly fallen since step {before['step']}."
        fix = "For better samples, try a larger model or more scans (docs/training.md)."
        return Verdict("stop-no-gain", f"{text} {use} {fix}")
