"""The first screen of a report, in a laptop's browser."""

from dataclasses import replace

import pytest

from tests.evaluation.test_conclusion import measured
from tests.support.browser import IS_INSTALLED, start_browser
from unet3d.evaluation.privacy.sending import FolderFile
from unet3d.evaluation.report.samples import sample_report

pytestmark = pytest.mark.skipif(not IS_INSTALLED, reason="needs chromium and chromedriver")


def test_the_answers_need_no_scrolling_and_a_copy_stands_out(phantoms, tmp_path):
    found = measured(phantoms[:4], phantoms[[20, 1, 21]])
    files = [FolderFile(scan.name, [scan.name]) for scan in found.evaluated.synthetic]
    found = replace(found, evaluated=replace(found.evaluated, files=files))
    (page := tmp_path / "report.html").write_text(sample_report(found, False).as_html(), "utf-8")
    with start_browser(tmp_path) as browser:
        browser.get(page.as_uri())
        answers = browser.find_elements("css selector", ".answers section")
        bottom = max(each.rect["y"] + each.rect["height"] for each in answers)
        assert bottom < browser.execute_script("return innerHeight")
        share, good, step = (each.text for each in answers)
        assert share.startswith("May I share these samples?\nNo")
        assert "sample1 is a copy of real1" in good
        assert "out of the folder" in step
        copy, other, *_ = browser.find_elements("tag name", "figure")
        assert copy.text.startswith("A sure copy: sample1")
        assert len({each.value_of_css_property("background-color") for each in (copy, other)}) == 2
