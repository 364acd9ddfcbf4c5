"""Chromium without a screen or a network, for pages that are opened from a file."""

import os
import shutil

from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.support.wait import WebDriverWait

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)
IS_INSTALLED = bool(shutil.which("chromium") and shutil.which("chromedriver"))


def start_browser(downloads, size=(1366, 768), preferences=None):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in (*_FLAGS, f"--window-size={size[0]},{size[1]}"):
        options.add_argument(flag)
    if os.geteuid() == 0:  # Chromium does not start its sandbox as root, as in a container.
        options.add_argument("--no-sandbox")
    preferences = {"download.default_directory": str(downloads), **(preferences or {})}
    options.add_experimental_option("prefs", preferences)
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    # With its driver named, Selenium downloads none.
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def press(browser, *keys):
    ActionChains(browser, duration=0).send_keys(*keys).perform()


def text(browser, name):
    return browser.find_element("id", name).text


def wait_for(browser, condition):
    return WebDriverWait(browser, 60, poll_frequency=0.02).until(lambda _: condition())


def wait_for_volume(browser):
    wait_for(browser, lambda: browser.find_elements("css selector", "[aria-busy=false]"))
