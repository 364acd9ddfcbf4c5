"""Propose a single model with the settings of `experiment=translate`."""

from functools import cached_property
from typing import Any

from unet3d.kinds.single.proposal import SingleProposer


class TranslationProposer(SingleProposer):
    fits_scale = False  # A restoration degrades its scans on a linear scale.

    @cached_property
    def asked(self) -> dict[str, Any]:
        """The task's keys count as the user's, so that they outlast the choice of a network."""
        if self.request.experiment:
            return self.request.asked()
        return self.request.asked("experiment=translate")
