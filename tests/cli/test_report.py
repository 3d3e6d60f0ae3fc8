"""The HTML report, and its behavior in a browser."""

import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.browser import open_page, requires_chromium
from support.solids import sample_unit_sphere

import dtmrecon

MARKUP_FILE_NAME = "<img src=x onerror=alert(1)>&amp;.ply"
PHONE_VIEWPORT, DESKTOP_VIEWPORT = {"width": 390, "height": 700}, {"width": 1280, "height": 500}


def read_table_rows(path):
    return dict(re.findall("<tr><th>(.*?)</th><td>(.*?)</td>", Path(path).read_text("utf-8")))


class PageDriver:
    """A driver that sends mouse and touch events through the browser's input pipeline."""

    def __init__(self, page):
        self.page, self.session = page, page.context.new_cdp_session(page)

    def wait_for_render(self):
        self.page.evaluate(
            "async () => { for (const _ of 'abc') await new Promise(requestAnimationFrame) }"
        )

    def scroll_to_center(self, selector):
        """Scroll an element into view, and return the position of its center."""
        element = self.page.locator(selector)
        element.evaluate("element => element.scrollIntoView({block: 'center'})")
        self.wait_for_render()
        box = element.bounding_box()
        return np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])

    def capture_masks(self):
        """Capture the 3D view, and return masks of its mesh pixels and its outlier pixels."""
        self.scroll_to_center("#view")
        screenshot = self.page.screenshot(clip=self.page.locator("#view").bounding_box())
        pixels = np.asarray(Image.open(io.BytesIO(screenshot)).convert("RGB")).astype(int)
        red, green, blue = np.moveaxis(pixels, 2, 0)
        return (green - blue > 12) & (red - green < 25), red - blue > 80

    def drag_touches(self, starts, ends):
        for step, positions in enumerate(np.linspace(starts, ends, 4).tolist()):
            touch_points = [
                {"x": x, "y": y, "id": touch_id} for touch_id, (x, y) in enumerate(positions)
            ]
            event = {"type": "touchMove" if step else "touchStart", "touchPoints": touch_points}
            self.session.send("Input.dispatchTouchEvent", event)
        self.page.wait_for_timeout(100)  # prevents inertial scrolling
        self.session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    def scroll_wheel(self, position, pixels):
        self.page.mouse.move(*position)
        self.page.mouse.wheel(0, pixels)


def assert_mesh_fills_view(mask):
    row_fractions, column_fractions = (
        np.flatnonzero(mask.any(axis)) / mask.shape[1 - axis] for axis in (1, 0)
    )
    assert min(row_fractions[0], column_fractions[0]) > 0.02
    assert max(row_fractions[-1], column_fractions[-1]) < 0.98
    assert max(np.ptp(row_fractions), np.ptp(column_fractions)) > 0.6


def assert_page_scrolls_over_charts(driver):
    for name, direction in (("#view", 1), ("#slice", 1), ("#histogram", -1)):
        for gesture in (
            lambda position, direction: driver.scroll_wheel(position, 60 * direction),
            lambda position, direction: driver.drag_touches(
                [position], [position - [0, 90 * direction]]
            ),
        ):
            position = driver.scroll_to_center(name)
            initial_scroll = driver.page.evaluate("scrollY")
            gesture(position, direction)
            driver.page.wait_for_function(f"(scrollY - {initial_scroll}) * {direction} > 20")


def assert_toolbar_is_above_legend(page):
    toolbar, legend = (
        page.locator(f"#histogram {name}").bounding_box() for name in (".modebar", ".legend")
    )
    assert toolbar["y"] + toolbar["height"] <= legend["y"]


def assert_page_is_sandboxed(page):
    assert page.locator("h1").inner_text() == MARKUP_FILE_NAME
    assert page.locator("body > img").count() == 0
    buttons = page.locator(".modebar-btn").evaluate_all(
        "buttons => buttons.map(b => b.dataset.title)"
    )
    assert buttons and all(re.match("Download|Zoom|Pan|Reset", name) for name in buttons)
    assert not page.locator("a[href], form, iframe").count()
    policy = page.locator("meta[http-equiv=Content-Security-Policy]").get_attribute("content")
    assert "default-src 'none'; form-action 'none'" in policy and "connect-src" not in policy


