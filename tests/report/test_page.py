"""The HTML page, in a real browser."""

import os
import shutil

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

import shiftbench as sb

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver")
FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--window-size=1300,1400"),
)
MARKUP = "</script><script>document.title='ran'</script><img src=x>"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    profile = f"--user-data-dir={tmp_path_factory.mktemp('profile')}"
    for flag in (*FLAGS, profile, *(["--no-sandbox"] if as_root else [])):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # With a driver's path given, selenium downloads nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield driver


@pytest.fixture(scope="module")
def report(runs_of, tmp_path_factory):
    probes = {MARKUP: np.array([[50, 0.25], [100, np.inf]])}
    runs = [*runs_of("b", [100]), *runs_of("a_1", [9]), *runs_of(MARKUP, [80], probes=probes)]
    runs += [run for name in ("b", "a_1", MARKUP, "part") for run in runs_of(name, [9], "t")]
    folder = tmp_path_factory.mktemp("report")
    sb.Results(runs).report(folder, "html")
    return folder / "report.html"


@pytest.fixture
def page(browser, report):
    browser.get(report.as_uri())
    yield browser
    assert browser.get_log("browser") == []  # a script's error or a blocked request would be here


def agents(page):
    cells = page.find_element(By.TAG_NAME, "table").find_elements(
        By.CSS_SELECTOR, "td:nth-child(2)"
    )
    return [cell.text for cell in cells if cell.is_displayed()]


def curves(page):
    return {c.get_attribute("data-name"): c for c in page.find_elements(By.CLASS_NAME, "curve")}


def test_the_table_sorts_by_number_or_name_and_filters(page):
    assert agents(page) == ["b", MARKUP, "a_1", "part"]
    score = page.find_element(By.XPATH, "//button[.='Score']")
    score.click()
    assert agents(page) == ["b", MARKUP, "a_1", "part"]
    score.click()
    assert agents(page) == ["a_1", MARKUP, "b", "part"]
    page.find_element(By.XPATH, "//button[.='Agent']").click()
    assert agents(page) == [MARKUP, "a_1", "b", "part"]
    page.find_element(By.ID, "filter").send_keys("A_, part")
    assert agents(page) == ["a_1", "part"]


def test_curves_can_be_hovered_toggled_and_changed(page):
    assert set(curves(page)) == {"source model", "b", "a_1", MARKUP}
    webdriver.ActionChains(page).move_to_element(curves(page)[MARKUP]).perform()
    assert page.find_element(By.CSS_SELECTOR, "#tooltip .near").text == f"{MARKUP}: 80"
    page.find_element(By.XPATH, "//label[.='a_1']").click()
    assert set(curves(page)) == {"source model", "b", MARKUP}
    Select(page.find_element(By.ID, "view")).select_by_index(2)
    assert set(curves(page)) == {MARKUP}
    Select(page.find_element(By.ID, "stream")).select_by_visible_text("t")
    assert set(curves(page)) == {"source model", "b", MARKUP, "part"}
    page.find_element(By.ID, "show-none").click()
    assert set(curves(page)) == {"source model"}
    assert page.title.startswith("made-up")
    assert not page.find_elements(By.TAG_NAME, "img")
