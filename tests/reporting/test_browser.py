import shutil
from functools import partial

import pytest
from helpers import QUICK_OPTIONS, TinyNet, write_frame_directory
from playwright.sync_api import sync_playwright

import flowsiege
from flowsiege import attacks
from flowsiege.metrics import Metric

HOSTILE = "<script>document.title='run'<\\script><img src=x onerror=alert(1)>$^$"


@pytest.fixture(name="page")
def open_page():
    executable = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    if not executable:
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        yield browser.new_context(offline=True).new_page()
        browser.close()


def test_the_report_is_self_contained_and_keeps_names_as_text(page, tmp_path):
    data = write_frame_directory(tmp_path / "clip", [f"{HOSTILE}{n}.png" for n in range(8)], (64, 128))
    defense = flowsiege.LGS()
    defense.name = HOSTILE
    result = flowsiege.audit(TinyNet(), defenses=[defense, "ilp"], data=data, **QUICK_OPTIONS)
    copied_page = shutil.copy(result.folder / "report.html", tmp_path / "copied_page.html")
    requests = []
    console_messages = []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: console_messages.append(message.text))
    page.goto(copied_page.as_uri())

    assert [url for url in requests if not url.startswith("data:")] == [copied_page.as_uri()]
    assert console_messages == []
    assert page.locator("script").count() == 0
    assert result.example.id.startswith(HOSTILE)
    assert f"Pair {result.example.id}" in page.inner_text("body")
    assert f"{result.row('none', 'patch').deviation:.2f} px" in page.inner_text("#verdict")
    assert page.locator("#verdict").bounding_box()["y"] < page.locator("#scores").bounding_box()["y"]
    assert page.locator("#overview").bounding_box()["y"] < page.locator("#verdict").bounding_box()["y"]
    assert page.locator("#overview td").count() == 3 * 4
    assert page.locator("#scores tbody tr").count() == len(result.rows)
    assert page.locator("#patches img").count() == 8 + 2 * 3
    assert page.locator("#flow img").count() == 8 + 2 * 11 + 2 * 3 * 3
    assert page.locator("#marks").is_visible()
    assert page.locator("#curves").is_visible()
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def compute_norm(flow, inputs):
    return flow.norm(dim=1).mean((1, 2))


def test_custom_metrics_and_attacks_are_shown_with_their_names_as_text(page):
    metric_name = f"../{HOSTILE}"
    result = flowsiege.audit(
        TinyNet(),
        defenses="lgs",
        metrics={metric_name: Metric("norm", compute_norm, unit="px", higher_is_better=True)},
        attacks={
            HOSTILE: partial(attacks.pgd, steps=1),
            "Trained": partial(attacks.train_patch, size=16, steps=1, crop=(64, 64)),
        },
        **QUICK_OPTIONS,
    )
    page.goto((result.folder / "report.html").absolute().as_uri())

    assert page.locator("script").count() == 0
    assert page.locator("#scores th").last.inner_text() == f"{metric_name} (px)"
    assert page.locator("#scores td").last.inner_text().startswith(f"{result.rows[-1][metric_name]:.4g}")
    assert "higher is better" in page.inner_text("body")
    assert page.locator("#metric-1").is_visible()
    figure_names = {file.stem for file in (result.folder / "figures").iterdir()}
    assert figure_names == {"deviation", "curves", "metric-1", *(chart.name for chart in result.charts)}
    assert page.locator("#patches figcaption").all_inner_texts().count("noise") == 1
    for caption, count in {
        "Trained": 1,
        "Trained against lgs": 1,
        f"Network input: {HOSTILE}": 2,
        "Network input: a noise patch": 2,
        "Network input: noise": 0,
        f"With {HOSTILE}": 1,
    }.items():
        assert page.locator("figcaption").all_inner_texts().count(caption) == count
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