@requires_chromium
def test_report_works_offline_in_browser(run_cli, torus_scan):
    distant, cropped = 300 * sample_unit_sphere(60), np.full((3, 3), 1e4) + np.eye(3)
    dtmrecon.write_points(
        np.vstack([torus_scan.points, distant, cropped, torus_scan.points[:7]]), MARKUP_FILE_NAME
    )
    options = "--crop=-999,-999,999,999 --max-faces 2000"
    run_cli(f"reconstruct '{MARKUP_FILE_NAME}' {options} -o mesh.ply --report report.html")
    report_url, errors, requests = Path("report.html").resolve().as_uri(), [], []
    with open_page(viewport=PHONE_VIEWPORT, has_touch=True) as page:
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report_url)
        driver = PageDriver(page)

        initial_mask, outlier_mask = driver.capture_masks()
        assert_mesh_fills_view(initial_mask)
        assert outlier_mask.sum() > 300
        assert page.evaluate("document.body.scrollWidth") <= PHONE_VIEWPORT["width"]
        assert_toolbar_is_above_legend(page)
        assert_page_scrolls_over_charts(driver)
        assert (driver.capture_masks()[0] == initial_mask).all()

        page.get_by_label("Outliers").uncheck()
        full_mask, outlier_mask = driver.capture_masks()
        assert not outlier_mask.any()
        center, offsets = driver.scroll_to_center("#view"), np.array([[0, -40], [0, 40]])
        driver.drag_touches(center + 2 * offsets, center + offsets)
        pinched_mask = driver.capture_masks()[0]
        assert pinched_mask.sum() == pytest.approx(full_mask.sum() / 4, rel=0.2)
        driver.drag_touches([center], [center + [120, 0]])
        rotated_mask = driver.capture_masks()[0]
        assert (rotated_mask != pinched_mask).sum() > 0.2 * pinched_mask.sum()
        page.get_by_label("Mesh").uncheck()
        assert not driver.capture_masks()[0].any()
        page.get_by_label("Mesh").check()
        assert (driver.capture_masks()[0] != rotated_mask).sum() < 0.01 * rotated_mask.sum()
        page.keyboard.down("Control")
        driver.scroll_wheel(driver.scroll_to_center("#view"), -100)
        page.keyboard.up("Control")
        assert driver.capture_masks()[0].sum() > 1.4 * rotated_mask.sum()

        page.get_by_text("Reset view").click()
        page.set_viewport_size(DESKTOP_VIEWPORT)
        page.wait_for_function("document.querySelector('#view canvas').clientWidth > 600")
        assert_mesh_fills_view(driver.capture_masks()[0])
        assert_page_is_sandboxed(page)
        Path("reproduced.yaml").write_text(page.locator("pre").text_content())
    fetched_urls = [url for url in requests if not url.startswith(("data:", "blob:"))]
    assert not errors and fetched_urls == [report_url]
    table = read_table_rows("report.html")
    assert (table["Skipped: outside the crop box"], table["Skipped: duplicates"]) == ("3", "7")
    assert (table["Points read"], table["Points"]) == ("7,570", "7,560")
    run_cli(f"reconstruct '{MARKUP_FILE_NAME}' -o reproduced.ply -c reproduced.yaml")
    assert Path("reproduced.ply").read_bytes() == Path("mesh.ply").read_bytes()


def test_offset_surface_report_lists_outliers_and_report_time(run_json):
    np.save(
        "ball.npy", np.vstack([sample_unit_sphere(900), 9 * sample_unit_sphere(100), [np.nan] * 3])
    )
    metrics = run_json("reconstruct ball.npy --eta 0.3 -k 10 --resolution 24 --report report.html")
    table = read_table_rows("report.html")
    assert (table["Outliers removed"], table["Skipped: not finite"]) == ("100 (10.0%)", "1")
    assert 0 < float(table["report"].split()[0]) <= metrics["timings"]["report"] + 0.005
