"""The pages in a real browser. The answers here are made up by the tests."""

import json
import shutil

import numpy as np
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

from tests.evaluation.test_conclusion import measured
from tests.support.browser import IS_INSTALLED, start_browser, wait_for, wait_for_volume
from tests.support.forked import command
from tests.support.studies import SHAPE, cases_of, volumes_in
from unet3d.data.phantom import draw_phantom
from unet3d.evaluation.report.samples import sample_report

pytestmark = pytest.mark.skipif(not IS_INSTALLED, reason="needs chromium and chromedriver")
NOTE = '=SUM(A1); "süß", <b>rs 1'


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def browser(downloads):
    with start_browser(downloads) as started:
        yield started
        assert started.get_log("browser") == []


def press(browser, *keys):
    ActionChains(browser, duration=0).send_keys(*keys).perform()


def begin(browser, study, reader):
    browser.switch_to.new_window("tab")
    browser.get((study / "reading.html").as_uri())
    browser.find_element("id", "name").send_keys(reader, Keys.ENTER)
    wait_for_volume(browser)


def text(browser, name):
    return browser.find_element("id", name).text


def test_a_whole_study_is_read_with_a_reload_in_the_middle(browser, downloads, study, tmp_path):
    cases, given = cases_of(study), []
    begin(browser, study, "Dr Ä")
    for number, case in enumerate(cases, start=1):
        wrong = {"real": "synthetic", "synthetic": "real"}[case["truth"]]
        answer, confidence = wrong if number <= 3 else case["truth"], number % 5 + 1
        note = NOTE if number == 5 else ""
        given.append({"case": number, "answer": answer, "confidence": confidence, "note": note})
        if number == 2:
            for value in (answer, confidence):
                browser.find_element("css selector", f"[data-field][value='{value}']").click()
        else:
            press(browser, answer[0], str(confidence))
        if note:
            press(browser, "n", note)
            browser.refresh()
            wait_for_volume(browser)
            assert (text(browser, "title"), text(browser, "progress")) == (
                "Case 5 of 10",
                "5 of 10 answered",
            )
        if number == 8:  # In a new tab, the same name goes on at the first open case.
            begin(browser, study, "dr ä")
        else:
            press(browser, Keys.ARROW_RIGHT)
    browser.find_element("id", "download").click()
    (answers,) = wait_for(browser, lambda: list(downloads.glob("*.csv")))
    assert "\"'=SUM" in answers.read_text("utf-8")

    study = shutil.copytree(study, tmp_path / "study")
    command("reading", study, "--answers", answers).require(0)
    (reader,) = json.loads((study / "result.json").read_text())["readers"].values()
    assert (reader["responses"], reader["accuracy"]["value"]) == (given, 0.7)
    begin(browser, study, "another")
    assert text(browser, "progress") == "0 of 10 answered"


def shown(browser, axis):
    script = (
        "const { picture } = viewer.panes[arguments[0]], { width, height } = picture;"
        "return [height, [...picture.getContext('2d').getImageData(0, 0, width, height).data]];"
    )
    height, values = browser.execute_script(script, axis)
    return np.reshape(values, (height, -1, 4))[..., 0]


def test_each_plane_shows_its_slice_in_the_window_at_true_proportions(browser, study):
    begin(browser, study, "viewer")
    volume, canvases = (
        volumes_in(study / "reading.html")[0],
        browser.find_elements("tag name", "canvas"),
    )
    press(browser, Keys.ARROW_UP, Keys.ARROW_UP, "ww")
    ActionChains(browser).scroll_from_origin(ScrollOrigin(canvases[1], 0, 0), 0, 120).perform()
    wait_for(browser, lambda: "Coronal 16 of 32" in text(browser, "viewer"))
    for axis, expected in enumerate((volume[7], volume[:, 15], volume[:, :, 24])):
        bone_window = np.interp(expected[::-1, ::-1], (-500, 1300), (0, 255))
        assert shown(browser, axis) == pytest.approx(bone_window, abs=0.51)
    box = browser.execute_script("return viewer.boxIn(arguments[0], 1)", canvases[1])
    assert box["height"] / box["width"] == pytest.approx(10 * 9.6 / (48 * 8))


def test_a_browser_that_may_store_nothing_keeps_answers_through_a_reload(study, tmp_path):
    blocked = {"profile.default_content_setting_values.cookies": 2}
    with start_browser(tmp_path, preferences=blocked) as browser:
        begin(browser, study, "locked down")
        press(browser, "r3")
        browser.refresh()
        wait_for_volume(browser)
        assert text(browser, "progress") == "1 of 10 answered"
        assert "may store nothing" in text(browser, "unsaved")


def test_the_report_scrolls_a_sample_beside_its_nearest_scan(browser, tmp_path):
    volumes = [draw_phantom(5, at, SHAPE)[0].voxels[0].clip(-1000, 1000) for at in range(4)]
    found = measured(volumes, volumes[:1])
    (page := tmp_path / "report.html").write_text(sample_report(found, False).as_html(), "utf-8")
    browser.get(page.as_uri())
    wait_for_volume(browser)
    pair = browser.execute_script("return viewer.volumes.map((each) => [...each])")
    assert pair == [volumes[0].ravel().tolist()] * 2
    assert 'class="voxels"' not in sample_report(found, shareable=True).as_html()
