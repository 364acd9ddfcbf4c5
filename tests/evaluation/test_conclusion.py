"""The answers that open a report, and the names of its figures."""

import re
from dataclasses import replace

import numpy as np
import pytest

from unet3d.evaluation.conclusion import conclusion
from unet3d.evaluation.measurements import EvaluationSet, measure
from unet3d.evaluation.metrics.extractors import PretrainedNetwork
from unet3d.evaluation.privacy.calibration import Calibration
from unet3d.evaluation.privacy.memorisation import MemorisationCheck
from unet3d.evaluation.privacy.sending import FolderFile
from unet3d.evaluation.report.answers import answers
from unet3d.evaluation.report.report import Report, Section
from unet3d.evaluation.report.samples import sample_report
from unet3d.evaluation.scans import RealScans, Scan
from unet3d.evaluation.standard_figures import standard_figures
from unet3d.origin import Origin
from unet3d.structs import Geometry

GEOMETRY = Geometry((10, 32, 48), (9.6, 8.0, 8.0), (-1000, 1000))


def measured(real, synthetic, network=None):
    real, synthetic = (
        [Scan.held(f"{side}{at}", each) for at, each in enumerate(volumes)]
        for side, volumes in (("real", real), ("sample", synthetic))
    )
    screen = MemorisationCheck.of(RealScans(GEOMETRY, real[:2]))  # Two scans are quick to search.
    evaluated = EvaluationSet("test", RealScans(GEOMETRY, real), synthetic, screen)
    return measure(evaluated, standard_figures(real, synthetic, GEOMETRY, network))


def test_boneless_samples_of_four_scans_are_called_that(phantoms):
    report = sample_report(measured(phantoms[:4], phantoms[4:10].clip(max=100)), shareable=False)
    opening = report.answers[1].lines[0]
    assert opening.startswith("These samples cannot be used, since they lack bone and contrast (0")
    assert "4 patients and 6 samples are too few" in opening
    assert report.as_json()["fidelity"]["tissues"]["beyond_floor"]
    assert " within\n" not in str(report)
    page = report.as_html()
    assert page.index("cannot be used") < page.index("<img")
    assert "`" not in page.partition("<script>")[0]
    assert "<code>--count</code>" in page


def test_a_command_is_set_as_code_and_other_text_stays_text():
    page = Report("", [Section("", ["Run `unet3d <b>` on <i>."])]).as_html()
    assert "Run <code>unet3d &lt;b&gt;</code> on &lt;i&gt;." in page


@pytest.fixture(scope="module")
def repeated(phantoms):
    return measured(phantoms[:8], phantoms[[20] * 8])


def changed(found, **fields):
    return replace(found, evaluated=replace(found.evaluated, **fields))


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"samples": {}}, "a better generator"),
        ({"model": "", "samples": {"guidance": 1.0, "autoguidance": 1.0}}, "train on more scans"),
        ({"samples": {"guidance": [None, 3.0], "autoguidance": 1.0}}, "`--guidance` below 3"),
        ({"samples": {"guidance": 1.0, "autoguidance": 2.0}}, "`--autoguidance` below 2"),
    ],
)
def test_less_guidance_is_advised_only_to_those_who_used_some(repeated, settings, advice):
    (step,) = answers(changed(repeated, settings=settings), shareable=False)[2].lines
    assert advice in step
    assert ("guidance" in step) == ("guidance" in advice)


def test_sharing_is_allowed_only_for_what_a_whole_screen_has_passed(repeated):
    def answer(found, shareable=False):
        return answers(found, shareable)[0]

    own = [replace(each, origin=Origin("synthetic")) for each in repeated.evaluated.synthetic]
    assert answer(changed(repeated, synthetic=own)).headline == "It cannot be said"  # 2 patients.
    screen = replace(repeated.copies.screen, calibrations=[Calibration([0.8] * 8)])
    found = replace(
        changed(repeated, synthetic=own), copies=replace(repeated.copies, screen=screen)
    )
    assert answer(found).tone == "good"
    following = [replace(each, origin=Origin("synthetic", follows_patient=True)) for each in own]
    assert answer(changed(found, synthetic=following)).headline == "No"
    stray = changed(found, files=[FolderFile("Okafor.csv", None)])
    assert (answer(stray).tone, "Okafor" in str(answer(stray))) == ("bad", True)
    assert "Okafor" not in str(answer(stray, shareable=True))


@pytest.mark.parametrize(
    ("count", "change", "code"),
    [
        (4, lambda volumes: volumes, "too-few"),
        (10, lambda volumes: volumes, "undistinguished"),
        (10, lambda volumes: volumes[[0] * 10], "unusable"),
        (10, lambda v: v + np.random.default_rng(0).normal(0, 25, v.shape), "distinguishable"),
    ],
)
def test_each_conclusion_follows_from_its_samples(phantoms, count, change, code):
    samples = change(phantoms[20 : 20 + count]).clip(*GEOMETRY.window)
    assert conclusion(measured(phantoms[:count], samples)).code == code


class RowMeans(PretrainedNetwork):
    name = family = method = digest = "Rows"

    def views(self, volume):
        return {"axial": volume.mean(dim=2).numpy() / 1000}


def test_a_report_never_shows_two_figures_under_one_name(phantoms):
    report = sample_report(measured(phantoms[:8], phantoms[20:28], RowMeans()), shareable=False)
    titles = [row[0] for table in report.summary_tables for row in table.rows]
    # A unit, a plane or a network does not make another name.
    names = [re.split(r" \(|,|-Rows", title)[0].lower() for title in titles]
    assert {"kid", "coverage"} <= set(names)
    assert sorted(names) == sorted(set(names))
    record = report.as_json()
    keys = [*record["fidelity"], *record["diversity"], *record["standard"]["figures"]]
    assert sorted(keys) == sorted(set(keys))
