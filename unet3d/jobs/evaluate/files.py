"""Write a report's files. Those of an earlier report that differs move to a numbered name."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from unet3d.runtime.atomic import encoded, remove_partials
from unet3d.runtime.console import say
from unet3d.runtime.outputs import claim_files
from unet3d.runtime.ownership import Ledger, is_page_of, is_taken, require_writable

if TYPE_CHECKING:  # A bad --out is refused before the slow imports.
    from unet3d.evaluation.report.report import Report

_SUFFIXES = (".csv", ".tex", ".html", ".json")


@dataclass(frozen=True)
class ReportFiles:
    folder: Path
    stem: str

    def _file(self, suffix: str) -> Path:
        return self.folder / f"{self.stem}{suffix}"

    @property
    def _figures(self) -> Path:
        return self.folder / "figures" / self.stem

    @property
    def _ledger(self) -> Ledger:
        page, record = self._file(".html"), self._file(".json")

        def is_marked(path: Path) -> bool:
            is_record = path == record and path.read_bytes().startswith(b'{\n "format_version": 1,')
            return is_page_of("evaluate", page) and (path == page or is_record)

        return Ledger(self.folder, "evaluate", is_marked)

    def require_free(self) -> None:
        for suffix in (".html", ".json"):
            self._ledger.require(self._file(suffix), "--out")
        require_writable(self.folder, "--out")
        require_writable(self._figures, "--out")

    def _moves_to(self, other: "ReportFiles") -> Iterator[tuple[Path, Path]]:
        for figure in sorted(self._figures.glob("[!.]*")):
            yield figure, other._figures / figure.name
        for suffix in _SUFFIXES:
            yield self._file(suffix), other._file(suffix)

    def _set_aside(self) -> None:
        numbered = (ReportFiles(self.folder, f"{self.stem}_{number}") for number in count(2))
        kept = next(n for n in numbered if not any(is_taken(new) for _, new in self._moves_to(n)))
        ledger = self._ledger
        own = [
            (old, new)
            for old, new in self._moves_to(kept)
            if old.is_file() and ledger.may_write(old)
        ]
        for old, new in own:
            ledger.move_in(old, new)
        say(f"The last report differs from this one, and is kept as {kept._file('.html')}.")

    def write(self, report: "Report") -> None:
        texts = {".html": report.as_html(), ".json": json.dumps(report.as_json(), indent=1) + "\n"}
        main = {self._file(suffix): text for suffix, text in texts.items()}
        figures = {name: each for figure in report.figures for name, each in figure.files().items()}
        ledger = self._ledger
        with claim_files(self.folder, "--out", [self._file(each).name for each in _SUFFIXES]):
            remove_partials(self._figures)
            if any(path.exists() and path.read_bytes() != encoded(main[path]) for path in main):
                self._set_aside()
            for path, text in main.items():
                ledger.write_text(path, text)
            for attachment in report.attachments:
                path = ledger.spare_name(self._file(attachment.suffix), replace_own=True)
                ledger.write_text(path, attachment.text)
                say(f"The table for a paper, as {attachment.title}: {path}")
            for name, content in figures.items():
                with ledger.writing(ledger.spare_name(self._figures / name, True)) as partial:
                    partial.write_bytes(content)
        if figures:
            say(f"Figures for a paper, as PNG and PDF: {self._figures}")
        say(f"Report: {self._file('.html')}")
