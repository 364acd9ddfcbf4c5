"""Where a volume came from, and the line of text that says so in its header."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

FORMAT_VERSION = 2  # Version 2 says whether a patient's mask was followed, and names the model.
SYNTHETIC, DERIVED = "SYNTHETIC unet3d", "PATIENT-DERIVED unet3d"
_MODEL_DIGITS = 8  # A NIfTI header has room for 79 characters in all.
_MARK = re.compile(
    rf"(?P<kind>{SYNTHETIC}|{DERIVED})"
    r"(?: seed=(?P<seed>\S+) index=(?P<index>\d+))?"
    rf"(?P<current> v{FORMAT_VERSION} mask=(?P<mask>real|free))?"
    rf"(?: model=(?P<model>[0-9a-f]{{{_MODEL_DIGITS}}}))?"
    r" ?(?P<note>.*)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Origin:
    """Whose voxels these are. The default is a patient's, so whatever is unknown counts as that."""

    voxels: Literal["patient", "derived", "synthetic"] = "patient"
    follows_patient: bool = False  # It was drawn for a patient's mask, and shows those contours.
    model: str | None = None  # The first digits of the SHA-256 of the weights that made it.
    seed: str | None = None  # With `index`, which of the model's samples it is.
    index: int | None = None
    is_confirmed: bool = True  # A mark of version 1 may call a patient's variation synthetic.
    note: str = field(default="", compare=False)  # For people, such as the sampler's name.

    @classmethod
    def generated(
        cls, images: Sequence["Origin"], masks: Sequence["Origin"], model: str | None = None
    ) -> "Origin":
        """Return the origin of what a model makes from these images and masks.

        This is the only rule by which origins combine.
        """
        is_synthetic = all(image.voxels == "synthetic" and image.is_confirmed for image in images)
        has_patients_mask = any(mask.voxels != "synthetic" for mask in masks)
        return cls(
            voxels="synthetic" if is_synthetic else "derived",
            follows_patient=has_patients_mask or any(o.follows_patient for o in (*images, *masks)),
            model=model[:_MODEL_DIGITS] if model else None,
        )

    @property
    def may_be_shown(self) -> bool:
        """Whether a report that leaves the lab may show it. Reports ask nothing else."""
        return self.voxels == "synthetic" and not self.follows_patient

    @property
    def is_generated(self) -> bool:
        """Whether a model made it, so that it must never stand for a real scan."""
        return self.voxels != "patient"

    @property
    def is_sample(self) -> bool:
        """Whether it is one sample, and not a map that was computed from samples or scans."""
        return self.index is not None

    def as_sample(self, seed: object, index: int, note: str = "") -> "Origin":
        return replace(self, seed=str(seed), index=index, note=note)

    @property
    def mark(self) -> str:
        """The text for a file's header. A patient's file gets none."""
        if not self.is_generated:
            return ""
        words = [SYNTHETIC if self.voxels == "synthetic" else DERIVED]
        if self.is_sample:
            words.append(f"seed={self.seed} index={self.index}")
        if self.is_confirmed:
            words.append(f"v{FORMAT_VERSION} mask={'real' if self.follows_patient else 'free'}")
        if self.model:
            words.append(f"model={self.model}")
        return " ".join([*words, self.note]).rstrip()

    @classmethod
    def from_mark(cls, text: str) -> "Origin":
        """Read a header's text. Any text that no model of ours wrote stands for a patient.

        That includes a phantom's, so that every safeguard can be tried on phantoms.
        """
        found = _MARK.match(text)
        if found is None or not (found["index"] or found["current"] or found["kind"] == DERIVED):
            return cls()
        return cls(
            voxels="synthetic" if found["kind"] == SYNTHETIC else "derived",
            follows_patient=found["mask"] != "free",  # An older mark, or a cut one, does not say.
            model=found["model"],
            seed=found["seed"],
            index=int(found["index"]) if found["index"] else None,
            is_confirmed=bool(found["current"]),
            note=found["note"],
        )
