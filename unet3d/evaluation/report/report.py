"""The report of any evaluation. The terminal, the page, the JSON and the model card all show it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from PIL import Image

from unet3d.evaluation.privacy.shareable import scrubbed
from unet3d.evaluation.report.figure_files import PaperFigure
from unet3d.origin import Origin
from unet3d.reports.pages import render_page
from unet3d.runtime.console import aligned

FORMAT_VERSION = 1
INVENTED_DETAIL = (
    "A generated detail is not a finding: it can be invented, and a real one can be lost."
)
MAY_SHARE = "May I share these samples?"
GOOD_ENOUGH = "Are they good enough for my purpose?"
WHAT_NEXT = "What do I do next?"

Tone = Literal["good", "unsure", "bad", "plain"]


@dataclass(frozen=True)
class Answer:
    """One of the questions that a report is opened for. The answers come before all else."""

    question: str
    headline: str
    lines: Sequence[str]
    tone: Tone = "plain"

    def __str__(self) -> str:
        return "\n  ".join([f"{self.question} {self.headline}".strip(), *self.lines])


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    is_summary: bool = False  # It is printed on the terminal and on a model card too.
    note: str = ""  # Explains its terms, on the page.


@dataclass(frozen=True)
class Picture:
    caption: str
    draw: Callable[[], Image.Image]  # Only a page needs it.
    shows: Sequence[Origin]  # The origin of each volume in it. A chart has none.
    is_alarming: bool = False


@dataclass(frozen=True)
class Scrollable:
    """Volumes that the page's viewer shows one above the other, and scrolls together."""

    caption: str
    grid: Mapping[str, Any]
    pack: Callable[[], Sequence[str]]  # Only a page needs it.
    shows: Sequence[Origin]


@dataclass(frozen=True)
class Attachment:
    """Text to copy. The page shows it, and it is written to a file with this suffix."""

    title: str
    suffix: str
    text: str


@dataclass(frozen=True)
class Section:
    heading: str
    findings: Sequence[str] = ()  # Sentences that the terminal shows too.
    text: str = ""  # A paragraph that only the page has.
    tables: Sequence[Table] = ()
    pictures: Sequence[Picture] = ()
    record: Mapping[str, Any] = field(default_factory=dict)  # Its fields of the JSON.
    scrollables: Sequence[Scrollable] = ()
    attachments: Sequence[Attachment] = ()
    figures: Sequence[PaperFigure] = ()
    on_terminal: Sequence[str] = ()  # Sentences for what the page shows in another way.


@dataclass(frozen=True)
class Report:
    title: str
    sections: Sequence[Section]
    source: str | Sequence[str] | None = None  # The paths of what was evaluated.
    summary: str = ""
    is_shareable: bool = False  # Then it holds no real scan, name or path.
    conclusion: str = ""  # One sentence, which comes before all else.
    answers: Sequence[Answer] = ()

    @property
    def figures(self) -> list[PaperFigure]:
        return [f for section in self.sections for f in section.figures if self._may_show(f)]

    @property
    def attachments(self) -> list[Attachment]:
        return [each for section in self.sections for each in section.attachments]

    @property
    def findings(self) -> list[str]:
        return [
            line for each in self.sections for line in (*each.findings, *each.on_terminal) if line
        ]

    @property
    def summary_tables(self) -> list[Table]:
        tables = (table for section in self.sections for table in section.tables)
        return [table for table in tables if table.is_summary and table.rows]

    def __str__(self) -> str:
        parts = [aligned([table.header, *table.rows]) for table in self.summary_tables]
        if self.conclusion:
            parts.insert(0, [self.conclusion])
        if self.answers:
            parts.insert(0, [str(answer) for answer in self.answers])
        return "\n\n".join("\n".join(lines) for lines in (*parts, self.findings))

    def as_json(self) -> dict[str, Any]:
        record: dict[str, Any] = {"format_version": FORMAT_VERSION}
        if self.source is not None:
            record["source"] = self.source
        if self.answers:
            record["answers"] = [asdict(answer) for answer in self.answers]
        for section in self.sections:
            record |= section.record
        return scrubbed(record) if self.is_shareable else record

    def _may_show(self, picture: Picture | Scrollable | PaperFigure) -> bool:
        return not self.is_shareable or all(origin.may_be_shown for origin in picture.shows)

    def as_html(self) -> str:
        title, sections = self.title, []
        if isinstance(self.source, str) and not self.is_shareable:
            title += f" of {self.source}"
        for section in self.sections:
            tables = [table for table in section.tables if table.rows]
            pictures = [each for each in section.pictures if self._may_show(each)]
            scrollables = [each for each in section.scrollables if self._may_show(each)]
            if tables or pictures or any(section.findings):
                sections.append(
                    replace(section, tables=tables, pictures=pictures, scrollables=scrollables)
                )
        return render_page("evaluate", title, report=self, sections=sections)


def settings_in_words(settings: Mapping[str, Any]) -> str:
    """Say which weights were measured, and how they were sampled."""
    sentences = []
    if "model" in settings:
        step = f", of step {settings['step']}" if settings["step"] else ""
        sentences.append(
            f"Weights: checkpoint {settings['checkpoint']}{step}, SHA-256 {settings['model'][:12]}."
        )
    if sampled := settings.get("samples"):
        listed = ", ".join(f"{key} {value}" for key, value in sampled.items() if key != "model")
        if "model" in settings and sampled.get("model", settings["model"]) != settings["model"]:
            listed += ", from other weights"
        sentences.append(f"Samples: {listed}.")
    return " ".join(sentences)


def settings_section(settings: Mapping[str, Any], **fields: Any) -> Section:
    record = {"settings": settings, **fields}
    return Section("Settings", findings=[settings_in_words(settings)], record=record)
