"""The viewer within a report, in a real browser."""

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

from tests.evaluation.test_conclusion import measured
from tests.support.browser import press, wait_for, wait_for_volume
from tests.support.studies import SHAPE
from unet3d.data.phantom import draw_phantom
from unet3d.evaluation.report.samples import sample_report

VOLUMES = [draw_phantom(5, at, SHAPE)[0].voxels[0].clip(-1000, 1000) for at in range(4)]


@pytest.fixture(scope="module")
def found():
    return measured(VOLUMES, VOLUMES[:1])


@pytest.fixture(scope="module")
def page(found, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    path.write_text(sample_report(found, False).as_html(), "utf-8")
    return path.as_uri()


def test_the_report_scrolls_a_sample_beside_its_nearest_scan(browser, found, page):
    browser.get(page)
    wait_for_volume(browser)
    pair = browser.execute_script("return viewer.volumes.map((each) => [...each])")
    assert pair == [VOLUMES[0].ravel().tolist()] * 2
    assert 'class="voxels"' not in sample_report(found, shareable=True).as_html()


def test_the_viewer_takes_the_wheel_only_after_a_click_and_gives_it_back(browser, page):
    browser.get(page)
    wait_for_volume(browser)
    canvas = browser.find_element("css selector", "#viewer canvas")

    def state():
        return browser.execute_script("return [scrollY, viewer.position[0]]")

    def wheel_moves():
        browser.execute_script("arguments[0].scrollIntoView({ block: 'center' })", canvas)
        before = state()
        ActionChains(browser).scroll_from_origin(ScrollOrigin(canvas, 0, 0), 0, -50).perform()
        wait_for(browser, lambda: state() != before)
        return "the page" if state()[1] == before[1] else "the slice"

    assert wheel_moves() == "the page"
    ActionChains(browser, duration=0).click(canvas).perform()
    assert wheel_moves() == "the slice"
    press(browser, Keys.ESCAPE)
    assert wheel_moves() == "the page"
    ActionChains(browser, duration=0).click(canvas).perform()
    press(browser, Keys.PAGE_UP)
    assert (state()[1], wheel_moves()) == (SHAPE[0] - 1, "the page")
