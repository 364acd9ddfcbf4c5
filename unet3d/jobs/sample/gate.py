"""The one way out for a sample: it is screened, and then written, marked or withheld."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from unet3d.data.sample import Sample
from unet3d.evaluation.privacy.memorisation import Match, MemorisationCheck, Screening
from unet3d.evaluation.scans import Scan
from unet3d.runtime.errors import InputError
from unet3d.structs import Shape

PASSED, COPY, NOT_SCREENED = "passed", "copy", "not screened"
ATTEMPTS = 4  # For each sample that is asked for.
_FEWEST_DRAWS = 8
ADVICE = (
    "Choose an earlier --checkpoint, or train again with the config that `unet3d audit "
    "--write-config` sizes for the cohort. --allow-copies writes such samples, as patient data."
)


class CopyingError(InputError):
    """Most of what the model draws is a known patient."""


@dataclass
class Gate:
    open_screen: Callable[[], MemorisationCheck]  # It raises `InputError` if there are no scans.
    shape: Shape  # The model's.
    needs_screen: bool  # Only a sample that passes may be written.
    allows_copies: bool  # A copy is written, and marked as derived from a patient.
    matches: list[Match] = field(default_factory=list)  # Of all that this process has drawn.
    missing: str = ""  # Why there is no screen.

    @cached_property
    def screen(self) -> MemorisationCheck | None:
        try:
            return self.open_screen()
        except InputError as error:
            if self.needs_screen:
                raise
            self.missing = str(error)
            return None

    def _screened(self, sample: Sample) -> dict[str, Any]:
        """No patient is named, since records travel with their samples."""
        if sample.origin.voxels != "synthetic":
            return {"result": NOT_SCREENED, "why": "it is patient data already"}
        if sample.shape != self.shape:
            return {"result": NOT_SCREENED, "why": "it is not on the model's grid"}
        if self.screen is None:
            return {"result": NOT_SCREENED, "why": "the model's scans could not be had"}
        self.matches.append(match := self.screen.match(Scan.of_sample("", sample)))
        return {
            "result": COPY if match.flagged else PASSED,
            "distance_ratio": round(match.ratio, 3),
            "knows_every_patient": self.screen.real.is_complete,
        }

    def check(self, sample: Sample) -> tuple[Sample, dict[str, Any]]:
        """Return the sample as it may be written, and the screen's fields of its record."""
        found = self._screened(sample)
        if found["result"] == COPY and self.allows_copies:
            sample = replace(sample, description=replace(sample.origin, voxels="derived").mark)
        is_copy = found["result"] == COPY and not self.allows_copies
        withheld = is_copy or (self.needs_screen and found["result"] != PASSED)
        return sample, {"screen": found, "withheld": withheld}

    def require_new_patients(self) -> None:
        """Stop once the model mostly copies. Even the samples that pass are then near a patient."""
        if self.allows_copies or len(self.matches) < _FEWEST_DRAWS or self.screen is None:
            return
        if (found := Screening(self.screen, self.matches)).copies_over(0.5, 0.5):
            raise CopyingError(
                f"The model mostly copies its scans: {len(found.flagged)} of {len(self.matches)} "
                f"samples were patients, so this command has kept none. {ADVICE}"
            )
