import io
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from PIL import Image

import phys2real
from phys2real.objects.folder import write_prism_folder

NAME = "<img src=x onerror=alert(1)> **T**"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture(scope="session")
def evaluated(tmp_path_factory, tblock):
    """A short evaluation of an object with an awkward name, in which `dr` and `vlm` run out of time."""
    folder = tmp_path_factory.mktemp("evaluated")
    (folder / "object").mkdir()
    write_prism_folder(folder / "object", tblock.model_copy(update={"name": NAME, "scenarios": ()}))
    options = {"methods": ["vlm", "dr"], "episodes": 4, "seconds": 9.6, "out": folder / "out"}
    return phys2real.evaluate("any", object=folder / "object", **options)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    if program is None:
        pytest.skip("there is no Chromium; see docs/development.md")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET, "--enable-unsafe-swiftshader"])


class Tab:
    """A page that may fetch nothing but its own server's files."""

    def __init__(self, browser, url):
        self.page = browser.new_page(viewport={"width": 820, "height": 800})
        self.page.set_default_timeout(120_000)
        self.trouble = []
        self.page.route(re.compile(r"^https?://(?!127\.0\.0\.1[:/])"), self._refuse)
        self.page.on("dialog", lambda dialog: self.trouble.append(dialog.message))
        self.page.goto(f"{url}?fixedDpr=0.3")  # few pixels, as they are drawn without a GPU

    def _refuse(self, route):
        self.trouble.append(route.request.url)
        route.abort()

    def text(self, pattern, name="status"):
        """Wait for a part of the panel to match, and return the match."""
        wanted = re.compile(pattern)
        while True:
            text = self.page.locator(f"#{name}", has_text=wanted).text_content()
            if found := wanted.search(text):
                return found

    def control(self, label):
        row = self.page.locator(f"xpath=//label[normalize-space()='{label}']/ancestor::div[.//input][1]")
        return row.locator("input:not([type=hidden])").last

    def enter(self, label, value):
        self.control(label).fill(str(value))
        self.control(label).press("Enter")

    def choose(self, label, option):
        self.control(label).click()
        self.page.get_by_role("option", name=option, exact=True).click()

    def wait_for_colours(self, columns=(0, 480)):
        """Until the scene shows the green goal, and the orange object with its middle between these columns.

        Without a GPU, the picture can lag the panel by seconds.
        """
        for _ in range(60):
            picture = Image.open(io.BytesIO(self.page.screenshot(clip={"x": 0, "y": 250, "width": 480, "height": 550})))
            red, green, blue = np.moveaxis(np.asarray(picture.convert("RGB")).astype(int), -1, 0)
            is_object = (red > green + 35) & (green > blue + 35)
            is_drawn = is_object.sum() > 50 and np.sum((green > red + 30) & (green > blue)) > 10
            if is_drawn and columns[0] < np.nonzero(is_object)[1].mean() < columns[1]:
                return
            self.page.wait_for_timeout(500)
        raise AssertionError(f"the object was never drawn between the columns {columns}")


@pytest.fixture
def tab(browser):
    tabs = []
    yield lambda url: tabs.append(Tab(browser, url)) or tabs[-1]
    for each in tabs:
        each.page.close()
        assert each.trouble == []


@pytest.fixture(scope="session")
def served():
    """Run a command until it names its page. Ctrl-C must then end it, and all that it started, with this status."""

    @contextmanager
    def serve(*arguments, cwd=None, status=0):
        command = [sys.executable, "-m", "phys2real", *map(str, arguments)]
        default_ctrl_c = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
        with subprocess.Popen(
            command, cwd=cwd, stderr=subprocess.PIPE, text=True, preexec_fn=default_ctrl_c
        ) as process:
            try:
                process.said = next(line for line in process.stderr if "Open http" in line)
                process.url = re.search(r"http://\S+", process.said)[0]
                yield process
                children = psutil.Process(process.pid).children(recursive=True)
                os.kill(process.pid, signal.SIGINT)
                assert "Traceback" not in process.stderr.read() and process.wait() == status
                assert not psutil.wait_procs(children, timeout=15)[1]
            finally:
                process.kill()

    return serve
