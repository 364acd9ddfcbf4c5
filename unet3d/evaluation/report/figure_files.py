"""A figure for a paper, as PNG and PDF. One that shows a patient says so, in its name and on it."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import matplotlib
from matplotlib.figure import Figure

from unet3d.origin import Origin

PATIENT_MARK = "PATIENT DATA: this figure shows real scans."
ALARM = "#b00020"


@dataclass(frozen=True)
class PaperFigure:
    name: str
    draw: Callable[[], Figure]
    shows: Sequence[Origin] = ()  # The origin of each volume in it. A chart has none.

    def files(self) -> dict[str, bytes]:
        """Return each file's content by its name. The same figure gives the same bytes."""
        figure, stem, found = self.draw(), self.name, {}
        if not all(origin.may_be_shown for origin in self.shows):
            stem += "-PATIENT-DATA"
            figure.text(0.995, 0.01, PATIENT_MARK, color=ALARM, size=7, ha="right", va="bottom")
        if layout := figure.get_layout_engine():  # Once is enough, and each saving would repeat it.
            layout.execute(figure)
            figure.set_layout_engine(None)
        with matplotlib.rc_context({"pdf.fonttype": 42}):  # Publishers refuse the default, Type 3.
            for kind, metadata in {"png": {}, "pdf": {"CreationDate": None}}.items():
                figure.savefig(content := io.BytesIO(), format=kind, metadata=metadata)
                found[f"{stem}.{kind}"] = content.getvalue()
        return found
