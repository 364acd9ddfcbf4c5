"""The reading's page in a real browser. The answers here are made up by the tests."""

import json
import re
import shutil

import numpy as np
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

from tests.support.browser import (
    IS_INSTALLED,
    press,
    start_browser,
    text,
    wait_for,
    wait_for_volume,
)
from tests.support.forked import command
from tests.support.studies import VOXELS, cases_of, volumes_in
from unet3d.evaluation.reading.answers import Response
from unet3d.evaluation.reading.key import Key
from unet3d.evaluation.reading.panel import Panel
from unet3d.evaluation.report.reading import reading_report
from unet3d.reports.pages import render_page

NOTE = '=SUM(A1); "süß", <b>rs 1'
# The page promises to work in Chrome 80, which has none of these.
NEWER = r"replaceAll|replaceChildren|structuredClone|\.at\(|findLast|hasOwn\(|toSorted|toReversed"
NEWER += r"|\?\?=|\|\|=|&&=|inset:|aspect-ratio|:is\(|:has\(|:where\("


def click(browser, name):
    browser.execute_script("document.getElementById(arguments[0]).click()", name)


def open_page(browser, study):
    browser.get("about:blank")  # Or it would count as a reload.
    browser.get((study / "reading.html").as_uri())


def begin(browser, study, reader, is_returning=False):
    open_page(browser, study)
    press(browser, reader, Keys.ENTER)
    if is_returning:
        click(browser, "resume")
    wait_for_volume(browser)


def visible(browser):
    return browser.execute_script("return document.body.innerText")


def note(browser):
    return browser.find_element("id", "note").get_property("value")


def chosen(browser):
    pressed = "[data-field][aria-pressed=true]"
    script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.value)"
    return browser.execute_script(script, pressed)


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
        if number == 8:  # Later, the same name goes on at the first open case.
            begin(browser, study, "dr ä", is_returning=True)
        else:
            press(browser, Keys.ARROW_RIGHT)
    browser.find_element("id", "download").click()
    (answers,) = wait_for(browser, lambda: list(downloads.glob("answers-Dr-*.csv")))
    assert "\"'=SUM" in answers.read_text("utf-8")

    study = shutil.copytree(study, tmp_path / "study")
    command("reading", study, "--answers", answers).require(0)
    (reader,) = json.loads((study / "result.json").read_text())["readers"].values()
    assert (reader["responses"], reader["accuracy"]["value"]) == (given, 0.7)
    begin(browser, study, "another")
    assert text(browser, "progress") == "0 of 10 answered"


def test_a_second_reader_with_the_same_initials_sees_and_changes_nothing(browser, study):
    begin(browser, study, "JS")
    press(browser, "s4n", "mine", Keys.ESCAPE)
    click(browser, "sign-out")
    assert (chosen(browser), note(browser)) == ([], "")
    browser.refresh()
    press(browser, "j. s.", Keys.ENTER)
    assert "“JS” has answered 1 of 10" in visible(browser)
    press(browser, "r1", Keys.ENTER)
    assert "is taken" in visible(browser)
    assert "Case" not in visible(browser)
    press(browser, "JS 2", Keys.ENTER)
    assert (text(browser, "title"), chosen(browser), note(browser)) == ("Case 1 of 10", [], "")
    press(browser, "r2")

    begin(browser, study, "js", is_returning=True)
    press(browser, Keys.ARROW_LEFT)
    assert (chosen(browser), note(browser)) == (["synthetic", "4"], "mine")
    browser.execute_script("store.tab.activeAt -= 16 * 60e3")
    press(browser, "r")
    assert "JS is signed out after 15 idle minutes" in visible(browser)
    assert browser.execute_script("return store.read('js')[0].answer") == "synthetic"


def test_a_name_is_found_however_it_is_spelt_and_however_it_was_stored(browser, study):
    open_page(browser, study)
    stored = json.dumps({0: {"answer": "real", "confidence": "3"}})  # As release 0.2 has it.
    codes = ",".join(case["volume"] for case in cases_of(study))
    key = f"unet3d reading 1 {codes} iş\u0131k weiß"
    browser.execute_script("localStorage.setItem(...arguments)", key, stored)
    begin(browser, study, "IŞIK  WEISS", is_returning=True)
    assert text(browser, "progress") == "1 of 10 answered"


def test_two_tabs_show_one_note_and_sign_out_together(browser, study):
    begin(browser, study, "tabs")
    press(browser, "r")
    first = browser.current_window_handle
    browser.switch_to.new_window("tab")
    begin(browser, study, "tabs", is_returning=True)
    press(browser, "n", "one")
    second = browser.current_window_handle
    browser.switch_to.window(first)
    wait_for(browser, lambda: note(browser) == "one")
    press(browser, "n", " two")
    click(browser, "sign-out")
    browser.switch_to.window(second)
    wait_for(browser, lambda: "is signed out from another tab" in visible(browser))
    browser.close()
    browser.switch_to.window(first)
    begin(browser, study, "tabs", is_returning=True)
    assert note(browser) == "one two"


def test_the_page_says_what_is_missing_before_a_download(browser, downloads, study):
    begin(browser, study, "gaps")
    press(browser, "r3", Keys.ARROW_RIGHT, "s", Keys.ARROW_RIGHT, Keys.ARROW_RIGHT, "r1")
    click(browser, "download")
    expected = "Cases 3, 5\N{EN DASH}10 have no answer. Case 2 has no confidence."
    assert text(browser, "gaps") == expected
    click(browser, "complete")
    assert text(browser, "title") == "Case 2 of 10"
    assert not list(downloads.glob("*gaps*"))
    click(browser, "anyway")
    wait_for(browser, (downloads / "answers-gaps.csv").exists)


def test_keys_work_on_a_slider_and_in_any_layout(browser, study):
    begin(browser, study, "keys")
    browser.find_elements("css selector", "[type=range]")[1].send_keys(Keys.ARROW_RIGHT)
    press(browser, Keys.ARROW_UP)
    assert "Coronal 19 of 32" in visible(browser)
    assert text(browser, "title") == "Case 1 of 10"
    press(browser, "r", Keys.ARROW_RIGHT)
    assert text(browser, "title") == "Case 2 of 10"
    layouts = {
        "Russian": ({"ы": "KeyS", "1": "Digit1"}, ["synthetic", "1"]),
        "Dvorak": ({"r": "KeyO", "o": "KeyS", "2": "Numpad2"}, ["real", "2"]),
        "French": ({"S": "KeyS", "'": "Digit4"}, ["synthetic", "4"]),
        "Thai and Czech": ({"พ": "KeyR", "ř": "Digit5"}, ["real", "5"]),
    }
    for keys, expected in layouts.values():
        for key, code in keys.items():
            event = {"type": "keyDown", "key": key, "code": code}
            browser.execute_cdp_cmd("Input.dispatchKeyEvent", event)
        assert chosen(browser) == expected


def test_the_page_uses_nothing_that_its_oldest_browser_lacks(study):
    page = VOXELS.sub("", (study / "reading.html").read_text("utf-8"))
    assert re.findall(NEWER, page) == []


def test_a_long_note_leaves_the_results_tables_readable(browser, study, tmp_path):
    notes = {1: "word " * 2000, 2: "x" * 5000, 3: "line\n" * 200}
    responses = {case: Response("synthetic", 3, written) for case, written in notes.items()}
    report = reading_report(Panel({"A": responses}), Key.read(study / "key.json"))
    page = tmp_path / "result.html"
    page.write_text(render_page("reading", "", "reading-result", report=report), "utf-8")
    browser.get(page.as_uri())
    _, cases, noted = browser.find_elements("tag name", "table")
    assert cases.size["height"] < 11 * 45
    assert noted.find_element("tag name", "tr").size["height"] < 45
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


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


@pytest.mark.skipif(not IS_INSTALLED, reason="needs chromium and chromedriver")
def test_a_browser_that_may_store_nothing_keeps_answers_through_a_reload(study, tmp_path):
    blocked = {"profile.default_content_setting_values.cookies": 2}
    with start_browser(tmp_path, preferences=blocked) as browser:
        begin(browser, study, "locked down")
        press(browser, "r3")
        browser.refresh()
        wait_for_volume(browser)
        assert text(browser, "progress") == "1 of 10 answered"
        assert "may store nothing" in text(browser, "unsaved")
        click(browser, "sign-out")
        assert "only until this tab is closed" in visible(browser)
        press(browser, "Locked Down", Keys.ENTER)
        assert "has answered 1 of 10" in visible(browser)
